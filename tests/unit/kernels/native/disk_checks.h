// A table on disk against one in a vector, through everything that can be done to it.
#pragma once

#include "disk.h"
#include "support.h"

class DiskTrial {
 public:
  static constexpr int64_t kRows = 3000, kWidth = 33, kSegment = 8192;

  explicit DiskTrial(kse::Reader& reader)
      : file_(std::tmpfile()),
        table_(fileno(file_), "A table", kWidth, kse::kFloat32, kSegment, reader) {
    Clear();
  }
  ~DiskTrial() { std::fclose(file_); }

  void Run() {
    for (int round = 0; round < 500; ++round) {
      if (round % 125 == 0) Arrange(round / 125);
      if (round == 300) Clear();
      const Ids next = Draw();
      table_.Prefetch(next.data(), next.size());
      const int action = generator() % 8;
      action == 0 ? Write() : action == 1 ? Remove() : Step(Draw());
      Step(next);
      if (round % 25 == 0) Compare();
    }
    CHECK(table_.rows_prefetched > 1000 && table_.log.bytes_written > 5 * table_.log.FileBytes());
    CHECK(rows_in_windows_ > 5000);
    CHECK(table_.log.FileBytes() < 1.5 * kRows * (kWidth + 3) * 4 + 12 * kSegment);
  }

 private:
  // Now and then more than the cache holds.
  static Ids Draw() {
    Ids addresses(generator() % (generator() % 50 ? 100 : 900));
    for (int64_t& address : addresses) address = generator() % (generator() % 2 ? 60 : kRows) - 1;
    return addresses;
  }
  static Ids Distinct() {
    Ids addresses = Draw();
    std::sort(addresses.begin(), addresses.end());
    addresses.erase(std::unique(addresses.begin(), addresses.end()), addresses.end());
    if (!addresses.empty() && addresses[0] < 0) addresses.erase(addresses.begin());
    return addresses;
  }

  void Reset(int64_t address) {
    origin_.initial.Fill(address, kWidth, &rows_[address * kWidth]);
    slot_[address] = fill_, written_[address] = false;
  }
  void Clear() {
    table_.Clear();
    for (int64_t address = 0; address < kRows; ++address) Reset(address);
  }
  // Every other time with a new slot.
  void Arrange(int number) {
    if (number % 2 == 0) std::fill(slot_.begin(), slot_.end(), fill_ = number + 1);
    table_.Arrange(number % 2 ? 30000 : 60000, {{1 + number / 2, 4, fill_}});
  }

  void Step(const Ids& addresses) {
    Ids cache_rows(addresses.size());
    kse::Load load{kse::Load::kLookup,
                   {{addresses.data(), int64_t(cache_rows.size()), cache_rows.data()}}};
    CHECK(table_.BeginLoad(&load, origin_));
    table_.FinishLoad(&load, origin_);
    for (size_t i = 0; i < cache_rows.size(); ++i) {
      const int64_t address = addresses[i];
      CHECK((cache_rows[i] < 0) == (address < 0));
      if (address < 0) continue;
      float* const row = table_.Column(0).At(cache_rows[i]);
      CHECK(std::equal(row, row + kWidth, &rows_[address * kWidth]));
      if (generator() % 3 == 0) continue;
      table_.Change(&address, 1, &cache_rows[i]);
      ++row[7], ++rows_[address * kWidth + 7], ++*table_.Column(1).At(cache_rows[i]),
          ++slot_[address];
      written_[address] = true;
    }
    table_.ShrinkAndClean();
  }

  void Write() {
    const Ids addresses = Distinct();
    const Floats values = RandomFloats(addresses.size() * kWidth);
    const char* const bytes = reinterpret_cast<const char*>(values.data());
    std::vector<std::pair<size_t, const char*>> columns = {{0, bytes}, {1, bytes}};
    columns.resize(1 + generator() % 2);
    CHECK(table_.Write(addresses.data(), addresses.size(), origin_, columns));
    for (size_t i = 0; i < addresses.size(); ++i) {
      std::copy_n(&values[i * kWidth], kWidth, &rows_[addresses[i] * kWidth]);
      if (columns.size() > 1) slot_[addresses[i]] = values[i];
      written_[addresses[i]] = true;
    }
  }

  void Remove() {
    Ids removed, movers;
    for (const int64_t address : Distinct()) {
      const bool moves = written_[address] && movers.size() < removed.size();
      (moves ? movers : removed).push_back(address);
    }
    CHECK(table_.Remove(removed, movers, removed.data(), origin_));
    for (const int64_t address : removed) Reset(address);
    for (size_t i = 0; i < movers.size(); ++i) {
      std::copy_n(&rows_[movers[i] * kWidth], kWidth, &rows_[removed[i] * kWidth]);
      slot_[removed[i]] = slot_[movers[i]], written_[removed[i]] = true;
      Reset(movers[i]);
    }
  }

  // As a background save reads: steps come between the asking and the copying.
  void Compare() {
    Ids all(kRows);
    std::iota(all.begin(), all.end(), 0);
    table_.log.StartWindow(7, generator() % 20, 40);
    for (int step = 0; step < 9; ++step) Step(Draw());
    const Ids listed = table_.ListWindow(7);
    CHECK(table_.FetchUncached(listed.data(), listed.size(), {}).fetched.positions.empty());
    rows_in_windows_ += listed.size();
    const kse::FetchedRecords early = table_.FetchUncached(all.data(), kRows, {}).fetched;
    for (int step = 0; step < 9; ++step) Step(Draw());
    const kse::UncachedRecords found = table_.FetchUncached(all.data(), kRows, early);
    Floats rows(rows_.size()), slot(kRows);
    const auto bytes = [](Floats& values) { return reinterpret_cast<char*>(values.data()); };
    table_.Read(all.data(), found, origin_, {{0, bytes(rows)}, {1, bytes(slot)}});
    for (const int64_t at : all) CHECK(table_.IsWritten(at) == written_[at]);
    CHECK(SameBits(rows, rows_) && SameBits(slot, slot_));
  }

  std::FILE* const file_;
  kse::DiskTable table_;
  const kse::RowOrigin origin_ = {{}, {5, -1, 2}, kRows};
  Floats rows_ = Floats(kRows * kWidth), slot_ = Floats(kRows);
  std::vector<bool> written_ = std::vector<bool>(kRows);
  float fill_ = 0;
  int64_t rows_in_windows_ = 0;
};

inline void CheckDisk() {
  static kse::Reader* const with_threads = new kse::Reader(/*may_use_aio=*/false);
  DiskTrial(kse::Reader::Shared()).Run();
  DiskTrial(*with_threads).Run();
}
