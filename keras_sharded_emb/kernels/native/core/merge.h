// Sums the gradients of repeated addresses. A row's terms are always added in the order of their
// occurrence, and the work is divided by the data alone, so thread counts never change the bits.
#pragma once

#include "common.h"

namespace kse {

struct Contribution {
  Bags bags;
  const float* gradient = nullptr;  // One row for each bag.
};

struct TableGradient {
  std::vector<Contribution> contributions;
  int64_t width = 0;

  int64_t IdCount() const {
    int64_t count = 0;
    for (const Contribution& contribution : contributions) count += contribution.bags.id_count;
    return count;
  }
};

// The addresses of one table that hash to `part`. Two tasks never share a row.
struct MergeTask {
  int64_t table, part, parts, id_count;
};

inline std::vector<MergeTask> PlanMerge(const std::vector<TableGradient>& tables) {
  int64_t total = 0;
  for (const TableGradient& table : tables) total += table.IdCount();
  std::vector<MergeTask> tasks;
  for (size_t table = 0; table < tables.size(); ++table) {
    const int64_t count = tables[table].IdCount();
    // Every part scans all of its table's ids, so only a table with much of the work is divided.
    const int64_t most = std::min(count / 8192, 8 * count / std::max<int64_t>(total, 1));
    int64_t parts = 1;
    while (parts * 2 <= most) parts *= 2;
    for (int64_t part = 0; part < parts; ++part) {
      tasks.push_back({static_cast<int64_t>(table), part, parts, count});
    }
  }
  return tasks;
}

struct Term {
  const float* gradient;
  float weight;
};

// Calls visit(address, term) for each occurrence that belongs to the task, in order.
template <typename Visit>
void ForEachTerm(const TableGradient& table, const MergeTask& task, Visit&& visit) {
  constexpr int kBlock = 512;
  int64_t addresses[kBlock];
  Term terms[kBlock];
  int kept = 0;
  const auto flush = [&] {
    for (int i = 0; i < kept; ++i) visit(addresses[i], terms[i]);
    kept = 0;
  };
  const uint64_t mask = task.parts - 1, part = task.part;
  for (const Contribution& contribution : table.contributions) {
    const Bags bags = contribution.bags;
    for (int64_t bag = 0; bag < bags.bag_count; ++bag) {
      const float* gradient = contribution.gradient + bag * table.width;
      for (int64_t i = bags.Begin(bag), end = bags.Begin(bag + 1); i < end; ++i) {
        const int64_t address = bags.ids[i];
        if (mask == 0) {
          if (address >= 0) visit(address, Term{gradient, bags.Weight(i)});
          continue;
        }
        // Filtered without a branch, which would be mispredicted. Rows that may share a cache
        // line go to one part.
        addresses[kept] = address;
        terms[kept] = {gradient, bags.Weight(i)};
        kept += (address >= 0) & (((uint64_t(address) >> 4) * kGolden >> 40 & mask) == part);
        if (kept == kBlock) flush();
      }
    }
  }
  flush();
}

// A task's terms, grouped by address.
class Groups {
 public:
  void Build(const TableGradient& table, const MergeTask& task) {
    // Kept between steps, since fresh memory costs a page fault for every 4 KB.
    thread_local std::vector<int64_t> seen_addresses;
    thread_local std::vector<Term> seen_terms;
    thread_local Numbering kept_numbering;
    if (static_cast<int64_t>(seen_terms.size()) < task.id_count) {
      seen_addresses.resize(task.id_count);
      seen_terms.resize(task.id_count);
    }
    int64_t* const seen = seen_addresses.data();
    Term* const unsorted = seen_terms.data();
    Numbering& numbering = kept_numbering;
    int64_t count = 0;
    ForEachTerm(table, task, [&](int64_t address, Term term) {
      seen[count] = address;
      unsorted[count++] = term;
    });
    numbering.Reset(count);
    starts_.assign(count + 2, 0);
    for (int64_t i = 0; i < count; ++i) {
      seen[i] = numbering.Number(seen[i]);
      ++starts_[seen[i] + 2];
    }
    addresses = numbering.values;
    for (size_t group = 2; group < addresses.size() + 2; ++group) {
      starts_[group] += starts_[group - 1];
    }
    terms_.resize(count);
    for (int64_t i = 0; i < count; ++i) terms_[starts_[seen[i] + 1]++] = unsorted[i];
  }

  // Writes the summed gradients of groups first to last - 1.
  template <int kWidth>
  void Sum(int64_t first, int64_t last, int64_t any_width, float* output) const {
    const int64_t width = kWidth ? kWidth : any_width;
    for (int64_t group = first; group < last; ++group, output += width) {
      RowSum<kWidth> sum(output, width);
      for (int32_t i = starts_[group], end = starts_[group + 1]; i < end; ++i) {
        sum.Add(terms_[i].gradient, terms_[i].weight);
      }
      sum.Finish();
    }
  }

  std::vector<int64_t> addresses;

 private:
  std::vector<int32_t> starts_;
  std::vector<Term> terms_;
};

}  // namespace kse
