// Initial values that depend on the seed and the row's id alone. See kernels/portable/random.py.
#pragma once

#include "common.h"

namespace kse {

struct Uniform {
  uint64_t seed;
  float offset, scale;

  void Fill(int64_t id, int64_t width, float* row) const {
    if (scale == 0) return static_cast<void>(std::fill_n(row, width, offset));
    const uint64_t state = Mix(static_cast<uint64_t>(id) ^ seed);
    for (int64_t i = 0; i < width; ++i) {
      const int32_t bits = static_cast<int32_t>(Mix(state + (i + 1) * kGolden) >> 41);
      row[i] = offset + scale * ((static_cast<float>(bits) + 0.5f) * 0x1p-23f);
    }
  }
};

}  // namespace kse
