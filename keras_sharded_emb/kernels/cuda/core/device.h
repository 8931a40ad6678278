// All that the kernels take from CUDA. host.h has the same names for a machine without it.
//
// A *kernel* here is a struct whose `operator()(job, thread)` does one thread's work. Threads share
// no memory and never wait for each other, so the host can run them in any order.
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
constexpr int64_t kMostBlocks = 16384, kMostJobs = 65535;

inline void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// Asking for a number of blocks at once sets the registers. Left to itself, ptxas spills a few.
template <typename Kernel>
__global__ void __launch_bounds__(kBlockThreads, 5)
    RunKernel(const __grid_constant__ Kernel kernel, int first_job) {
  const int job = first_job + blockIdx.y;
  const int64_t threads = kernel.Threads(job), stride = int64_t{gridDim.x} * kBlockThreads;
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < threads; i += stride) {
    kernel(job, i);
  }
}

// `most_threads` is that of the largest job.
template <typename Kernel>
void RunThreads(void* stream, const Kernel& kernel, int64_t jobs, int64_t most_threads) {
  const int64_t most_blocks = std::max<int64_t>(kMostBlocks * 4 / (jobs + 3), 256);
  const int64_t blocks = std::min((most_threads - 1) / kBlockThreads + 1, most_blocks);
  for (int64_t first = 0; first < jobs; first += kMostJobs) {
    const dim3 grid(blocks, std::min(jobs - first, kMostJobs));
    RunKernel<<<grid, kBlockThreads, 0, cudaStream_t(stream)>>>(kernel, int(first));
    Check(cudaGetLastError());
  }
}

// As in CUB, these set `bytes` and do nothing if `scratch` is null. The sort is stable.
template <typename Key>
void SortPairs(void* stream, void* scratch, size_t& bytes, const Key* keys, Key* sorted_keys,
               const int32_t* values, int32_t* sorted_values, int32_t count, int bits) {
  Check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values,
                                        count, 0, bits, cudaStream_t(stream)));
}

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

// For a sanitizer, which the device has not.
inline void Forbid(void*, int64_t) {}
inline void Allow(void*, int64_t) {}

KSE_DEVICE void Prefetch(const void* at) { asm volatile("prefetch.L2 [%0];" ::"l"(at)); }

// Atomics are for integers whose final value no order can change.
KSE_DEVICE void Raise(int32_t* flag) { atomicOr(flag, 1); }

KSE_DEVICE int64_t Exchange(int64_t* at, int64_t value) {
  return atomicExch(reinterpret_cast<unsigned long long*>(at), value);
}

KSE_DEVICE bool Claim(int64_t* zero, int64_t value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(zero), 0, value) == 0;
}

}  // namespace kse::cuda
