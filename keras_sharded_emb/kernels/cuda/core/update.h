// Merges gradients and applies an optimizer's rule to the touched rows. A row's sum stays in
// registers, but for row-wise Adagrad, whose rate needs all of it first.
#pragma once

#include "../../native/core/shared/formulas.h"
#include "../../native/core/shared/random.h"
#include "merge.h"

namespace kse::cuda {

struct TableJob {
  int64_t rule;
  const Settings* settings;
  Shards rows, slots[2];
  const int64_t *seed, *step;
  int64_t* changed;
  char* const* shard_list;
  const int64_t* row_ids;
  int32_t* spoiled;     // A flag for each of the call's sorted positions, or null.
  float *sums, *rates;  // For row-wise Adagrad, by head.

  template <Rule kRule, int kSize>
  KSE_DEVICE void Apply(const Settings s, const Grouped& table, int64_t head, int32_t column,
                        Pack<kSize> gradient) const {
    using Floats = Pack<kSize>;
    const int64_t address = table.AddressAt(head);
    const Format format = Format(rows.format);
    char* const row = rows.At(shard_list, address);
    char* const first = SlotCount(kRule) > 0 ? slots[0].At(shard_list, address) : nullptr;
    char* const second = SlotCount(kRule) > 1 ? slots[1].At(shard_list, address) : nullptr;
    const Floats old_row = LoadRow<kSize>(row, column, format);
    const Floats old_first = first ? Floats::Load(first, column) : Floats{};
    const Floats old_second = second ? Floats::Load(second, column) : Floats{};
    Floats new_row = old_row, new_first = old_first, new_second = old_second;
    for (int i = 0; i < kSize; ++i) {
      ApplyRule<kRule>(s, gradient[i], new_row[i], new_first[i], new_second[i]);
    }
    Noise noise{};
    if (format != kFloat32) {
      noise = RoundingNoise(*seed, *step).Of(row_ids[table.order[table.start + head]]);
    }
    const Floats held = StoreRow(row, column, format, new_row, noise);
    if (first) new_first.Store(first, column);
    if (second) new_second.Store(second, column);
    int32_t spoilage = 0;
    for (int i = 0; i < kSize; ++i) {
      spoilage |= Spoilage<int32_t>(old_row[i], held[i]) |
                  Spoilage<int32_t>(old_first[i], new_first[i]) |
                  Spoilage<int32_t>(old_second[i], new_second[i]);
    }
    if (spoilage < 0 && spoiled) Raise(spoiled + table.start + head);
  }
};

// Each rule has a kernel of its own, since one for all would take the registers of the largest.
template <Rule kRule>
struct RuleSink : TableJob {
  KSE_DEVICE bool IsWanted() const { return rule == kRule; }

  // The row is then on its way while its gradient is summed.
  KSE_DEVICE void Expect(int64_t address, int32_t column) const {
    if (kRule == kRowWiseAdagrad) return;
    Prefetch(rows.At(shard_list, address) + column * ValueBytes(Format(rows.format)));
    for (int i = 0; i < SlotCount(kRule); ++i) {
      Prefetch(slots[i].At(shard_list, address) + column * sizeof(float));
    }
  }

  template <typename Sum>
  KSE_DEVICE void operator()(const Grouped& table, int64_t head, int32_t column, Sum sum) const {
    if constexpr (kRule == kRowWiseAdagrad) {
      sum.Store(sums + head * table.columns.width, column);
    } else {
      Apply<kRule>(*settings, table, head, column, sum);
    }
  }
};

template <int kRule = 0>
void ApplyRules(Queue& queue, const Groups& groups, const std::vector<TableJob>& jobs) {
  if constexpr (kRule < kRuleCount) {
    std::vector<RuleSink<Rule(kRule)>> sinks;
    bool is_used = false;
    for (const TableJob& job : jobs) {
      sinks.push_back({job});
      is_used |= job.rule == kRule;
    }
    if (is_used) groups.SumInto(queue, queue.Upload(sinks));
    ApplyRules<kRule + 1>(queue, groups, jobs);
  }
}

struct UpdateKernel {
  const Grouped* tables;
  const TableJob* sinks;
};

struct FindRowWiseRates : UpdateKernel {
  KSE_DEVICE int64_t Threads(int job) const {
    return sinks[job].rule == kRowWiseAdagrad ? tables[job].count : 0;
  }

  KSE_DEVICE void operator()(int job, int64_t head) const {
    const Grouped& table = tables[job];
    if (!table.IsHead(head)) return;
    const TableJob& sink = sinks[job];
    const int64_t width = table.columns.width;
    const float squares = SumOfSquares(sink.sums + head * width, width, table.columns.pack == 4);
    char* const slot = sink.slots[0].At(sink.shard_list, table.AddressAt(head));
    float& total = *reinterpret_cast<float*>(slot);
    const float before = total;
    sink.rates[head] = RowWiseRate(*sink.settings, squares, width, total);
    if (Spoilage<int32_t>(before, total) < 0 && sink.spoiled) {
      Raise(sink.spoiled + table.start + head);
    }
  }

  // In the order of the processor's eight lanes; see native/core/rules.h.
  static KSE_DEVICE float SumOfSquares(const float* values, int64_t width, bool is_aligned) {
    const auto add_four = [&](Pack<4>& sums, int64_t column) {
      const float* const at = values + column;
      const Pack<4> four = is_aligned ? sums.Load(at, 0) : Pack<4>{{at[0], at[1], at[2], at[3]}};
      for (int i = 0; i < 4; ++i) sums[i] += four[i] * four[i];
    };
    Pack<4> low{}, high{};
    int64_t column = 0;
    for (; column + 8 <= width; column += 8) {
      add_four(low, column);
      add_four(high, column + 4);
    }
    low.Add(high, 1);
    float sum = (low[0] + low[1]) + (low[2] + low[3]);
    for (; column < width; ++column) sum += values[column] * values[column];
    return sum;
  }
};

struct ApplyRowWiseRates : UpdateKernel {
  KSE_DEVICE int64_t Threads(int job) const {
    return sinks[job].rule == kRowWiseAdagrad ? tables[job].columns.Threads(tables[job].count) : 0;
  }

  KSE_DEVICE void operator()(int job, int64_t thread) const {
    const Grouped table = tables[job];
    const int64_t head = table.columns.RowOf(thread);
    if (!table.IsHead(head)) return;
    const TableJob& sink = sinks[job];
    Settings s = *sink.settings;
    s.rate = sink.rates[head];
    table.columns.ForEachPack(thread, [&](auto zeros, int32_t column) {
      const auto sum = zeros.Load(sink.sums + head * table.columns.width, column);
      sink.Apply<kSgd>(s, table, head, column, sum);
    });
  }
};

struct ListRows : UpdateKernel {
  const int32_t* numbers;
  int64_t* spoiled;

  KSE_DEVICE int64_t Threads(int job) const { return tables[job].count; }

  KSE_DEVICE void operator()(int job, int64_t position) const {
    const Grouped& table = tables[job];
    const int64_t address = table.AddressAt(position), place = table.start + position;
    if (sinks[job].changed) sinks[job].changed[position] = table.IsHead(position) ? address : -1;
    if (spoiled && sinks[job].spoiled[place]) {
      spoiled[2 * int64_t{numbers[place]}] = job;
      spoiled[2 * int64_t{numbers[place]} + 1] = address;
    }
  }
};

struct CopyNumber : Each {
  const int32_t* numbers;
  int64_t place;
  int64_t* target;

  KSE_DEVICE void operator()(int, int64_t) const { *target = numbers[place]; }
};

inline TableJob JobOf(const kse_table& table, ShardList* list, Groups::Table* shape) {
  Require(table.rule >= 0 && table.rule < kRuleCount && table.settings, "A table has no rule.");
  Require(table.rows.format == kFloat32 || (table.seed && table.step), "Rounding needs a seed.");
  *shape = {table.rows.width, table.rows.limit, true};
  TableJob sink{};
  sink.rule = table.rule;
  sink.settings = reinterpret_cast<const Settings*>(table.settings);
  sink.rows = list->Add(table.rows, &shape->is_aligned);
  sink.seed = table.seed, sink.step = table.step, sink.changed = table.changed;
  for (int i = 0; i < SlotCount(Rule(table.rule)); ++i) {
    const kse_rows& slot = table.slots[i];
    const int64_t width = table.rule == kRowWiseAdagrad ? 1 : table.rows.width;
    Require(slot.width == width && slot.format == kFloat32, "A slot does not match its rows.");
    sink.slots[i] = list->Add(slot, &shape->is_aligned);
    shape->limit = Least(shape->limit, slot.limit);
  }
  return sink;
}

inline void Update(Queue& queue, const kse_gradient* gradients, int64_t count,
                   const kse_table* tables, int64_t table_count, int64_t* spoiled,
                   int64_t* spoiled_count) {
  ShardList list;
  std::vector<TableJob> sinks;
  std::vector<Groups::Table> shapes(table_count);
  for (int64_t i = 0; i < table_count; ++i) sinks.push_back(JobOf(tables[i], &list, &shapes[i]));
  const Groups groups(queue, gradients, count, shapes);
  for (const kse_gradient* own = gradients; own < gradients + count; ++own) {
    Require(tables[own->table].rows.format == kFloat32 || own->row_ids || !own->bags.id_count,
            "Rounding needs the rows' ids.");
  }
  const int64_t flag_count = spoiled_count ? groups.id_count + 1 : 0;
  int32_t* const flags = queue.Take<int32_t>(flag_count);
  queue.Zero(flags, flag_count * sizeof(int32_t));
  char* const* const shard_list = queue.Upload(list.shards);
  bool has_row_wise = false, has_lists = spoiled_count;
  for (int64_t i = 0; i < table_count; ++i) {
    TableJob& sink = sinks[i];
    sink.shard_list = shard_list, sink.row_ids = groups.row_ids;
    sink.spoiled = spoiled_count ? flags : nullptr;
    has_lists |= sink.changed != nullptr;
    if (sink.rule != kRowWiseAdagrad) continue;
    has_row_wise = true;
    sink.sums = queue.Take<float>(groups.tables[i].count * shapes[i].width);
    sink.rates = queue.Take<float>(groups.tables[i].count);
  }
  ApplyRules(queue, groups, sinks);
  if (!has_row_wise && !has_lists) return;
  const UpdateKernel kernel{groups.uploaded, queue.Upload(sinks)};
  if (has_row_wise) {
    queue.Run(FindRowWiseRates{kernel}, table_count, groups.MostThreads(false));
    queue.Run(ApplyRowWiseRates{kernel}, table_count, groups.MostThreads(true));
  }
  const int32_t* numbers = nullptr;
  if (spoiled_count) {
    numbers = queue.Number(flags, flag_count);
    queue.Run(CopyNumber{{1}, numbers, groups.id_count, spoiled_count});
  }
  if (has_lists) {
    const ListRows lists{kernel, numbers, spoiled_count ? spoiled : nullptr};
    queue.Run(lists, table_count, groups.MostThreads(false));
  }
}

}  // namespace kse::cuda
