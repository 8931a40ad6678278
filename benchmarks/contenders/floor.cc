// Touches the memory that a step must touch, and computes next to nothing.
#include <algorithm>
#include <cstdint>

namespace {
constexpr int64_t kAhead = 16;
constexpr int64_t kFloatsPerLine = 16;

void Prefetch(const float* row, int64_t width) {
  for (int64_t column = 0; column < width; column += kFloatsPerLine) __builtin_prefetch(row + column);
}
}  // namespace

struct Table {
  float* rows;
  float* accumulators;
  const int64_t* ids;  // Distinct.
  int64_t count;
  int64_t width;
};

// Reads each row, as the lookup does, then rewrites it and its accumulators, as the update does.
extern "C" float touch(const Table* tables, int64_t table_count) {
  float total = 0;
#pragma omp parallel reduction(+ : total)
  {
    for (const Table* table = tables; table != tables + table_count; ++table) {
      const auto [rows, accumulators, ids, count, width] = *table;
#pragma omp for schedule(static) nowait
      for (int64_t i = 0; i < count; ++i) {
        Prefetch(rows + ids[std::min(i + kAhead, count - 1)] * width, width);
        for (int64_t column = 0; column < width; column += kFloatsPerLine) {
          total += rows[ids[i] * width + column];
        }
      }
    }
    for (const Table* table = tables; table != tables + table_count; ++table) {
      const auto [rows, accumulators, ids, count, width] = *table;
#pragma omp for schedule(static) nowait
      for (int64_t i = 0; i < count; ++i) {
        const int64_t ahead = ids[std::min(i + kAhead, count - 1)] * width, start = ids[i] * width;
        Prefetch(rows + ahead, width);
        Prefetch(accumulators + ahead, width);
        for (int64_t cell = start; cell < start + width; ++cell) {
          rows[cell] += 1;
          accumulators[cell] += 1;
        }
      }
    }
  }
  return total;
}
