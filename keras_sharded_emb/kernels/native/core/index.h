// A dynamic table's map from any int64 key to an address, by linear probing.
#pragma once

#include "common.h"

namespace kse {

struct Index {
  struct Slot {
    int64_t key;
    int64_t number;  // The address plus one, so that fresh, zeroed memory is an empty index.
  };
  Slot* slots = nullptr;
  int64_t capacity = 0;  // A power of two.

  static int64_t CapacityFor(int64_t count) {
    int64_t capacity = 16;
    while (!Holds(capacity, count)) capacity *= 2;
    return capacity;
  }
  static bool Holds(int64_t capacity, int64_t count) { return count * 3 < capacity * 2; }

  // The key's slot, or the empty one where it belongs.
  Slot& Probe(int64_t key) const {
    int64_t slot = Mix(key) & (capacity - 1);
    while (slots[slot].number && slots[slot].key != key) slot = (slot + 1) & (capacity - 1);
    return slots[slot];
  }

  __attribute__((always_inline)) void Prefetch(int64_t key) const {
    __builtin_prefetch(&slots[Mix(key) & (capacity - 1)]);
  }

  // Writes each key's address, or -1. Returns how many were not found.
  int64_t Find(const int64_t* keys, int64_t count, int64_t* addresses) const {
    int64_t missing = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (i + 16 < count) Prefetch(keys[i + 16]);
      addresses[i] = Probe(keys[i]).number - 1;
      missing += addresses[i] < 0;
    }
    return missing;
  }

  // Fills an empty index from the keys, given in the order of their addresses.
  void Fill(const int64_t* keys, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      if (i + 16 < count) Prefetch(keys[i + 16]);
      Probe(keys[i]) = {keys[i], i + 1};
    }
  }
};

}  // namespace kse
