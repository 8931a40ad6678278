// A table whose rows and state are in a file, behind a cache.
//
// Its callers know rows by address, as for a table in memory. An op *loads* its addresses, works on
// the cache's columns at their places, and then lets the table settle. Nothing is held in between,
// so any op may follow any other.
#pragma once

#include "prefetches.h"
#include "shared/random.h"
#include "replacement.h"

namespace kse {

// What makes a row that was never written. Addresses are below `limit`.
struct RowOrigin {
  RowIds ids;
  Uniform initial;
  int64_t limit;
};

// The addresses that an op needs in the cache. Negative ones are skipped.
struct Load {
  struct Part {
    const int64_t* addresses;
    int64_t count;
    int64_t* places;
  };
  // A step that has begun to change weights must finish, so a full disk does not stop kUpdate.
  enum Purpose { kLookup, kUpdate, kChange, kOverwrite };

  Purpose purpose;
  std::vector<Part> parts;
  std::vector<std::pair<int64_t, int64_t*>> misses;  // An address, and where its place goes.
  Deliveries deliveries;
};

// The caller holds `mutex`.
class DiskTable {
 public:
  // For each row of the cache, besides its record. specs/disk.py has these too.
  static constexpr int64_t kBytesPerPlace = 17 + Replacement::kBytesPerPlace, kBufferShare = 8;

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

  // Sets the budget and the slots. A slot that the table already has keeps its values.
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
    const int64_t place_bytes = log.layout().Bytes() + kBytesPerPlace;
    Shrink(std::clamp<int64_t>((budget - buffers) / place_bytes, 1, UINT32_MAX));
  }

  // Finds the cached rows, and asks the disk for the others. False if an address is out of range.
  bool BeginLoad(Load* load, const RowOrigin& origin) {
    if (load->purpose == Load::kLookup) CheckWritesPatiently();
    where_.Reserve(origin.limit * sizeof(uint64_t));
    const uint64_t* const where = where_.As<uint64_t>();
    const uint64_t limit = origin.limit;
    for (const auto [addresses, count, places] : load->parts) {
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t address = addresses[i], ahead = addresses[std::min(i + 32, count - 1)];
        __builtin_prefetch(where + (ahead < limit ? ahead : 0));
        const uint64_t entry = address < limit ? where[address] : 0;
        places[i] = IsCached(entry) ? Number(entry) : -1;
        if (__builtin_expect(IsCached(entry), 1) || addresses[i] < 0) continue;
        if (address >= limit) return false;
        load->misses.push_back({address, places + i});
      }
    }
    const bool is_lookup = load->purpose == Load::kLookup;
    // Uses matter only if some row may have to leave.
    const bool is_tight = origin.limit > capacity_ && (is_lookup || !load->misses.empty());
    policy_.BeginRound();
    for (const auto& part : load->parts) {
      if (is_tight) policy_.Touch(part.places, part.count, is_lookup);
      ids += is_lookup ? part.count : 0;
    }
    if (load->purpose == Load::kOverwrite) return true;
    std::vector<int64_t> positions;
    for (const auto& miss : load->misses) {
      if (where[miss.first]) positions.push_back(Number(where[miss.first]));
    }
    missed_ids += is_lookup ? positions.size() : 0;
    load->deliveries = Deliveries::For(std::move(positions));
    if (is_lookup) {
      rows_read += load->deliveries.positions.size();
      rows_prefetched += prefetches_.Supply(&load->deliveries, log);
    }
    FetchTheRest(&load->deliveries);
    return true;
  }

  // If it throws, every row is still either in the cache or in the log.
  void FinishLoad(Load* load, const RowOrigin& origin) {
    for (const auto& fetch : load->deliveries.fetches) log.Await(*fetch);
    const bool may_fail =
        load->purpose == Load::kLookup ? !patience : load->purpose != Load::kUpdate;
    for (const auto [address, result] : load->misses) {
      const uint64_t entry = Where(address);
      if (!IsCached(entry)) {
        const int64_t place = TakePlace(may_fail);
        for (size_t i = 0; i < cache_.size() && load->purpose != Load::kOverwrite; ++i) {
          CopyColumn(address, load->deliveries, origin, i, Cell(i, place));
        }
        policy_.Admit(place, address);
        TenantOf(place) = {address, entry ? Number(entry) : -1};
        IsDirty(place) = false;
        Where(address) = Cached(place);
      }
      *result = Number(Where(address));
    }
  }

  // A column of the cache. It is good until the next load.
  Rows Column(size_t index) const {
    const int64_t width = index ? columns()[index].bytes / 4 : width_;
    return {{cache_[index].As<float>()}, width, used_, index ? kFloat32 : format_};
  }

  // Gives the places of loaded rows that are about to change. Threads may share it.
  void Change(const int64_t* addresses, int64_t count, int64_t* places) {
    for (int64_t i = 0; i < count; ++i) IsDirty(places[i] = Number(Where(addresses[i]))) = true;
  }

  // Returns to the budget, and reclaims space. A failure here is left for the next load to meet.
  void Settle() noexcept {
    try {
      Shrink(capacity_);
      Clean();
    } catch (const std::exception&) {
      cleaning_.clear();
    }
  }

  // Any addresses will do, also ones out of range.
  void Prefetch(const int64_t* addresses, int64_t count) {
    if (log.IsEmpty()) return;
    std::vector<int64_t> positions;
    ListPositions(addresses, count, &positions);
    prefetches_.Start(Deliveries::For(std::move(positions)), log);
  }

  // For reading past the cache, which needs no write and so works on a full disk. The mutex may be
  // released to wait for the result. It is then passed in again, for what has moved meanwhile.
  Deliveries FetchUncached(const int64_t* addresses, int64_t count, const Deliveries& earlier) {
    std::vector<int64_t> positions;
    ListPositions(addresses, count, &positions);
    Deliveries deliveries = Deliveries::For(std::move(positions));
    for (const auto& fetch : earlier.fetches) deliveries.TakeFrom(fetch, log);
    FetchTheRest(&deliveries);
    return deliveries;
  }

  // Reads one column of a row, wherever it is. `deliveries` has it if it is in the log.
  void CopyColumn(int64_t address, const Deliveries& deliveries, const RowOrigin& origin,
                  size_t index, char* target) const {
    const RecordLayout::Column& column = columns()[index];
    const uint64_t entry = Entry(address);
    if (IsCached(entry)) {
      std::memcpy(target, Cell(index, Number(entry)), column.bytes);
    } else if (entry) {
      const auto& positions = deliveries.positions;
      const auto at = std::lower_bound(positions.begin(), positions.end(), Number(entry));
      Record{deliveries.records[at - positions.begin()], log.LayoutAt(*at)}.CopyColumn(column,
                                                                                       target);
    } else if (index) {
      Record().CopyColumn(column, target);
    } else if (address < 0) {
      std::memset(target, 0, column.bytes);
    } else {
      origin.initial.Fill(origin.ids.Of(address), width_, format_, target);
    }
  }

  bool IsWritten(int64_t address) const {
    const uint64_t entry = Entry(address);
    if (!IsCached(entry)) return entry;
    return IsDirty(Number(entry)) || TenantOf(Number(entry)).position >= 0;
  }

  // Sets some columns, each given by its index and its values. The addresses are distinct.
  bool Write(const int64_t* addresses, int64_t count, const RowOrigin& origin,
             const std::vector<std::pair<size_t, const char*>>& values) {
    const int64_t step = std::clamp<int64_t>(capacity_ / 10, 64, 16384);
    std::vector<int64_t> places(step);
    for (int64_t first = 0; first < count; first += step) {
      const int64_t length = std::min(step, count - first);
      Load load{values.size() == cache_.size() ? Load::kOverwrite : Load::kChange,
                {{addresses + first, length, places.data()}}};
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
        if (places[i] < 0) continue;
        IsDirty(places[i]) = true;
        for (const auto [index, source] : values) {
          const int64_t bytes = columns()[index].bytes;
          std::memcpy(Cell(index, places[i]), source + (first + i) * bytes, bytes);
        }
      }
      if (failure) std::rethrow_exception(failure);
      Settle();
    }
    return true;
  }

  // Deletes rows, and moves each of `movers` to one of their addresses. All or none of it is done.
  bool Remove(const std::vector<int64_t>& removed, const std::vector<int64_t>& movers,
              const int64_t* holes, const RowOrigin& origin) {
    std::vector<int64_t> places(movers.size());
    Load load{Load::kUpdate, {{movers.data(), int64_t(movers.size()), places.data()}}};
    if (!BeginLoad(&load, origin)) return false;
    FinishLoad(&load, origin);
    for (const int64_t address : removed) {
      const uint64_t entry = std::exchange(Where(address), 0);
      if (entry && !IsCached(entry)) log.Release(Number(entry));
      if (!IsCached(entry)) continue;
      Disown(Number(entry));
      TenantOf(Number(entry)).address = -1;
      vacant_.push_back(Number(entry));
    }
    for (size_t i = 0; i < movers.size(); ++i) {
      // The log knows a record by its address, so it must be written again.
      Disown(places[i]);
      TenantOf(places[i]).address = holes[i];
      Where(holes[i]) = std::exchange(Where(movers[i]), 0);
    }
    Settle();
    return true;
  }

  // Every row is as if it was never written.
  void Clear() {
    prefetches_.Clear(), cleaning_.clear(), vacant_.clear(), log.Clear();
    where_ = Mapping();
    policy_ = Replacement();
    policy_.SetCapacity(capacity_);
    used_ = room_ = 0;
  }

 private:
  struct Tenant {
    int64_t address;   // -1 in a vacant place.
    int64_t position;  // Of its record, which is out of date if the row is dirty; or -1.
  };

  // An entry of `where_` is 0 for a row that is nowhere, and otherwise a place or a position.
  static bool IsCached(uint64_t entry) { return entry & 1; }
  static int64_t Number(uint64_t entry) { return entry >> 2; }
  static uint64_t Cached(int64_t place) { return place << 2 | 1; }
  static uint64_t Logged(int64_t position) { return position << 2 | 2; }

  uint64_t& Where(int64_t address) const { return where_.As<uint64_t>()[address]; }
  uint64_t Entry(uint64_t address) const {
    return address < where_.size() / sizeof(uint64_t) ? Where(address) : 0;
  }
  Tenant& TenantOf(int64_t place) const { return tenants_.As<Tenant>()[place]; }
  bool& IsDirty(int64_t place) const { return dirty_.As<bool>()[place]; }
  char* Cell(size_t index, int64_t place) const {
    return cache_[index].data() + place * columns()[index].bytes;
  }

  void ListPositions(const int64_t* addresses, int64_t count, std::vector<int64_t>* found) const {
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(where_.data() + 8 * uint64_t(addresses[std::min(i + 32, count - 1)]));
      const uint64_t entry = Entry(addresses[i]);
      if (entry && !IsCached(entry)) found->push_back(Number(entry));
    }
  }

  void CheckWritesPatiently() {
    try {
      log.CheckWrites();
      failed_lookups_ = 0;
    } catch (const Failure&) {
      if (++failed_lookups_ > patience) throw;
    }
  }

  void FetchTheRest(Deliveries* deliveries) {
    std::vector<int64_t> lacking = deliveries->Lacking();
    if (!lacking.empty()) deliveries->TakeFrom(log.StartFetch(std::move(lacking), true), log);
  }

  // A load that needs more places than there are gets them until the table settles.
  int64_t TakePlace(bool may_fail) {
    if (!vacant_.empty()) {
      const int64_t place = vacant_.back();
      vacant_.pop_back();
      return place;
    }
    if (used_ >= capacity_ && (may_fail || log.CanAppend())) {
      PrefetchVictims();
      const int64_t place = policy_.Choose(used_, [&](int64_t at) { return TenantOf(at).address; });
      if (place >= 0) return Evict(place), place;
    }
    if (used_ == room_) {
      const int64_t room = std::min(2 * used_ + 1024, used_ < capacity_ ? capacity_ : INT64_MAX);
      for (size_t i = 0; i < cache_.size(); ++i) cache_[i].Grow(room * columns()[i].bytes);
      tenants_.Grow(room * sizeof(Tenant)), dirty_.Grow(room), policy_.MakeRoom(room);
      room_ = room;
    }
    TenantOf(used_) = {-1, -1};
    return used_++;
  }

  void PrefetchVictims() const {
    if (const int64_t far = policy_.Upcoming(8); far >= 0) {
      __builtin_prefetch(&TenantOf(far)), __builtin_prefetch(&IsDirty(far));
    }
    if (const int64_t near = policy_.Upcoming(3); near >= 0) {
      __builtin_prefetch(&Where(std::max<int64_t>(TenantOf(near).address, 0)));
      for (size_t i = 0; i < cache_.size(); ++i) PrefetchRow(Cell(i, near), columns()[i].bytes);
    }
  }

  // The row's record is no longer wanted. A row that had one must be written when it leaves.
  void Disown(int64_t place) {
    if (TenantOf(place).position < 0) return;
    log.Release(std::exchange(TenantOf(place).position, -1));
    IsDirty(place) = true;
  }

  void Evict(int64_t place) {
    Tenant& tenant = TenantOf(place);
    if (tenant.address < 0) return;
    if (IsDirty(place)) {
      auto [position, target] = log.Append(tenant.address);
      for (size_t i = 0; i < cache_.size(); target += columns()[i++].bytes) {
        std::memcpy(target, Cell(i, place), columns()[i].bytes);
      }
      Disown(place);
      tenant.position = position;
    }
    Where(tenant.address) = tenant.position < 0 ? 0 : Logged(tenant.position);
    tenant = {-1, -1};
  }

  void Shrink(int64_t capacity) {
    capacity_ = capacity;
    policy_.SetCapacity(capacity);
    if (used_ <= capacity) return;
    const auto is_gone = [&](int64_t place) { return place >= capacity; };
    vacant_.erase(std::remove_if(vacant_.begin(), vacant_.end(), is_gone), vacant_.end());
    for (; used_ > capacity; --used_) Evict(used_ - 1);
    for (size_t i = 0; i < cache_.size(); ++i) cache_[i].GiveBack(used_ * columns()[i].bytes);
    tenants_.GiveBack(used_ * sizeof(Tenant));
  }

  // Moves the live records out of mostly dead segments. It waits only if it has fallen behind.
  void Clean() {
    const auto rescue = [&](int64_t address, int64_t position, const Record& record) {
      const uint64_t entry = Entry(address);
      if (IsCached(entry) && TenantOf(Number(entry)).position == position) Disown(Number(entry));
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
  Mapping where_, tenants_, dirty_;
  std::vector<Mapping> cache_;
  Replacement policy_;
  Prefetches prefetches_;
  std::deque<std::shared_ptr<Fetch>> cleaning_;
  std::vector<int64_t> vacant_;
  int64_t capacity_ = 0, used_ = 0, room_ = 0, failed_lookups_ = 0;
};

}  // namespace kse
