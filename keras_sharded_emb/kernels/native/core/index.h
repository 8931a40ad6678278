// A dynamic table's map from any int64 key to an address, by linear probing.
//
// It grows a part at a time, so that no step moves all keys. Meanwhile a key whose first slot among
// the old ones lies below a boundary is in the new ones. Both are thus touched in order.
#pragma once

#include "mapping.h"

namespace kse {

// A hash table from keys to addresses, which grows a little at a time.
class Index {
 public:
  // Writes each key's address, or -1. Returns how many were not found.
  int64_t Find(const int64_t* keys, int64_t count, int64_t* addresses) const {
    if (!slots_.capacity) return std::fill_n(addresses, count, -1) - addresses;
    int64_t missing = 0;
    ForEach(keys, count, [&](int64_t i, const Slots& slots) __attribute__((always_inline)) {
      addresses[i] = slots.Probe(keys[i]).number - 1;
      missing += addresses[i] < 0;
    });
    return missing;
  }

  // Makes room for `added` keys besides the `held` ones. Call it before each Insert, since nothing
  // else allocates.
  void MakeRoom(int64_t held, int64_t added) {
    // At this pace the old slots are never more than four fifths full.
    Move(8 * added);
    if (larger_.capacity || Holds(slots_.capacity, held + added)) return;
    int64_t capacity = 16;
    while (!Holds(capacity, held + added)) capacity *= 2;
    larger_.memory.Grow(capacity * sizeof(Slot));
    larger_.capacity = capacity;
    Move(8 * added);
  }

  // Adds the keys whose address is negative, and gives each distinct one the next free address. It
  // lists them in `by_address`, and counts them in `held`.
  void Insert(const int64_t* keys, int64_t count, int64_t* addresses, int64_t* by_address,
              int64_t* held) {
    for (int64_t i = 0; i < count; ++i) {
      if (addresses[i] >= 0) continue;
      Slot& slot = SlotsOf(Mix(keys[i])).Probe(keys[i]);
      if (!slot.number) {
        by_address[*held] = keys[i];
        slot = {keys[i], ++*held};
      }
      addresses[i] = slot.number - 1;
    }
  }

  // Removes keys, all of which are present.
  void Erase(const int64_t* keys, int64_t count) {
    ForEach(keys, count, [&](int64_t i, const Slots& slots) { slots.Erase(keys[i]); });
  }

  // Gives new addresses to keys, all of which are present.
  void Redirect(const int64_t* keys, int64_t count, const int64_t* addresses) {
    ForEach(keys, count,
            [&](int64_t i, const Slots& slots) { slots.Probe(keys[i]).number = addresses[i] + 1; });
  }

  // A key, and the position of its cell among those that were asked for.
  struct KeyInCell {
    int64_t position, key;
  };

  // Returns the keys in some cells. A key's *cell* is its hash modulo `cell_count`, a power of two,
  // so the probes for a cell's keys start at a few known slots.
  std::vector<KeyInCell> KeysInCells(const int64_t* cells, int64_t count,
                                     int64_t cell_count) const {
    std::vector<KeyInCell> found;
    for (int64_t i = 0; i < count; ++i) {
      ForEachStart(cells[std::min(i + 16, count - 1)], cell_count,
                   [](const Slots& slots, int64_t start) __attribute__((always_inline)) {
                     __builtin_prefetch(&slots.At(start));
                   });
      ForEachStart(cells[i], cell_count, [&](const Slots& slots, int64_t start) {
        // A run of slots also has keys that start elsewhere, perhaps in the same cell.
        const uint64_t mask = std::max(cell_count, slots.capacity) - 1;
        for (int64_t position = start; slots.At(position).number; ++position) {
          const int64_t key = slots.At(position).key;
          if ((Mix(key) & mask) == uint64_t(start | cells[i])) found.push_back({i, key});
        }
      });
    }
    return found;
  }

 private:
  struct Slot {
    int64_t key;
    int64_t number;  // The address plus one, so that fresh, zeroed memory is an empty index.
  };

  // An array of slots. A key's probes start at its hash, and wrap around.
  struct Slots {
    Mapping memory;
    int64_t capacity = 0;  // A power of two.

    KSE_INLINE Slot& At(uint64_t position) const {
      return memory.As<Slot>()[position & (capacity - 1)];
    }

    // Returns the key's slot, or the empty one where it belongs.
    KSE_INLINE Slot& Probe(int64_t key) const {
      uint64_t position = Mix(key);
      while (At(position).number && At(position).key != key) ++position;
      return At(position);
    }

    // Removes a key that is present. Later keys close the gap, so that no tombstone slows the
    // probes.
    void Erase(int64_t key) const {
      uint64_t gap = &Probe(key) - &At(0);
      for (uint64_t next = gap + 1; At(next).number; ++next) {
        if (((next - Mix(At(next).key)) & (capacity - 1)) < next - gap) continue;
        At(gap) = At(next);
        gap = next;
      }
      At(gap) = {};
    }
  };

  // Returns whether `count` keys leave `capacity` slots under two thirds full.
  static bool Holds(int64_t capacity, int64_t count) { return count * 3 < capacity * 2; }

  // Returns the array that a key with this hash is in: the larger one, if it has been moved.
  KSE_INLINE const Slots& SlotsOf(uint64_t hash) const {
    return int64_t(hash & (slots_.capacity - 1)) < boundary_ ? larger_ : slots_;
  }

  // Calls visit(i, slots) with the array that each key belongs in, and prefetches later keys'
  // slots.
  template <typename Visit>
  KSE_INLINE void ForEach(const int64_t* keys, int64_t count, Visit&& visit) const {
    const auto run = [&](auto slots_of) __attribute__((always_inline)) {
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t ahead = Mix(keys[std::min(i + 16, count - 1)]);
        __builtin_prefetch(&slots_of(ahead).At(ahead));
        visit(i, slots_of(Mix(keys[i])));
      }
    };
    if (boundary_) return run([this](uint64_t hash) -> const Slots& { return SlotsOf(hash); });
    run([this](uint64_t) -> const Slots& { return slots_; });
  }

  // Calls visit(slots, start) for each slot at which the probes for a key of this cell may start.
  template <typename Visit>
  KSE_INLINE void ForEachStart(uint64_t cell, int64_t cell_count, Visit&& visit) const {
    for (const Slots* slots : {&slots_, &larger_}) {
      for (uint64_t start = cell & (slots->capacity - 1); start < uint64_t(slots->capacity);
           start += cell_count) {
        if (&SlotsOf(start) == slots) visit(*slots, start);
      }
    }
  }

  // Advances the boundary by `count` slots, and copies their keys to the larger array. The old
  // slots keep copies, which nothing looks for. At the end, the larger array replaces the old.
  void Move(int64_t count) {
    if (!larger_.capacity) return;
    const int64_t capacity = slots_.capacity, end = std::min(boundary_ + count, capacity);
    for (int64_t position = boundary_; capacity && (position < end || slots_.At(position).number);
         ++position) {
      const Slot slot = slots_.At(position);
      const int64_t first_slot = Mix(slot.key) & (capacity - 1);
      if (slot.number && first_slot >= boundary_ && first_slot < end)
        larger_.Probe(slot.key) = slot;
    }
    boundary_ = end;
    if (end < capacity) return;
    slots_ = std::exchange(larger_, {});
    boundary_ = 0;
  }

  Slots slots_, larger_;
  int64_t boundary_ = 0;
};

}  // namespace kse
