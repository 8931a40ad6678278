// A table's records in a file. A *record* is a row with its optimizer state.
//
// Records are appended to a *segment* in memory, which is written whole once it is full, and ends
// with their addresses. A record never changes. A segment is used again once none of its own is
// live.
#pragma once

#include <map>
#include <string>

#include "window.h"

namespace kse {

// The columns of a record: the row, and then each slot. Each has an id that is never used again.
struct RecordLayout {
  struct Column {
    int64_t id, bytes;
    float fill;
  };
  std::vector<Column> columns;

  // Returns a record's length.
  int64_t Bytes() const { return OffsetOf(-1); }
  // Returns where the column with this id starts, or the record's length if there is none.
  int64_t OffsetOf(int64_t id) const {
    int64_t offset = 0;
    for (size_t i = 0; i < columns.size() && columns[i].id != id; ++i) offset += columns[i].bytes;
    return offset;
  }
};

// A record in memory, which may be from before the optimizer had the slots that it has now.
struct Record {
  const char* data = nullptr;
  const RecordLayout* layout = nullptr;

  // Copies a column to `target`. If the record lacks that column, it writes the column's fill.
  void CopyColumn(const RecordLayout::Column& column, char* target) const {
    const int64_t offset = data ? layout->OffsetOf(column.id) : 0;
    if (data && offset < layout->Bytes()) {
      std::memcpy(target, data + offset, column.bytes);
    } else {
      for (int64_t at = 0; at < column.bytes; at += 4) std::memcpy(target + at, &column.fill, 4);
    }
  }
};

// A read of some records, or of a whole segment, which gets them as they were when it began.
// `began` is the number of segments that had been opened by then.
struct Fetch : ScatteredRead {
  std::vector<int64_t> positions;  // Ascending.
  int64_t stride = 0, began = 0;

  int64_t Bytes() const { return positions.size() * stride; }
};

// A window on whole segments. It has each one's layout, or null if it lacks that segment or the
// segment has been used again since.
struct SegmentWindow : Window {
  std::vector<const RecordLayout*> layouts;
  bool is_ready = false;
};

// An append-only file of records. A record's *position* is its offset in the file.
class Log {
 public:
  // `owner` starts the message of a failure. `segment_bytes` is a power of two.
  Log(int descriptor, std::string owner, int64_t segment_bytes, Reader& reader)
      : file_(std::make_shared<ScratchFile>(descriptor)), owner_(std::move(owner)),
        segment_bytes_(segment_bytes), reader_(reader) {}

  int64_t segment_bytes() const { return segment_bytes_; }
  int64_t FileBytes() const { return segments_.size() * segment_bytes_; }
  bool IsEmpty() const { return !live_bytes_; }
  int64_t bytes_read = 0, bytes_written = 0;
  int64_t most_buffers = 2;

  const RecordLayout& layout() const { return layouts_.back(); }

  // Sets the layout of later records, which start a new segment.
  void SetLayout(RecordLayout layout) {
    Seal();
    layouts_.push_back(std::move(layout));
  }

  // Returns whether the next Append is sure to succeed. After a failed write it is false until a
  // lookup has tried that write again.
  bool CanAppend() {
    try {
      if (!has_failed_) MakeRoom();
    } catch (const Failure&) {
    }
    return !has_failed_;
  }

  // Adds a record for an address. Returns its position, and the bytes for the caller to fill. It
  // changes nothing if it throws.
  std::pair<int64_t, char*> Append(int64_t address) {
    const int64_t bytes = layout().Bytes();
    MakeRoom();
    Segment& segment = segments_[open_];
    char* const start = segment.buffer->data.data();
    const int64_t offset = segment.count * bytes;
    std::memcpy(start + segment_bytes_ - 8 * ++segment.count, &address, 8);
    segment.live_bytes += bytes + 8;
    live_bytes_ += bytes + 8;
    return {open_ * segment_bytes_ + offset, start + offset};
  }

  // Marks the record at a position as dead, and frees its segment if that was the last live one.
  void Release(int64_t position) {
    Segment& segment = segments_[position / segment_bytes_];
    segment.live_bytes -= segment.layout->Bytes() + 8;
    live_bytes_ -= segment.layout->Bytes() + 8;
    FreeIfDead(position / segment_bytes_);
  }

  const RecordLayout* LayoutAt(int64_t position) const { return SegmentAt(position).layout; }

  // Returns whether the segment at this position has not been reused since the fetch began.
  bool IsCurrent(const Fetch& fetch, int64_t position) const {
    return SegmentAt(position).opened <= fetch.began;
  }

  // Starts to read the records at ascending positions. Those still in a write buffer are copied at
  // once.
  std::shared_ptr<Fetch> StartFetch(std::vector<int64_t> positions, bool is_urgent) {
    int64_t stride = 0;
    for (const int64_t position : positions) stride = std::max(stride, LayoutAt(position)->Bytes());
    const auto fetch = NewFetch(std::move(positions), stride);
    char* target = fetch->data.get();
    for (const int64_t position : fetch->positions) {
      const Segment& segment = SegmentAt(position);
      const int64_t bytes = segment.layout->Bytes();
      if (segment.buffer) {
        std::memcpy(target, segment.buffer->data.data() + position % segment_bytes_, bytes);
      } else {
        fetch->extents.push_back({position, bytes, target});
      }
      target += stride;
    }
    bytes_read += reader_.Start(fetch, is_urgent);
    return fetch;
  }

  // Waits for a fetch, and throws a Failure if it could not be read.
  void Await(Fetch& fetch) const {
    if (const int error = fetch.Wait()) Fail("read", error);
  }

  // Recycles the buffers of writes that have ended, and waits until at most `most_pending` are
  // left. A write that has failed is tried once more, and then throws a Failure.
  void CheckWrites(size_t most_pending = SIZE_MAX) {
    while (!writing_.empty()) {
      const int64_t number = writing_.front();
      const auto buffer = segments_[number].buffer;
      if (writing_.size() <= most_pending && !buffer->IsDone()) return;
      if (buffer->Wait()) {
        StartWrite(buffer);
        const int error = buffer->Wait();
        if ((has_failed_ = error)) Fail("write", error);
      }
      writing_.pop_front();
      spare_.push_back(std::move(segments_[number].buffer));
      FreeIfDead(number);
    }
  }

  // Returns how many segments should be cleaned: those in use beyond one and a half times the live
  // records, and beyond the buffered ones.
  int64_t ExcessSegments() const {
    const int64_t used = segments_.size() - free_.size();
    return used - live_bytes_ * 3 / 2 / segment_bytes_ - writing_.size() - 2;
  }

  // Starts to read a mostly dead segment that is not among those `taken`, or returns null. There is
  // one if ExcessSegments exceeds their number.
  std::shared_ptr<Fetch> StartCleaning(const std::deque<std::shared_ptr<Fetch>>& taken) {
    int64_t best = -1, least = segment_bytes_ * 7 / 10;
    for (size_t seen = 0; seen < segments_.size() && (best < 0 || seen < 64); ++seen) {
      const Segment& segment = segments_[hand_ = (hand_ + 1) % segments_.size()];
      const int64_t start = hand_ * segment_bytes_;
      const auto has_it = [&](const auto& fetch) { return fetch->positions[0] == start; };
      if (segment.buffer || !segment.live_bytes || segment.live_bytes >= least) continue;
      if (std::none_of(taken.begin(), taken.end(), has_it)) {
        best = start;
        least = segment.live_bytes;
      }
    }
    if (best < 0) return nullptr;
    const auto fetch = NewFetch({best}, segment_bytes_);
    fetch->extents.push_back({best, segment_bytes_, fetch->data.get()});
    bytes_read += reader_.Start(fetch, /*is_urgent=*/false);
    return fetch;
  }

  // Calls visit(address, position, record) for the records that StartCleaning has fetched, while
  // any in their segment is live.
  template <typename Visit>
  void ForEachRecord(Fetch& fetch, Visit&& visit) {
    const int64_t start = fetch.positions[0];
    Await(fetch);
    const auto is_live = [&] { return IsCurrent(fetch, start) && SegmentAt(start).live_bytes; };
    for (int64_t i = 0; is_live() && i < SegmentAt(start).count; ++i) {
      const int64_t offset = i * LayoutAt(start)->Bytes();
      visit(AddressIn(fetch.data.get(), i), start + offset,
            Record{fetch.data.get() + offset, LayoutAt(start)});
    }
  }

  // Starts to read `count` segments, from number `first` on, into the window with this id. It
  // leaves out those that are dead, or not in the file yet.
  void StartWindow(int64_t id, int64_t first, int64_t count) {
    std::shared_ptr<SegmentWindow>& window = windows_[id];
    if (!window) window = std::make_shared<SegmentWindow>();
    window->is_ready = false;
    window->layouts.assign(count, nullptr);
    std::vector<Window::Range> ranges;
    for (int64_t i = 0; i < count && first + i < int64_t(segments_.size()); ++i) {
      const Segment& segment = segments_[first + i];
      if (segment.buffer || !segment.live_bytes) continue;
      const bool joins = i && window->layouts[i - 1] && ranges.back().length < kLongestRead;
      if (!joins) ranges.push_back({(first + i) * segment_bytes_, 0});
      ranges.back().length += segment_bytes_;
      window->layouts[i] = segment.layout;
      bytes_read += segment_bytes_;
    }
    window->Start(file_, first * segment_bytes_, count * segment_bytes_, std::move(ranges));
  }

  // Returns a window that was started. Its Wait needs no lock.
  std::shared_ptr<const Window> WindowOf(int64_t id) const { return windows_.at(id); }

  // Waits for a window, after which FindInWindows has its records. Returns the address and the
  // position of each, live or dead. Throws a Failure if it could not be read.
  std::vector<std::pair<int64_t, int64_t>> FinishWindow(int64_t id) {
    SegmentWindow& window = *windows_.at(id);
    if (const int error = window.Wait()) Fail("read", error);
    window.is_ready = true;
    std::vector<std::pair<int64_t, int64_t>> records;
    records.reserve(window.layouts.size() * (segment_bytes_ / (layout().Bytes() + 8)));
    for (size_t n = 0; n < window.layouts.size(); ++n) {
      if (!window.layouts[n]) continue;
      const int64_t start = window.start() + n * segment_bytes_;
      const int64_t bytes = window.layouts[n]->Bytes(), count = SegmentAt(start).count;
      for (int64_t i = 0; i < count; ++i) {
        records.push_back({AddressIn(window.At(start), i), start + i * bytes});
      }
    }
    return records;
  }

  // Frees a window, if there is one with this id.
  void DropWindow(int64_t id) { windows_.erase(id); }

  // Sets each of `records` to a window's copy of the live record at its position, if there is one.
  // A position may be negative.
  void FindInWindows(const std::vector<int64_t>& positions, std::vector<Record>* records) const {
    const int shift = __builtin_ctzll(segment_bytes_);
    for (const auto& [id, window] : windows_) {
      if (!window->is_ready) continue;
      for (size_t i = 0; i < positions.size(); ++i) {
        const uint64_t number = uint64_t(positions[i] - window->start()) >> shift;
        if (number >= window->layouts.size() || !window->layouts[number]) continue;
        (*records)[i] = {window->At(positions[i]), window->layouts[number]};
      }
    }
  }

  // Waits for the writes under way, and then empties the file.
  void Clear() {
    for (const int64_t number : writing_) segments_[number].buffer->Wait();
    for (const auto& [id, window] : windows_) window->layouts.clear();
    file_->Empty();
    segments_.clear();
    free_.clear();
    writing_.clear();
    spare_.clear();
    open_ = -1;
    live_bytes_ = 0;
    has_failed_ = false;
  }

 private:
  // Long enough to keep a disk busy, and short enough to let the steps' reads in between.
  static constexpr int64_t kLongestRead = 4 << 20;

  // A part of the file. `opened` counts the openings of segments up to its own latest.
  struct Segment {
    const RecordLayout* layout = nullptr;
    int64_t count = 0, live_bytes = 0, opened = 0;
    std::shared_ptr<RunWrite> buffer;  // Until the file has it.
  };

  const Segment& SegmentAt(int64_t position) const { return segments_[position / segment_bytes_]; }

  // Returns the address of record `index` in a copy of a segment.
  int64_t AddressIn(const char* segment, int64_t index) const {
    int64_t address;
    std::memcpy(&address, segment + segment_bytes_ - 8 * (index + 1), 8);
    return address;
  }

  // Returns a fetch with `stride` bytes of room for each position, which has not been started.
  std::shared_ptr<Fetch> NewFetch(std::vector<int64_t> positions, int64_t stride) const {
    const auto fetch = std::make_shared<Fetch>();
    fetch->file = file_;
    fetch->stride = stride;
    fetch->began = openings_;
    fetch->positions = std::move(positions);
    fetch->data.reset(new char[fetch->Bytes()]);
    return fetch;
  }

  // Makes sure that a segment is open, with room for one more record.
  void MakeRoom() {
    if (open_ >= 0 && (segments_[open_].count + 1) * (layout().Bytes() + 8) > segment_bytes_)
      Seal();
    if (open_ < 0) Open();
  }

  // Opens a free or new segment for appending. It waits if too many buffers are being written.
  void Open() {
    CheckWrites(most_buffers - 1);
    spare_.resize(std::min<size_t>(spare_.size(), most_buffers));
    if (spare_.empty()) {
      const auto buffer = std::make_shared<RunWrite>();
      buffer->file = file_;
      buffer->length = segment_bytes_;
      buffer->data.Grow(segment_bytes_);
      spare_.push_back(buffer);
    }
    if (free_.empty()) {
      segments_.emplace_back();
      free_.push_back(segments_.size() - 1);
    }
    open_ = free_.back();
    for (const auto& [id, window] : windows_) {
      const uint64_t number = open_ - window->start() / segment_bytes_;
      if (number < window->layouts.size()) window->layouts[number] = nullptr;
    }
    segments_[open_] = {&layout(), 0, 0, ++openings_, std::move(spare_.back())};
    free_.pop_back();
    spare_.pop_back();
  }

  // Closes the open segment, if there is one, and starts to write it.
  void Seal() {
    if (open_ < 0) return;
    segments_[open_].buffer->offset = open_ * segment_bytes_;
    StartWrite(segments_[open_].buffer);
    writing_.push_back(std::exchange(open_, -1));
    bytes_written += segment_bytes_;
  }

  // Lists a segment as free if it has no live record and has been written.
  void FreeIfDead(int64_t number) {
    if (!segments_[number].live_bytes && !segments_[number].buffer) free_.push_back(number);
  }

  // Throws a Failure that says what could not be done, why, and what the user can do.
  [[noreturn]] void Fail(const std::string& action, int error) const {
    const bool is_full = IsFull(error);
    throw Failure(owner_ + ", but could not " + action + " them there: " + std::strerror(error) +
                      (is_full ? ". Free some space, or give kse.Disk a folder on a larger disk."
                               : ". Give kse.Disk another disk, and restore the last checkpoint."),
                  is_full);
  }

  const std::shared_ptr<ScratchFile> file_;
  const std::string owner_;
  const int64_t segment_bytes_;
  Reader& reader_;
  std::deque<RecordLayout> layouts_;
  std::deque<Segment> segments_;
  std::deque<int64_t> writing_;
  std::vector<int64_t> free_;
  std::vector<std::shared_ptr<RunWrite>> spare_;
  std::map<int64_t, std::shared_ptr<SegmentWindow>> windows_;
  int64_t open_ = -1, live_bytes_ = 0, openings_ = 0;
  size_t hand_ = 0;
  bool has_failed_ = false;
};

}  // namespace kse
