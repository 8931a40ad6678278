// Pooled lookup, and its transpose.
#pragma once

#include "common.h"

namespace kse {

struct PoolJob {
  Rows rows;
  Bags bags;
  float* output = nullptr;  // One row for each bag.
};

template <int kWidth>
bool PoolRange(const PoolJob& job, int64_t first_bag, int64_t last_bag) {
  const Rows& rows = job.rows;
  const Bags bags = job.bags;
  const int64_t width = kWidth ? kWidth : rows.width;
  const int64_t limit = rows.limit;
  const float* const only_shard = rows.shards.size() == 1 ? rows.shards[0] : nullptr;
  const auto row_at = [&](int64_t address) {
    return only_shard ? only_shard + address * width : rows.At(address);
  };
  const auto exists = [&](int64_t address) { return uint64_t(address) < uint64_t(limit); };
  const int64_t distance = PrefetchDistance(width);
  const bool cached = limit * width <= 64 * 1024;
  const int64_t prefetch_end = cached ? 0 : bags.Begin(last_bag) - distance;
  bool in_range = true;
  for (int64_t bag = first_bag; bag < last_bag; ++bag) {
    RowSum<kWidth> sum(job.output + bag * width, width);
    for (int64_t i = bags.Begin(bag), end = bags.Begin(bag + 1); i < end; ++i) {
      if (i < prefetch_end && exists(bags.ids[i + distance])) {
        PrefetchRow(row_at(bags.ids[i + distance]), width);
      }
      const int64_t address = bags.ids[i];
      if (exists(address)) {
        sum.Add(row_at(address), bags.Weight(i));
      } else if (address >= 0) {
        in_range = false;
      }
    }
    sum.Finish();
  }
  return in_range;
}

// Returns false if an address lies beyond its table.
inline bool Pool(const std::vector<PoolJob>& jobs, const Parallel& parallel) {
  constexpr int64_t kIdsPerTask = 8192;
  struct Task {
    const PoolJob* job;
    int64_t first_bag, last_bag;
  };
  std::vector<Task> tasks;
  for (const PoolJob& job : jobs) {
    const int64_t bag_count = job.bags.bag_count;
    const int64_t step = bag_count / (job.bags.id_count / kIdsPerTask + 1) + 1;
    for (int64_t bag = 0; bag < bag_count; bag += step) {
      tasks.push_back({&job, bag, std::min(bag + step, bag_count)});
    }
  }
  std::atomic<bool> in_range{true};
  parallel(tasks.size(), [&](int64_t index) {
    const Task& task = tasks[index];
    WithWidth(task.job->rows.width, [&](auto width) {
      if (!PoolRange<width()>(*task.job, task.first_bag, task.last_bag)) in_range = false;
    });
  });
  return in_range;
}

// Gives each row of `target` the gradient of the bags that pooled it, times `scale`.
inline bool Spread(const Bags bags, const float* gradient, float scale, const Rows& target) {
  float* const rows = target.shards[0];
  const uint64_t limit = target.limit;
  std::fill_n(rows, limit * target.width, 0.0f);
  bool in_range = true;
  WithWidth(target.width, [&, bags, gradient, scale, rows, limit](auto known) {
    const int64_t width = known() ? known() : target.width;
    for (int64_t bag = 0; bag < bags.bag_count; ++bag) {
      for (int64_t i = bags.Begin(bag), end = bags.Begin(bag + 1); i < end; ++i) {
        const uint64_t address = bags.ids[i];
        if (address >= limit) {
          in_range = false;
          continue;
        }
        AddToRow<known()>(rows + address * width, gradient + bag * width, bags.Weight(i) * scale,
                          width);
      }
    }
  });
  return in_range;
}

}  // namespace kse
