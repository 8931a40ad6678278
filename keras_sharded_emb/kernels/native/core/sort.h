// A stable radix sort by address.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace kse {

// Sorts entries by their `address`, none of which has a bit outside `used_bits`. The result is in
// `entries` or in `spare`, whichever is returned.
template <typename Entry>
const Entry* SortByAddress(Entry* entries, Entry* spare, int64_t count, uint64_t used_bits) {
  constexpr int kLongestDigit = 12;
  const auto length = [](uint64_t number) { return 64 - __builtin_clzll(number | 1); };
  // The digits are of equal length, and have no more values than there are entries to sort.
  const int bits = length(used_bits), longest = std::clamp(length(count) - 1, 4, kLongestDigit);
  const int passes = (bits + longest - 1) / longest, digit_bits = (bits + passes - 1) / passes;
  const uint32_t mask = (1 << digit_bits) - 1;
  uint32_t starts[(1 << kLongestDigit) + 1];
  for (int shift = 0; shift < bits; shift += digit_bits) {
    std::fill_n(starts, mask + 2, 0);
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) ++starts[(entries[i].address >> shift & mask) + 1];
    std::partial_sum(starts, starts + mask + 1, starts);
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      const Entry entry = entries[i];
      spare[starts[entry.address >> shift & mask]++] = entry;
    }
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace kse
