// Vectors that are written where they travel from, and read where they arrive. `PackedVectors` in
// kernels/interface.py has the layout.
#pragma once

#include <deque>

#include "merge.h"

namespace kse {

// A view of all features' vectors for all ranks. Those of other ranks lie in one buffer, rank by
// rank, and this rank's own in a second. A *piece* is the vectors of one feature for one rank.
class PackedVectors {
 public:
  // `counts` has a row for each feature, with its number of vectors for each rank.
  PackedVectors(const int32_t* counts, std::vector<int64_t> widths, int64_t ranks, int64_t own_rank)
      : counts_(counts), widths_(std::move(widths)), ranks_(ranks), own_rank_(own_rank),
        starts_(widths_.size() * ranks), sizes_(ranks, 0) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      int64_t& size = rank == own_rank ? own_size_ : others_size_;
      const int64_t before = size;
      for (int64_t feature = 0; feature < features(); ++feature) {
        starts_[feature * ranks + rank] = size;
        size += Count(feature, rank) * widths_[feature];
      }
      if (rank != own_rank) sizes_[rank] = size - before;
    }
  }

  // Sets the two buffers, which have others_size() and own_size() floats.
  void Attach(float* others, float* own) {
    others_ = others;
    own_ = own;
  }

  int64_t features() const { return widths_.size(); }
  int64_t ranks() const { return ranks_; }
  int64_t others_size() const { return others_size_; }
  int64_t own_size() const { return own_size_; }
  // Returns the number of floats that travel to or from each rank.
  const std::vector<int64_t>& sizes() const { return sizes_; }

  int64_t Width(int64_t feature) const { return widths_[feature]; }
  int64_t Count(int64_t feature, int64_t rank) const { return counts_[feature * ranks_ + rank]; }

  // Returns the start of a feature's vectors for a rank.
  float* Piece(int64_t feature, int64_t rank) const {
    return (rank == own_rank_ ? own_ : others_) + starts_[feature * ranks_ + rank];
  }

  // Returns a pointer to each of a feature's vectors, in rank order. The list is valid until this
  // thread asks again.
  const std::vector<float*>& Vectors(int64_t feature) const {
    std::vector<float*>& vectors = PerThread<std::vector<float*>>();
    vectors.clear();
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      const int64_t first = vectors.size(), count = Count(feature, rank), width = Width(feature);
      float* const piece = Piece(feature, rank);
      AtLeast(vectors, first + count);
      for (int64_t i = 0; i < count; ++i) vectors[first + i] = piece + i * width;
    }
    return vectors;
  }

 private:
  const int32_t* counts_;
  std::vector<int64_t> widths_;
  int64_t ranks_, own_rank_, others_size_ = 0, own_size_ = 0;
  std::vector<int64_t> starts_, sizes_;
  float *others_ = nullptr, *own_ = nullptr;
};

// Splits the requests that an owner has joined, and pairs each rank's with its piece of vectors.
class RequestsByRank {
 public:
  // Calls visit(bags, piece) in the order of the ranks. The bags last as long as this object.
  // Returns false if the pieces have another number of vectors than there are requests.
  template <typename Visit>
  bool ForEach(const Bags& all, const PackedVectors& packed, int64_t feature, Visit&& visit) {
    int64_t first = 0;
    for (int64_t rank = 0; rank < packed.ranks(); ++rank) {
      const int64_t count = packed.Count(feature, rank);
      if (first + count > all.bag_count) return false;
      if (count == 0) continue;
      const int64_t begin = all.Begin(first);
      Bags bags = {all.ids + begin, nullptr, all.weights ? all.weights + begin : nullptr,
                   all.Begin(first + count) - begin, count};
      if (all.splits) {
        auto& splits = splits_.emplace_back(all.splits + first, all.splits + first + count + 1);
        for (int64_t& split : splits) split -= begin;
        bags.splits = splits.data();
      }
      visit(bags, packed.Piece(feature, rank));
      first += count;
    }
    return first == all.bag_count;
  }

 private:
  std::deque<std::vector<int64_t>> splits_;
};

// Returns whether every id is from 0 to `limit - 1`.
inline bool AllBelow(const Bags& bags, uint64_t limit) {
  uint64_t highest = 0;
  for (int64_t i = 0; i < bags.id_count; ++i) highest = std::max<uint64_t>(highest, bags.ids[i]);
  return bags.id_count == 0 || highest < limit;
}

// Pools a feature's answers into its own bags. Returns false if the bags name one that is missing.
// Two rows of the output have `gap` floats between them.
inline bool CombineAnswers(const PackedVectors& packed, int64_t feature, const Bags bags,
                           float* output, int64_t gap = 0) {
  const std::vector<float*>& found = packed.Vectors(feature);
  if (!AllBelow(bags, found.size())) return false;
  float* const* const answers = found.data();
  WithWidth(packed.Width(feature), [&, bags, answers, output, gap](auto known) {
    const int64_t width = known() ? known() : packed.Width(feature);
    for (int64_t bag = 0; bag < bags.bag_count; ++bag) {
      float* const row = output + bag * (width + gap);
      SumInRuns<known()>(row, width, bags.Begin(bag), bags.Begin(bag + 1),
                         [&](auto& sum, int64_t i) __attribute__((always_inline)) {
                           sum.Add(answers[bags.ids[i]], bags.Weight(i));
                         });
    }
  });
  return true;
}

// Sets each of a feature's answers to the gradient of the bags that pooled it, times `scale`. It is
// the transpose of CombineAnswers, and returns false when that does.
inline bool SpreadToAnswers(const PackedVectors& packed, int64_t feature, const Bags given,
                            const float* upstream, float scale, int64_t gap = 0) {
  const std::vector<float*>& found = packed.Vectors(feature);
  if (!AllBelow(given, found.size())) return false;
  for (int64_t rank = 0; rank < packed.ranks(); ++rank) {
    const int64_t size = packed.Count(feature, rank) * packed.Width(feature);
    std::fill_n(packed.Piece(feature, rank), size, 0.0f);
  }
  float* const* const answers = found.data();
  const TableGradient table = {{{given, upstream, gap}}, packed.Width(feature)};
  ForEachContribution(table, [&](const Bags bags, const float* gradient, int64_t stride) {
    WithWidth(packed.Width(feature), [&, bags, answers, gradient, stride, scale](auto known) {
      const int64_t width = known() ? known() : packed.Width(feature);
      for (int64_t bag = 0; bag < bags.bag_count; ++bag) {
        for (int64_t i = bags.Begin(bag), end = bags.Begin(bag + 1); i < end; ++i) {
          AddToRow<known()>(answers[bags.ids[i]], gradient + bag * stride, bags.Weight(i) * scale,
                            width);
        }
      }
    });
  });
  return true;
}

}  // namespace kse
