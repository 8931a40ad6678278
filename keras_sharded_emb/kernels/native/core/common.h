// Types shared by the kernels. Nothing under core/ depends on TensorFlow.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <vector>

namespace kse {

// Runs task(0) to task(count - 1) on any threads, and returns when all are done.
using Parallel = std::function<void(int64_t count, const std::function<void(int64_t)>& task)>;

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15ULL;

// SplitMix64's finalizer, as in specs/partition.py.
inline uint64_t Mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Bags of row addresses. A negative address stands for a row of zeros.
struct Bags {
  const int64_t* ids = nullptr;
  const int64_t* splits = nullptr;  // Null when every bag has one id.
  const float* weights = nullptr;   // Null when every weight is 1.
  int64_t id_count = 0;
  int64_t bag_count = 0;

  int64_t Begin(int64_t bag) const { return splits ? splits[bag] : bag; }
  float Weight(int64_t position) const { return weights ? weights[position] : 1.0f; }

  bool WellFormed() const {
    return !splits || (splits[0] == 0 && splits[bag_count] == id_count &&
                       std::is_sorted(splits, splits + bag_count + 1));
  }
};

// A rank's rows of one table, dealt in turn to its shards.
struct Rows {
  std::vector<float*> shards;
  int64_t width = 0;
  int64_t limit = 0;  // Every address below it exists.

  float* At(int64_t address) const {
    const int64_t count = shards.size();
    if (count == 1) return shards[0] + address * width;
    return shards[address % count] + address / count * width;
  }

  bool Has(int64_t address) const {
    return static_cast<uint64_t>(address) < static_cast<uint64_t>(limit);
  }
};

// Calls body with the width as a compile-time constant, or with 0 for an uncommon width.
template <typename Body>
void WithWidth(int64_t width, Body&& body) {
  switch (width) {
    case 1: return body(std::integral_constant<int, 1>());
    case 4: return body(std::integral_constant<int, 4>());
    case 8: return body(std::integral_constant<int, 8>());
    case 16: return body(std::integral_constant<int, 16>());
    case 32: return body(std::integral_constant<int, 32>());
    case 64: return body(std::integral_constant<int, 64>());
    case 128: return body(std::integral_constant<int, 128>());
    default: return body(std::integral_constant<int, 0>());
  }
}

// The widest vector that divides a common width, so that a row's sum stays in registers.
template <int kWidth>
struct Lanes {
#if defined(__AVX512F__)
  static constexpr int kMost = 16;
#elif defined(__AVX__)
  static constexpr int kMost = 8;
#else
  static constexpr int kMost = 4;
#endif
  static constexpr int kCount = kWidth < kMost ? kWidth : kMost;
  typedef float Vector __attribute__((vector_size(kCount * 4)));
};

// Sums weighted rows, in the order given, into `target`.
template <int kWidth>
class RowSum {
  using Vector = typename Lanes<kWidth>::Vector;
  static constexpr int kLanes = Lanes<kWidth>::kCount;
  // Not memcpy, which goes through the stack in narrower pieces and stalls the load after it.
  struct __attribute__((packed, may_alias)) Unaligned {
    Vector lanes;
  };

 public:
  RowSum(float* target, int64_t) : target_(target) {}
  void Add(const float* row, float weight) {
    const auto* parts = reinterpret_cast<const Unaligned*>(row);
    for (int i = 0; i < kWidth / kLanes; ++i) sum_[i] += parts[i].lanes * weight;
  }
  void Resume() {
    const auto* parts = reinterpret_cast<const Unaligned*>(target_);
    for (int i = 0; i < kWidth / kLanes; ++i) sum_[i] = parts[i].lanes;
  }
  void Finish() {
    auto* parts = reinterpret_cast<Unaligned*>(target_);
    for (int i = 0; i < kWidth / kLanes; ++i) parts[i].lanes = sum_[i];
  }

 private:
  float* target_;
  Vector sum_[kWidth / kLanes] = {};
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
void AddToRow(float* target, const float* row, float weight, int64_t width) {
  if constexpr (kWidth == 0) {
    AddScaled(target, row, weight, width);
  } else {
    RowSum<kWidth> sum(target, width);
    sum.Resume();
    sum.Add(row, weight);
    sum.Finish();
  }
}

// Always inlined: a compiler deletes a call that has no effect but to prefetch.
__attribute__((always_inline)) inline void PrefetchRow(const float* row, int64_t width) {
  for (int64_t i = 0; i < width; i += 16) __builtin_prefetch(row + i, 0, 2);
  if (width > 16 && width % 16) __builtin_prefetch(row + width - 1, 0, 2);
}

// How many rows ahead to prefetch, so that about as many cache lines are in flight at any width.
inline int64_t PrefetchDistance(int64_t width) { return std::clamp<int64_t>(512 / width, 4, 32); }

// Numbers distinct values in the order of their first sight.
class Numbering {
 public:
  void Reset(int64_t most) {
    int bits = 4;
    while ((int64_t{1} << bits) < 2 * most + 2) ++bits;
    shift_ = 64 - bits;
    slots_.assign(size_t{1} << bits, -1);
    values.clear();
  }

  int32_t Number(int64_t value) {
    const size_t mask = slots_.size() - 1;
    for (size_t slot = static_cast<uint64_t>(value) * kGolden >> shift_;; slot = (slot + 1) & mask) {
      const int32_t number = slots_[slot];
      if (number < 0) {
        values.push_back(value);
        return slots_[slot] = static_cast<int32_t>(values.size() - 1);
      }
      if (values[number] == value) return number;
    }
  }

  std::vector<int64_t> values;

 private:
  std::vector<int32_t> slots_;
  int shift_ = 0;
};

}  // namespace kse
