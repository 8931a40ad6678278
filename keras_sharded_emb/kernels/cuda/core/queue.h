// One call's work on the caller's stream, and its share of the caller's scratch memory.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "../../native/core/shared/bits.h"
#include "kse_cuda.h"
#ifdef __CUDACC__
#include "device.h"
#else
#include "host.h"
#endif

namespace kse::cuda {

constexpr int64_t kMostIds = INT32_MAX - 1;

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Returns the number of bits that the numbers up to `highest` take.
inline int BitsFor(uint64_t highest) { return 64 - __builtin_clzll(highest | 1); }

// Returns the first index from `low` to `high - 1` for which `is_before` is false, or else `high`.
// It must be true of all earlier ones, and false of all later ones.
template <typename IsBefore>
KSE_DEVICE uint32_t Bisect(uint32_t low, uint32_t high, IsBefore is_before) {
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The base of every kernel. `count` is the number of threads to launch.
struct KernelBase {
  // The blocks of threads that share a multiprocessor, which sets how many registers each may take.
  static constexpr int kBlocksAtOnce = 8;

  int64_t count;
  // Returns the number of threads with work to do. A kernel that learns on the device that it needs
  // fewer than `count` has its own version.
  KSE_DEVICE int64_t Threads() const { return count; }
};

// Copies words from its own arguments to the device. Those are copied at the launch, while a copy
// from ordinary memory may wait.
struct UploadWords : KernelBase {
  static constexpr int64_t kMost = 480;
  uint64_t* target;
  uint64_t words[kMost];
  KSE_DEVICE void operator()(int64_t i) const { target[i] = words[i]; }
};

// Queues one call's work, and hands out its scratch memory. A call runs twice: first with a queue
// that only measures the scratch, and then in earnest.
class Queue {
 public:
  Queue(const kse_context& context, bool is_measuring)
      : stream_(context.stream), scratch_(static_cast<char*>(context.scratch)),
        fault_(context.fault), is_measuring_(is_measuring) {}
  ~Queue() {
    if (!is_measuring_ && used_) Unpoison(scratch_, used_);
  }

  int64_t used() const { return used_; }
  bool is_measuring() const { return is_measuring_; }
  int32_t* fault() const { return fault_; }

  // Returns scratch memory for `count` elements, or null while measuring.
  template <typename Element>
  Element* Take(int64_t count) {
    const int64_t bytes = count * sizeof(Element), start = used_;
    used_ += (bytes / kAlignment + 1) * kAlignment;
    if (is_measuring_) return nullptr;
    Unpoison(scratch_ + start, used_ - start);
    Poison(scratch_ + start + bytes, used_ - start - bytes);
    return reinterpret_cast<Element*>(scratch_ + start);
  }

  // Returns a copy of `values` in scratch memory, or null while measuring.
  template <typename Element>
  Element* Upload(const std::vector<Element>& values) {
    static_assert(sizeof(Element) % 8 == 0);
    const int64_t count = values.size() * sizeof(Element) / 8;
    uint64_t* const target = Take<uint64_t>(count);
    for (int64_t done = 0; done < count && !is_measuring_; done += UploadWords::kMost) {
      UploadWords upload{{Least(count - done, UploadWords::kMost)}, target + done, {}};
      memcpy(upload.words, reinterpret_cast<const char*>(values.data()) + 8 * done,
             8 * upload.count);
      Run(upload);
    }
    return reinterpret_cast<Element*>(target);
  }

  // Returns what Upload does, by one copy for any size. The copy may read `values` until the queue
  // has been waited for.
  template <typename Element>
  const Element* CopyFromHost(const std::vector<Element>& values) {
    static_assert(std::is_trivially_copyable_v<Element>);
    Element* const target = Take<Element>(values.size());
    Copy(target, values.data(), values.size() * sizeof(Element));
    return target;
  }

  // Launches one kernel.
  template <typename Kernel>
  void Run(const Kernel& kernel) {
    if (!is_measuring_) RunThreads<1>(stream_, &kernel, 1);
  }

  // Runs jobs that do not depend on each other, in as few launches as hold them.
  template <typename Kernel>
  void RunAll(const std::vector<Kernel>& jobs) {
    for (size_t done = 0; done < jobs.size() && !is_measuring_; done += kMostJobs) {
      RunThreads<kMostJobs>(stream_, &jobs[done], Least<size_t>(jobs.size() - done, kMostJobs));
    }
  }

  // Sorts by the low `bits` of the keys. Equal ones keep their order.
  template <typename Key>
  void Sort(const Key* keys, Key* sorted_keys, const int32_t* values, int32_t* sorted_values,
            int64_t count, int bits) {
    WithOwnScratch([&](void* scratch, size_t& bytes) {
      SortPairs(stream_, scratch, bytes, keys, sorted_keys, values, sorted_values, count, bits);
    });
  }

  // Returns for each flag how many before it are set. Callers add a last flag, whose number is the
  // total.
  int32_t* Number(const int32_t* flags, int64_t count) {
    int32_t* const numbers = Take<int32_t>(count);
    WithOwnScratch([&](void* scratch, size_t& bytes) {
      ExclusiveSum(stream_, scratch, bytes, flags, numbers, count);
    });
    return numbers;
  }

  void Zero(void* target, int64_t bytes) {
    if (!is_measuring_ && bytes) ZeroBytes(stream_, target, bytes);
  }

  void Copy(void* target, const void* source, int64_t bytes) {
    if (!is_measuring_ && bytes) CopyBytes(stream_, target, source, bytes);
  }

  // Copies, and waits until that and all earlier work is done.
  void CopyAndWait(void* target, const void* source, int64_t bytes) {
    Copy(target, source, bytes);
    if (!is_measuring_) WaitFor(stream_);
  }

 private:
  static constexpr int64_t kAlignment = 256;

  // Calls work(scratch, bytes) as CUB expects: first to ask for the size, and then with that
  // memory.
  template <typename Work>
  void WithOwnScratch(Work work) {
    size_t bytes = 0;
    work(nullptr, bytes);
    if (char* const scratch = Take<char>(bytes)) work(scratch, bytes);
  }

  void* stream_;
  char* scratch_;
  int32_t* fault_;
  bool is_measuring_;
  int64_t used_ = 0;
};

// Runs work(queue) to measure its scratch memory and then, if the context has enough, in earnest.
// It turns an exception into a status and a message.
template <typename Work>
kse_status Call(kse_context* context, Work work) {
  thread_local std::string message;
  try {
    Queue measuring(*context, true);
    work(measuring);
    if (measuring.used() > (context->scratch ? context->scratch_bytes : 0)) {
      context->scratch_bytes = measuring.used();
      return KSE_MORE_SCRATCH;
    }
    Require(uintptr_t(context->scratch) % 16 == 0, "The scratch memory is not aligned.");
    Queue queue(*context, false);
    work(queue);
    return KSE_OK;
  } catch (const std::exception& error) {
    context->error = (message = error.what()).c_str();
    return dynamic_cast<const std::invalid_argument*>(&error) ? KSE_INVALID : KSE_FAILED;
  }
}

}  // namespace kse::cuda
