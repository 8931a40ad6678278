// The key index, admission, eviction, growing memory and initial values.
#pragma once

#include <array>

#include "admission.h"
#include "eviction.h"
#include "index.h"
#include "mapping.h"
#include "shared/random.h"
#include "ranking.h"
#include "support.h"

// Against a pass over all keys, with fewer and with more cells than the index has slots.
inline void CheckCells(const kse::Index& index, const Ids& keys) {
  const int64_t cell_count = int64_t{1} << generator() % 16;
  const Ids cells = {int64_t(kse::Mix(keys[0]) % cell_count), int64_t(generator() % cell_count)};
  std::vector<std::pair<int64_t, int64_t>> expected, found;
  for (const int64_t key : keys) {
    for (const int64_t i : {0, 1}) {
      if (int64_t(kse::Mix(key) % cell_count) == cells[i]) expected.push_back({i, key});
    }
  }
  for (const auto& x : index.KeysInCells(cells.data(), 2, cell_count)) {
    found.push_back({x.position, x.key});
  }
  std::sort(expected.begin(), expected.end());
  std::sort(found.begin(), found.end());
  CHECK(found == expected);
}

// Against std::map, through growth, removal and moves at random.
inline void CheckIndex() {
  kse::Index index;
  std::map<int64_t, int64_t> expected;
  Ids by_address;
  int64_t held = 0;
  for (int round = 0; round < 1500; ++round) {
    Ids keys = {0, -1, INT64_MIN, INT64_MAX};
    for (int n = generator() % (round % 500 == 99 ? 900 : 12); n > 0; --n) {
      keys.push_back(int64_t(generator() % 9000) << 32);
    }
    Ids found(keys.size());
    const int64_t missing = index.Find(keys.data(), keys.size(), found.data());
    for (size_t i = 0; i < keys.size(); ++i) {
      CHECK(found[i] == (expected.count(keys[i]) ? expected[keys[i]] : -1));
    }
    CHECK(missing == std::count(found.begin(), found.end(), -1));
    index.MakeRoom(held, missing);
    by_address.resize(held + missing);
    index.Insert(keys.data(), keys.size(), found.data(), by_address.data(), &held);
    for (size_t i = 0; i < keys.size(); ++i) {
      CHECK(found[i] == expected.emplace(keys[i], expected.size()).first->second);
    }
    if (round % 4 == 0) CheckCells(index, Ids(by_address.begin(), by_address.begin() + held));
    const int64_t hole = generator() % held--;
    index.Erase(&by_address[hole], 1);
    expected.erase(by_address[hole]);
    if (hole == held) continue;
    expected[by_address[hole] = by_address[held]] = hole;
    index.Redirect(&by_address[hole], 1, &hole);
  }
  CHECK(held > 3000);
  Threads(3)(3, [&](int64_t) {
    Ids found(held), all(held);
    std::iota(all.begin(), all.end(), 0);
    CHECK(index.Find(by_address.data(), held, found.data()) == 0 && found == all);
  });
}

// Against a sort of all rows, while they come, change and go.
inline void CheckRanking() {
  kse::MinimumTree tree;
  Ids first, second, keys;
  for (int round = 0; round < 60; ++round) {
    const int64_t before = keys.size();
    const int64_t size =
        std::max<int64_t>(1, before + generator() % 700 - (round < 40 ? 200 : 900));
    Ids changed(std::abs(size - before));
    std::iota(changed.begin(), changed.end(), std::min(size, before));
    for (int n = 0; n < 50; ++n) changed.push_back(generator() % size);
    for (Ids* column : {&first, &second, &keys}) column->resize(size);
    for (const int64_t at : changed) {
      if (at < size)
        first[at] = generator() % 9, second[at] = generator() % 3, keys[at] = generator();
    }
    const kse::Scores scores = {first.data(), second.data(), keys.data(), size};
    tree.Refresh(scores, changed);
    std::vector<std::array<int64_t, 4>> all, found;
    for (int64_t at = 0; at < size; ++at) all.push_back({first[at], second[at], keys[at], at});
    const size_t count = round % 3 ? generator() % 600 : 1;
    std::sort(all.begin(), all.end());
    all.resize(std::min(all.size(), count));
    for (const auto& x : tree.Lowest(scores, count)) {
      CHECK(found.empty() || found.back()[3] < x.position);
      found.push_back({x.first, x.second, x.key, x.position});
    }
    std::sort(found.begin(), found.end());
    CHECK(found == all);
  }
}

// A dynamic table without rows, put together from the core as the ops do it.
struct CountedKeys {
  kse::Index index;
  kse::MinimumTree tree;
  Ids keys, counts, last_steps;
  std::vector<uint8_t> changed = std::vector<uint8_t>(20);

  kse::Scores scores() const {
    return {last_steps.data(), counts.data(), keys.data(), int64_t(keys.size())};
  }

  Ids Find(const Ids& wanted, bool create) {
    Ids addresses(wanted.size());
    const int64_t missing = index.Find(wanted.data(), wanted.size(), addresses.data());
    if (!create) return addresses;
    int64_t held = keys.size();
    index.MakeRoom(held, missing);
    keys.resize(held + missing);
    index.Insert(wanted.data(), wanted.size(), addresses.data(), keys.data(), &held);
    for (Ids* column : {&keys, &counts, &last_steps}) column->resize(held);
    return addresses;
  }

  void Count(const Ids& addresses, const int64_t* changes, int64_t step) {
    const kse::Counters counters = {
        counts.data(), last_steps.data(), {changed.data(), int64_t(changed.size())}};
    counters.Add(addresses.data(), changes, addresses.size(), step);
    tree.Refresh(scores(), addresses);
  }

  void Remove(const Ids& addresses) {
    const int64_t old_size = keys.size(), size = old_size - addresses.size();
    const kse::Moves moves = kse::PlanMoves(old_size, addresses.data(), addresses.size());
    for (const int64_t address : addresses) index.Erase(&keys[address], 1);
    for (Ids* column : {&keys, &counts, &last_steps}) {
      kse::MoveRows(moves, reinterpret_cast<char*>(column->data()), sizeof(int64_t));
      column->resize(size);
    }
    for (const int64_t& hole : moves.holes) index.Redirect(&keys[hole], 1, &hole);
    Ids touched = moves.holes;
    for (int64_t freed = size; freed < old_size; ++freed) touched.push_back(freed);
    tree.Refresh(scores(), touched);
  }
};

// Against a map from each key to its count, of which only those that reach 3 have a row.
inline void CheckAdmission() {
  CountedKeys table, waiting;
  std::map<int64_t, int64_t> seen;
  for (int64_t step = 1; step <= 40; ++step) {
    Ids keys(generator() % 5 ? generator() % 90 : 0);
    for (int64_t& key : keys) ++seen[key = generator() % 500 - 250];
    const kse::Candidates candidates = {waiting.index, waiting.counts.data(),
                                        int64_t(waiting.counts.size())};
    const kse::Admission admission = Admit(table.index, candidates, 3, keys.data(), keys.size());
    for (size_t i = 0; i < admission.due.size(); ++i) {
      CHECK(keys[admission.due_positions[i]] == admission.due[i]);
    }
    table.Count(table.Find(admission.due, true), admission.carried.data(), step);
    table.Count(table.Find(keys, false), nullptr, step);
    waiting.Count(waiting.Find(admission.unknown, true), admission.changes.data(), step);
    for (const auto& [key, count] : seen) {
      const int64_t address = table.Find({key}, false)[0], place = waiting.Find({key}, false)[0];
      CHECK(count < 3 ? address < 0 : table.counts.at(address) == count);
      CHECK(waiting.counts.at(place) == (count < 3 ? count : 0));
      CHECK((waiting.last_steps[place] == 0) == (count >= 3));
    }
  }
  CHECK(table.keys.size() > 160 && table.changed == std::vector<uint8_t>(20, 255));
}

// Against a sort of all keys, for a table on three ranks of which the first has most.
inline void CheckEviction() {
  constexpr int64_t kRanks = 3, kCapacity = 6000;
  CountedKeys ranks[kRanks];
  std::map<int64_t, std::array<int64_t, 3>> expected;
  for (int64_t step = 1; step <= 25; ++step) {
    Ids keys[kRanks];
    for (int n = generator() % 2500; n > 0; --n) {
      const int64_t key = generator() % 30000;
      keys[key % 5 % 4 % kRanks].push_back(key);
      expected[key] = {step, expected[key][1] + 1, key};
    }
    for (int64_t rank = 0; rank < kRanks; ++rank) {
      ranks[rank].Count(ranks[rank].Find(keys[rank], true), nullptr, step);
    }
    const int64_t count = std::max<int64_t>(expected.size() - kCapacity, 0);
    std::vector<kse::Scored> own[kRanks];
    kse::Choice choices[kRanks] = {{{}, false}};
    for (int64_t length = 1; !choices[0].is_final; length = std::min(2 * length, count)) {
      std::vector<kse::Proposal> proposals;
      for (int64_t rank = 0; rank < kRanks; ++rank) {
        own[rank] = ranks[rank].tree.Lowest(ranks[rank].scores(), length);
        for (const auto& x : own[rank]) proposals.push_back({1, {x.first, x.second, x.key, rank}});
      }
      for (int64_t rank = 0; rank < kRanks; ++rank) {
        choices[rank] = Choose(proposals.data(), proposals.size(), {0, count}, {0, length}, rank);
      }
    }
    std::vector<std::array<int64_t, 3>> kept, found;
    for (int64_t rank = 0; rank < kRanks; ++rank) {
      CountedKeys& table = ranks[rank];
      Ids addresses;
      for (const int64_t i : choices[rank].taken) addresses.push_back(own[rank][i].position);
      table.Remove(addresses);
      for (const int64_t at : table.Find(table.keys, false)) {
        found.push_back({table.last_steps.at(at), table.counts[at], table.keys[at]});
      }
    }
    for (const auto& entry : expected) kept.push_back(entry.second);
    std::sort(kept.begin(), kept.end());
    std::sort(found.begin(), found.end());
    for (int64_t i = 0; i < count; ++i) expected.erase(kept[i][2]);
    CHECK(std::equal(kept.begin() + count, kept.end(), found.begin(), found.end()));
  }
  CHECK(expected.size() == kCapacity);
  std::string text = "012345678";
  kse::MoveRows({{0}, {2}}, text.data(), 3);
  kse::FillWith("ab", text.data() + 3, text.data() + 9);
  CHECK(text == "678ababab");
}

inline void CheckMapping() {
  kse::Mapping mapping;
  // A prime, so that marks fall all over the pages.
  constexpr size_t kStride = 4093;
  const auto mark = [](size_t offset) { return char(1 + offset % 100); };
  size_t marked = 0;
  for (const size_t bytes : {0, 1, 65537, 3 << 20, 4 << 20, (9 << 20) + 1}) {
    mapping.Grow(bytes);
    CHECK(mapping.size() >= bytes);
    for (size_t offset = 0; offset < mapping.size(); offset += kStride) {
      CHECK(mapping.data()[offset] == (offset < marked ? mark(offset) : 0));
      mapping.data()[offset] = mark(offset);
    }
    marked = mapping.size();
  }
  CHECK(Fails([&] { mapping.Grow(size_t{1} << 60); }) && mapping.size() == marked);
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
