// A dynamic table's index.
#pragma once

#include <numeric>

#include "native/core/index.h"
#include "support.h"

// Keys come, move and go as in a table that evicts. Both cores must give each the same address.
inline void CheckIndex() {
  Ids universe = {0, -1, INT64_MIN, INT64_MAX};
  while (universe.size() < 300) universe.push_back(generator());
  kse::Index native;
  Ids by_address(universe.size()), slots;
  int64_t held = 0;
  kse_index index{nullptr, 0};
  for (int round = 0; round < 60; ++round) {
    Ids keys(Below(80)), firsts(keys.size()), expected(keys.size()), fresh, addresses;
    for (int64_t& key : keys) key = universe[Below(universe.size())];
    int64_t count = -1;
    Run(kse_index_missing, &index, keys.data(), keys.size(), firsts.data(), &count);
    for (int64_t i = 0; i < count; ++i)
      fresh.push_back(keys[firsts[i]]), addresses.push_back(held + i);
    while (index.capacity < 2 * (held + count)) {
      Ids larger(std::max<int64_t>(4 * index.capacity, 4), -7);
      const kse_index next{larger.data(), int64_t(larger.size() / 2)};
      Run(kse_index_move, &index, &next);
      slots.swap(larger);
      index = next;
    }
    Run(kse_index_put, &index, fresh.data(), count, addresses.data());
    native.MakeRoom(held, native.Find(keys.data(), keys.size(), expected.data()));
    native.Insert(keys.data(), keys.size(), expected.data(), by_address.data(), &held);

    // The first rows go, and the last ones take their addresses.
    const int64_t going = Below(held / 2 + 1);
    Ids holes(going), gone(by_address.begin(), by_address.begin() + going);
    std::iota(holes.begin(), holes.end(), 0);
    held -= going;
    std::copy_n(by_address.begin() + held, going, by_address.begin());
    native.Erase(gone.data(), going);
    native.Redirect(by_address.data(), going, holes.data());
    gone.insert(gone.end(), {12345, going ? gone[0] : 12345});
    Run(kse_index_erase, &index, gone.data(), gone.size());
    Run(kse_index_put, &index, by_address.data(), going, holes.data());

    Ids found(universe.size());
    expected.resize(universe.size());
    Run(kse_index_find, &index, universe.data(), universe.size(), found.data());
    native.Find(universe.data(), universe.size(), expected.data());
    int64_t used = 0;
    for (int64_t i = 0; i < index.capacity; ++i) used += slots[2 * i + 1] != 0;
    CHECK(found == expected && used == held);
  }
}
