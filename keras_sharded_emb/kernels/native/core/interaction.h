// The dot products of each example's vectors with each other, and their gradient.
//
// An example is copied into float32 matrices that are padded to whole vectors, so one product serves
// every width, count and format. It stays in the first-level cache from then on.
#pragma once

#include <utility>

#include "products.h"

namespace kse {

// One input: `count` vectors for each example.
template <typename Element>
struct InteractionPart {
  Element* values;
  int64_t count;
};

// The sizes of an interaction among `count` vectors.
struct InteractionShape {
  int64_t count, width;
  bool with_self;

  // Returns the number of products that a vector has with those before it, and perhaps with itself.
  int64_t PairsOf(int64_t vector) const { return vector + with_self; }
  int64_t Pairs() const { return count * (count - 1) / 2 + (with_self ? count : 0); }
};

namespace interaction {

// The rows of a product that are summed at once. Fewer would leave the multiply-add units waiting.
constexpr int kRows = 8;
constexpr int kPadding = std::max(kRows, kMostLanes);

constexpr int64_t Padded(int64_t size) { return (size + kPadding - 1) / kPadding * kPadding; }

// Reads `count` values as floats, and writes nothing past them.
template <typename Element>
KSE_INLINE void Read(const Element* from, int64_t count, float* to) {
  if (count >= kMostLanes) {
    ForEachVector<kMostLanes>(count, [&](int64_t at) __attribute__((always_inline)) {
      Wide::Store(to + at, Conversions<kMostLanes>::Load(from + at));
    });
  } else if (count >= 4) {
    ForEachVector<4>(count, [&](int64_t at) __attribute__((always_inline)) {
      Lanes<4>::Store(to + at, Conversions<4>::Load(from + at));
    });
  } else {
    for (int64_t at = 0; at < count; ++at) to[at] = Conversions<1>::Load(from + at)[0];
  }
}

// Writes `count` floats as the nearest values of a type.
template <typename Element>
KSE_INLINE void Write(const float* from, int64_t count, Element* to) {
  if (count >= kMostLanes) {
    ForEachVector<kMostLanes>(count, [&](int64_t at) __attribute__((always_inline)) {
      Conversions<kMostLanes>::StoreRounded(to + at, Wide::Load(from + at));
    });
  } else if (count >= 4) {
    ForEachVector<4>(count, [&](int64_t at) __attribute__((always_inline)) {
      Conversions<4>::StoreRounded(to + at, Lanes<4>::Load(from + at));
    });
  } else {
    for (int64_t at = 0; at < count; ++at) StoreNearest(to + at, from[at]);
  }
}

// Calls visit(vector, values) for each of an example's vectors.
template <typename Element, typename Visit>
KSE_INLINE void ForEachOf(const std::vector<InteractionPart<Element>>& parts, int64_t example,
                          int64_t width, Visit&& visit) {
  int64_t vector = 0;
  for (const auto [values, count] : parts) {
    for (int64_t i = 0; i < count; ++i) visit(vector++, values + (example * count + i) * width);
  }
}

// Returns the lanes of `a` and `b` in turns, from the lane `kFirst` of each on.
template <int kFirst, size_t... kLane>
KSE_INLINE Wide::Vector Interleaved(Wide::Vector a, Wide::Vector b, std::index_sequence<kLane...>) {
  return Wide::Vector{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
}

// Transposes a square of kMostLanes rows. Interleaving its halves log2(kMostLanes) times does that.
KSE_INLINE void TransposeSquare(const float* from, int64_t from_step, float* to, int64_t to_step) {
  constexpr int kHalf = kMostLanes / 2;
  constexpr auto kAll = std::make_index_sequence<kMostLanes>();
  Wide::Vector rows[kMostLanes], next[kMostLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kMostLanes; ++i) rows[i] = Wide::Load(from + i * from_step);
#pragma GCC unroll 4
  for (int size = 1; size < kMostLanes; size *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = Interleaved<0>(rows[i], rows[i + kHalf], kAll);
      next[2 * i + 1] = Interleaved<kHalf>(rows[i], rows[i + kHalf], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kMostLanes; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kMostLanes; ++i) Wide::Store(to + i * to_step, rows[i]);
}

// A float32 matrix of zeros, with its rows and columns padded.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns) : rows(Padded(rows)), columns(Padded(columns)) {
    values_ = AlignedFloats(buffer_, this->rows * this->columns);
  }
  Matrix(const Matrix&) = delete;

  float* Row(int64_t row) const { return values_ + row * columns; }

  // Sets this matrix to the transpose of another.
  void Transpose(const Matrix& other) {
    for (int64_t row = 0; row < rows; row += kMostLanes) {
      for (int64_t column = 0; column < columns; column += kMostLanes) {
        TransposeSquare(other.Row(column) + row, other.columns, Row(row) + column, columns);
      }
    }
  }

  // Sets kRows rows of one vector, from `row` and `column` on, to those of `left` times `right`.
  KSE_INLINE void Multiply(const Matrix& left, const Matrix& right, int64_t depth, int64_t row,
                           int64_t column) {
    const int64_t left_step = left.columns, right_step = right.columns, step = columns;
    const float *factors = left.Row(row), *others = right.Row(0) + column;
    float* const target = Row(row) + column;
    Wide::Vector sums[kRows] = {};
    for (int64_t i = 0; i < depth; ++i, ++factors, others += right_step) {
      const Wide::Vector other = Wide::Load(others);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        sums[r] = MultiplyAdd(Splat(factors[r * left_step]), other, sums[r]);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) Wide::Store(target + r * step, sums[r]);
  }

  const int64_t rows, columns;

 private:
  std::vector<float> buffer_;
  float* values_;
};

// Copies an example's vectors into a matrix, and asks the processor for the next example's.
template <typename Element>
KSE_INLINE void ReadExample(const std::vector<InteractionPart<Element>>& parts, int64_t example,
                            int64_t width, bool has_next, const Matrix& vectors) {
  ForEachOf(parts, example, width, [&](int64_t vector, const Element* values) {
    Read(values, width, vectors.Row(vector));
  });
  if (!has_next) return;
  for (const auto [values, count] : parts) {
    PrefetchRow(values + (example + 1) * count * width, count * width);
  }
}

}  // namespace interaction

// Writes the products of the examples from `first` to `last - 1`, row by row of the lower triangle.
template <typename Element>
void Interact(const InteractionShape shape, const std::vector<InteractionPart<Element>>& parts,
              int64_t first, int64_t last, Element* output) {
  using namespace interaction;
  const auto [count, width, with_self] = shape;
  const int64_t pairs = shape.Pairs();
  Matrix vectors(count, width), transposed(width, count), products(count, count);
  Matrix triangle(1, pairs + kMostLanes);
  for (int64_t example = first; example < last; ++example) {
    ReadExample(parts, example, width, example + 1 < last, vectors);
    transposed.Transpose(vectors);
    for (int64_t row = 0; row < count; row += kRows) {
      const int64_t needed = shape.PairsOf(std::min(row + kRows, count) - 1);
      for (int64_t column = 0; column < needed; column += kMostLanes) {
        products.Multiply(vectors, transposed, width, row, column);
      }
    }
    // Each row's last vector runs over, and the next row writes over that.
    float* next = triangle.Row(0);
    for (int64_t row = 0; row < count; next += shape.PairsOf(row++)) {
      for (int64_t column = 0; column < shape.PairsOf(row); column += kMostLanes) {
        Wide::Store(next + column, Wide::Load(products.Row(row) + column));
      }
    }
    Write(triangle.Row(0), pairs, output + example * pairs);
  }
}

// Writes the gradients of those examples' vectors, from `upstream`, which has their products'.
template <typename Element>
void InteractBackward(const InteractionShape shape,
                      const std::vector<InteractionPart<Element>>& parts, const Element* upstream,
                      int64_t first, int64_t last,
                      const std::vector<InteractionPart<Element>>& gradients) {
  using namespace interaction;
  const int64_t count = shape.count, width = shape.width, pairs = shape.Pairs();
  Matrix vectors(count, width), sums(count, width), lower(count, count), symmetric(count, count);
  for (int64_t example = first; example < last; ++example) {
    const Element* next = upstream + example * pairs;
    for (int64_t row = 0; row < count; next += shape.PairsOf(row++)) {
      Read(next, shape.PairsOf(row), lower.Row(row));
    }
    if (example + 1 < last) PrefetchRow(next, pairs);
    ReadExample(parts, example, width, example + 1 < last, vectors);
    symmetric.Transpose(lower);
    for (int64_t at = 0; at < count * symmetric.columns; at += kMostLanes) {
      float* const cells = symmetric.Row(0) + at;
      Wide::Store(cells, Wide::Load(cells) + Wide::Load(lower.Row(0) + at));
    }
    for (int64_t row = 0; row < count; row += kRows) {
      for (int64_t column = 0; column < width; column += kMostLanes) {
        sums.Multiply(symmetric, vectors, count, row, column);
      }
    }
    ForEachOf(gradients, example, width, [&](int64_t vector, Element* values) {
      Write(sums.Row(vector), width, values);
    });
  }
}

}  // namespace kse
