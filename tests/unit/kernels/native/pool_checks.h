// Pool and Spread, against loops in double precision.
#pragma once

#include "pool.h"
#include "support.h"

// Small whole numbers sum exactly, so a column that is added twice or left out cannot hide.
inline void CheckEveryWidth() {
  for (int64_t width = 1; width <= 145; ++width) {
    // The rows start one float into their buffer, as those in a message may.
    Floats table(1 + 3 * width), pooled(1 + width, NAN), spread(1 + 3 * width, NAN);
    for (size_t i = 0; i < table.size(); ++i) table[i] = i;
    const int64_t ids[] = {2, 0, 2}, splits[] = {0, 3};
    const float weights[] = {1, 2, 4};
    const kse::Bags bags{ids, splits, weights, 3, 1};
    CHECK(kse::Pool({{{{&table[1]}, width, 3}, bags, &pooled[1]}}, Threads(1)));
    CHECK(kse::Spread(bags, &table[1], 1, {{&spread[1]}, width, 3}));
    for (int64_t i = 1; i <= width; ++i) {
      CHECK(pooled[i] == 2 * i + 5 * (i + 2 * width));
      CHECK(spread[i] == 2 * i && spread[i + width] == 0 && spread[i + 2 * width] == 5 * i);
    }
  }
}

inline void CheckPool() {
  CheckEveryWidth();
  for (const int64_t width : kWidths) {
    // A table in one shard, one in several, and one with fewer rows than shards. Only large
    // tables are prefetched.
    const int64_t count = width == 16 || width == 45 ? 70000 / width : 50;
    std::vector<Matrix> tables = {{count, width, 1}, {count, width, 3}, {2, width, 3}};
    std::vector<Feature> features = {{width == 3 ? 10000 : 60, 9, -1, tables[0].count, false},
                                     {70, 5, -1, tables[1].count, true},
                                     {40, 0, -1, tables[2].count, width % 2 == 0}};
    tables.push_back({5, width, 1});
    features.push_back({0, 3, 0, 5, false});
    std::vector<Floats> outputs;
    const auto pool = [&](int threads) {
      std::vector<kse::PoolJob> jobs;
      outputs.assign(tables.size(), {});
      for (size_t i = 0; i < tables.size(); ++i) {
        outputs[i].assign(features[i].bag_count * width, NAN);
        jobs.push_back({tables[i].rows(), features[i].bags(), outputs[i].data()});
      }
      return kse::Pool(jobs, Threads(threads));
    };
    CHECK(pool(1));
    const std::vector<Floats> alone = outputs;
    CHECK(pool(3));
    for (size_t table = 0; table < tables.size(); ++table) {
      const Feature& feature = features[table];
      const Floats rows = tables[table].Flat();
      Doubles expected(feature.bag_count * width);
      for (size_t i = 0; i < feature.ids.size(); ++i) {
        for (int64_t column = 0; column < width && feature.ids[i] >= 0; ++column) {
          expected[feature.bag_of[i] * width + column] +=
              feature.Weight(i) * rows[feature.ids[i] * width + column];
        }
      }
      CHECK(Close(outputs[table], expected));
      CHECK(SameBits(outputs[table], alone[table]));
    }
    for (const int64_t beyond : {tables[1].count, INT64_MAX}) {
      features[1].ids.back() = beyond;
      CHECK(!pool(2));
    }
  }
  CHECK(most_tasks > 4);
  CHECK(kse::Pool({}, Threads(2)));
}

inline void CheckSpread() {
  for (const int64_t width : kWidths) {
    for (const int64_t longest : {0, 6}) {
      Matrix target(23, width, 1);
      Feature feature(30, longest, 0, target.count, width % 2);
      const Floats gradient = RandomFloats(feature.bag_count * width);
      Doubles expected(target.count * width);
      for (size_t i = 0; i < feature.ids.size(); ++i) {
        for (int64_t column = 0; column < width; ++column) {
          expected[feature.ids[i] * width + column] +=
              0.25 * feature.Weight(i) * gradient[feature.bag_of[i] * width + column];
        }
      }
      CHECK(kse::Spread(feature.bags(), gradient.data(), 0.25f, target.rows()));
      CHECK(Close(target.Flat(), expected));
      for (const int64_t outside : {int64_t{-1}, target.count, INT64_MAX}) {
        feature.ids[0] = outside;
        CHECK(!kse::Spread(feature.bags(), gradient.data(), 0.25f, target.rows()));
      }
    }
    CHECK(kse::Spread({}, nullptr, 1, Matrix(0, width, 1).rows()));
  }
}
