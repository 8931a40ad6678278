// The rows with the highest dot products. No score is stored unless it is among the best so far.
//
// A vector holds one score for each of several queries, so every score is summed in the same order
// and equal rows tie exactly, wherever they lie.
#pragma once

#if defined(__FMA__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <limits>

#include "common.h"
#include "scratch.h"

namespace kse {

// See `Kernels.keep_best`. Each query's `k` scores and ids are a heap, with the worst first.
template <typename Id>
struct BestSearch {
  const float *queries, *rows;
  const Id* ids;
  int64_t query_count, row_count, width, k;
  const Id* excluded;
  const int64_t* excluded_splits;
  float* best_scores;
  Id* best_ids;

  // A score of minus infinity marks an empty place.
  void Offer(int64_t query, float score, const Id& id) const {
    float* const scores = best_scores + query * k;
    Id* const kept = best_ids + query * k;
    const auto beats = [&](float own, const Id& own_id, int64_t place) {
      return own > scores[place] || (own == scores[place] && own_id < kept[place]);
    };
    if (score == -std::numeric_limits<float>::infinity() || !beats(score, id, 0)) return;
    const int64_t* const bounds = excluded_splits + query;
    if (std::binary_search(excluded + bounds[0], excluded + bounds[1], id)) return;
    int64_t place = 0;
    for (int64_t child; (child = 2 * place + 1) < k; place = child) {
      if (child + 1 < k && beats(scores[child], kept[child], child + 1)) ++child;
      if (!beats(score, id, child)) break;
      scores[place] = scores[child];
      kept[place] = std::move(kept[child]);
    }
    scores[place] = score;
    kept[place] = id;
  }
};

using Products = Lanes<kMostLanes>::Vector;
// The sums of a tile, two vectors of queries and one of a row fill the 16 registers of AVX2.
constexpr int kTileRows = 6, kTileQueries = 2 * kMostLanes;

// Fused where the processor can, which is twice as fast on many.
KSE_INLINE Products MultiplyAdd(Products a, Products b, Products sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// All the rows, for the queries from `first` on that fit a tile.
template <typename Id>
void SearchTile(const BestSearch<Id>& search, int64_t first) {
  using Vectors = Lanes<kMostLanes>;
  const int64_t width = search.width, count = search.row_count;
  const int queries = std::min<int64_t>(kTileQueries, search.query_count - first);
  std::vector<float> buffer;
  float* const columns = AlignedFloats(buffer, width * kTileQueries);
  std::fill_n(columns, width * kTileQueries, 0.0f);
  // No score reaches the bar of a lane without a query.
  float bars[kTileQueries];
  std::fill_n(bars, kTileQueries, std::numeric_limits<float>::quiet_NaN());
  for (int lane = 0; lane < queries; ++lane) {
    bars[lane] = search.best_scores[(first + lane) * search.k];
    const float* const query = search.queries + (first + lane) * width;
    for (int64_t i = 0; i < width; ++i) columns[i * kTileQueries + lane] = query[i];
  }
  for (int64_t start = 0; start < count; start += kTileRows) {
    const float* rows[kTileRows];
    Products sums[kTileRows][2] = {};
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) rows[r] = search.rows + std::min(start + r, count - 1) * width;
    for (int64_t i = 0; i < width; ++i) {
      const Products low = Vectors::Load(columns + i * kTileQueries);
      const Products high = Vectors::Load(columns + i * kTileQueries + kMostLanes);
#pragma GCC unroll 6
      for (int r = 0; r < kTileRows; ++r) {
        const Products value = rows[r][i] - Products{};
        sums[r][0] = MultiplyAdd(value, low, sums[r][0]);
        sums[r][1] = MultiplyAdd(value, high, sums[r][1]);
      }
    }
    const Products low = Vectors::Load(bars), high = Vectors::Load(bars + kMostLanes);
    Vectors::Bits passed = {};
    float scores[kTileRows][kTileQueries];
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) {
      passed |= (sums[r][0] >= low) | (sums[r][1] >= high);
      Vectors::Store(scores[r], sums[r][0]);
      Vectors::Store(scores[r] + kMostLanes, sums[r][1]);
    }
    if (!AnyNegative<kMostLanes>(passed)) continue;
    for (int lane = 0; lane < queries; ++lane) {
      if (!passed[lane % kMostLanes]) continue;
      for (int r = 0; r < std::min<int64_t>(kTileRows, count - start); ++r) {
        if (!(scores[r][lane] >= bars[lane])) continue;
        search.Offer(first + lane, scores[r][lane], search.ids[start + r]);
        bars[lane] = search.best_scores[(first + lane) * search.k];
      }
    }
  }
}

template <typename Id>
void KeepBest(const BestSearch<Id>& search, const Parallel& parallel) {
  parallel((search.query_count + kTileQueries - 1) / kTileQueries,
           [&](int64_t tile) { SearchTile(search, tile * kTileQueries); });
}

}  // namespace kse
