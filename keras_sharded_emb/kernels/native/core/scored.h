// The scores by which rows are evicted, and selecting the lowest of a list. Comparisons of scores
// cannot be predicted, so the loops here have no branches.
#pragma once

#include "common.h"

namespace kse {

// The three scores of a row, which are compared in this order, and a position that goes with them.
struct Scored {
  int64_t first, second, key;
  int64_t position;

  KSE_INLINE bool operator<(const Scored& other) const {
    const bool by_second = (second < other.second) | ((second == other.second) & (key < other.key));
    return (first < other.first) | ((first == other.first) & by_second);
  }
};

// Returns the entry that has `place` others below it, and moves those before it. It is quickselect,
// as std::nth_element is, but several times as fast on these entries.
inline Scored SelectNth(std::vector<Scored>* entries, size_t place) {
  Scored *begin = entries->data(), *end = begin + entries->size(), *const nth = begin + place;
  // The library finishes, also if the pivots have been bad.
  for (int round = 0; round < 16 && end - begin > 64; ++round) {
    // The pivot is the entry of a sample that should be nearest to the wanted one.
    constexpr int64_t kSample = 15;
    const int64_t size = end - begin;
    for (int64_t i = 1; i < kSample; ++i) std::swap(begin[i], begin[i * size / kSample]);
    Scored* const chosen = begin + (nth - begin) * kSample / size;
    std::nth_element(begin, chosen, begin + kSample);
    std::swap(*chosen, end[-1]);
    const Scored pivot = end[-1];
    Scored* middle = begin;
    for (Scored* entry = begin; entry < end - 1; ++entry) {
      const bool is_below = *entry < pivot;
      std::swap(*entry, *middle);
      middle += is_below;
    }
    std::swap(*middle, end[-1]);
    if (middle == nth) return pivot;
    if (middle < nth) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  std::nth_element(begin, nth, end);
  return *nth;
}

// Removes the entries above `bound`, and keeps the order of the others.
inline void KeepUpTo(const Scored bound, std::vector<Scored>* entries) {
  Scored* kept = entries->data();
  for (const Scored& entry : *entries) {
    const bool is_above = bound < entry;
    *kept = entry;
    kept += !is_above;
  }
  entries->resize(kept - entries->data());
}

}  // namespace kse
