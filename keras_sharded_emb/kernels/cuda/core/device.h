// All that the kernels take from CUDA. host.h has the same names for a machine without it.
//
// A *kernel* here is a struct whose `operator()(thread)` does one thread's work. Threads share no
// memory and never wait for each other, so the host can run them in any order. A launch runs one or
// more *jobs*, each a kernel of the same type, such as one for each table.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <stdexcept>

#define KSE_DEVICE __device__ __forceinline__

namespace kse::cuda {

constexpr int kBlockThreads = 128;
// Enough to fill any card. Beyond that threads loop, which spares small jobs many idle blocks.
constexpr int64_t kMostBlocks = 16384;
constexpr int kMostJobs = 32;

// Throws if a call of CUDA has failed.
inline void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// The jobs of one launch, and the first block of threads that each has. Jobs travel as a launch's
// argument. That needs no copy beforehand, and threads read their fields from constant memory
// instead of holding them in registers.
template <typename Kernel, int kRoom>
struct Launch {
  uint32_t first_blocks[kRoom + 1];
  Kernel jobs[kRoom];
};

// Runs one thread of a launch. It finds its block's job by bisection, and does every `stride`-th
// item of that job.
template <typename Kernel, int kRoom>
__global__ void __launch_bounds__(kBlockThreads, Kernel::kBlocksAtOnce)
    RunKernel(const __grid_constant__ Launch<Kernel, kRoom> launch) {
  int job = 0;
  for (int step = kRoom / 2; step; step /= 2) {
    if (launch.first_blocks[job + step] <= blockIdx.x) job += step;
  }
  const Kernel& kernel = launch.jobs[job];
  const uint32_t block = blockIdx.x - launch.first_blocks[job];
  const uint32_t stride = (launch.first_blocks[job + 1] - launch.first_blocks[job]) * kBlockThreads;
  const int64_t threads = kernel.Threads();
  for (int64_t i = block * kBlockThreads + threadIdx.x; i < threads; i += stride) kernel(i);
}

// Runs up to `kRoom` jobs, which is a power of two, in one launch.
template <int kRoom, typename Kernel>
void RunThreads(void* stream, const Kernel* jobs, int count) {
  const int64_t most_blocks = kMostBlocks * 4 / (count + 3);
  Launch<Kernel, kRoom> launch{{}, {jobs[0]}};
  uint32_t blocks = 0;
  for (int i = 0; i < count; ++i) {
    launch.jobs[i] = jobs[i];
    launch.first_blocks[i] = blocks;
    blocks += std::min((jobs[i].count + kBlockThreads - 1) / kBlockThreads, most_blocks);
  }
  if (!blocks) return;
  std::fill(launch.first_blocks + count, launch.first_blocks + kRoom + 1, blocks);
  RunKernel<<<blocks, kBlockThreads, 0, cudaStream_t(stream)>>>(launch);
  Check(cudaGetLastError());
}

// Sorts values stably by the low `bits` of their keys. As in CUB, it only sets `bytes` if `scratch`
// is null.
template <typename Key>
void SortPairs(void* stream, void* scratch, size_t& bytes, const Key* keys, Key* sorted_keys,
               const int32_t* values, int32_t* sorted_values, int32_t count, int bits) {
  Check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values,
                                        count, 0, bits, cudaStream_t(stream)));
}

// Writes for each value the sum of those before it. It too only sets `bytes` if `scratch` is null.
inline void ExclusiveSum(void* stream, void* scratch, size_t& bytes, const int32_t* values,
                         int32_t* sums, int32_t count) {
  Check(cub::DeviceScan::ExclusiveSum(scratch, bytes, values, sums, count, cudaStream_t(stream)));
}

inline void ZeroBytes(void* stream, void* target, int64_t bytes) {
  Check(cudaMemsetAsync(target, 0, bytes, cudaStream_t(stream)));
}

inline void CopyBytes(void* stream, void* target, const void* source, int64_t bytes) {
  Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, cudaStream_t(stream)));
}

inline void WaitFor(void* stream) { Check(cudaStreamSynchronize(cudaStream_t(stream))); }

// These mark memory for AddressSanitizer in the host build, and do nothing on a GPU.
inline void Poison(void*, int64_t) {}
inline void Unpoison(void*, int64_t) {}

// Sets a flag to 1. Atomics are used only on integers, and no result depends on their order.
KSE_DEVICE void SetFlag(int32_t* flag) { atomicOr(flag, 1); }

// Adds one, and returns the number before. Threads of a warp that meet here share one atomic.
KSE_DEVICE int32_t FetchIncrement(int32_t* number) {
  const uint32_t peers = __match_any_sync(__activemask(), uintptr_t(number));
  const int earlier = __popc(peers & ((1u << threadIdx.x % 32) - 1));
  const int32_t first = earlier ? 0 : atomicAdd(number, __popc(peers));
  return __shfl_sync(peers, first, __ffs(peers) - 1) + earlier;
}

// Reads a number that other threads of the launch may write.
KSE_DEVICE int32_t Peek(const int32_t* at) { return *static_cast<const volatile int32_t*>(at); }

// Writes a value atomically if the number there is 0, and returns the number before.
KSE_DEVICE int32_t ReplaceZero(int32_t* at, int32_t value) { return atomicCAS(at, 0, value); }

// Writes a value atomically if it is higher than the number there.
KSE_DEVICE void KeepHighest(int32_t* at, int32_t value) { atomicMax(at, value); }

// Writes a value atomically, and returns the one before.
KSE_DEVICE int64_t Exchange(int64_t* at, int64_t value) {
  return atomicExch(reinterpret_cast<unsigned long long*>(at), value);
}

// Writes a value atomically if the number there is 0. Returns whether it was.
KSE_DEVICE bool Claim(int64_t* zero, int64_t value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(zero), 0, value) == 0;
}

}  // namespace kse::cuda
