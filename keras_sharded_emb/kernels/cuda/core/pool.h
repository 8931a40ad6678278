// Pooled lookup. All features share each launch.
#pragma once

#include "sums.h"

namespace kse::cuda {

struct PoolJob {
  Shards rows;
  Bags bags;
  Columns columns;
  int64_t count;  // 0 without splits, since no run is long then.
  float *block_sums, *sums;
  char* const* shard_list;
  int32_t* fault;

  static constexpr int kTogether = 4;

  KSE_DEVICE int64_t NameAt(int64_t position) const { return bags.ids[position]; }

  KSE_DEVICE Term Find(int64_t address, int64_t position) const {
    if (!IsRow(address, rows.limit, fault)) return {nullptr, 0};
    return {rows.At(shard_list, address), bags.Weight(position)};
  }

  template <int kSize>
  KSE_DEVICE Pack<kSize> Load(Term term, int32_t column) const {
    return term.values ? LoadRow<kSize>(term.values, column, Format(rows.format)) : Pack<kSize>{};
  }

  KSE_DEVICE bool InOneRun(int64_t first, int64_t last) const {
    return last < bags.Begin(bags.BagOf(first) + 1);
  }
};

struct PoolBags {
  const PoolJob* jobs;

  KSE_DEVICE int64_t Threads(int job) const {
    return jobs[job].columns.Threads(jobs[job].bags.bag_count);
  }

  KSE_DEVICE void operator()(int number, int64_t thread) const {
    const PoolJob job = jobs[number];
    const int64_t bag = job.columns.RowOf(thread);
    const int64_t begin = job.bags.Begin(bag), end = job.bags.Begin(bag + 1);
    job.columns.ForEachPack(thread, [&](auto sum, int32_t column) {
      AddRun(job, begin, end, column, sum);
      sum.Store(job.sums + bag * job.columns.width, column);
    });
  }
};

inline void Pool(Queue& queue, const kse_lookup* lookups, int64_t count) {
  ShardList list;
  std::vector<PoolJob> jobs;
  std::vector<std::pair<int64_t, Columns>> sizes;
  int64_t most_threads = 0;
  for (const kse_lookup* lookup = lookups; lookup < lookups + count; ++lookup) {
    bool is_aligned = IsAligned(lookup->sums);
    const Shards rows = list.Add(lookup->rows, &is_aligned);
    const Bags bags = Bags::Checked(lookup->bags);
    const Columns columns = Columns::Of(lookup->rows.width, is_aligned);
    const int64_t terms = bags.splits ? bags.id_count : 0;
    float* const block_sums = queue.Take<float>(AllBlocks(terms) * columns.width);
    jobs.push_back({rows, bags, columns, terms, block_sums, lookup->sums, nullptr, queue.fault()});
    sizes.emplace_back(terms, columns);
    most_threads = std::max(most_threads, columns.Threads(bags.bag_count));
  }
  char* const* const shard_list = queue.Upload(list.shards);
  for (PoolJob& job : jobs) job.shard_list = shard_list;
  const PoolJob* const uploaded = queue.Upload(jobs);
  SumLongRuns(queue, uploaded, sizes);
  queue.Run(PoolBags{uploaded}, count, most_threads);
}

}  // namespace kse::cuda
