// A replicated table's gradient on its way through an allreduce. `Kernels.pack_replicas` in
// kernels/interface.py has the layout.
#pragma once

#include "merge.h"

namespace kse {

// Adds the bags' gradients, times `scale`, to the dense gradient `whole`, and flags the touched
// rows. Returns false if an address lies beyond the table.
template <int kBound>
bool PackBags(const Bags bags, const float* gradient, int64_t stride, float scale, uint64_t rows,
              int64_t width, float* __restrict whole, float* __restrict touched) {
  for (int64_t bag = 0; bag < bags.bag_count; ++bag, gradient += stride) {
    for (int64_t i = bags.Begin(bag), end = bags.Begin(bag + 1); i < end; ++i) {
      const uint64_t address = bags.ids[i];
      if (__builtin_expect(address >= rows, 0)) return false;
      AddToRow<kBound>(whole + address * width, gradient, bags.Weight(i) * scale, width);
      touched[address] = scale;
    }
  }
  return true;
}

// Writes one table's dense gradient and then its flags of touched rows: rows * (width + 1) values.
// Returns false if an address lies beyond the table.
inline bool PackReplica(const TableGradient& table, int64_t rows, float scale, float* flat) {
  // Summed on cache lines and then copied, since `flat` may start anywhere.
  const int64_t size = rows * (table.width + 1);
  float* const whole = AlignedFloats(PerThread<std::vector<float>>(), size);
  std::fill_n(whole, size, 0.0f);
  bool in_range = true;
  ForEachContribution(table, [&](const Bags bags, const float* gradient, int64_t stride) {
    WithWidthBound(table.width, [&](auto bound) {
      in_range &= PackBags<bound()>(bags, gradient, stride, scale, rows, table.width, whole,
                                    whole + rows * table.width);
    });
  });
  std::copy_n(whole, size, flat);
  return in_range;
}

// Writes each row's address, or -1 if no rank touched it.
inline void FindTouched(const float* flat, int64_t rows, int64_t width, int64_t* addresses) {
  const float* const touched = flat + rows * width;
  for (int64_t row = 0; row < rows; ++row) addresses[row] = touched[row] > 0 ? row : -1;
}

}  // namespace kse
