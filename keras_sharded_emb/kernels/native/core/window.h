// A part of a table's file in memory, so that a save can read the file in order.
#pragma once

#include <future>

#include "io.h"

namespace kse {

// A copy of consecutive bytes of a file, which a thread of its own reads. A window is so long that
// the Reader's queue would keep the steps' reads waiting behind it.
class Window {
 public:
  // Some bytes of the file.
  struct Range {
    int64_t offset, length;
  };

  // Starts to read ascending ranges, all within the `length` bytes from `start` on. The memory of
  // an earlier read is used again.
  void Start(std::shared_ptr<const ScratchFile> file, int64_t start, int64_t length,
             std::vector<Range> ranges) {
    Wait();
    data_.Grow(length);
    start_ = start;
    // If no thread can be started, Wait does the reading.
    const auto policy = std::launch::async | std::launch::deferred;
    reading_ = std::async(policy, [this, file, ranges = std::move(ranges)] {
      for (const Range& range : ranges) {
        char* const target = data_.data() + (range.offset - start_);
        if (const int error = file->Read(target, range.length, range.offset)) return error;
      }
      return 0;
    });
  }

  // Waits until all ranges have been read. Returns the errno of one that failed, or 0.
  int Wait() const { return reading_.valid() ? reading_.get() : 0; }

  int64_t start() const { return start_; }
  // Returns the copy of the file's bytes from `offset` on.
  const char* At(int64_t offset) const { return data_.data() + (offset - start_); }

 private:
  Mapping data_;
  int64_t start_ = 0;
  // Declared last, since its destructor waits for the thread that uses the other members.
  std::shared_future<int> reading_;
};

}  // namespace kse
