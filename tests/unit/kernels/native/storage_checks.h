// The key index, growing memory and initial values.
#pragma once

#include "index.h"
#include "mapping.h"
#include "random.h"
#include "support.h"

inline void CheckIndex() {
  for (const size_t count : {0, 4, 10, 11, 2730}) {
    Ids keys = {0, -1, INT64_MIN, INT64_MAX};
    while (keys.size() < count) keys.push_back(int64_t(keys.size()) << 32);
    keys.resize(count);
    std::vector<kse::Index::Slot> slots(kse::Index::CapacityFor(count));
    CHECK(slots.size() > count && kse::Index::Holds(slots.size(), count));
    kse::Index index{slots.data(), int64_t(slots.size())};
    index.Fill(keys.data(), count);

    Ids wanted, expected;
    for (size_t i = count; i-- > 0;) {
      wanted.insert(wanted.end(), {keys[i], keys[i] ^ 2});
      expected.insert(expected.end(), {int64_t(i), -1});
    }
    const Ids exact = wanted;
    Threads(3)(3, [&](int64_t) {
      Ids found(exact.size());
      CHECK(index.Find(exact.data(), exact.size(), found.data()) == int64_t(count));
      CHECK(found == expected);
    });
  }
}

inline void CheckMapping() {
  kse::Mapping mapping;
  // A prime, so that marks fall all over the pages.
  constexpr size_t kStride = 4093;
  const auto mark = [](size_t place) { return char(1 + place % 100); };
  size_t marked = 0;
  for (const size_t bytes : {0, 1, 65537, 3 << 20, 4 << 20, (9 << 20) + 1}) {
    CHECK(mapping.Grow(bytes) && mapping.size() >= bytes);
    for (size_t place = 0; place < mapping.size(); place += kStride) {
      CHECK(mapping.data()[place] == (place < marked ? mark(place) : 0));
      mapping.data()[place] = mark(place);
    }
    marked = mapping.size();
  }
  CHECK(!mapping.Grow(size_t{1} << 60) && mapping.size() == marked);
  const kse::Mapping moved(std::move(mapping));
  CHECK(!mapping.data() && moved.data()[kStride] == mark(kStride));
}

// SplitMix64 as a generator, where the kernel computes each column directly.
inline uint64_t NextRandom(uint64_t& state) {
  uint64_t z = state += 0x9E3779B97F4A7C15ULL;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ z >> 27) * 0x94D049BB133111EBULL;
  return z ^ z >> 31;
}

inline void CheckUniform() {
  const Ids ids = {0, 1, -1, 12345, INT64_MIN, INT64_MAX};
  for (const int64_t width : kWidths) {
    for (const float scale : {0.0f, 8.0f}) {
      const kse::Uniform uniform{generator(), -3, scale};
      Floats rows(ids.size() * width, NAN);
      Threads(3)(ids.size(), [&](int64_t i) { uniform.Fill(ids[i], width, &rows[i * width]); });
      Doubles expected;
      for (const int64_t id : ids) {
        uint64_t seed = (id ^ uniform.seed) - 0x9E3779B97F4A7C15ULL, state = NextRandom(seed);
        for (int64_t i = 0; i < width; ++i) {
          expected.push_back(-3 + scale * 0x1p-64 * NextRandom(state));
        }
      }
      CHECK(Close(rows, expected));
    }
  }
}
