// Sums the gradients of repeated addresses. A row's terms are always added in the order of their
// occurrence, and the work is divided by the data alone, so thread counts never change the bits.
#pragma once

#include "common.h"
#include "sort.h"

namespace kse {

// One feature's part of a table's gradient: its bags, and the gradients of their sums.
struct Contribution {
  Bags bags;
  const float* gradient = nullptr;  // One row for each bag.
  int64_t gap = 0;                  // The floats between two rows, which are other features'.
};

// The gradient of one table, as the contributions of all features that use it.
struct TableGradient {
  std::vector<Contribution> contributions;
  int64_t width = 0;

  int64_t IdCount() const {
    int64_t count = 0;
    for (const Contribution& contribution : contributions) count += contribution.bags.id_count;
    return count;
  }
};

// With more ids than this in a step, a table's gradients are summed in runs. With fewer, the
// quicker ways of merging may be used, and all give the same bits.
constexpr int64_t kManyIds = 1 << 20;

// One thread's share of a merge: the addresses of one table that hash to `part`. Two tasks never
// share a row.
struct MergeTask {
  int64_t table, part, parts, id_count;

  // Returns whether an address is this task's. A negative one belongs to no task. The hash has
  // three bits, for at most eight parts.
  KSE_INLINE bool Has(int64_t address) const {
    return (address >= 0) & (int64_t(address * kGolden >> 61 & (parts - 1)) == part);
  }
};

// Returns the tasks that merge the tables' gradients, the longest first.
inline std::vector<MergeTask> PlanMerge(const std::vector<TableGradient>& tables) {
  // An id has a cost at any width, for its sorting and its cache misses.
  const auto cost = [&](int64_t table, int64_t ids) { return ids * (tables[table].width + 32); };
  const int64_t table_count = tables.size();
  int64_t total = 0;
  for (int64_t i = 0; i < table_count; ++i) total += cost(i, tables[i].IdCount());
  std::vector<MergeTask> tasks;
  // Of equal tables the last goes first, since the lookup may have left its rows in the cache.
  for (int64_t table = table_count - 1; table >= 0; --table) {
    const int64_t count = tables[table].IdCount();
    // Every part scans all of its table's ids, so only a table with much of the work is divided.
    const int64_t eighths = 8 * cost(table, count) / std::max<int64_t>(total, 1);
    int64_t parts = 1;
    while (parts * 2 <= std::min(count / 8192, eighths)) parts *= 2;
    for (int64_t part = 0; part < parts; ++part) tasks.push_back({table, part, parts, count});
  }
  // The longest first, so that the threads finish together.
  std::stable_sort(tasks.begin(), tasks.end(), [&](const MergeTask& a, const MergeTask& b) {
    return cost(a.table, a.id_count / a.parts) > cost(b.table, b.id_count / b.parts);
  });
  return tasks;
}

// One addend of a row's gradient: a bag's gradient, and the id's weight in that bag.
struct Term {
  const float* gradient;
  float weight;
};

// Calls visit(address, term) for each occurrence that belongs to the task, in order.
template <typename Visit>
KSE_INLINE void ForEachTerm(const TableGradient& table, const MergeTask task, Visit&& visit) {
  constexpr int kBlock = 512;
  int64_t addresses[kBlock];
  Term terms[kBlock];
  int kept = 0;
  const auto flush = [&]() __attribute__((always_inline)) {
    for (int i = 0; i < kept; ++i) visit(addresses[i], terms[i]);
    kept = 0;
  };
  const int64_t width = table.width;
  for (const Contribution& contribution : table.contributions) {
    const Bags bags = contribution.bags;
    const float* gradient = contribution.gradient;
    const int64_t stride = width + contribution.gap;
    for (int64_t bag = 0; bag < bags.bag_count; ++bag, gradient += stride) {
      for (int64_t i = bags.Begin(bag), end = bags.Begin(bag + 1); i < end; ++i) {
        const int64_t address = bags.ids[i];
        if (task.parts == 1) {
          if (address >= 0) visit(address, Term{gradient, bags.Weight(i)});
          continue;
        }
        // A branch here would be mispredicted for about every other id.
        addresses[kept] = address;
        terms[kept] = {gradient, bags.Weight(i)};
        kept += task.Has(address);
        if (kept == kBlock) flush();
      }
    }
  }
  flush();
}

// A task's terms, grouped by address. The addresses ascend.
class Groups {
 public:
  // Groups the task's terms by sorting them.
  void Build(const TableGradient& table, const MergeTask& task) {
    has_many_ = task.id_count > kManyIds;
    // 32-bit addresses halve the bytes to sort, and nearly every table has them.
    if (!BuildSorted<uint32_t>(table, task)) BuildSorted<uint64_t>(table, task);
  }

  // Groups without sorting, if the addresses are already distinct and ascending, as a replicated
  // table's are. Returns false otherwise.
  bool BuildInOrder(const TableGradient& table, const MergeTask& task) {
    if (table.contributions.size() != 1 || table.contributions[0].bags.splits) return false;
    const auto [bags, gradient, gap] = table.contributions[0];
    addresses.clear();
    terms_.clear();
    for (int64_t i = 0, previous = -1; i < bags.id_count; ++i) {
      const int64_t address = bags.ids[i];
      if (!task.Has(address)) continue;
      if (address <= previous) return false;
      addresses.push_back(previous = address);
      terms_.push_back({gradient + i * (table.width + gap), bags.Weight(i)});
    }
    GiveEachOneTerm();
    return true;
  }

  // Groups without sorting, for a few addresses, all below `limit`, with many terms each. It sums
  // them as they come, and leaves each group one term.
  template <int kBound>
  void BuildDense(const TableGradient& table, const MergeTask& task, int64_t limit) {
    const int64_t width = table.width;
    float* const sums = AlignedFloats(sums_, limit * width);
    std::fill_n(sums, limit * width, 0.0f);
    addresses.assign(limit, -1);
    int64_t* const touched = addresses.data();
    ForEachTerm(table, task, [=](int64_t address, Term term) __attribute__((always_inline)) {
      touched[address] = address;
      AddToRow<kBound>(sums + address * width, term.gradient, term.weight, width);
    });
    addresses.erase(std::remove(addresses.begin(), addresses.end(), -1), addresses.end());
    const int64_t count = addresses.size();
    terms_.resize(count);
    for (int64_t i = 0; i < count; ++i) terms_[i] = {sums + addresses[i] * width, 1.0f};
    GiveEachOneTerm();
  }

  // Writes the summed gradients of groups first to last - 1.
  template <int kBound>
  void Sum(int64_t first, int64_t last, int64_t width, float* output) const {
    const int32_t *const starts = starts_.data(), *const order = order_.data();
    const Term* const terms = terms_.data();
    const auto add = [=](RowSum<kBound>& sum, int64_t i) __attribute__((always_inline)) {
      if constexpr (IsShortRow(kBound)) {
        PrefetchRow<kBound>(terms[order[i + kShortTermsAhead]].gradient, width);
      } else {
        PrefetchRow<kBound, 3>(terms[order[i + kLongTermsAhead]].gradient, width);
      }
      const Term term = terms[order[i]];
      sum.Add(term.gradient, term.weight);
    };
    for (; has_many_ && first < last; ++first, output += width) {
      SumInRuns<kBound>(output, width, starts[first], starts[first + 1], add);
    }
    for (int64_t group = first; group < last; ++group, output += width) {
      RowSum<kBound> sum(output, width);
      for (int64_t i = starts[group], end = starts[group + 1]; i < end; ++i) add(sum, i);
      sum.Finish();
    }
  }

  std::vector<int64_t> addresses;

 private:
  static constexpr int64_t kShortTermsAhead = 64, kLongTermsAhead = 16;

  // One use of an address, as it is sorted.
  template <typename Address>
  struct Occurrence {
    Address address;
    int32_t term;  // An index into the terms.
  };

  // Lists the task's occurrences, sorts them by address, and groups them. Returns false if an
  // address is too long for the type `Address`.
  template <typename Address>
  bool BuildSorted(const TableGradient& table, const MergeTask task) {
    Occurrence<Address>* const seen =
        AtLeast(PerThread<std::vector<Occurrence<Address>>>(), 2 * task.id_count);
    Term* const terms = AtLeast(PerThread<std::vector<Term>>(), task.id_count + 1);
    const int64_t width = table.width;
    int64_t count = 0;
    int32_t term_count = 0;
    uint64_t used_bits = 0;
    for (const Contribution& contribution : table.contributions) {
      const Bags bags = contribution.bags;
      // A loop of its own, which becomes vector code.
      uint8_t* __restrict const kept = AtLeast(PerThread<std::vector<uint8_t>>(), bags.id_count);
      for (int64_t i = 0; i < bags.id_count; ++i) {
        kept[i] = task.Has(bags.ids[i]);
        used_bits |= std::max<int64_t>(bags.ids[i], 0);
      }
      const float* gradient = contribution.gradient;
      const int64_t stride = width + contribution.gap;
      for (int64_t bag = 0; bag < bags.bag_count; ++bag, gradient += stride) {
        const int64_t begin = bags.Begin(bag), end = bags.Begin(bag + 1), before = count;
        // Long gradients are cheap to fetch now, in order, and Sum will read them out of order.
        if (task.parts == 1 && !IsShortRow(width)) PrefetchRow(gradient, width);
        // Whether an id is kept is hard to predict, so it is written either way.
        if (bags.weights) {
          for (int64_t i = begin; i < end; ++i) {
            const int keep = kept[i];
            seen[count] = {Address(bags.ids[i]), term_count};
            terms[term_count] = {gradient, bags.weights[i]};
            count += keep;
            term_count += keep;
          }
        } else {
          // The ids of a bag share its term.
#pragma GCC unroll 4
          for (int64_t i = begin; i < end; ++i) {
            const int keep = kept[i];
            seen[count] = {Address(bags.ids[i]), term_count};
            count += keep;
          }
          terms[term_count] = {gradient, 1.0f};
          term_count += count != before;
        }
      }
    }
    if (used_bits != Address(used_bits)) return false;
    terms_.assign(terms, terms + term_count);
    Divide(SortByAddress(seen, seen + count, count, used_bits), count);
    return true;
  }

  // Cuts sorted occurrences into a group for each address.
  template <typename Address>
  void Divide(const Occurrence<Address>* sorted, int64_t count) {
    addresses.resize(count);
    int64_t* const distinct = addresses.data();
    int32_t *const starts = AtLeast(starts_, count + 1), *const order = MakeOrder(count);
    int64_t groups = 0, previous = -1;
    for (int64_t i = 0; i < count; ++i) {
      const auto [address, term] = sorted[i];
      // Whether an address repeats is hard to predict, so a group is begun either way.
      distinct[groups] = address;
      starts[groups] = i;
      order[i] = term;
      groups += int64_t(address) != previous;
      previous = address;
    }
    starts[groups] = count;
    addresses.resize(groups);
  }

  // Makes term i the only term of group i.
  void GiveEachOneTerm() {
    const int64_t count = addresses.size();
    int32_t *const starts = AtLeast(starts_, count + 1), *const order = MakeOrder(count);
    std::iota(starts, starts + count + 1, 0);
    std::iota(order, order + count, 0);
  }

  // Returns `order_` with room for `count` terms. It has zeros past that end, so that Sum can
  // prefetch without a check.
  int32_t* MakeOrder(int64_t count) {
    int32_t* const order = AtLeast(order_, count + kShortTermsAhead);
    std::fill_n(order + count, kShortTermsAhead, 0);
    return order;
  }

  std::vector<Term> terms_;
  std::vector<int32_t> order_;   // Indices of terms, group after group.
  std::vector<int32_t> starts_;  // Where each group begins in the order.
  std::vector<float> sums_;
  bool has_many_ = false;
};

// Calls visit(bags, gradient, stride) for the contributions. So many ids that adding them one by
// one would lose accuracy are merged first.
template <typename Visit>
void ForEachContribution(const TableGradient& table, Visit&& visit) {
  if (table.IdCount() <= kManyIds) {
    for (const Contribution& each : table.contributions) {
      visit(each.bags, each.gradient, table.width + each.gap);
    }
    return;
  }
  Groups groups;
  groups.Build(table, {0, 0, 1, table.IdCount()});
  const int64_t count = groups.addresses.size();
  std::vector<float> sums(count * table.width);
  groups.Sum<0>(0, count, table.width, sums.data());
  visit(Bags{groups.addresses.data(), nullptr, nullptr, count, count}, sums.data(), table.width);
}

}  // namespace kse
