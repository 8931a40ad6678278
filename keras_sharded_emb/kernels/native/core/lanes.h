// Rows as vectors. Where a width is not a whole number of vectors, the last vector ends with the
// row and overlaps the one before it. That needs no masks, which only some processors have.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

// For the pieces of a loop over rows, which lose their registers if they are called.
#define KSE_INLINE __attribute__((always_inline)) inline

namespace kse {

#if defined(__AVX512F__)
constexpr int kMostLanes = 16;
#elif defined(__AVX__)
constexpr int kMostLanes = 8;
#else
constexpr int kMostLanes = 4;
#endif

// The length of the widest vector that fits in a row.
constexpr int LanesFor(int64_t width) {
  int lanes = kMostLanes;
  while (lanes > 1 && lanes > width) lanes /= 2;
  return lanes;
}

template <int kLanes>
struct Lanes {
  typedef float Vector __attribute__((vector_size(kLanes * 4)));
  typedef int32_t Bits __attribute__((vector_size(kLanes * 4)));
  // Not memcpy, which goes through the stack in narrower pieces and stalls the load after it.
  struct __attribute__((packed, may_alias)) Unaligned {
    Vector lanes;
  };

  static KSE_INLINE Vector Load(const float* at) {
    return reinterpret_cast<const Unaligned*>(at)->lanes;
  }
  static KSE_INLINE void Store(float* at, Vector lanes) {
    reinterpret_cast<Unaligned*>(at)->lanes = lanes;
  }
};

// Calls body with the first of the constants that `accept` takes, or else with 0.
template <int... kConstants, typename Accept, typename Body>
void WithFirst(Accept accept, Body&& body) {
  if (!((accept(kConstants) && (body(std::integral_constant<int, kConstants>()), true)) || ...)) {
    body(std::integral_constant<int, 0>());
  }
}

// Calls body with the width as a compile-time constant, or with 0 for an uncommon width.
template <typename Body>
void WithWidth(int64_t width, Body&& body) {
  WithFirst<1, 4, 8, 16, 32, 64, 128>([=](int known) { return width == known; }, body);
}

// Calls body with a compile-time bound on the width, or with 0 for rows too wide for registers.
// The widths under one bound share their code, so RowSum takes it in place of the exact width.
template <typename Body>
void WithWidthBound(int64_t width, Body&& body) {
  WithFirst<1, 3, 4, 7, 8, 15, 16, 32, 48, 64, 80, 96, 112, 128>(
      [=](int bound) { return width > 0 && width <= bound; }, body);
}

// Sums weighted rows, in the order given, into `target`. The sum stays in registers.
template <int kWidth>
class RowSum {
  static constexpr int kLanes = LanesFor(kWidth), kVectors = (kWidth + kLanes - 1) / kLanes;
  using L = Lanes<kLanes>;

 public:
  KSE_INLINE RowSum(float* target, int64_t width) : target_(target), last_(width - kLanes) {}
  KSE_INLINE void Add(const float* row, float weight) {
    for (int i = 0; i < kVectors; ++i) sum_[i] += L::Load(row + Column(i)) * weight;
  }
  KSE_INLINE void Resume() {
    for (int i = 0; i < kVectors; ++i) sum_[i] = L::Load(target_ + Column(i));
  }
  KSE_INLINE void Finish() {
    for (int i = 0; i < kVectors; ++i) L::Store(target_ + Column(i), sum_[i]);
  }

 private:
  KSE_INLINE int64_t Column(int vector) const {
    // A width is less than 16 below its bound, so most columns are known at compile time.
    if (vector == 0 || (vector + 1) * kLanes <= kWidth - 16) return vector * kLanes;
    return vector == kVectors - 1 ? last_ : std::min<int64_t>(vector * kLanes, last_);
  }

  float* target_;
  int64_t last_;
  typename L::Vector sum_[kVectors] = {};
};

inline void AddScaled(float* __restrict target, const float* __restrict row, float weight,
                      int64_t width) {
  for (int64_t i = 0; i < width; ++i) target[i] += row[i] * weight;
}

template <>
class RowSum<0> {
 public:
  RowSum(float* target, int64_t width) : target_(target), width_(width) {
    std::fill_n(target, width, 0.0f);
  }
  void Add(const float* row, float weight) { AddScaled(target_, row, weight, width_); }
  void Finish() {}

 private:
  float* target_;
  int64_t width_;
};

template <int kWidth>
KSE_INLINE void AddToRow(float* target, const float* row, float weight, int64_t width) {
  if constexpr (kWidth == 0) {
    AddScaled(target, row, weight, width);
  } else {
    RowSum<kWidth> sum(target, width);
    sum.Resume();
    sum.Add(row, weight);
    sum.Finish();
  }
}

}  // namespace kse
