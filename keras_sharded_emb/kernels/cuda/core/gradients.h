// Merged gradients as results: a list of the touched rows, or a whole matrix.
#pragma once

#include "merge.h"

namespace kse::cuda {

struct FlagHeads {
  const Grouped* tables;
  int32_t* flags;

  KSE_DEVICE int64_t Threads(int job) const { return tables[job].count; }
  KSE_DEVICE void operator()(int job, int64_t position) const {
    flags[tables[job].start + position] = tables[job].IsHead(position);
  }
};

struct ListSink {
  kse_merged merged;
  const int32_t* numbers;

  KSE_DEVICE bool IsWanted() const { return true; }
  KSE_DEVICE void Expect(int64_t, int32_t) const {}

  template <typename Sum>
  KSE_DEVICE void operator()(const Grouped& table, int64_t head, int32_t column, Sum sum) const {
    const int64_t row = numbers[table.start + head] - numbers[table.start];
    if (!column) merged.addresses[row] = table.AddressAt(head);
    sum.Store(merged.sums + row * merged.width, column);
  }
};

struct CountRows : Each {
  const Grouped* tables;
  const ListSink* sinks;

  KSE_DEVICE void operator()(int, int64_t table) const {
    const int32_t* const numbers = sinks[table].numbers + tables[table].start;
    *sinks[table].merged.count = numbers[tables[table].count] - numbers[0];
  }
};

inline void Merge(Queue& queue, const kse_gradient* gradients, int64_t count,
                  const kse_merged* tables, int64_t table_count) {
  std::vector<Groups::Table> shapes;
  for (int64_t i = 0; i < table_count; ++i) {
    shapes.push_back({tables[i].width, tables[i].limit, IsAligned(tables[i].sums)});
  }
  const Groups groups(queue, gradients, count, shapes);
  int32_t* const flags = queue.Take<int32_t>(groups.id_count + 1);
  queue.Zero(flags, (groups.id_count + 1) * sizeof(int32_t));
  queue.Run(FlagHeads{groups.uploaded, flags}, table_count, groups.MostThreads(false));
  const int32_t* const numbers = queue.Number(flags, groups.id_count + 1);
  std::vector<ListSink> sinks;
  for (int64_t i = 0; i < table_count; ++i) sinks.push_back({tables[i], numbers});
  const ListSink* const uploaded = queue.Upload(sinks);
  groups.SumInto(queue, uploaded);
  queue.Run(CountRows{{table_count}, groups.uploaded, uploaded});
}

struct MatrixSink {
  float* rows;
  const float* scale;

  // A rank without examples has the scale 0, and its made-up gradients may be NaN.
  KSE_DEVICE bool IsWanted() const { return *scale != 0; }
  KSE_DEVICE void Expect(int64_t, int32_t) const {}

  template <typename Sum>
  KSE_DEVICE void operator()(const Grouped& table, int64_t head, int32_t column, Sum sum) const {
    Sum scaled{};
    scaled.Add(sum, *scale);
    scaled.Store(rows + table.AddressAt(head) * table.columns.width, column);
  }
};

inline void Spread(Queue& queue, const kse_gradient* gradients, int64_t count,
                   const kse_rows* tables, int64_t table_count, const float* scale) {
  std::vector<Groups::Table> shapes;
  std::vector<MatrixSink> sinks;
  for (const kse_rows* rows = tables; rows < tables + table_count; ++rows) {
    Require(rows->shard_count == 1 && rows->format == kFloat32, "Expected one float32 matrix.");
    shapes.push_back({rows->width, rows->limit, IsAligned(rows->shards[0])});
    sinks.push_back({static_cast<float*>(rows->shards[0]), scale});
    queue.Zero(rows->shards[0], rows->limit * rows->width * sizeof(float));
  }
  const Groups groups(queue, gradients, count, shapes);
  groups.SumInto(queue, queue.Upload(sinks));
}

}  // namespace kse::cuda
