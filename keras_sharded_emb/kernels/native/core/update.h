// Merges gradients and applies an optimizer's rule to the touched rows, in one pass.
#pragma once

#include <mutex>
#include <utility>

#include "catch_up.h"
#include "merge.h"
#include "shared/random.h"
#include "rules.h"

namespace kse {

// What one table's update changes, and by which rule.
struct UpdateJob {
  Rule rule = kSgd;
  Settings settings{};
  Rows rows;
  Rows slots[2];
  uint8_t* changed_bits =
      nullptr;  // A bit for each of the first addresses, set when its row changes.
  int64_t changed_bytes = 0;
  // For rows in 16 bits.
  RowIds ids;
  RoundingNoise noise, catch_up_noise;
  // For rows that must first catch up.
  std::optional<Lag> lag;
  // For rows in a cache: writes the cache rows of some addresses, all of which are below the limit.
  std::function<void(const int64_t* addresses, int64_t count, int64_t* cache_rows)> find_cache_rows;
  int64_t address_limit = 0;

  // Returns the first address that the rows or one of the slots lack.
  int64_t Limit() const {
    int64_t limit = rows.limit;
    for (int slot = 0; slot < SlotCount(rule); ++slot) limit = std::min(limit, slots[slot].limit);
    if (lag) limit = std::min(limit, lag->Limit());
    return find_cache_rows ? address_limit : limit;
  }
};

// A row that an update has made non-finite, itself or in a slot.
struct NonFiniteRow {
  int64_t table, address;
};

constexpr int64_t kShortRowsAhead = 48;

// Updates the first block of the `remaining` rows. Returns a bit for each, which is set if the row
// has become non-finite.
template <int kLanes, Rule kRule, typename Element>
uint32_t UpdateRows(const UpdateJob& job, const int64_t* addresses, int64_t remaining,
                    const float* gradients, const Noise* noises) {
  constexpr int kSlots = SlotCount(kRule);
  typename Lanes<kLanes>::Bits row_signs[kBlockRows], joined = {};
  Settings s = job.settings;
  const int64_t width = job.rows.width, count = std::min(remaining, kBlockRows);
  const RowFinder<Element> row_at(job.rows);
  const RowFinder<float> first_at(job.slots[0]), second_at(job.slots[1]);
  const auto noise = [=](int64_t i) { return sizeof(Element) == 4 ? Noise{} : noises[i]; };
  const auto prefetch = [&](int64_t i, auto locality) __attribute__((always_inline)) {
    if (i >= remaining) return;
    const int64_t address = addresses[i];
    PrefetchRow<0, locality()>(row_at(address), width);
    if (kRule == kRowWiseAdagrad) return;
    if (kSlots > 0) PrefetchRow<0, locality()>(first_at(address), width);
    if (kSlots > 1) PrefetchRow<0, locality()>(second_at(address), width);
  };
  const auto prefetch_after = [&](int64_t i) __attribute__((always_inline)) {
    if (IsShortRow(width)) prefetch(i + kShortRowsAhead, std::integral_constant<int, 2>());
    // Some processors leave part of a block's burst of prefetches unfetched, so each row asks
    // again, for the first-level cache. Wider rows would crowd that.
    if (width <= 256) prefetch(i + 8, std::integral_constant<int, 3>());
  };
  if constexpr (kRule == kRowWiseAdagrad) {
    // A row's rate takes two divisions and a root in turn, so the block's rates share vectors.
    float squares[kBlockRows] = {}, totals[kBlockRows] = {}, rates[kBlockRows];
    for (int64_t i = 0; i < count; ++i) {
      totals[i] = *first_at(addresses[i]);
      squares[i] = SumOfSquares(gradients + i * width, width);
    }
#pragma GCC unroll 1  // Unrolling first would keep the loop from being vectorised.
    for (int64_t i = 0; i < kBlockRows; ++i) {
      rates[i] = RowWiseRate(s, squares[i], width, totals[i]);
    }
    for (int64_t i = 0; i < count; ++i) {
      prefetch_after(i);
      const float old = std::exchange(*first_at(addresses[i]), totals[i]);
      s.rate = rates[i];
      row_signs[i] = UpdateRow<kLanes, kSgd>(s, width, gradients + i * width, row_at(addresses[i]),
                                             noise(i), nullptr, nullptr);
      if (__builtin_expect(!std::isfinite(totals[i]), 0) && std::isfinite(old)) row_signs[i] |= -1;
      joined |= row_signs[i];
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      prefetch_after(i);
      joined |= row_signs[i] =
          UpdateRow<kLanes, kRule>(s, width, gradients + i * width, row_at(addresses[i]), noise(i),
                                   kSlots > 0 ? first_at(addresses[i]) : nullptr,
                                   kSlots > 1 ? second_at(addresses[i]) : nullptr);
    }
  }
  return AnyNegative<kLanes>(joined) ? NegativeRows<kLanes>(row_signs, count) : 0;
}

using BlockUpdate = uint32_t (*)(const UpdateJob&, const int64_t*, int64_t, const float*,
                                 const Noise*);

// The instance of UpdateRows for each rule.
template <int kLanes, typename Element>
constexpr BlockUpdate kBlockUpdates[kRuleCount] = {
    UpdateRows<kLanes, kSgd, Element>,     UpdateRows<kLanes, kMomentum, Element>,
    UpdateRows<kLanes, kAdagrad, Element>, UpdateRows<kLanes, kRowWiseAdagrad, Element>,
    UpdateRows<kLanes, kRmsProp, Element>, UpdateRows<kLanes, kAdam, Element>,
    UpdateRows<kLanes, kFtrl, Element>};

// Returns each row's random bits for rounding to 16 bits, or null for rows in float32.
inline const Noise* DrawNoises(const UpdateJob& job, const std::vector<int64_t>& addresses) {
  if (job.rows.format == kFloat32) return nullptr;
  Noise* __restrict const noises = AtLeast(PerThread<std::vector<Noise>>(), addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) noises[i] = job.noise.Of(job.ids.Of(addresses[i]));
  return noises;
}

// Brings a block of rows up to date, as CatchUpRows does. For a table on disk, `addresses` differ
// from the `cache_rows` that hold them.
template <int kLanes>
uint32_t CatchUpBlock(const UpdateJob& job, const int64_t* addresses, const int64_t* cache_rows,
                      int64_t count) {
  Noise noises[kBlockRows];
  if (job.rows.format != kFloat32) {
    for (int64_t i = 0; i < count; ++i) noises[i] = job.catch_up_noise.Of(job.ids.Of(addresses[i]));
  }
  const auto catch_up = LagKernels::For<kLanes>(job.rows.format, job.lag->rule.motion).catch_up;
  return catch_up(job.rows, *job.lag, cache_rows, count, noises);
}

// Sets the changed bits of ascending addresses. Tasks that share a table also share the bytes of
// its bitmap, and take turns: an atomic write for each row would wait for each cache miss.
inline void MarkChanged(const UpdateJob& job, const std::vector<int64_t>& addresses,
                        std::mutex& turn) {
  constexpr int64_t kAhead = 32;
  uint8_t* const changed_bits = job.changed_bits;
  const int64_t* const at = addresses.data();
  const int64_t count = std::lower_bound(at, at + addresses.size(), 8 * job.changed_bytes) - at;
  const std::lock_guard<std::mutex> lock(turn);
  for (int64_t i = 0; i < count; ++i) {
    __builtin_prefetch(changed_bits + (at[std::min(i + kAhead, count - 1)] >> 3), 1);
    changed_bits[at[i] >> 3] |= 1 << (at[i] & 7);
  }
}

// Merges one task's gradients and updates its rows, a block at a time. It appends the rows that
// have become non-finite to `non_finite`.
template <int kBound>
void UpdateTask(const UpdateJob& job, const TableGradient& table, const MergeTask& task,
                std::mutex& turn, std::vector<NonFiniteRow>* non_finite) {
  Groups& groups = PerThread<Groups>();
  const int64_t limit = job.Limit();
  if (!groups.BuildInOrder(table, task)) {
    // The step has more ids than the table has rows, and the table fits the cache.
    if (limit <= task.id_count && task.id_count <= kManyIds && limit * table.width <= 128 * 1024) {
      groups.BuildDense<kBound>(table, task, limit);
    } else {
      groups.Build(table, task);
    }
  }
  MarkChanged(job, groups.addresses, turn);
  constexpr int kLanes = kBound ? LanesFor(kBound) : kMostLanes;
  BlockUpdate update;
  WithElement(job.rows.format,
              [&](auto x) { update = kBlockUpdates<kLanes, decltype(x)>[job.rule]; });
  const Noise* const noises = DrawNoises(job, groups.addresses);
  float* const sums = AlignedFloats(PerThread<std::vector<float>>(), kBlockRows * table.width);
  const int64_t count = groups.addresses.size();
  int64_t* addresses = groups.addresses.data();
  if (job.find_cache_rows) {
    addresses = AtLeast(PerThread<std::vector<int64_t>>(), count);
    job.find_cache_rows(groups.addresses.data(), count, addresses);
  }
  for (int64_t first = 0; first < count; first += kBlockRows) {
    const int64_t last = std::min(first + kBlockRows, count);
    const int64_t next_last = std::min(last + kBlockRows, count);
    int64_t burst_first = last, burst_last = next_last;
    if constexpr (IsShortRow(kBound)) {
      // UpdateRows prefetches all but the first of these.
      burst_first = first;
      burst_last = first == 0 ? std::min(kShortRowsAhead, count) : first;
    }
    if (noises) {
      PrefetchRows<kBound, Float16>(job.rows, addresses, burst_first, burst_last);
    } else {
      PrefetchRows<kBound>(job.rows, addresses, burst_first, burst_last);
    }
    groups.Sum<kBound>(first, last, table.width, sums);
    if (job.rule == kRowWiseAdagrad) {
      PrefetchRows<1>(job.slots[0], addresses, last, next_last);
    } else {
      for (int slot = 0; slot < SlotCount(job.rule); ++slot) {
        PrefetchRows<kBound>(job.slots[slot], addresses, burst_first, burst_last);
      }
    }
    uint32_t bits = 0;
    if (job.lag) {
      PrefetchRows<1>(job.lag->stamps, addresses, last, next_last);
      bits = CatchUpBlock<kLanes>(job, &groups.addresses[first], addresses + first, last - first);
    }
    bits |= update(job, addresses + first, count - first, sums, noises ? noises + first : nullptr);
    for (; bits; bits &= bits - 1) {
      non_finite->push_back({task.table, groups.addresses[first + __builtin_ctz(bits)]});
    }
  }
}

// Applies each table's gradient, on several threads, and lists the rows that have become
// non-finite. Returns false, and changes nothing, if an address lies beyond its table or one of its
// slots.
inline bool Update(const std::vector<UpdateJob>& jobs, const std::vector<TableGradient>& tables,
                   const Parallel& parallel, std::vector<NonFiniteRow>* non_finite) {
  for (size_t table = 0; table < jobs.size(); ++table) {
    int64_t highest = -1;
    for (const Contribution& contribution : tables[table].contributions) {
      const Bags bags = contribution.bags;
      for (int64_t i = 0; i < bags.id_count; ++i) highest = std::max(highest, bags.ids[i]);
    }
    if (highest >= jobs[table].Limit()) return false;
  }
  const std::vector<MergeTask> tasks = PlanMerge(tables);
  std::vector<std::vector<NonFiniteRow>> by_task(tasks.size());
  std::vector<std::mutex> turns(tables.size());
  parallel(tasks.size(), [&](int64_t index) {
    const MergeTask& task = tasks[index];
    WithWidthBound(tables[task.table].width, [&](auto bound) {
      UpdateTask<bound()>(jobs[task.table], tables[task.table], task, turns[task.table],
                          &by_task[index]);
    });
  });
  for (const auto& found : by_task)
    non_finite->insert(non_finite->end(), found.begin(), found.end());
  return true;
}

}  // namespace kse
