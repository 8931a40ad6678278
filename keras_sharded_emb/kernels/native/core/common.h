// Types shared by the kernels. Nothing under core/ depends on TensorFlow.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "sums.h"

namespace kse {

// Runs task(0) to task(count - 1) on any threads, and returns when all are done.
using Parallel = std::function<void(int64_t count, const std::function<void(int64_t)>& task)>;

// An error that ends an op, with a message for the user. `lacks_space` means memory or disk.
struct Failure : std::runtime_error {
  Failure(const std::string& message, bool lacks_space)
      : std::runtime_error(message), lacks_space(lacks_space) {}
  bool lacks_space;
};

// Bags of ids or row addresses, end to end. A negative address stands for a row of zeros.
struct Bags {
  const int64_t* ids = nullptr;
  const int64_t* splits = nullptr;  // Null when every bag has one id.
  const float* weights = nullptr;   // Null when every weight is 1.
  int64_t id_count = 0;
  int64_t bag_count = 0;

  // Returns the position in `ids` at which a bag starts.
  int64_t Begin(int64_t bag) const { return splits ? splits[bag] : bag; }
  float Weight(int64_t position) const { return weights ? weights[position] : 1.0f; }

  // Returns whether the splits ascend from 0 to the number of ids.
  bool WellFormed() const {
    return !splits || (splits[0] == 0 && splits[bag_count] == id_count &&
                       std::is_sorted(splits, splits + bag_count + 1));
  }
};

// One column of a rank's rows of a table. The addresses are dealt in turn to its shards.
struct Rows {
  std::vector<float*> shards;  // They hold floats only if that is the format.
  int64_t width = 0;
  int64_t limit = 0;  // Every address below it exists.
  Format format = kFloat32;

  // Returns the start of the row at an address.
  template <typename Element = float>
  Element* At(int64_t address) const {
    const int64_t count = shards.size();
    if (count == 1) return reinterpret_cast<Element*>(shards[0]) + address * width;
    // Dividing 64 bits takes several times as long on many processors.
    const int64_t offset = address >> 32 ? address / count : uint32_t(address) / uint32_t(count);
    return reinterpret_cast<Element*>(shards[address - offset * count]) + offset * width;
  }

  // Returns whether there is a row at an address, which may be negative.
  bool Has(int64_t address) const {
    return static_cast<uint64_t>(address) < static_cast<uint64_t>(limit);
  }
};

// Finds rows as Rows::At does, for use in a loop. It stays in registers, while a Rows is read again
// after every write to memory.
template <typename Element = float>
class RowFinder {
 public:
  explicit RowFinder(const Rows& rows)
      : rows_(rows), only_(rows.shards.size() == 1 ? rows.At<Element>(0) : nullptr),
        width_(rows.width) {}
  KSE_INLINE Element* operator()(int64_t address) const {
    return __builtin_expect(only_ != nullptr, 1) ? only_ + address * width_
                                                 : rows_.At<Element>(address);
  }

 private:
  const Rows& rows_;
  Element* only_;
  int64_t width_;
};

// Gives the id of the row at each address. `RowIds` in kernels/interface.py has the fields.
struct RowIds {
  const int64_t* keys = nullptr;
  std::vector<int64_t> starts = {0};
  int64_t step = 1;

  int64_t Of(int64_t address) const {
    const int64_t key = keys ? keys[address] : address, count = starts.size();
    return count == 1 ? starts[0] + key * step : starts[key % count] + key / count * step;
  }
};

// Asks the processor to fetch a row's cache lines. `kBound` is at least the width, or 0 if unknown.
// The default locality names the second-level cache. Fetching from memory into the first is slower.
// Always inlined: a compiler deletes a call that has no effect but to prefetch.
template <int kBound = 0, int kLocality = 2, typename Element>
KSE_INLINE void PrefetchRow(const Element* row, int64_t width) {
  constexpr int64_t kLine = 64 / sizeof(Element);
  for (int64_t i = 0; i < (kBound ? kBound : width); i += kLine) {
    __builtin_prefetch(row + i, 0, kLocality);
  }
  // Unless the width divides a cache line or is divided by it, a row may end in one more line.
  if (kBound != 1 && width % kLine && width & (width - 1)) {
    __builtin_prefetch(row + width - 1, 0, kLocality);
  }
}

// Returns whether rows of this width, or bound on it, arrive sooner if each use prefetches one from
// far ahead. Longer rows arrive sooner in bursts.
constexpr bool IsShortRow(int64_t width) { return width > 0 && width <= 32; }

// Prefetches the rows at addresses[begin] to addresses[end - 1], skipping any that do not exist.
template <int kBound, typename Element = float>
KSE_INLINE void PrefetchRows(const Rows& rows, const int64_t* addresses, int64_t begin,
                             int64_t end) {
  const RowFinder<Element> row_at(rows);
  for (int64_t i = begin; i < end; ++i) {
    if (rows.Has(addresses[i])) PrefetchRow<kBound>(row_at(addresses[i]), rows.width);
  }
}

}  // namespace kse
