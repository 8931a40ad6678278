// Random numbers that depend on the seed and a row's id. See kernels/portable/random.py.
#pragma once

#include "common.h"

namespace kse {

struct Uniform {
  uint64_t seed;
  float offset, scale;

  template <typename Element>
  void Fill(int64_t id, int64_t width, Element* row) const {
    if (scale == 0) {
      for (int64_t i = 0; i < width; ++i) StoreNearest(row + i, offset);
      return;
    }
    const uint64_t state = Mix(static_cast<uint64_t>(id) ^ seed);
    for (int64_t i = 0; i < width; ++i) {
      const int32_t bits = static_cast<int32_t>(Mix(state + (i + 1) * kGolden) >> 41);
      StoreNearest(row + i, offset + scale * ((static_cast<float>(bits) + 0.5f) * 0x1p-23f));
    }
  }

  void Fill(int64_t id, int64_t width, Format format, char* row) const {
    WithElement(format, [&](auto x) { Fill(id, width, reinterpret_cast<decltype(x)*>(row)); });
  }
};

// What a step draws to round a table's rows. See kernels/portable/rounding.py.
struct RoundingNoise {
  RoundingNoise(uint64_t seed = 0, uint64_t step = 0) : salt(Mix(seed + step * kGolden)) {}
  Noise Of(uint64_t id) const {
    const uint64_t bits = Mix(id * kGolden ^ salt);
    return {uint32_t(bits), uint32_t(bits >> 32)};
  }
  uint64_t salt;
};

}  // namespace kse
