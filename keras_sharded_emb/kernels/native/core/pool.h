// Pooled lookup, and its transpose.
#pragma once

#include "catch_up.h"
#include "merge.h"

namespace kse {

// One feature's lookup: its table's rows, its bags, and where their sums go.
struct PoolJob {
  Rows rows;
  Bags bags;
  float* output = nullptr;   // One row for each bag.
  const Lag* lag = nullptr;  // Null if every row is up to date.
  int64_t gap = 0;           // The floats between two rows of the output, which are other jobs'.
};

// Writes the weighted sums of the bags from `first_bag` to `last_bag - 1`. Returns false if an
// address lies beyond the table. `kBound` comes from WithWidthBound.
template <int kBound, typename Element>
bool PoolRange(const PoolJob& job, int64_t first_bag, int64_t last_bag) {
  const Bags bags = job.bags;
  const int64_t width = job.rows.width;
  const uint64_t limit = job.rows.limit;
  const RowFinder<Element> row_at(job.rows);
  const int64_t first_id = bags.Begin(first_bag), last_id = bags.Begin(last_bag);
  // Short rows arrive sooner if each id prefetches one, and long rows if they go in bursts.
  constexpr bool kBursts = kBound == 0 || kBound * sizeof(Element) > 128;
  const int64_t distance = kBursts ? std::clamp<int64_t>(8192 / (width + 1), 4, 128) : 64;
  // A small table that is read many times over is fetched whole, in order.
  const bool cached = limit * width <= 64 * 1024;
  if (cached && uint64_t(last_id - first_id) >= limit) {
    for (uint64_t row = 0; row < limit; ++row) PrefetchRow<kBound>(row_at(row), width);
  }
  const int64_t prefetch_end = cached ? 0 : last_id - distance;
  const auto prefetch_from = [&](int64_t i) __attribute__((always_inline)) {
    PrefetchRows<kBound, Element>(job.rows, bags.ids, i, std::min(i + distance, last_id));
  };
  if (!cached) prefetch_from(first_id);
  int64_t next_burst = cached ? -1 : first_id;
  bool in_range = true;
  const auto add = [&](RowSum<kBound>& sum, int64_t i) __attribute__((always_inline)) {
    if constexpr (!kBursts) {
      if (i < prefetch_end && uint64_t(bags.ids[i + distance]) < limit) {
        PrefetchRow<kBound>(row_at(bags.ids[i + distance]), width);
      }
    } else if (__builtin_expect(i == next_burst, 0)) {
      prefetch_from(next_burst += distance);
    }
    const int64_t address = bags.ids[i];
    if (__builtin_expect(uint64_t(address) < limit, 1)) {
      sum.Add(row_at(address), bags.Weight(i));
    } else if (address >= 0) {
      in_range = false;
    }
  };
  const int64_t stride = width + job.gap;
  float* output = job.output + first_bag * stride;
  for (int64_t bag = first_bag; bag < last_bag; ++bag, output += stride) {
    if (bags.splits) {
      SumInRuns<kBound>(output, width, bags.splits[bag], bags.splits[bag + 1], add);
    } else {
      RowSum<kBound> sum(output, width);
      add(sum, bag);
      sum.Finish();
    }
  }
  return in_range;
}

// Prefetches all that ReadPresent needs of the rows at addresses[begin] to addresses[end - 1].
template <int kBound>
KSE_INLINE void PrefetchLagging(const Rows& rows, const Lag& lag, const int64_t* addresses,
                                int64_t begin, int64_t end) {
  PrefetchRows<1>(lag.stamps, addresses, begin, end);
  if (rows.format == kFloat32) {
    PrefetchRows<kBound>(rows, addresses, begin, end);
  } else {
    PrefetchRows<kBound, Float16>(rows, addresses, begin, end);
  }
  for (int slot = 0; slot < DriverCount(lag.rule.motion); ++slot) {
    PrefetchRows<kBound>(lag.slots[slot], addresses, begin, end);
  }
}

// Does what PoolRange does, for rows that lag. It sums a copy of each block's present values.
template <int kBound>
bool PoolLaggingRange(const PoolJob& job, int64_t first_bag, int64_t last_bag) {
  const Bags bags = job.bags;
  const int64_t width = job.rows.width;
  const int64_t first_id = bags.Begin(first_bag), last_id = bags.Begin(last_bag);
  int64_t highest = -1;
  for (int64_t i = first_id; i < last_id; ++i) highest = std::max(highest, bags.ids[i]);
  if (highest >= job.rows.limit) return false;
  constexpr int kLanes = kBound ? LanesFor(kBound) : kMostLanes;
  const auto read = LagKernels::For<kLanes>(job.rows.format, job.lag->rule.motion).read;
  const auto read_block = [&](int64_t first, float* copies) {
    const int64_t next = std::min(first + kBlockRows, last_id);
    const int64_t next_last = std::min(next + kBlockRows, last_id);
    PrefetchLagging<kBound>(job.rows, *job.lag, bags.ids, next, next_last);
    read(job.rows, *job.lag, bags.ids + first, next - first, copies);
  };
  const int64_t stride = width + job.gap;
  float* output = job.output + first_bag * stride;
  if (!bags.splits && !bags.weights && !job.gap) {
    for (int64_t i = first_id; i < last_id; i += kBlockRows) read_block(i, job.output + i * width);
    return true;
  }
  float* const block = AlignedFloats(PerThread<std::vector<float>>(), kBlockRows * width);
  const auto add = [&](RowSum<kBound>& sum, int64_t i) __attribute__((always_inline)) {
    const int64_t in_block = uint64_t(i - first_id) % kBlockRows;
    if (!in_block) read_block(i, block);
    if (bags.ids[i] >= 0) sum.Add(block + in_block * width, bags.Weight(i));
  };
  for (int64_t bag = first_bag; bag < last_bag; ++bag, output += stride) {
    SumInRuns<kBound>(output, width, bags.Begin(bag), bags.Begin(bag + 1), add);
  }
  return true;
}

// Some of a job's bags.
struct PoolPiece {
  const PoolJob* job;
  int64_t first_bag, last_bag;

  int64_t IdCount() const { return job->bags.Begin(last_bag) - job->bags.Begin(first_bag); }
};

// Cuts the jobs into pieces. Those of jobs that share a matrix go a band of its rows at a time, so
// that the band stays in the cache, and two threads seldom write to one cache line.
inline std::vector<PoolPiece> CutIntoPieces(const std::vector<PoolJob>& jobs) {
  constexpr int64_t kMostIds = 8192, kBandRows = 256;
  std::vector<PoolPiece> pieces;
  for (const PoolJob& job : jobs) {
    const int64_t bag_count = job.bags.bag_count;
    int64_t step = bag_count / (job.bags.id_count / kMostIds + 1) + 1;
    if (job.gap) step = std::min(step, kBandRows);
    for (int64_t bag = 0; bag < bag_count; bag += step) {
      pieces.push_back({&job, bag, std::min(bag + step, bag_count)});
    }
  }
  const auto band = [](const PoolPiece& piece) {
    return piece.job->gap ? piece.first_bag / kBandRows : -1;
  };
  std::stable_sort(pieces.begin(), pieces.end(),
                   [&](const PoolPiece& a, const PoolPiece& b) { return band(a) < band(b); });
  return pieces;
}

// Writes the sums of a piece's bags. Returns false if an address lies beyond its table.
inline bool PoolOnePiece(const PoolPiece& piece) {
  const PoolJob& job = *piece.job;
  bool in_range;
  WithWidthBound(job.rows.width, [&](auto bound) {
    constexpr int kBound = bound();
    constexpr decltype(&PoolRange<kBound, float>) kPools[kFormatCount] = {
        PoolRange<kBound, float>, PoolRange<kBound, Float16>, PoolRange<kBound, Bfloat16>};
    const auto pool = job.lag ? PoolLaggingRange<kBound> : kPools[job.rows.format];
    in_range = pool(job, piece.first_bag, piece.last_bag);
  });
  return in_range;
}

// Writes the sums of all jobs' bags, on several threads. Returns false if an address lies beyond
// its table.
inline bool Pool(const std::vector<PoolJob>& jobs, const Parallel& parallel) {
  constexpr int64_t kFewestIdsInTask = 2048;
  const std::vector<PoolPiece> pieces = CutIntoPieces(jobs);
  std::vector<size_t> task_starts = {0};
  int64_t ids = 0;
  for (size_t end = 1; end <= pieces.size(); ++end) {
    ids += pieces[end - 1].IdCount();
    if (ids < kFewestIdsInTask && end < pieces.size()) continue;
    task_starts.push_back(end);
    ids = 0;
  }
  std::atomic<bool> in_range{true};
  parallel(task_starts.size() - 1, [&](int64_t task) {
    for (size_t i = task_starts[task]; i < task_starts[task + 1]; ++i) {
      if (!PoolOnePiece(pieces[i])) in_range = false;
    }
  });
  return in_range;
}

// Sets each row of `target` to the gradient of the bags that pooled it, times `scale`. Returns
// false if an address lies beyond `target`.
inline bool Spread(const Bags given, const float* upstream, float scale, const Rows& target) {
  float* const rows = target.shards[0];
  const uint64_t limit = target.limit;
  std::fill_n(rows, limit * target.width, 0.0f);
  bool in_range = true;
  const TableGradient table = {{{given, upstream}}, target.width};
  ForEachContribution(table, [&](const Bags bags, const float* gradient, int64_t) {
    WithWidthBound(target.width, [&, bags, gradient, scale, rows, limit](auto bound) {
      const int64_t width = target.width;
      for (int64_t bag = 0; bag < bags.bag_count; ++bag) {
        for (int64_t i = bags.Begin(bag), end = bags.Begin(bag + 1); i < end; ++i) {
          const uint64_t address = bags.ids[i];
          if (address >= limit) {
            in_range = false;
            continue;
          }
          AddToRow<bound()>(rows + address * width, gradient + bag * width, bags.Weight(i) * scale,
                            width);
        }
      }
    });
  });
  return in_range;
}

}  // namespace kse
