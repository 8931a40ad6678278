// Pools the rows of an export's mapped files, for all of a request's lookups in one call.
//
// The structs are all 64-bit fields, which serving/mapped.py writes in this order.
#pragma once

#include "common.h"

namespace kse {

// A piece of a dump. One of deleted keys has no rows.
struct MappedPiece {
  const char* rows;
  const float* scales;
  const int64_t *keys, *text_ends;
  const char* texts;
  int64_t text_bytes, size, start;
};

// A key's place is 0 in a free slot, and otherwise has its piece, from 1, above its position.
struct KeySlot {
  int64_t key, place;
};
constexpr int kPositionBits = 40;

// Pieces with keys, of which the later count. Without slots, each is searched in turn.
struct KeyedPieces {
  const MappedPiece* pieces;
  int64_t count;
  KeySlot* slots;
  int64_t slot_count;

  KeySlot& Home(int64_t key) const { return slots[Mix(key) & (slot_count - 1)]; }

  KeySlot& SlotOf(int64_t key) const {
    KeySlot* slot = &Home(key);
    while (slot->place && slot->key != key) slot = slot + 1 == slots + slot_count ? slots : slot + 1;
    return *slot;
  }

  void FillSlots() const {
    for (int64_t number = 0; number < count; ++number) {
      const int64_t *const keys = pieces[number].keys, size = pieces[number].size;
      for (int64_t i = 0; i < size; ++i) {
        __builtin_prefetch(&Home(keys[std::min(i + 16, size - 1)]), 1);
        SlotOf(keys[i]) = {keys[i], (number + 1) << kPositionBits | i};
      }
    }
  }

  const MappedPiece* Find(int64_t key, int64_t* position) const {
    if (slots) {
      const int64_t place = SlotOf(key).place;
      *position = place & ((int64_t{1} << kPositionBits) - 1);
      return place ? pieces + (place >> kPositionBits) - 1 : nullptr;
    }
    for (int64_t number = count; number--;) {
      const int64_t *const keys = pieces[number].keys, size = pieces[number].size;
      *position = std::lower_bound(keys, keys + size, key) - keys;
      if (*position < size && keys[*position] == key) return pieces + number;
    }
    return nullptr;
  }
};

// `values` is null for a row of zeros.
struct MappedRow {
  const char* values;
  float scale;
};

struct MappedTable {
  KeyedPieces base, changes;
  // A dynamic table has the limit -1. A fixed one's pieces are runs, or every `step`-th id.
  int64_t limit, step, width, value_bytes;

  const MappedPiece* Find(int64_t id, int64_t* position) const {
    if (const MappedPiece* piece = changes.Find(id, position)) return piece->rows ? piece : nullptr;
    if (limit < 0) return base.Find(id, position);
    if (step > 1) {
      *position = id / step;
      return base.pieces + id % step;
    }
    const auto starts_later = [](int64_t id, const MappedPiece& piece) { return id < piece.start; };
    const MappedPiece* const piece =
        std::upper_bound(base.pieces, base.pieces + base.count, id, starts_later) - 1;
    *position = id - piece->start;
    return piece;
  }

  // A string's row is at its home, or at the id after it; see specs/texts.py.
  const MappedPiece* FindText(int64_t home, const char* text, int64_t length, int64_t* at) const {
    for (const int64_t id : {home, home + 1}) {
      const MappedPiece* const piece = Find(id, at);
      if (!piece) continue;
      const int64_t start = *at ? piece->text_ends[*at - 1] : 0, end = piece->text_ends[*at];
      if (start < 0 || end < start || end > piece->text_bytes) throw std::out_of_range("texts");
      if (end - start == length && std::equal(text, text + length, piece->texts + start)) {
        return piece;
      }
    }
    return nullptr;
  }
};

// Lookups end to end. `texts` and `text_ends` are for tables with string keys.
struct JoinedBags {
  const int64_t *ids, *lengths;
  const float* weights;
  const char* texts;
  const int64_t* text_ends;
};

// Writes each bag's weighted sum. `row_at(i)` is called once for each id, in order.
template <typename Element, typename Sum, typename RowAt>
KSE_INLINE void SumBag(RowAt& row_at, const float* weights, int64_t first, int64_t last,
                       int64_t width, Sum* __restrict sum) {
  std::fill_n(sum, width, 0);
  for (int64_t i = first; i < last; ++i) {
    const MappedRow row = row_at(i);
    const Element* const values = reinterpret_cast<const Element*>(row.values);
    for (int64_t c = 0; values && c < width; ++c) {
      if constexpr (std::is_same_v<Element, Float16>) {
        sum[c] += Conversions<1>::Load(values + c)[0] * weights[i];
      } else if constexpr (std::is_same_v<Element, int8_t>) {
        sum[c] += values[c] * row.scale * weights[i];
      } else {
        sum[c] += values[c] * weights[i];
      }
    }
  }
}

template <typename Element, typename RowAt>
void SumMappedBags(RowAt row_at, const JoinedBags& bags, int64_t count, int64_t width, float* sums) {
  // As LONGEST_RUN in portable/bags.py.
  constexpr int64_t kLongestInFloat = 1024;
  for (int64_t bag = 0, first = 0; bag < count; first += bags.lengths[bag++], sums += width) {
    const int64_t last = first + bags.lengths[bag];
    if (last - first <= kLongestInFloat) {
      SumBag<Element>(row_at, bags.weights, first, last, width, sums);
      continue;
    }
    std::vector<double> exact(width);
    SumBag<Element>(row_at, bags.weights, first, last, width, exact.data());
    std::copy(exact.begin(), exact.end(), sums);
  }
}

// One lookup. Throws if an id is out of range, or the files are damaged.
inline void PoolMapped(const MappedTable& table, const JoinedBags& bags, int64_t id_count,
                       int64_t bag_count, float* sums) {
  // A run's slots, then any strings, and then its rows are all on their way from memory at once.
  constexpr int64_t kRun = 64;
  MappedRow rows[kRun];
  const int64_t row_bytes = table.width * table.value_bytes;
  const auto row_at = [&](int64_t first) {
    if (first % kRun) return rows[first % kRun];
    const int64_t last = std::min(first + kRun, id_count);
    for (const KeyedPieces* keyed : {&table.base, &table.changes}) {
      for (int64_t i = first; keyed->slots && i < last; ++i) {
        __builtin_prefetch(&keyed->Home(bags.ids[i]));
      }
    }
    for (int pass = 0; bags.text_ends && pass < 2; ++pass) {
      for (int64_t i = first, at; i < last; ++i) {
        const MappedPiece* const piece = table.Find(bags.ids[i], &at);
        if (piece && !pass) __builtin_prefetch(piece->text_ends + at);
        if (piece && pass && at && uint64_t(piece->text_ends[at - 1]) < uint64_t(piece->text_bytes)) {
          __builtin_prefetch(piece->texts + piece->text_ends[at - 1]);
        }
      }
    }
    for (int64_t i = first, at; i < last; ++i) {
      const int64_t id = bags.ids[i];
      if (table.limit >= 0 && (id < 0 || id >= table.limit)) throw std::out_of_range("id");
      const int64_t* const ends = bags.text_ends;
      const MappedPiece* const piece =
          ends ? table.FindText(id, bags.texts + ends[i], ends[i + 1] - ends[i], &at)
               : table.Find(id, &at);
      MappedRow& row = rows[i - first] = {nullptr, 0};
      if (!piece) continue;
      row = {piece->rows + at * row_bytes, piece->scales ? piece->scales[at] : 1};
      for (int64_t b = 0; b < std::min<int64_t>(row_bytes, 256); b += 64) {
        __builtin_prefetch(row.values + b);
      }
    }
    return rows[0];
  };
  table.value_bytes == 4   ? SumMappedBags<float>(row_at, bags, bag_count, table.width, sums)
  : table.value_bytes == 2 ? SumMappedBags<Float16>(row_at, bags, bag_count, table.width, sums)
                           : SumMappedBags<int8_t>(row_at, bags, bag_count, table.width, sums);
}

// Returns false if any lookup has failed. `text_ends` starts with a zero.
inline bool PoolLookups(const MappedTable* const* tables, const int64_t* id_counts,
                        const int64_t* bag_counts, int64_t count, JoinedBags bags, float* sums) {
  try {
    for (int64_t n = 0; n < count; sums += bag_counts[n] * tables[n]->width, ++n) {
      PoolMapped(*tables[n], bags, id_counts[n], bag_counts[n], sums);
      bags = {bags.ids + id_counts[n], bags.lengths + bag_counts[n], bags.weights + id_counts[n],
              bags.texts, bags.text_ends ? bags.text_ends + id_counts[n] : nullptr};
    }
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

}  // namespace kse
