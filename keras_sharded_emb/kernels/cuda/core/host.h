// device.h for a machine without a GPU, so that tests can run the kernels under sanitizers.
#pragma once

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

#define KSE_DEVICE inline

namespace kse::cuda {

constexpr int kMostJobs = 32;

// Counts what a GPU would be asked for: each kernel, call of CUB, memset, copy and wait.
inline std::atomic<int64_t> launches{0};

// Runs every thread of the jobs in a loop. A GPU promises no order, so this one goes backwards.
// ThreadSanitizer gets real threads, of which neighbours never share one.
template <int kRoom, typename Kernel>
void RunThreads(void*, const Kernel* jobs, int count) {
  if (count > kRoom) throw std::logic_error("A launch has too many jobs.");
  if (std::any_of(jobs, jobs + count, [](const Kernel& job) { return job.count; })) ++launches;
  const auto work = [&](int64_t last, int64_t step) {
    for (int job = count - 1; job >= 0; --job) {
      if (!jobs[job].count) continue;
      const int64_t threads = jobs[job].Threads();
      if (threads > jobs[job].count) throw std::logic_error("A launch is smaller than its job.");
      for (int64_t i = threads - 1 - (last + job) % step; i >= 0; i -= step) jobs[job](i);
    }
  };
#ifdef __SANITIZE_THREAD__
  std::thread first(work, 0, 3), second(work, 1, 3);
  work(2, 3);
  first.join();
  second.join();
#else
  work(0, 1);
#endif
}

// Sorts values stably by the low `bits` of their keys. It only sets `bytes` if `scratch` is null.
template <typename Key>
void SortPairs(void*, void* scratch, size_t& bytes, const Key* keys, Key* sorted_keys,
               const int32_t* values, int32_t* sorted_values, int32_t count, int bits) {
  bytes = (count + 1) * sizeof(int32_t);
  if (!scratch) return;
  ++launches;
  int32_t* const order = static_cast<int32_t*>(scratch);
  const Key mask = Key(~Key{0}) >> (8 * sizeof(Key) - bits);
  std::iota(order, order + count, 0);
  std::stable_sort(order, order + count,
                   [&](int32_t a, int32_t b) { return (keys[a] & mask) < (keys[b] & mask); });
  for (int32_t i = 0; i < count; ++i) {
    sorted_keys[i] = keys[order[i]];
    sorted_values[i] = values[order[i]];
  }
}

// Writes for each value the sum of those before it. It only sets `bytes` if `scratch` is null.
inline void ExclusiveSum(void*, void* scratch, size_t& bytes, const int32_t* values, int32_t* sums,
                         int32_t count) {
  bytes = 1;
  if (!scratch) return;
  ++launches;
  std::exclusive_scan(values, values + count, sums, 0);
}

inline void ZeroBytes(void*, void* target, int64_t bytes) {
  ++launches;
  std::memset(target, 0, bytes);
}

inline void CopyBytes(void*, void* target, const void* source, int64_t bytes) {
  ++launches;
  std::memcpy(target, source, bytes);
}

inline void WaitFor(void*) { ++launches; }

// Makes AddressSanitizer report any access to these bytes.
inline void Poison(void* start, int64_t bytes) { ASAN_POISON_MEMORY_REGION(start, bytes); }

// Allows access to these bytes again, and fills them with junk, so that a kernel that relies on
// zeros fails.
inline void Unpoison(void* start, int64_t bytes) {
  ASAN_UNPOISON_MEMORY_REGION(start, bytes);
  std::memset(start, 0xCD, bytes);
}

inline void SetFlag(int32_t* flag) { __atomic_fetch_or(flag, 1, __ATOMIC_RELAXED); }

inline int32_t FetchIncrement(int32_t* number) {
  return __atomic_fetch_add(number, 1, __ATOMIC_RELAXED);
}

inline int32_t Peek(const int32_t* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }

// Writes a value atomically if the number there is 0, and returns the number before.
inline int32_t ReplaceZero(int32_t* at, int32_t value) {
  int32_t held = 0;
  __atomic_compare_exchange_n(at, &held, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return held;
}

// Writes a value atomically if it is higher than the number there.
inline void KeepHighest(int32_t* at, int32_t value) {
  int32_t held = Peek(at);
  while (held < value) {
    if (__atomic_compare_exchange_n(at, &held, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      return;
    }
  }
}

inline int64_t Exchange(int64_t* at, int64_t value) {
  return __atomic_exchange_n(at, value, __ATOMIC_RELAXED);
}

// Writes a value atomically if the number there is 0. Returns whether it was.
inline bool Claim(int64_t* zero, int64_t value) {
  int64_t expected = 0;
  return __atomic_compare_exchange_n(zero, &expected, value, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED);
}

}  // namespace kse::cuda
