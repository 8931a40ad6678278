// Sums the gradients of repeated addresses. One stable sort groups the ids of all tables, so a
// row's terms keep the order of their occurrence.
#pragma once

#include "sums.h"

namespace kse::cuda {

// 32-bit keys are a third less to move in each pass of the sort, and most calls have them.
struct SortKeys {
  void* keys;
  int64_t is_wide;

  KSE_DEVICE uint64_t operator[](int64_t i) const {
    return is_wide ? static_cast<const uint64_t*>(keys)[i] : static_cast<const uint32_t*>(keys)[i];
  }
  KSE_DEVICE void Set(int64_t i, uint64_t key) const {
    if (is_wide) {
      static_cast<uint64_t*>(keys)[i] = key;
    } else {
      static_cast<uint32_t*>(keys)[i] = key;
    }
  }
};

// One table's ids in sorted order. Its sort keys are `base` plus an address, or plus `limit` for a
// gap. A row's *head* is the first position with its address.
struct Grouped {
  int64_t start, count;  // Its part of the call's ids.
  uint64_t base, limit;
  Columns columns;
  float* block_sums;
  SortKeys keys;
  const int32_t* order;  // For each sorted position, the id's place in the call.
  const Term* terms;     // By that place.

  KSE_DEVICE uint64_t AddressAt(int64_t position) const { return keys[start + position] - base; }

  KSE_DEVICE bool IsHead(int64_t position) const {
    const uint64_t address = AddressAt(position);
    return address != limit && (!position || AddressAt(position - 1) != address);
  }

  // Most rows have few terms, so it looks nearby first.
  KSE_DEVICE int64_t EndOf(int64_t head) const {
    const uint64_t address = AddressAt(head);
    const auto is_same = [&](int64_t position) { return AddressAt(position) == address; };
    int64_t reach = 1;
    while (head + reach < count && is_same(head + reach)) reach *= 2;
    return Bisect(head + reach / 2 + 1, Least(head + reach, count), is_same);
  }

  // The update needs the registers that more would take.
  static constexpr int kTogether = 2;

  KSE_DEVICE int64_t NameAt(int64_t position) const { return order[start + position]; }
  KSE_DEVICE Term Find(int64_t place, int64_t) const { return terms[place]; }

  template <int kSize>
  KSE_DEVICE Pack<kSize> Load(Term term, int32_t column) const {
    return Pack<kSize>::Load(term.values, column);
  }

  KSE_DEVICE bool InOneRun(int64_t first, int64_t last) const {
    return AddressAt(first) == AddressAt(last) && AddressAt(first) != limit;
  }
};

struct Contribution {
  Bags bags;
  const float* gradient;
  const int64_t* row_ids;
  int64_t start, width;
  uint64_t base, limit;
};

struct ListTerms {
  const Contribution* contributions;
  SortKeys keys;
  int32_t* places;
  Term* terms;
  int64_t* row_ids;
  int32_t* fault;

  KSE_DEVICE int64_t Threads(int job) const { return contributions[job].bags.id_count; }

  KSE_DEVICE void operator()(int job, int64_t i) const {
    const Contribution own = contributions[job];
    const int64_t address = own.bags.ids[i], place = own.start + i;
    keys.Set(place, own.base + (IsRow(address, own.limit, fault) ? address : own.limit));
    places[place] = place;
    terms[place] = {own.gradient + own.bags.BagOf(i) * own.width, own.bags.Weight(i)};
    if (own.row_ids) row_ids[place] = own.row_ids[i];
  }
};

// Calls the job's `Sink` with (table, head, column, summed pack) for each row.
template <typename Sink>
struct SumRows {
  const Grouped* tables;
  const Sink* sinks;

  KSE_DEVICE int64_t Threads(int job) const {
    return sinks[job].IsWanted() ? tables[job].columns.Threads(tables[job].count) : 0;
  }

  KSE_DEVICE void operator()(int job, int64_t thread) const {
    const Grouped& table = tables[job];
    const int64_t head = table.columns.RowOf(thread);
    if (!table.IsHead(head)) return;
    sinks[job].Expect(table.AddressAt(head), table.columns.FirstColumn(thread));
    const int64_t end = table.EndOf(head);
    table.columns.ForEachPack(thread, [&](auto sum, int32_t column) {
      AddRun(table, head, end, column, sum);
      sinks[job](table, head, column, sum);
    });
  }
};

// A call's gradients, grouped by table and address.
class Groups {
 public:
  // `is_aligned` is about the memory that the caller's sink reads and writes.
  struct Table {
    int64_t width, limit;
    bool is_aligned;
  };

  Groups(Queue& queue, const kse_gradient* gradients, int64_t count, std::vector<Table> shapes) {
    std::vector<Contribution> contributions;
    int64_t next = 0, most_ids = 0;
    uint64_t base = 0;
    bool has_row_ids = false;
    for (size_t number = 0; number < shapes.size(); ++number) {
      Table& shape = shapes[number];
      const uint64_t limit = shape.limit;
      Require(shape.limit >= 0 && limit < INT64_MAX - base, "The tables have 2^63 rows or more.");
      const int64_t start = id_count;
      for (; next < count && gradients[next].table == int64_t(number); ++next) {
        const kse_gradient& own = gradients[next];
        contributions.push_back(
            {Bags::Checked(own.bags), own.values, own.row_ids, id_count, shape.width, base, limit});
        shape.is_aligned &= IsAligned(own.values);
        has_row_ids |= own.row_ids != nullptr;
        id_count += own.bags.id_count;
        most_ids = std::max(most_ids, own.bags.id_count);
      }
      const Columns columns = Columns::Of(shape.width, shape.is_aligned);
      float* const block_sums = queue.Take<float>(AllBlocks(id_count - start) * shape.width);
      tables.push_back({start, id_count - start, base, limit, columns, block_sums, {}, {}, {}});
      base += limit + 1;
    }
    Require(next == count, "The gradients are not in the order of their tables.");
    Require(id_count <= kMostIds, "There are 2^31 ids or more. Use smaller batches.");
    row_ids = queue.Take<int64_t>(has_row_ids * id_count);
    const auto sort = base >> 32 ? &Groups::Sort<uint64_t> : &Groups::Sort<uint32_t>;
    (this->*sort)(queue, contributions, most_ids, BitsFor(base));
    uploaded = queue.Upload(tables);
    std::vector<std::pair<int64_t, Columns>> sizes;
    for (const Grouped& table : tables) sizes.emplace_back(table.count, table.columns);
    SumLongRuns(queue, uploaded, sizes);
  }

  // The threads of a launch that has one for each id of a table, or one for each of its lanes.
  int64_t MostThreads(bool by_lane) const {
    int64_t most = 0;
    for (const Grouped& x : tables) {
      most = std::max(most, by_lane ? x.columns.Threads(x.count) : x.count);
    }
    return most;
  }

  template <typename Sink>
  void SumInto(Queue& queue, const Sink* sinks) const {
    queue.Run(SumRows<Sink>{uploaded, sinks}, tables.size(), MostThreads(true));
  }

  std::vector<Grouped> tables;
  const Grouped* uploaded;
  int64_t id_count = 0;
  int64_t* row_ids;  // By an id's place in the call.

 private:
  template <typename Key>
  void Sort(Queue& queue, const std::vector<Contribution>& contributions, int64_t most, int bits) {
    Key *const keys = queue.Take<Key>(id_count), *const sorted = queue.Take<Key>(id_count);
    int32_t* const places = queue.Take<int32_t>(id_count);
    int32_t* const order = queue.Take<int32_t>(id_count);
    Term* const terms = queue.Take<Term>(id_count);
    const SortKeys unsorted{keys, sizeof(Key) == 8};
    queue.Run(
        ListTerms{queue.Upload(contributions), unsorted, places, terms, row_ids, queue.fault()},
        contributions.size(), most);
    queue.Sort(keys, sorted, places, order, id_count, bits);
    for (Grouped& table : tables) {
      table.keys = {sorted, unsorted.is_wide};
      table.order = order;
      table.terms = terms;
    }
  }
};

}  // namespace kse::cuda
