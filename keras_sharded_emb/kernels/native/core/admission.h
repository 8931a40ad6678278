// Counting how often training sees a dynamic table's keys, and admitting those seen often enough.
#pragma once

#include "index.h"

namespace kse {

// The keys that wait for admission, and how often each has been seen.
struct Candidates {
  const Index& index;
  const int64_t* counts;
  int64_t counted;  // The length of `counts`. A key beyond it has not been seen.
};

// What a lookup means for the keys that have no row. `Admission` in kernels/keys.py has the fields.
struct Admission {
  std::vector<int64_t> due, due_positions, carried, unknown, changes;
};

// Decides which of a lookup's keys are due a row in the table with this index. It changes nothing.
inline Admission Admit(const Index& index, const Candidates& candidates, int64_t admit_after,
                       const int64_t* keys, int64_t count) {
  Admission admission;
  std::vector<int64_t> addresses(count), positions;
  const int64_t missing = index.Find(keys, count, addresses.data());
  // A hash table of each distinct unknown key's number, from 1.
  size_t capacity = 1;
  while (capacity < 2 * size_t(missing)) capacity *= 2;
  std::vector<uint32_t> numbers(capacity);
  for (int64_t i = 0; i < count; ++i) {
    if (addresses[i] >= 0) continue;
    size_t slot = Mix(keys[i]) & (capacity - 1);
    while (numbers[slot] && admission.unknown[numbers[slot] - 1] != keys[i]) {
      slot = (slot + 1) & (capacity - 1);
    }
    if (!numbers[slot]) {
      admission.unknown.push_back(keys[i]);
      admission.changes.push_back(0);
      positions.push_back(i);
      numbers[slot] = positions.size();
    }
    ++admission.changes[numbers[slot] - 1];
  }
  candidates.index.Find(admission.unknown.data(), positions.size(), addresses.data());
  for (size_t i = 0; i < positions.size(); ++i) {
    const bool was_seen = addresses[i] >= 0 && addresses[i] < candidates.counted;
    const int64_t earlier = was_seen ? candidates.counts[addresses[i]] : 0;
    if (earlier + admission.changes[i] < admit_after) continue;
    admission.due.push_back(admission.unknown[i]);
    admission.due_positions.push_back(positions[i]);
    admission.carried.push_back(earlier);
    admission.changes[i] = -earlier;
  }
  return admission;
}

// A bit for each of a table's first addresses, which is set when its row changes.
struct ChangedBits {
  uint8_t* bytes;
  int64_t length;

  void Set(int64_t address) const {
    if (address >> 3 < length) bytes[address >> 3] |= 1 << (address & 7);
  }
};

// A table's columns of how often each row was seen, and in which step last.
struct Counters {
  int64_t *counts, *last_steps;
  ChangedBits changed;

  // Adds changes[i], or 1 if `changes` is null, to the count at addresses[i], unless that is
  // negative. The row was last seen in `step`, or never if its count comes to 0.
  void Add(const int64_t* addresses, const int64_t* changes, int64_t count, int64_t step) const {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t ahead = std::max<int64_t>(addresses[std::min(i + 16, count - 1)], 0);
      __builtin_prefetch(counts + ahead, 1);
      __builtin_prefetch(last_steps + ahead, 1);
      const int64_t address = addresses[i];
      if (address < 0) continue;
      counts[address] += changes ? changes[i] : 1;
      last_steps[address] = counts[address] ? step : 0;
      changed.Set(address);
    }
  }
};

}  // namespace kse
