// Stacked features: pooling into columns of one matrix, and the products among its vectors.
#pragma once

#include <deque>

#include "interaction.h"
#include "pool.h"
#include "support.h"

// Features that share a matrix get the bits that they get apart, forward and backward.
inline void CheckColumns() {
  constexpr int64_t kBags = 700, kRows = 90;
  const int64_t total = std::accumulate(std::begin(kWidths), std::end(kWidths), int64_t{0});
  const Floats upstream = RandomFloats(kBags * total);
  Floats shared(kBags * total, NAN), expected = shared;
  std::deque<Matrix> tables;
  std::deque<Feature> features;
  std::vector<kse::PoolJob> jobs;
  int64_t column = 0;
  for (const int64_t width : kWidths) {
    const kse::Rows rows = tables.emplace_back(kRows, width, 1).rows();
    const kse::Bags bags = features.emplace_back(kBags, width % 3, -1, kRows, false).bags();
    jobs.push_back({rows, bags, &shared[column], nullptr, total - width});
    Floats apart(kBags * width), own_gradient(kBags * width);
    CHECK(kse::Pool({{rows, bags, apart.data()}}, Threads(1)));
    for (int64_t bag = 0; bag < kBags; ++bag) {
      std::copy_n(&apart[bag * width], width, &expected[bag * total + column]);
      std::copy_n(&upstream[bag * total + column], width, &own_gradient[bag * width]);
    }
    const auto merged = [&](const kse::Contribution& contribution) {
      kse::Groups groups;
      groups.Build({{contribution}, width}, {0, 0, 1, bags.id_count});
      Floats sums(groups.addresses.size() * width);
      groups.Sum<0>(0, groups.addresses.size(), width, sums.data());
      return sums;
    };
    CHECK(SameBits(merged({bags, &upstream[column], total - width}),
                   merged({bags, own_gradient.data()})));
    column += width;
  }
  CHECK(kse::Pool(jobs, Threads(3)));
  CHECK(SameBits(shared, expected));
}

inline void CheckOneInteraction(const kse::InteractionShape shape) {
  constexpr int64_t kExamples = 3;
  const auto [count, width, with_self] = shape;
  // The first vector is a part of its own.
  Floats values[] = {RandomFloats(kExamples * width), RandomFloats(kExamples * (count - 1) * width)};
  Floats gradients[] = {values[0], values[1]};
  Doubles expected_gradients[] = {Doubles(values[0].size()), Doubles(values[1].size())};
  const Floats upstream = RandomFloats(kExamples * shape.Pairs());
  Doubles expected;
  for (int64_t example = 0; example < kExamples; ++example) {
    const auto start = [&](int64_t vector) {
      return (vector ? example * (shape.count - 1) + vector - 1 : example) * shape.width;
    };
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < i + with_self; ++j) {
        const double of_product = upstream[expected.size()];
        double& product = expected.emplace_back(0);
        for (int64_t column = 0; column < width; ++column) {
          const double left = values[i > 0][start(i) + column];
          const double right = values[j > 0][start(j) + column];
          product += left * right;
          expected_gradients[i > 0][start(i) + column] += of_product * right;
          expected_gradients[j > 0][start(j) + column] += of_product * left;
        }
      }
    }
  }
  const auto parts_of = [&](Floats* both) {
    return std::vector<kse::InteractionPart<float>>{{both[0].data(), 1},
                                                    {both[1].data(), shape.count - 1}};
  };
  Floats products(expected.size(), NAN);
  Threads(2)(kExamples, [&](int64_t example) {
    kse::Interact(shape, parts_of(values), example, example + 1, products.data());
  });
  CHECK(Close(products, expected));
  // The gradients take the place of the vectors.
  kse::InteractBackward(shape, parts_of(gradients), upstream.data(), 0, kExamples,
                        parts_of(gradients));
  CHECK(Close(gradients[0], expected_gradients[0]) && Close(gradients[1], expected_gradients[1]));
}

inline void CheckInteraction() {
  for (const int64_t count : {1, 2, 8, 16, 17, 35}) {
    for (const int64_t width : kWidths) {
      CheckOneInteraction({count, width, false});
      CheckOneInteraction({count, width, true});
    }
  }
}
