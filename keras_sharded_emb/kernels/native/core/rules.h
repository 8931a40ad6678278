// What each optimizer does to one row and its state.
#pragma once

#include "common.h"

namespace kse {

// The numbers and the meaning of a to d match `native` in kernels/rules.py.
enum Rule { kSgd, kMomentum, kAdagrad, kRowWiseAdagrad, kRmsProp, kAdam, kFtrl, kRuleCount };
constexpr int kSlotCounts[kRuleCount] = {0, 1, 1, 1, 1, 2, 2};

struct Settings {
  float rate, decay, a, b, c, d;
};

// Sums in eight lanes on every processor, so that the bits do not depend on its vectors. They are
// written as vectors because GCC turns the same loop over floats into scalar code.
KSE_INLINE float SumOfSquares(const float* values, int64_t width) {
  constexpr int kLanes = LanesFor(8);
  using L = Lanes<kLanes>;
  typename L::Vector parts[8 / kLanes] = {};
  int64_t column = 0;
  for (; column + 8 <= width; column += 8) {
    for (int i = 0; i < 8 / kLanes; ++i) {
      const auto value = L::Load(values + column + i * kLanes);
      parts[i] += value * value;
    }
  }
  Lanes<4>::Vector halves[2];
  std::memcpy(halves, parts, sizeof(halves));
  const auto four = halves[0] + halves[1];
  float sum = (four[0] + four[1]) + (four[2] + four[3]);
#pragma GCC unroll 1
  for (; column < width; ++column) sum += values[column] * values[column];
  return sum;
}

// Compiles to one instruction.
template <typename Vector>
KSE_INLINE Vector Sqrt(Vector values) {
  Vector roots;
  for (size_t i = 0; i < sizeof(Vector) / 4; ++i) roots[i] = std::sqrt(values[i]);
  return roots;
}

template <Rule kRule, typename Vector>
KSE_INLINE void ApplyRule(const Settings& s, Vector g, Vector& row, Vector& first, Vector& second) {
  if (s.decay != 0) row -= row * s.decay;
  if constexpr (kRule == kSgd) {
    row -= g * s.rate;
  } else if constexpr (kRule == kMomentum) {
    first = first * s.a - g * s.rate;
    row += s.b != 0 ? first * s.a - g * s.rate : first;
  } else if constexpr (kRule == kAdagrad) {
    first += g * g;
    row -= s.rate * g / Sqrt(first + s.a);
  } else if constexpr (kRule == kRmsProp) {
    first = s.a * first + s.b * (g * g);
    row -= s.rate * g / Sqrt(first + s.c);
  } else if constexpr (kRule == kAdam) {
    first += (g - first) * s.a;
    second += (g * g - second) * s.b;
    row -= first * s.d / (Sqrt(second) + s.c);
  } else {
    static_assert(kRule == kFtrl);
    const Vector before = Sqrt(first), zero = {}, high = s.a - zero;
    first += g * g;
    const Vector after = Sqrt(first);
    second += (g + s.c * row) - (after - before) / s.rate * row;
    const Vector raised = second < -high ? -high : second;
    const Vector clipped = high < raised ? high : raised;
    const Vector quadratic = after / s.rate + s.b;
    row = quadratic == zero ? zero : (clipped - second) / quadratic;
  }
}

// Negative in each lane where a finite value has stopped being one, or an infinite one became NaN.
// Without their signs, the bits of floats ascend in just that order.
template <typename Bits, typename Vector>
KSE_INLINE Bits Spoilage(Vector before, Vector after) {
  const Bits largest_finite = Bits{} + 0x7F7FFFFF, old = Bits(before) & INT32_MAX;
  return (old > largest_finite ? old : largest_finite) - (Bits(after) & INT32_MAX);
}

// Applies a gradient to a row of at least kLanes columns, and to its slots. Returns their Spoilage.
template <int kLanes, Rule kRule, typename Element>
KSE_INLINE auto UpdateRow(const Settings& s, int64_t width, const float* gradient, Element* row,
                          Noise noise, float* first, float* second) {
  using L = Lanes<kLanes>;
  using Bits = typename L::Bits;
  Bits spoilage = {};
  struct Cells {
    typename L::Vector old_row, row, first, second;
  };
  const auto updated = [&](int64_t column) __attribute__((always_inline)) {
    const auto old_row = Conversions<kLanes>::Load(row + column);
    Cells cells{old_row, old_row, {}, {}};
    if (kSlotCounts[kRule] > 0) cells.first = L::Load(first + column);
    if (kSlotCounts[kRule] > 1) cells.second = L::Load(second + column);
    const Cells old = cells;
    ApplyRule<kRule>(s, L::Load(gradient + column), cells.row, cells.first, cells.second);
    if (kSlotCounts[kRule] > 0) spoilage |= Spoilage<Bits>(old.first, cells.first);
    if (kSlotCounts[kRule] > 1) spoilage |= Spoilage<Bits>(old.second, cells.second);
    return cells;
  };
  const auto store = [&](int64_t column, const Cells& cells) __attribute__((always_inline)) {
    const auto held = Conversions<kLanes>::Store(row + column, cells.row, noise, column);
    spoilage |= Spoilage<Bits>(cells.old_row, held);
    if (kSlotCounts[kRule] > 0) L::Store(first + column, cells.first);
    if (kSlotCounts[kRule] > 1) L::Store(second + column, cells.second);
  };
  // The last vector is read before the one that it may overlap is written.
  const int64_t last = width - kLanes;
  const Cells end = updated(last);
  for (int64_t column = 0; column < last; column += kLanes) store(column, updated(column));
  store(last, end);
  return spoilage;
}

}  // namespace kse
