// Merges gradients and applies an optimizer's rule to the touched rows, in one pass.
#pragma once

#include "merge.h"

namespace kse {

// The numbers and the meaning of a to d match `native` in kernels/rules.py.
enum Rule { kSgd, kMomentum, kAdagrad, kRowWiseAdagrad, kRmsProp, kAdam, kFtrl, kRuleCount };
constexpr int kSlotCounts[kRuleCount] = {0, 1, 1, 1, 1, 2, 2};

struct Settings {
  float rate, decay, a, b, c, d;
};

struct UpdateJob {
  Rule rule = kSgd;
  Settings settings{};
  Rows rows;
  Rows slots[2];
};

inline float MeanSquare(const float* values, int64_t width) {
  // Separate lanes let the compiler vectorise without reordering a sum.
  float lanes[8] = {};
  const int64_t whole = width / 8 * 8;
  for (int64_t i = 0; i < whole; i += 8) {
    for (int lane = 0; lane < 8; ++lane) lanes[lane] += values[i + lane] * values[i + lane];
  }
  float sum = ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
              ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
  for (int64_t i = whole; i < width; ++i) sum += values[i] * values[i];
  return sum / width;
}

template <Rule kRule>
__attribute__((always_inline)) inline void UpdateRow(
    const Settings s, int64_t width, const float* __restrict gradient, float* __restrict row,
    float* __restrict first, float* __restrict second) {
  if (s.decay != 0) {
    for (int64_t i = 0; i < width; ++i) row[i] -= row[i] * s.decay;
  }
  float row_rate = s.rate;
  if constexpr (kRule == kRowWiseAdagrad) {
    first[0] += MeanSquare(gradient, width);
    row_rate /= std::sqrt(first[0] + s.a);
  }
#pragma GCC unroll 1  // Unrolling first would keep a short row from being vectorised.
  for (int64_t i = 0; i < width; ++i) {
    const float g = gradient[i];
    if constexpr (kRule == kSgd || kRule == kRowWiseAdagrad) {
      row[i] -= g * row_rate;
    } else if constexpr (kRule == kMomentum) {
      first[i] = first[i] * s.a - g * s.rate;
      row[i] += s.b != 0 ? first[i] * s.a - g * s.rate : first[i];
    } else if constexpr (kRule == kAdagrad) {
      first[i] += g * g;
      row[i] -= s.rate * g / std::sqrt(first[i] + s.a);
    } else if constexpr (kRule == kRmsProp) {
      first[i] = s.a * first[i] + s.b * (g * g);
      row[i] -= s.rate * g / std::sqrt(first[i] + s.c);
    } else if constexpr (kRule == kAdam) {
      first[i] += (g - first[i]) * s.a;
      second[i] += (g * g - second[i]) * s.b;
      row[i] -= first[i] * s.d / (std::sqrt(second[i]) + s.c);
    } else if constexpr (kRule == kFtrl) {
      const float before = std::sqrt(first[i]);
      first[i] += g * g;
      const float after = std::sqrt(first[i]);
      second[i] += (g + s.c * row[i]) - (after - before) / s.rate * row[i];
      const float clipped = std::min(std::max(second[i], -s.a), s.a);
      const float quadratic = after / s.rate + s.b;
      row[i] = quadratic == 0 ? 0 : (clipped - second[i]) / quadratic;
    }
  }
}

// Updates `count` rows. `known` addresses are there to prefetch from, and all are in range.
template <int kWidth, Rule kRule>
void UpdateRows(const UpdateJob& job, const int64_t* addresses, int64_t count, int64_t known,
                const float* gradients) {
  constexpr int kSlots = kSlotCounts[kRule];
  const int64_t width = kWidth ? kWidth : job.rows.width;
  const int64_t slot_width = kRule == kRowWiseAdagrad ? 1 : width;
  const int64_t distance = PrefetchDistance(width);
  for (int64_t i = 0; i < count; ++i) {
    if (i + distance < known) {
      const int64_t ahead = addresses[i + distance];
      PrefetchRow(job.rows.At(ahead), width);
      for (int slot = 0; slot < kSlots; ++slot) PrefetchRow(job.slots[slot].At(ahead), slot_width);
    }
    const int64_t address = addresses[i];
    UpdateRow<kRule>(job.settings, width, gradients + i * width, job.rows.At(address),
                     kSlots > 0 ? job.slots[0].At(address) : nullptr,
                     kSlots > 1 ? job.slots[1].At(address) : nullptr);
  }
}

template <int kWidth>
void UpdateTask(const UpdateJob& job, const TableGradient& table, const MergeTask& task) {
  constexpr decltype(&UpdateRows<kWidth, kSgd>) kUpdates[kRuleCount] = {
      UpdateRows<kWidth, kSgd>,     UpdateRows<kWidth, kMomentum>,
      UpdateRows<kWidth, kAdagrad>, UpdateRows<kWidth, kRowWiseAdagrad>,
      UpdateRows<kWidth, kRmsProp>, UpdateRows<kWidth, kAdam>,
      UpdateRows<kWidth, kFtrl>};
  const auto update = kUpdates[job.rule];
  const int64_t width = kWidth ? kWidth : table.width;
  const int64_t limit = job.rows.limit;
  thread_local std::vector<float> kept_sums;

  if (limit <= task.id_count && limit * width <= 128 * 1024) {
    // The step has more ids than the table has rows, and the table fits the cache: index directly.
    kept_sums.assign(limit * width, 0.0f);
    float* const sums = kept_sums.data();
    std::vector<int32_t> touched(limit, 0);
    ForEachTerm(table, task, [&](int64_t address, Term term) {
      touched[address] = 1;
      AddToRow<kWidth>(sums + address * width, term.gradient, term.weight, width);
    });
    for (int64_t address = 0; address < limit; ++address) {
      if (touched[address]) update(job, &address, 1, 1, sums + address * width);
    }
    return;
  }

  thread_local Groups kept_groups;
  Groups& groups = kept_groups;
  groups.Build(table, task);
  // Short blocks keep prefetches in flight while the next gradients are summed.
  const int64_t block = std::max<int64_t>(256 / width, 2);
  kept_sums.resize(block * width);
  float* const sums = kept_sums.data();
  const int64_t count = groups.addresses.size();
  for (int64_t first = 0; first < count; first += block) {
    const int64_t last = std::min(first + block, count);
    groups.Sum<kWidth>(first, last, width, sums);
    update(job, groups.addresses.data() + first, last - first, count - first, sums);
  }
}

// Returns false, and changes nothing, if an address lies beyond its table or one of its slots.
inline bool Update(const std::vector<UpdateJob>& jobs, const std::vector<TableGradient>& tables,
                   const Parallel& parallel) {
  for (size_t table = 0; table < jobs.size(); ++table) {
    int64_t highest = -1;
    for (const Contribution& contribution : tables[table].contributions) {
      const Bags bags = contribution.bags;
      for (int64_t i = 0; i < bags.id_count; ++i) highest = std::max(highest, bags.ids[i]);
    }
    const UpdateJob& job = jobs[table];
    if (highest >= job.rows.limit) return false;
    for (int slot = 0; slot < kSlotCounts[job.rule]; ++slot) {
      if (highest >= job.slots[slot].limit) return false;
    }
  }
  const std::vector<MergeTask> tasks = PlanMerge(tables);
  parallel(tasks.size(), [&](int64_t index) {
    const MergeTask& task = tasks[index];
    WithWidth(tables[task.table].width, [&](auto width) {
      UpdateTask<width()>(jobs[task.table], tables[task.table], task);
    });
  });
  return true;
}

}  // namespace kse
