// Routing, the check of ids, and the launches that they take.
#pragma once

#include <set>

#include "native/core/requests.h"
#include "support.h"

extern "C" int64_t kse_host_launches();

using Words = std::vector<int32_t>;

// A feature of any kind, with room for its answers.
struct RoutedSample {
  RoutedSample(int64_t bag_count, int64_t ranks)
      : rows(OneOf<int64_t>({4, 50, int64_t{1} << 40})),
        bags(bag_count, OneOf<int64_t>({0, 2, 20}), rows, false, false),
        partition{Below(3), rows, 1 + Below(9), ranks, Below(ranks)}, answer_ids(bags.ids.size()),
        answer_splits(bags.splits.size()), answer_weights(bags.weights.size()) {
    const bool is_hashed = partition.kind == kse::Partition::kHash;
    if (is_hashed) partition.rows = 0;
    for (int64_t& id : bags.ids) id = is_hashed ? kse::Mix(id) : id;
    // An id out of range is routed like any other, and refused once the messages have arrived.
    if (bags.ids.size() && !Below(5)) bags.ids[0] = OneOf<int64_t>({-1, rows, INT64_MIN});
    spec = {Below(4) != 0, !is_hashed && rows <= INT32_MAX, !bags.splits.empty(),
            !bags.weights.empty()};
  }

  kse_feature cuda() {
    const kse_answers answers{answer_ids.data(), answer_splits.data(), answer_weights.data()};
    return {bags.cuda(), partition, spec, answers};
  }

  kse::Route NativeRoute() const {
    const kse::Partition native(kse::Partition::Kind(partition.kind), partition.rows,
                                partition.shards, partition.ranks, partition.first_rank);
    return kse::RouteBags(bags.native(), native, spec.may_merge);
  }

  // Checks that the first `count` answers are the bags `expected`.
  void CheckAnswers(int64_t count, const kse::Bags& expected) const {
    CHECK(count == expected.id_count);
    CHECK(std::equal(expected.ids, expected.ids + count, answer_ids.begin()));
    for (int64_t bag = 0; bag <= bags.count; ++bag) {
      CHECK((answer_splits.empty() ? bag : answer_splits[bag]) == expected.Begin(bag));
    }
    for (int64_t i = 0; i < count; ++i) {
      CHECK((answer_weights.empty() ? 1 : answer_weights[i]) == expected.Weight(i));
    }
  }

  int64_t rows;
  Sample bags;
  kse_partition partition;
  kse_request_spec spec;
  Ids answer_ids, answer_splits;
  Floats answer_weights;
};

// Routes the features, checks each word against the processor's core, and returns the launches.
inline int64_t RouteAndCompare(std::vector<RoutedSample>& samples) {
  const int64_t count = samples.size();
  const int64_t ranks = samples[0].partition.ranks;
  const int64_t bad_id[] = {Below(5) - 1, int64_t(generator())};
  std::vector<kse_feature> features;
  int64_t room = ranks * (4 + 2 * count);
  for (RoutedSample& sample : samples) {
    features.push_back(sample.cuda());
    room += 4 * sample.bags.ids.size();
  }
  Words words(room), lengths(ranks), request_counts(count * ranks), word_counts(count * ranks);
  Ids answer_counts(count);
  const kse_routed routed{words.data(), lengths.data(), request_counts.data(), word_counts.data(),
                          answer_counts.data()};
  const int64_t before = kse_host_launches();
  Run(kse_route, features.data(), count, bad_id, &routed);
  const int64_t launches = kse_host_launches() - before;

  std::vector<kse::Route> routes;
  std::vector<kse::RequestSpec> specs;
  Words expected_lengths(ranks, kse::kBadIdWords);
  for (int64_t i = 0; i < count; ++i) {
    const kse_request_spec& given = samples[i].spec;
    const kse::RequestSpec spec{!!given.has_short_keys, !!given.has_splits, !!given.has_weights};
    const kse::Route& route = routes.emplace_back(samples[i].NativeRoute());
    specs.push_back(spec);
    samples[i].CheckAnswers(answer_counts[i], kse::AnswerBags(route, samples[i].bags.native()));
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const int64_t body = spec.BodyWords(route.key_counts[rank], route.bag_counts[rank]);
      CHECK(request_counts[i * ranks + rank] == route.bag_counts[rank]);
      CHECK(word_counts[i * ranks + rank] == spec.HeaderWords() + body);
      expected_lengths[rank] += spec.HeaderWords() + body;
    }
  }
  Words expected(room);
  kse::WriteRequests(specs, routes, bad_id, ranks, expected.data());
  CHECK(lengths == expected_lengths && words == expected);
  return launches;
}

inline void CheckRoute() {
  std::set<bool> ways;
  for (int round = 0; round < 60; ++round) {
    const int64_t ranks = OneOf<int64_t>({1, 2, 3, 5, 300});
    std::vector<RoutedSample> samples;
    for (int64_t left = 1 + Below(6); left; --left) {
      const RoutedSample& sample = samples.emplace_back(OneOf<int64_t>({0, 1, 7, 40}), ranks);
      const bool has_choice = sample.spec.may_merge && sample.spec.has_splits;
      if (has_choice && sample.bags.ids.size()) ways.insert(sample.NativeRoute().asks_for_rows);
    }
    RouteAndCompare(samples);
  }
  CHECK(ways.size() == 2);
}

// Looks for a bad id among `count` features, checks the result, and returns the launches.
inline int64_t FindAndCompare(int64_t count, int64_t longest) {
  std::vector<Ids> ids(count);
  std::vector<kse_limited_ids> features;
  Ids expected = {-1, -1};
  for (int64_t i = 0; i < count; ++i) {
    const int64_t limit = i && !Below(4) ? 0 : 1 + Below(50);
    ids[i].resize(i ? Below(longest + 1) : longest);
    for (int64_t& id : ids[i]) {
      const bool is_good = limit && Below(count * longest);
      id = is_good ? Below(limit) : OneOf<int64_t>({-1, limit, INT64_MIN, INT64_MAX});
      if (limit && !is_good && expected[0] < 0) expected = {i, id};
    }
    features.push_back({ids[i].data(), int64_t(ids[i].size()), limit});
  }
  Ids found(2);
  const int64_t before = kse_host_launches();
  Run(kse_find_bad_id, features.data(), count, found.data());
  CHECK(found == expected);
  return kse_host_launches() - before;
}

inline void CheckBadId() {
  for (int round = 0; round < 100; ++round) FindAndCompare(1 + Below(6), Below(8));
}

// The numbers are those that CONTRIBUTING.md gives.
inline void CheckLaunches() {
  for (const int64_t count : {1, 1, 1, 1, 1, 1, 1, 1, 26, 200}) {
    std::vector<RoutedSample> samples;
    for (int64_t i = 0; i < count; ++i) samples.emplace_back(16, 4);
    CHECK(RouteAndCompare(samples) == 17);
    CHECK(FindAndCompare(count, 16) == 6);
  }
}
