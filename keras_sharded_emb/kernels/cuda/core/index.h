// A dynamic table's map from any int64 key to an address, by linear probing as on the processor.
//
// Which of several new keys gets a slot depends on timing, and no result does. No launch both
// compares keys and writes them.
#pragma once

#include "queue.h"

namespace kse::cuda {

struct alignas(16) Slot {
  int64_t key;
  int64_t number;  // The address plus one; 0 if it is empty, and kErased only within an Erase.
};
constexpr int64_t kErased = -1;

struct Index {
  Slot* slots;
  uint64_t capacity;

  static Index Checked(const kse_index& index) {
    Require(index.capacity >= 0 && !(index.capacity & (index.capacity - 1)),
            "An index's capacity must be a power of two.");
    Require(uintptr_t(index.slots) % sizeof(Slot) == 0, "An index's slots are not aligned.");
    return {reinterpret_cast<Slot*>(index.slots), uint64_t(index.capacity)};
  }

  KSE_DEVICE uint64_t Wrapped(uint64_t place) const { return place & (capacity - 1); }
  KSE_DEVICE Slot& At(uint64_t place) const { return slots[Wrapped(place)]; }

  // The key's slot, or -1. Every loop here is bounded, so that a full index cannot hang the card.
  KSE_DEVICE int64_t Probe(int64_t key) const {
    const uint64_t home = Mix(key);
    for (uint64_t distance = 0; distance < capacity; ++distance) {
      const Slot slot = At(home + distance);
      if (!slot.number) break;
      if (slot.key == key) return Wrapped(home + distance);
    }
    return -1;
  }

  KSE_DEVICE void AddAbsent(Slot added, int32_t* fault) const {
    const uint64_t home = Mix(added.key);
    for (uint64_t distance = 0; distance < capacity; ++distance) {
      Slot& slot = At(home + distance);
      if (Claim(&slot.number, added.number)) return void(slot.key = added.key);
    }
    if (fault) Raise(fault);
  }
};

struct KeyKernel : Each {
  Index index;
  const int64_t* keys;
};

struct FindSlots : KeyKernel {
  int64_t* places;
  KSE_DEVICE void operator()(int64_t i) const { places[i] = index.Probe(keys[i]); }
};

struct FindAddresses : KeyKernel {
  int64_t* addresses;
  KSE_DEVICE void operator()(int64_t i) const {
    const int64_t place = index.Probe(keys[i]);
    addresses[i] = place < 0 ? -1 : index.At(place).number - 1;
  }
};

inline KeyKernel KeysIn(const kse_index& index, const int64_t* keys, int64_t count) {
  Require(count >= 0 && count <= kMostIds, "There are 2^31 keys or more.");
  return {{count}, Index::Checked(index), keys};
}

struct CountUp : Each {
  int32_t* numbers;
  KSE_DEVICE void operator()(int64_t i) const { numbers[i] = i; }
};

// `keys` are sorted, and `order` has the place of each. One thread more clears the last flag.
struct FlagFirstMissing : KeyKernel {
  const int32_t* order;
  int32_t* flags;
  KSE_DEVICE void operator()(int64_t i) const {
    if (i == count - 1) return void(flags[i] = 0);
    flags[order[i]] = (!i || keys[i - 1] != keys[i]) && index.Probe(keys[i]) < 0;
  }
};

struct ListFlagged : Each {
  const int32_t *flags, *numbers;
  int64_t *list, *total;
  KSE_DEVICE void operator()(int64_t i) const {
    if (flags[i]) list[numbers[i]] = i;
    if (i == count - 1) *total = numbers[i];
  }
};

inline void ListMissing(Queue& queue, const KeyKernel& given, int64_t* firsts, int64_t* total) {
  const int64_t count = given.count;
  int32_t *const places = queue.Take<int32_t>(count), *const order = queue.Take<int32_t>(count);
  uint64_t* const sorted = queue.Take<uint64_t>(count);
  int32_t* const flags = queue.Take<int32_t>(count + 1);
  queue.Run(CountUp{{count}, places});
  queue.Sort(reinterpret_cast<const uint64_t*>(given.keys), sorted, places, order, count, 64);
  const KeyKernel in_order{{count + 1}, given.index, reinterpret_cast<const int64_t*>(sorted)};
  queue.Run(FlagFirstMissing{in_order, order, flags});
  queue.Run(ListFlagged{{count + 1}, flags, queue.Number(flags, count + 1), firsts, total});
}

struct Redirect : KeyKernel {
  const int64_t *places, *addresses;
  KSE_DEVICE void operator()(int64_t i) const {
    if (places[i] >= 0) index.At(places[i]).number = addresses[i] + 1;
  }
};

struct AddKeys : KeyKernel {
  const int64_t *places, *addresses;
  int32_t* fault;
  KSE_DEVICE void operator()(int64_t i) const {
    if (places[i] < 0) index.AddAbsent({keys[i], addresses[i] + 1}, fault);
  }
};

inline void Put(Queue& queue, const KeyKernel& given, const int64_t* addresses) {
  int64_t* const places = queue.Take<int64_t>(given.count);
  queue.Run(FindSlots{given, places});
  queue.Run(Redirect{given, places, addresses});
  queue.Run(AddKeys{given, places, addresses, queue.fault()});
}

// Of a key's repeats, one keeps its place.
struct MarkErased : KeyKernel {
  int64_t* places;
  KSE_DEVICE void operator()(int64_t i) const {
    if (places[i] >= 0 && Exchange(&index.At(places[i]).number, kErased) == kErased) places[i] = -1;
  }
};

// A *cluster* is a row of slots with no empty one. Its first erased slot's thread repairs it, so
// that no marks pile up and no step has to rebuild the index.
struct KeepFirstOfCluster : KeyKernel {
  int64_t* places;
  KSE_DEVICE void operator()(int64_t i) const {
    for (uint64_t back = 1; places[i] >= 0 && back < index.capacity; ++back) {
      const int64_t number = index.At(places[i] - back).number;
      if (!number) return;
      if (number == kErased) places[i] = -1;
    }
  }
};

struct CloseGaps : KeyKernel {
  const int64_t* places;
  KSE_DEVICE void operator()(int64_t i) const {
    for (uint64_t ahead = 0; places[i] >= 0 && ahead < index.capacity; ++ahead) {
      const Slot slot = index.At(places[i] + ahead);
      if (!slot.number) return;
      index.At(places[i] + ahead) = {};
      if (slot.number == kErased) continue;
      // It finds a slot by the one that it has just left, and so stays within the cluster.
      uint64_t place = Mix(slot.key);
      while (index.At(place).number) ++place;
      index.At(place) = slot;
    }
  }
};

inline void Erase(Queue& queue, const KeyKernel& given) {
  int64_t* const places = queue.Take<int64_t>(given.count);
  queue.Run(FindSlots{given, places});
  queue.Run(MarkErased{given, places});
  queue.Run(KeepFirstOfCluster{given, places});
  queue.Run(CloseGaps{given, places});
}

struct MoveSlots : Each {
  Index from, to;
  int32_t* fault;
  KSE_DEVICE void operator()(int64_t i) const {
    if (from.slots[i].number) to.AddAbsent(from.slots[i], fault);
  }
};

inline void Move(Queue& queue, const Index& from, const Index& to) {
  queue.Zero(to.slots, to.capacity * sizeof(Slot));
  queue.Run(MoveSlots{{int64_t(from.capacity)}, from, to, queue.fault()});
}

}  // namespace kse::cuda
