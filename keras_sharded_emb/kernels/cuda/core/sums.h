// Sums over runs of terms, such as a bag's rows or a row's gradients, in a fixed order.
//
// One thread must not add up a run of a million terms. So the terms are cut into aligned blocks of
// 32, 32^2 and so on, and each block that lies within one run is summed beforehand, from the blocks
// of the level below. A run then takes at most 62 terms or blocks from each level.
//
// `Terms` has `count`, `columns`, `block_sums`, `InOneRun(first, last)`, and what AddTerms calls.
#pragma once

#include "rows.h"

namespace kse::cuda {

constexpr int kBlockBits = 5;
constexpr int64_t kBlockTerms = 1 << kBlockBits;

KSE_SHARED int64_t BlocksBelow(int64_t terms, int level) {
  int64_t blocks = 0;
  for (int lower = 1; lower < level; ++lower) blocks += terms >> kBlockBits * lower;
  return blocks;
}

KSE_SHARED int64_t AllBlocks(int64_t terms) { return BlocksBelow(terms, 32 / kBlockBits + 1); }

// A row or a gradient to add. A gap has neither.
struct alignas(16) Term {
  const void* values;
  float weight;
};

// Adds some terms in order. Each takes two dependent reads, so several go through them together.
template <typename Terms, int kSize>
KSE_DEVICE void AddTerms(const Terms& terms, int64_t begin, int64_t end, int32_t column,
                         Pack<kSize>& sum) {
  constexpr int kTogether = Terms::kTogether;
  for (; begin + kTogether <= end; begin += kTogether) {
    int64_t names[kTogether];
    Term found[kTogether];
    Pack<kSize> packs[kTogether];
    for (int i = 0; i < kTogether; ++i) names[i] = terms.NameAt(begin + i);
    for (int i = 0; i < kTogether; ++i) found[i] = terms.Find(names[i], begin + i);
    for (int i = 0; i < kTogether; ++i) packs[i] = terms.template Load<kSize>(found[i], column);
    for (int i = 0; i < kTogether; ++i) sum.Add(packs[i], found[i].weight);
  }
  for (; begin < end; ++begin) {
    const Term term = terms.Find(terms.NameAt(begin), begin);
    sum.Add(terms.template Load<kSize>(term, column), term.weight);
  }
}

template <typename Terms>
KSE_DEVICE float* BlockSum(const Terms& terms, int level, int64_t block) {
  return terms.block_sums + (BlocksBelow(terms.count, level) + block) * terms.columns.width;
}

// `Jobs` gives the Terms of each job.
template <typename Jobs>
struct SumBlocks {
  Jobs jobs;
  int level;

  KSE_DEVICE int64_t Threads(int job) const {
    const auto terms = jobs[job];
    return terms.columns.Threads(terms.count >> kBlockBits * level);
  }

  KSE_DEVICE void operator()(int job, int64_t thread) const {
    const auto terms = jobs[job];
    const int64_t block = terms.columns.RowOf(thread), size = int64_t{1} << kBlockBits * level;
    if (!terms.InOneRun(block * size, block * size + size - 1)) return;
    terms.columns.ForEachPack(thread, [&](auto sum, int32_t column) {
      const int64_t first = block * kBlockTerms;
      if (level == 1) {
        AddTerms(terms, first, first + kBlockTerms, column, sum);
      } else {
        const float* const parts = BlockSum(terms, level - 1, first);
        for (int i = 0; i < kBlockTerms; ++i) {
          sum.Add(sum.Load(parts + i * terms.columns.width, column), 1);
        }
      }
      sum.Store(BlockSum(terms, level, block), column);
    });
  }
};

// `sizes` has each job's number of terms and its columns.
template <typename Jobs>
void SumLongRuns(Queue& queue, const Jobs& jobs,
                 const std::vector<std::pair<int64_t, Columns>>& sizes) {
  for (int level = 1;; ++level) {
    int64_t most = 0;
    for (const auto& [count, columns] : sizes) {
      most = std::max(most, columns.Threads(count >> kBlockBits * level));
    }
    if (!most) return;
    queue.Run(SumBlocks<Jobs>{jobs, level}, sizes.size(), most);
  }
}

// Adds the terms from `begin` to `end - 1`, which are one whole run.
template <typename Terms, typename Sum>
KSE_DEVICE void AddRun(const Terms& terms, int64_t begin, int64_t end, int32_t column, Sum& sum) {
  const int64_t first_block = (begin + kBlockTerms - 1) & -kBlockTerms;
  const int64_t last_block = end & -kBlockTerms;
  int64_t at = begin;
  if (first_block < last_block) {
    AddTerms(terms, begin, first_block, column, sum);
    for (at = first_block; at < last_block;) {
      int level = 1;
      for (int64_t size = kBlockTerms << kBlockBits; !(at & (size - 1)) && at + size <= end;) {
        size <<= kBlockBits;
        ++level;
      }
      sum.Add(sum.Load(BlockSum(terms, level, at >> kBlockBits * level), column), 1);
      at += int64_t{1} << kBlockBits * level;
    }
  }
  AddTerms(terms, at, end, column, sum);
}

}  // namespace kse::cuda
