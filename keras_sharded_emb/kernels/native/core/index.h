// A dynamic table's map from any int64 key to an address, by linear probing.
//
// It grows a part at a time, so that no step moves all keys. Meanwhile a key whose place in the old
// slots lies below a boundary is in the new ones. Both are thus touched in order.
#pragma once

#include "mapping.h"

namespace kse {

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

  // Precedes each Insert. Nothing else allocates.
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

  // Gives the keys whose address is negative the next free ones, and lists them in `by_address`.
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

  // The keys of these two are present.
  void Erase(const int64_t* keys, int64_t count) {
    ForEach(keys, count, [&](int64_t i, const Slots& slots) { slots.Erase(keys[i]); });
  }
  void Redirect(const int64_t* keys, int64_t count, const int64_t* addresses) {
    ForEach(keys, count,
            [&](int64_t i, const Slots& slots) { slots.Probe(keys[i]).number = addresses[i] + 1; });
  }

 private:
  struct Slot {
    int64_t key;
    int64_t number;  // The address plus one, so that fresh, zeroed memory is an empty index.
  };

  struct Slots {
    Mapping memory;
    int64_t capacity = 0;  // A power of two.

    KSE_INLINE Slot& At(uint64_t place) const { return memory.As<Slot>()[place & (capacity - 1)]; }

    // The key's slot, or the empty one where it belongs.
    KSE_INLINE Slot& Probe(int64_t key) const {
      uint64_t place = Mix(key);
      while (At(place).number && At(place).key != key) ++place;
      return At(place);
    }

    // Later keys close the gap, so that no mark is left to slow the probes down.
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

  static bool Holds(int64_t capacity, int64_t count) { return count * 3 < capacity * 2; }

  KSE_INLINE const Slots& SlotsOf(uint64_t hash) const {
    return int64_t(hash & (slots_.capacity - 1)) < boundary_ ? larger_ : slots_;
  }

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

  // Advances the boundary. The old slots keep copies, which nothing looks for.
  void Move(int64_t places) {
    if (!larger_.capacity) return;
    const int64_t capacity = slots_.capacity, end = std::min(boundary_ + places, capacity);
    for (int64_t place = boundary_; capacity && (place < end || slots_.At(place).number); ++place) {
      const Slot slot = slots_.At(place);
      const int64_t home = Mix(slot.key) & (capacity - 1);
      if (slot.number && home >= boundary_ && home < end) larger_.Probe(slot.key) = slot;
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
