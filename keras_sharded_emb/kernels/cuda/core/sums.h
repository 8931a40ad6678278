// Sums over runs of terms, such as a bag's rows or a row's gradients, in a fixed order.
//
// One thread must not add up a run of a million terms. So the terms are cut into aligned blocks of
// 32, 32^2 and so on, and each block that lies within one run is summed beforehand, from the blocks
// of the level below. A run then takes at most 62 terms or blocks from each level.
//
// `Terms` has `count`, `columns`, `block_sums`, `Add(position, column, sum)` and
// `InOneRun(first, last)`.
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
      for (int64_t part = block * kBlockTerms; part < (block + 1) * kBlockTerms; ++part) {
        if (level == 1) {
          terms.Add(part, column, sum);
        } else {
          sum.Add(sum.Load(BlockSum(terms, level - 1, part), column), 1);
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
    for (; at < first_block; ++at) terms.Add(at, column, sum);
    while (at < last_block) {
      int level = 1;
      for (int64_t size = kBlockTerms << kBlockBits; !(at & (size - 1)) && at + size <= end;) {
        size <<= kBlockBits;
        ++level;
      }
      sum.Add(sum.Load(BlockSum(terms, level, at >> kBlockBits * level), column), 1);
      at += int64_t{1} << kBlockBits * level;
    }
  }
  for (; at < end; ++at) terms.Add(at, column, sum);
}

}  // namespace kse::cuda
