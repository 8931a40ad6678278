// A table whose rows and state are in a file, behind a cache.
//
// Its callers know rows by address, as for a table in memory. An op *loads* its addresses, which
// gives it a *cache row* for each: an index into the cache's columns. It works on those, and then
// calls ShrinkAndClean. Nothing is held in between, so any op may follow any other.
#pragma once

#include "prefetches.h"
#include "shared/random.h"
#include "replacement.h"

namespace kse {

// What gives a row that was never written its initial values. Addresses are below `limit`.
struct RowOrigin {
  RowIds ids;
  Uniform initial;
  int64_t limit;
};

// The addresses that an op needs in the cache, and the reads for them. Negative ones are skipped.
struct Load {
  // A list of addresses, and the array that gets their cache rows.
  struct Part {
    const int64_t* addresses;
    int64_t count;
    int64_t* cache_rows;
  };
  // A step that has begun to change weights must finish, so a full disk does not stop kUpdate.
  enum Purpose { kLookup, kUpdate, kChange, kOverwrite };

  Purpose purpose;
  std::vector<Part> parts;
  std::vector<std::pair<int64_t, int64_t*>> misses;  // An address, and where its cache row goes.
  FetchedRecords fetched;
};

// Where a read that leaves the cache as it is finds its rows' records: in a window, which is noted
// for each row, or else in `fetched`. It is valid until the table's mutex is released.
struct UncachedRecords {
  std::vector<Record> in_windows;
  FetchedRecords fetched;
};

// One rank's part of a table on disk: a cache of rows over a Log. Callers hold `mutex`.
class DiskTable {
 public:
  // The bytes of bookkeeping for each cache row, and the part of the budget (an eighth) that is for
  // buffers. format/specs/disk.py has these too.
  static constexpr int64_t kBytesPerCacheRow = 17 + ReplacementPolicy::kBytesPerCacheRow,
                           kBufferShare = 8;

  DiskTable(int descriptor, std::string owner, int64_t width, Format format, int64_t segment_bytes,
            Reader& reader = Reader::Shared())
      : log(descriptor, std::move(owner), segment_bytes, reader), width_(width), format_(format) {
    log.SetLayout({{{0, width * ValueBytes(format), 0}}});
    cache_.resize(1);
  }

  std::mutex mutex;
  Log log;
  // For how many lookups rows stay in memory after a write has failed, before one reports it.
  int64_t patience = 0;
  // The ids that lookups have had, those among them that missed, and the rows that were read for
  // them: all, and those that had been asked for ahead.
  int64_t ids = 0, missed_ids = 0, rows_read = 0, rows_prefetched = 0;

  int64_t capacity() const { return capacity_; }
  const std::vector<RecordLayout::Column>& columns() const { return log.layout().columns; }

  // Sets the budget of memory, in bytes, and the optimizer's slots. A slot that the table already
  // has keeps its values.
  void Arrange(int64_t budget, std::vector<RecordLayout::Column> slots) {
    slots.insert(slots.begin(), columns()[0]);
    const auto same = [](const auto& a, const auto& b) { return a.id == b.id; };
    if (!std::equal(slots.begin(), slots.end(), columns().begin(), columns().end(), same)) {
      Shrink(0);
      log.SetLayout({std::move(slots)});
      cache_ = std::vector<Mapping>(columns().size());
      room_ = 0;
    }
    const int64_t buffers = budget / kBufferShare;
    prefetches_.most_bytes = std::max(buffers / 2, log.segment_bytes());
    log.most_buffers = std::clamp<int64_t>(buffers / 4 / log.segment_bytes(), 2, 32);
    const int64_t cache_row_bytes = log.layout().Bytes() + kBytesPerCacheRow;
    Shrink(std::clamp<int64_t>((budget - buffers) / cache_row_bytes, 1, UINT32_MAX));
  }

  // Finds the cached rows of a load, and starts to read the others. Returns false if an address is
  // out of range.
  bool BeginLoad(Load* load, const RowOrigin& origin) {
    if (load->purpose == Load::kLookup) CheckWritesForLookup();
    where_.Reserve(origin.limit * sizeof(uint64_t));
    const uint64_t* const where = where_.As<uint64_t>();
    const uint64_t limit = origin.limit;
    for (const auto [addresses, count, cache_rows] : load->parts) {
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t address = addresses[i], ahead = addresses[std::min(i + 32, count - 1)];
        __builtin_prefetch(where + (ahead < limit ? ahead : 0));
        const uint64_t entry = address < limit ? where[address] : 0;
        cache_rows[i] = IsCached(entry) ? Number(entry) : -1;
        if (__builtin_expect(IsCached(entry), 1) || addresses[i] < 0) continue;
        if (address >= limit) return false;
        load->misses.push_back({address, cache_rows + i});
      }
    }
    const bool is_lookup = load->purpose == Load::kLookup;
    // Uses matter only if some row may have to leave.
    const bool is_tight = origin.limit > capacity_ && (is_lookup || !load->misses.empty());
    policy_.BeginRound();
    for (const auto& part : load->parts) {
      if (is_tight) policy_.Touch(part.cache_rows, part.count, is_lookup);
      ids += is_lookup ? part.count : 0;
    }
    if (load->purpose == Load::kOverwrite) return true;
    std::vector<int64_t> positions;
    for (const auto& miss : load->misses) {
      if (where[miss.first]) positions.push_back(Number(where[miss.first]));
    }
    missed_ids += is_lookup ? positions.size() : 0;
    load->fetched = FetchedRecords::For(std::move(positions));
    if (is_lookup) {
      rows_read += load->fetched.positions.size();
      rows_prefetched += prefetches_.Supply(&load->fetched, log);
    }
    FetchTheRest(&load->fetched);
    return true;
  }

  // Waits for the reads of BeginLoad, and puts the rows that were missing into the cache. If it
  // throws, every row is still either in the cache or in the log.
  void FinishLoad(Load* load, const RowOrigin& origin) {
    for (const auto& fetch : load->fetched.fetches) log.Await(*fetch);
    const bool may_fail =
        load->purpose == Load::kLookup ? !patience : load->purpose != Load::kUpdate;
    for (const auto [address, result] : load->misses) {
      const uint64_t entry = Where(address);
      if (!IsCached(entry)) {
        const int64_t cache_row = TakeCacheRow(may_fail);
        for (size_t i = 0; i < cache_.size() && load->purpose != Load::kOverwrite; ++i) {
          CopyColumn(address, load->fetched, origin, i, Cell(i, cache_row));
        }
        policy_.Admit(cache_row, address);
        CacheEntryOf(cache_row) = {address, entry ? Number(entry) : -1};
        IsDirty(cache_row) = false;
        Where(address) = Cached(cache_row);
      }
      *result = Number(Where(address));
    }
  }

  // Returns a column of the cache, whose addresses are cache rows. It is valid until the next load.
  Rows Column(size_t index) const {
    const int64_t width = index ? columns()[index].bytes / 4 : width_;
    return {{cache_[index].As<float>()}, width, used_, index ? kFloat32 : format_};
  }

  // Marks loaded rows as dirty, and writes their cache rows. Several threads may call it at once.
  void Change(const int64_t* addresses, int64_t count, int64_t* cache_rows) {
    for (int64_t i = 0; i < count; ++i) IsDirty(cache_rows[i] = Number(Where(addresses[i]))) = true;
  }

  // Evicts rows until the cache is within its budget, and reclaims space in the file. A failure
  // here is left for the next load to meet.
  void ShrinkAndClean() noexcept {
    try {
      Shrink(capacity_);
      Clean();
    } catch (const std::exception&) {
      cleaning_.clear();
    }
  }

  // Starts to read the rows that a coming lookup will miss. Addresses may be out of range.
  void Prefetch(const int64_t* addresses, int64_t count) {
    if (log.IsEmpty()) return;
    std::vector<int64_t> positions;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t position = UncachedPosition(addresses, i, count);
      if (position >= 0) positions.push_back(position);
    }
    prefetches_.Start(FetchedRecords::For(std::move(positions)), log);
  }

  // Waits for one of the log's windows, and returns the addresses of the uncached rows in it.
  std::vector<int64_t> ListWindow(int64_t id) {
    const auto records = log.FinishWindow(id);
    std::vector<int64_t> addresses;
    addresses.reserve(records.size());
    for (size_t i = 0; i < records.size(); ++i) {
      PrefetchEntry(records[std::min(i + 32, records.size() - 1)].first);
      const auto [address, position] = records[i];
      if (Entry(address) == Logged(position)) addresses.push_back(address);
    }
    return addresses;
  }

  // Starts to read those of the rows that are in the log and in no window, without caching them.
  // That needs no write, and so works on a full disk.
  //
  // The mutex may be released to wait for the fetches. The caller then passes them in again as
  // `earlier`, and only rows that have moved meanwhile are read anew.
  UncachedRecords FetchUncached(const int64_t* addresses, int64_t count,
                                const FetchedRecords& earlier) {
    std::vector<int64_t> positions(count), lacking;
    for (int64_t i = 0; i < count; ++i) positions[i] = UncachedPosition(addresses, i, count);
    std::vector<Record> in_windows(count);
    log.FindInWindows(positions, &in_windows);
    for (int64_t i = 0; i < count; ++i) {
      if (positions[i] >= 0 && !in_windows[i].data) lacking.push_back(positions[i]);
    }
    FetchedRecords fetched = FetchedRecords::For(std::move(lacking));
    for (const auto& fetch : earlier.fetches) fetched.TakeFrom(fetch, log);
    FetchTheRest(&fetched);
    return {std::move(in_windows), std::move(fetched)};
  }

  // Waits for the fetches of FetchUncached, and copies some columns of those rows. Each column is
  // given by its index and its target.
  void Read(const int64_t* addresses, const UncachedRecords& found, const RowOrigin& origin,
            const std::vector<std::pair<size_t, char*>>& targets) const {
    for (const auto& fetch : found.fetched.fetches) log.Await(*fetch);
    const int64_t count = found.in_windows.size();
    int64_t wanted_bytes = 0;
    for (const auto& [index, target] : targets) wanted_bytes += columns()[index].bytes;
    const int64_t ahead = std::clamp<int64_t>(kPrefetchedBytes / (wanted_bytes + 1), 2, 32);
    for (int64_t i = 0; i < count; ++i) {
      const char* const upcoming = found.in_windows[std::min(i + ahead, count - 1)].data;
      if (upcoming) PrefetchRow(upcoming, wanted_bytes);
      for (const auto& [index, target] : targets) {
        char* const cell = target + i * columns()[index].bytes;
        if (found.in_windows[i].data) {
          found.in_windows[i].CopyColumn(columns()[index], cell);
        } else {
          CopyColumn(addresses[i], found.fetched, origin, index, cell);
        }
      }
    }
  }

  // Returns whether a row was ever written, as opposed to having only its initial values.
  bool IsWritten(int64_t address) const {
    const uint64_t entry = Entry(address);
    if (!IsCached(entry)) return entry;
    return IsDirty(Number(entry)) || CacheEntryOf(Number(entry)).position >= 0;
  }

  // Sets some columns of the rows at distinct addresses. Each column is given by its index and its
  // values. Returns false if an address is out of range.
  bool Write(const int64_t* addresses, int64_t count, const RowOrigin& origin,
             const std::vector<std::pair<size_t, const char*>>& values) {
    const int64_t step = std::clamp<int64_t>(capacity_ / 10, 64, 16384);
    std::vector<int64_t> cache_rows(step);
    for (int64_t first = 0; first < count; first += step) {
      const int64_t length = std::min(step, count - first);
      Load load{values.size() == cache_.size() ? Load::kOverwrite : Load::kChange,
                {{addresses + first, length, cache_rows.data()}}};
      if (!BeginLoad(&load, origin)) return false;
      // Rows that are not read first hold nothing until they are written, so a failure must not
      // come between the two.
      std::exception_ptr failure;
      try {
        FinishLoad(&load, origin);
      } catch (...) {
        failure = std::current_exception();
      }
      for (int64_t i = 0; i < length; ++i) {
        if (cache_rows[i] < 0) continue;
        IsDirty(cache_rows[i]) = true;
        for (const auto [index, source] : values) {
          const int64_t bytes = columns()[index].bytes;
          std::memcpy(Cell(index, cache_rows[i]), source + (first + i) * bytes, bytes);
        }
      }
      if (failure) std::rethrow_exception(failure);
      ShrinkAndClean();
    }
    return true;
  }

  // Deletes the `removed` rows, and moves each of `movers` to its address in `holes`. All or none
  // of it is done. Returns false if a mover is out of range.
  bool Remove(const std::vector<int64_t>& removed, const std::vector<int64_t>& movers,
              const int64_t* holes, const RowOrigin& origin) {
    std::vector<int64_t> cache_rows(movers.size());
    Load load{Load::kUpdate, {{movers.data(), int64_t(movers.size()), cache_rows.data()}}};
    if (!BeginLoad(&load, origin)) return false;
    FinishLoad(&load, origin);
    for (const int64_t address : removed) {
      const uint64_t entry = std::exchange(Where(address), 0);
      if (entry && !IsCached(entry)) log.Release(Number(entry));
      if (!IsCached(entry)) continue;
      ReleaseRecord(Number(entry));
      CacheEntryOf(Number(entry)).address = -1;
      vacant_.push_back(Number(entry));
    }
    for (size_t i = 0; i < movers.size(); ++i) {
      // The log knows a record by its address, so it must be written again.
      ReleaseRecord(cache_rows[i]);
      CacheEntryOf(cache_rows[i]).address = holes[i];
      Where(holes[i]) = std::exchange(Where(movers[i]), 0);
    }
    ShrinkAndClean();
    return true;
  }

  // Empties the cache and the file, so that every row is as if it was never written.
  void Clear() {
    prefetches_.Clear();
    cleaning_.clear();
    vacant_.clear();
    log.Clear();
    where_ = Mapping();
    policy_ = ReplacementPolicy();
    policy_.SetCapacity(capacity_);
    used_ = room_ = 0;
  }

 private:
  // How far ahead Read prefetches the records of a window from memory.
  static constexpr int64_t kPrefetchedBytes = 4096;

  // What one cache row holds.
  struct CacheEntry {
    int64_t address;   // -1 in a vacant cache row.
    int64_t position;  // Of its record, which is out of date if the row is dirty; or -1.
  };

  // `where_` has an entry for each address. It is 0 for a row that was never written. Otherwise its
  // two low bits say whether its Number is a cache row or a position in the log.
  static bool IsCached(uint64_t entry) { return entry & 1; }
  static int64_t Number(uint64_t entry) { return entry >> 2; }
  static uint64_t Cached(int64_t cache_row) { return cache_row << 2 | 1; }
  static uint64_t Logged(int64_t position) { return position << 2 | 2; }

  uint64_t& Where(int64_t address) const { return where_.As<uint64_t>()[address]; }

  // Returns an address's entry in `where_`, or 0 beyond the end.
  uint64_t Entry(uint64_t address) const {
    return address < where_.size() / sizeof(uint64_t) ? Where(address) : 0;
  }
  CacheEntry& CacheEntryOf(int64_t cache_row) const {
    return cache_entries_.As<CacheEntry>()[cache_row];
  }
  bool& IsDirty(int64_t cache_row) const { return dirty_.As<bool>()[cache_row]; }

  // Returns the bytes of one column of a cache row.
  char* Cell(size_t index, int64_t cache_row) const {
    return cache_[index].data() + cache_row * columns()[index].bytes;
  }

  // Copies one column of a row to `target`: from the cache, from `fetched` if the row is in the
  // log, or else as initial values. A negative address gives zeros.
  void CopyColumn(int64_t address, const FetchedRecords& fetched, const RowOrigin& origin,
                  size_t index, char* target) const {
    const RecordLayout::Column& column = columns()[index];
    const uint64_t entry = Entry(address);
    if (IsCached(entry)) {
      std::memcpy(target, Cell(index, Number(entry)), column.bytes);
    } else if (entry) {
      const auto& positions = fetched.positions;
      const auto at = std::lower_bound(positions.begin(), positions.end(), Number(entry));
      Record{fetched.records[at - positions.begin()], log.LayoutAt(*at)}.CopyColumn(column, target);
    } else if (index) {
      Record().CopyColumn(column, target);
    } else if (address < 0) {
      std::memset(target, 0, column.bytes);
    } else {
      origin.initial.Fill(origin.ids.Of(address), width_, format_, target);
    }
  }

  // Prefetches, from memory, an address's entry in `where_`. The address may be out of range.
  KSE_INLINE void PrefetchEntry(uint64_t address) const {
    __builtin_prefetch(where_.data() + sizeof(uint64_t) * address);
  }

  // Returns the log position of the row at addresses[i], or -1 if it is cached or was never
  // written. It prefetches for a later `i`.
  int64_t UncachedPosition(const int64_t* addresses, int64_t i, int64_t count) const {
    PrefetchEntry(addresses[std::min(i + 32, count - 1)]);
    const uint64_t entry = Entry(addresses[i]);
    return entry && !IsCached(entry) ? Number(entry) : -1;
  }

  // Throws if a write has failed, but only once more than `patience` lookups in a row have met it.
  void CheckWritesForLookup() {
    try {
      log.CheckWrites();
      failed_lookups_ = 0;
    } catch (const Failure&) {
      if (++failed_lookups_ > patience) throw;
    }
  }

  // Starts an urgent read of the records that no fetch supplies yet.
  void FetchTheRest(FetchedRecords* fetched) {
    std::vector<int64_t> lacking = fetched->Lacking();
    if (!lacking.empty()) fetched->TakeFrom(log.StartFetch(std::move(lacking), true), log);
  }

  // Returns a free cache row: a vacant one, one whose row it evicts, or a new one. A load that
  // needs more than the capacity gets them until ShrinkAndClean. Unless `may_fail`, it grows the
  // cache rather than evict to a log that cannot be written.
  int64_t TakeCacheRow(bool may_fail) {
    if (!vacant_.empty()) {
      const int64_t cache_row = vacant_.back();
      vacant_.pop_back();
      return cache_row;
    }
    if (used_ >= capacity_ && (may_fail || log.CanAppend())) {
      PrefetchVictims();
      const int64_t cache_row =
          policy_.Choose(used_, [&](int64_t at) { return CacheEntryOf(at).address; });
      if (cache_row >= 0) {
        Evict(cache_row);
        return cache_row;
      }
    }
    if (used_ == room_) {
      const int64_t room = std::min(2 * used_ + 1024, used_ < capacity_ ? capacity_ : INT64_MAX);
      for (size_t i = 0; i < cache_.size(); ++i) cache_[i].Grow(room * columns()[i].bytes);
      cache_entries_.Grow(room * sizeof(CacheEntry));
      dirty_.Grow(room);
      policy_.MakeRoom(room);
      room_ = room;
    }
    CacheEntryOf(used_) = {-1, -1};
    return used_++;
  }

  // Prefetches, from memory, the rows that are likely to be evicted soon.
  void PrefetchVictims() const {
    if (const int64_t far = policy_.Upcoming(8); far >= 0) {
      __builtin_prefetch(&CacheEntryOf(far));
      __builtin_prefetch(&IsDirty(far));
    }
    if (const int64_t near = policy_.Upcoming(3); near >= 0) {
      __builtin_prefetch(&Where(std::max<int64_t>(CacheEntryOf(near).address, 0)));
      for (size_t i = 0; i < cache_.size(); ++i) PrefetchRow(Cell(i, near), columns()[i].bytes);
    }
  }

  // Frees a cached row's record in the log, if it has one. The row must then be written when it
  // leaves the cache.
  void ReleaseRecord(int64_t cache_row) {
    if (CacheEntryOf(cache_row).position < 0) return;
    log.Release(std::exchange(CacheEntryOf(cache_row).position, -1));
    IsDirty(cache_row) = true;
  }

  // Vacates a cache row, after appending its row to the log if that is dirty.
  void Evict(int64_t cache_row) {
    CacheEntry& cached = CacheEntryOf(cache_row);
    if (cached.address < 0) return;
    if (IsDirty(cache_row)) {
      auto [position, target] = log.Append(cached.address);
      for (size_t i = 0; i < cache_.size(); target += columns()[i++].bytes) {
        std::memcpy(target, Cell(i, cache_row), columns()[i].bytes);
      }
      ReleaseRecord(cache_row);
      cached.position = position;
    }
    Where(cached.address) = cached.position < 0 ? 0 : Logged(cached.position);
    cached = {-1, -1};
  }

  // Sets the capacity, evicts the cache rows beyond it, and frees their memory.
  void Shrink(int64_t capacity) {
    capacity_ = capacity;
    policy_.SetCapacity(capacity);
    if (used_ <= capacity) return;
    const auto is_gone = [&](int64_t cache_row) { return cache_row >= capacity; };
    vacant_.erase(std::remove_if(vacant_.begin(), vacant_.end(), is_gone), vacant_.end());
    for (; used_ > capacity; --used_) Evict(used_ - 1);
    for (size_t i = 0; i < cache_.size(); ++i) cache_[i].GiveBack(used_ * columns()[i].bytes);
    cache_entries_.GiveBack(used_ * sizeof(CacheEntry));
  }

  // Moves the live records out of mostly dead segments. It waits only if it has fallen behind.
  void Clean() {
    const auto rescue = [&](int64_t address, int64_t position, const Record& record) {
      const uint64_t entry = Entry(address);
      if (IsCached(entry) && CacheEntryOf(Number(entry)).position == position)
        ReleaseRecord(Number(entry));
      if (entry != Logged(position)) return;
      auto [moved, target] = log.Append(address);
      for (const auto& column : columns()) {
        record.CopyColumn(column, std::exchange(target, target + column.bytes));
      }
      Where(address) = Logged(moved);
      log.Release(position);
    };
    const auto is_behind = [&] { return log.ExcessSegments() > 2 * log.most_buffers; };
    do {
      for (; !cleaning_.empty() && (cleaning_[0]->IsDone() || is_behind()); cleaning_.pop_front()) {
        log.ForEachRecord(*cleaning_[0], rescue);
      }
      while (int64_t(cleaning_.size()) < std::min(log.ExcessSegments(), log.most_buffers)) {
        auto fetch = log.StartCleaning(cleaning_);
        if (!fetch) return;
        cleaning_.push_back(std::move(fetch));
      }
    } while (is_behind());
  }

  const int64_t width_;
  const Format format_;
  Mapping where_, cache_entries_, dirty_;
  std::vector<Mapping> cache_;
  ReplacementPolicy policy_;
  Prefetches prefetches_;
  std::deque<std::shared_ptr<Fetch>> cleaning_;
  std::vector<int64_t> vacant_;
  int64_t capacity_ = 0, used_ = 0, room_ = 0, failed_lookups_ = 0;
};

}  // namespace kse
