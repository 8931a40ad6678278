// Finds the rows with the lowest scores without a scan. A tree's node has the lowest scores among
// 16 rows or nodes, so the rows up to any bound are under the nodes up to that bound.
#pragma once

#include <limits>

#include "mapping.h"
#include "scored.h"
#include "shared/bits.h"

// A loop over a group's members. It is not unrolled, which would keep it from being vectorized.
#define KSE_FOR_EACH_LANE(lane) \
  _Pragma("GCC unroll 1") for (uint64_t lane = 0; lane < kFanOut; ++lane)

namespace kse {

// A table's three columns of scores. No two keys are equal.
struct Scores {
  const int64_t *first, *second, *keys;
  int64_t size;
};

// A tree over a table's rows, in which each node has the lowest scores below it. Level 0 is the
// rows themselves, and is not copied. The children of one node are a *group*, whose number is that
// node's position.
class MinimumTree {
 public:
  // Updates the nodes above the rows at the `changed` addresses, which have changed, come or gone.
  // An address may repeat, and a negative one is skipped.
  void Refresh(const Scores& scores, std::vector<int64_t> changed) {
    changed.erase(std::remove_if(changed.begin(), changed.end(), [](int64_t x) { return x < 0; }),
                  changed.end());
    if (changed.empty()) return;
    MakeRoom(std::max(scores.size, 1 + *std::max_element(changed.begin(), changed.end())));
    for (int level = 1; level <= kLevels; ++level) {
      ToAffectedParents(scores, level, &changed);
      Recompute(scores, level, &changed);
    }
  }

  // Returns the `count` lowest rows, or all if there are fewer, by ascending address.
  //
  // Those rows lie under anything from `count` nodes of a level to a 16th of the level below, and
  // only a search can tell. So it follows a few more nodes than earlier calls needed, and tries
  // again with more if that finds too few rows. The result never depends on this guess.
  std::vector<Scored> Lowest(const Scores& scores, size_t count) {
    count = std::min<size_t>(count, scores.size);
    if (!count) return {};
    MakeRoom(scores.size);
    for (size_t& breadth : breadths_) breadth = std::min(breadth, 2 * count + kLeastBreadth);
    std::vector<Scored> found;
    while (!Descend(scores, &found) && found.size() < count) {
      for (size_t& breadth : breadths_) breadth *= 2;
    }
    if (found.size() > count) {
      std::vector<Scored> reordered = found;
      KeepUpTo(SelectNth(&reordered, count - 1), &found);
    }
    LearnBreadths(scores.size, found);
    return found;
  }

 private:
  // One group is at the top, for up to 2^40 rows.
  static constexpr int kBits = 4, kFanOut = 1 << kBits, kLevels = 9;
  // All three scores of a node without rows.
  static constexpr int64_t kNothing = std::numeric_limits<int64_t>::max();
  static constexpr size_t kLeastBreadth = 8;
  // How many groups ahead of their use the loops prefetch.
  static constexpr size_t kAhead = 8;

  // A group's scores by column, so that one instruction compares many.
  struct alignas(64) Group {
    int64_t first[kFanOut], second[kFanOut], keys[kFanOut];
    uint8_t lowest_child[kFanOut];
  };

  // Points to the columns of one group, in the tree or in the table.
  struct GroupView {
    const int64_t *first, *second, *keys;

    KSE_INLINE Scored At(int lane, int64_t position) const {
      return {first[lane], second[lane], keys[lane], position};
    }

    // Returns a bit for each member that is not above `bound`.
    KSE_INLINE uint64_t UpTo(const Scored& bound) const {
      uint64_t bits = 0;
      KSE_FOR_EACH_LANE(i) {
        const bool by_second =
            (second[i] < bound.second) | ((second[i] == bound.second) & (keys[i] <= bound.key));
        bits |= uint64_t((first[i] < bound.first) | ((first[i] == bound.first) & by_second)) << i;
      }
      return bits;
    }

    // Returns the lowest member, with its lane as its position. It has no branch to mispredict.
    KSE_INLINE Scored Lowest() const {
      int64_t least_first = kNothing, least_second = kNothing, least_key = kNothing;
      KSE_FOR_EACH_LANE(i) least_first = Least(least_first, first[i]);
      KSE_FOR_EACH_LANE(i) {
        least_second = Least(least_second, OrNothing(second[i], first[i] ^ least_first));
      }
      KSE_FOR_EACH_LANE(i) {
        const int64_t difference = (first[i] ^ least_first) | (second[i] ^ least_second);
        least_key = Least(least_key, OrNothing(keys[i], difference));
      }
      Scored lowest = {least_first, least_second, least_key, 0};
      lowest.position = __builtin_ctzll(UpTo(lowest));
      return lowest;
    }
  };

  // Returns `score` if `difference` is 0, and otherwise kNothing. With `?:` instead of the mask,
  // compilers do not vectorize the loop around it.
  static KSE_INLINE int64_t OrNothing(int64_t score, int64_t difference) {
    const int64_t mask = -int64_t(difference != 0);
    return (score & ~mask) | (kNothing & mask);
  }

  // Returns the number of nodes at a level, for `size` rows.
  static int64_t Count(int level, int64_t size) { return ((size - 1) >> (kBits * level)) + 1; }

  static void Empty(Group* group) {
    for (int64_t* column : {group->first, group->second, group->keys}) {
      std::fill_n(column, kFanOut, kNothing);
    }
  }

  Group& GroupAt(int level, int64_t number) const { return groups_[level - 1].As<Group>()[number]; }

  // Gives every level its groups for `size` rows. New ones are empty.
  void MakeRoom(int64_t size) {
    for (int level = 1; level <= kLevels; ++level) {
      const int64_t needed = Count(level + 1, size);
      groups_[level - 1].Reserve(needed * sizeof(Group));
      for (int64_t& made = group_counts_[level - 1]; made < needed; ++made) {
        Empty(&GroupAt(level, made));
      }
    }
  }

  // Returns a group of any level. One that reaches beyond the table is copied to `padded`.
  KSE_INLINE GroupView View(const Scores& scores, int level, int64_t number, Group* padded) const {
    if (level) {
      const Group& group = GroupAt(level, number);
      return {group.first, group.second, group.keys};
    }
    const int64_t start = number << kBits;
    if (start + kFanOut <= scores.size) {
      return {scores.first + start, scores.second + start, scores.keys + start};
    }
    Empty(padded);
    for (int64_t address = start; address < scores.size; ++address) {
      padded->first[address - start] = scores.first[address];
      padded->second[address - start] = scores.second[address];
      padded->keys[address - start] = scores.keys[address];
    }
    return {padded->first, padded->second, padded->keys};
  }

  // Asks the processor to fetch a group of any level, unless it reaches beyond the table.
  KSE_INLINE void Prefetch(const Scores& scores, int level, int64_t number) const {
    if (!level && (number + 1) << kBits > scores.size) return;
    const GroupView group = View(scores, level, number, nullptr);
    for (const int64_t* column : {group.first, group.second, group.keys}) {
      __builtin_prefetch(column);
      __builtin_prefetch(column + kFanOut / 2);
    }
  }

  // Returns a node of any level, also of level 0.
  KSE_INLINE Scored At(const Scores& scores, int level, int64_t position) const {
    if (level) return View(scores, level, position >> kBits, nullptr).At(position % kFanOut, 0);
    if (position >= scores.size) return {kNothing, kNothing, kNothing, 0};
    return {scores.first[position], scores.second[position], scores.keys[position], 0};
  }

  // Replaces changed children with those of their parents at `level` that may change too: a
  // parent's lowest child has changed, or another has become lower.
  void ToAffectedParents(const Scores& scores, int level, std::vector<int64_t>* changed) const {
    std::vector<int64_t>& nodes = *changed;
    size_t kept = 0;
    for (size_t i = 0; i < nodes.size(); ++i) {
      const int64_t ahead = nodes[std::min(i + 2 * kAhead, nodes.size() - 1)] >> kBits;
      const Group& coming = GroupAt(level, ahead >> kBits);
      __builtin_prefetch(coming.lowest_child);
      __builtin_prefetch(coming.first + ahead % kFanOut);
      __builtin_prefetch(coming.second + ahead % kFanOut);
      const int64_t child = nodes[i], parent = child >> kBits;
      if (kept && nodes[kept - 1] == parent) continue;
      const int lowest = GroupAt(level, parent >> kBits).lowest_child[parent % kFanOut];
      const Scored own = At(scores, level - 1, child), node = At(scores, level, parent);
      // A row that was just seen nearly always fails on its first score.
      if (lowest == child % kFanOut || (own.first <= node.first && own < node)) {
        nodes[kept++] = parent;
      }
    }
    nodes.resize(kept);
  }

  // Sets some nodes of a level from their children, and keeps those that have changed.
  void Recompute(const Scores& scores, int level, std::vector<int64_t>* positions) {
    std::vector<int64_t>& nodes = *positions;
    size_t kept = 0;
    Group padded;
    for (size_t i = 0; i < nodes.size(); ++i) {
      Prefetch(scores, level - 1, nodes[std::min(i + kAhead, nodes.size() - 1)]);
      const Scored least = View(scores, level - 1, nodes[i], &padded).Lowest();
      Group& group = GroupAt(level, nodes[i] >> kBits);
      const int lane = nodes[i] % kFanOut;
      const bool has_changed = (std::exchange(group.first[lane], least.first) != least.first) |
                               (std::exchange(group.second[lane], least.second) != least.second) |
                               (std::exchange(group.keys[lane], least.key) != least.key);
      group.lowest_child[lane] = least.position;
      nodes[kept] = nodes[i];
      kept += has_changed;
    }
    nodes.resize(kept);
  }

  // Sets `found` to all rows up to some bound, by ascending address. The bound is lowered on the
  // way down, so that each level keeps about its breadth of nodes. Returns true if it never was.
  bool Descend(const Scores& scores, std::vector<Scored>* found) const {
    Scored bound = {kNothing - 1, kNothing, kNothing, 0};
    bool has_all = true;
    std::vector<Scored> parents;
    found->assign(1, bound);
    Group padded;
    for (int level = kLevels; level >= 0; --level) {
      parents.swap(*found);
      found->clear();
      found->reserve(2 * parents.size());
      for (size_t i = 0; i < parents.size(); ++i) {
        Prefetch(scores, level, parents[std::min(i + kAhead, parents.size() - 1)].position);
        const int64_t number = parents[i].position;
        const GroupView group = View(scores, level, number, &padded);
        for (uint64_t bits = group.UpTo(bound); bits; bits &= bits - 1) {
          const int lane = __builtin_ctzll(bits);
          found->push_back(group.At(lane, (number << kBits) + lane));
        }
      }
      if (!level || found->size() <= breadths_[level - 1]) continue;
      bound = AboutNthLowest(*found, breadths_[level - 1]);
      KeepUpTo(bound, found);
      has_all = false;
    }
    return has_all;
  }

  // Returns an entry that has about `place` others below it, from a sample.
  static Scored AboutNthLowest(const std::vector<Scored>& entries, size_t place) {
    // An odd stride does not keep meeting the same member of each group.
    const size_t stride = place / 1024 | 1;
    std::vector<Scored> sample;
    for (size_t i = 0; i < entries.size(); i += stride) sample.push_back(entries[i]);
    return SelectNth(&sample, place / stride);
  }

  // Sets each breadth to a little more than the number of nodes above the `lowest` rows. It falls
  // slowly, since a search that is too narrow costs more than one that is too broad.
  void LearnBreadths(int64_t size, const std::vector<Scored>& lowest) {
    for (int level = 1; level <= kLevels; ++level) {
      size_t needed = 1;
      for (size_t i = 1; Count(level, size) > 1 && i < lowest.size(); ++i) {
        needed += (lowest[i].position ^ lowest[i - 1].position) >> (kBits * level) != 0;
      }
      const size_t margin = std::min(needed, Count(level, size) - needed) / 8 + kLeastBreadth;
      size_t& breadth = breadths_[level - 1];
      breadth = std::max(needed + margin, breadth - breadth / 16);
    }
  }

  Mapping groups_[kLevels];
  int64_t group_counts_[kLevels] = {};
  // For each level from 1 on, about how many nodes a search follows.
  std::vector<size_t> breadths_ = std::vector<size_t>(kLevels, kLeastBreadth);
};

}  // namespace kse

#undef KSE_FOR_EACH_LANE
