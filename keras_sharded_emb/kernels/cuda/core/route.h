// Groups the ids of all features by owner, and counts their requests. requests.h writes those.
//
// There are two ways to ask: for distinct rows, or for each owner's *part* of each bag. One stable
// sort by owner serves both, since it leaves the ids in the order of the messages: by owner, then
// by feature, and then as they came. A *segment* is the ids that one feature has for one owner.
//
// An id's *index* is its number among the ids of all features, and its *position* is its number
// after the sort.
#pragma once

#include "../../native/core/shared/partition.h"
#include "rows.h"

namespace kse::cuda {

// One feature as kernels see it. A launch's argument cannot hold many, so they are in a list in
// the device's memory.
struct Feature {
  Bags bags;
  Sharding sharding;
  kse_request_spec spec;
  kse_answers answers;
  int64_t first_index;
  int64_t first_split;  // Among the splits of all features' answers.

  // Lets a feature serve as the list of locations that Sharding::Locate takes.
  KSE_DEVICE Sharding::Location operator[](uint64_t shard) const {
    return sharding.LocationOf(shard);
  }
};

// A call's features, checked, in host memory.
struct FeatureList {
  FeatureList(const kse_feature* given, int64_t count) {
    Require(count > 0, "There is no feature to route.");
    ranks = given->partition.ranks;
    Require(ranks > 0 && ranks <= kMostIds / count, "The number of ranks is out of range.");
    for (const kse_feature* feature = given; feature < given + count; ++feature) Add(*feature);
  }

  std::vector<Feature> features;
  int64_t ranks;
  int64_t id_count = 0;
  int64_t split_count = 0;

 private:
  void Add(const kse_feature& feature) {
    const kse_partition& partition = feature.partition;
    Require(partition.kind >= 0 && partition.kind <= Sharding::kHash && partition.rows >= 0 &&
                partition.shards > 0 && partition.first_rank >= 0,
            "The partition is out of range.");
    Require(partition.ranks == ranks, "The features differ in their numbers of ranks.");
    const Bags bags = Bags::Checked(feature.bags);
    const Sharding sharding(Sharding::Kind(partition.kind), partition.rows, partition.shards, ranks,
                            partition.first_rank);
    features.push_back({bags, sharding, feature.spec, feature.answers, id_count, split_count});
    id_count += bags.id_count;
    if (bags.splits) split_count += bags.bag_count + 1;
    Require(id_count <= kMostIds, "There are 2^31 ids or more. Use smaller batches.");
  }
};

// Finds where each id first occurs in its feature. Every feature has a hash table with two slots
// for each of its ids. A slot holds 0, or how far before the feature's end its id first occurs.
// Timing decides which slot an id gets, but not what that slot holds in the end.
struct FirstOccurrences {
  int32_t* slots;

  // Records the feature's i-th id, and returns its slot.
  KSE_DEVICE uint32_t Add(const Feature& feature, uint32_t i) const {
    const int64_t* const end = feature.bags.ids + feature.bags.id_count;
    const int64_t id = feature.bags.ids[i];
    const int32_t distance = feature.bags.id_count - i;
    const uint32_t capacity = 2 * feature.bags.id_count;
    for (uint32_t slot = (Mix(id) >> 32) * capacity >> 32;; slot = (slot + 1) % capacity) {
      int32_t* const at = slots + 2 * feature.first_index + slot;
      // Reading first spares a hot id's slot most of the atomics.
      int32_t held = Peek(at);
      if (!held) held = ReplaceZero(at, distance);
      if (!held) return slot;
      if (end[-held] != id) continue;
      if (distance > held) KeepHighest(at, distance);
      return slot;
    }
  }

  // Returns the index of the first occurrence of a slot's id, in a launch after those of Add.
  KSE_DEVICE int64_t IndexIn(const Feature& feature, uint32_t slot) const {
    return feature.first_index + feature.bags.id_count - slots[2 * feature.first_index + slot];
  }
};

// What is known of one id. `slot` is 0 unless its feature may merge.
struct LocatedId {
  int64_t key;
  uint32_t owner, feature, bag, slot;
};

// How many ids, distinct rows and parts come before a segment.
struct SegmentStart {
  int32_t ids, rows, parts;
};

// A call's ids, grouped by owner, in the device's memory.
struct GroupedIds {
  const Feature* features;
  uint32_t feature_count, id_count;
  FirstOccurrences first_occurrences;
  LocatedId* located;  // By index.
  int32_t* positions;  // By index.
  int32_t* indices;    // By position.
  // How many distinct rows, and how many parts, start before each position. Like the two arrays
  // after them, they have a last entry for the totals.
  const int32_t *rows_before, *parts_before;
  // How many parts start before each index. That numbers the answers, when they are for parts.
  const int32_t* answers_before;
  SegmentStart* starts;

  KSE_SHARED int64_t SegmentOf(int64_t owner, int64_t feature) const {
    return owner * feature_count + feature;
  }
};

// Locates each id, and lists the owners and the indices for the sort.
struct LocateIds : KernelBase {
  GroupedIds ids;
  uint32_t* owners;
  int32_t* indices;

  KSE_DEVICE void operator()(int64_t index) const {
    const auto has_begun = [&](uint32_t at) { return ids.features[at].first_index <= index; };
    LocatedId id{};
    id.feature = Bisect(1, ids.feature_count, has_begun) - 1;
    const Feature& feature = ids.features[id.feature];
    const uint32_t i = index - feature.first_index;
    id.owner = feature.sharding.Locate(feature.bags.ids[i], &id.key, feature);
    id.bag = feature.bags.BagOf(i);
    if (feature.spec.may_merge) id.slot = ids.first_occurrences.Add(feature, i);
    ids.located[index] = id;
    owners[index] = id.owner;
    indices[index] = index;
  }
};

// Flags the ids that start a distinct row, and those that start a part. One thread more clears the
// last flags.
struct FlagStarts : KernelBase {
  GroupedIds ids;
  int32_t *starts_row, *starts_part;  // By position.
  int32_t* starts_answer;             // `starts_part` by index.

  KSE_DEVICE void operator()(int64_t position) const {
    if (position == ids.id_count) {
      starts_row[position] = 0;
      starts_part[position] = 0;
      starts_answer[position] = 0;
      return;
    }
    const int32_t index = ids.indices[position];
    const LocatedId id = ids.located[index];
    const Feature& feature = ids.features[id.feature];
    const bool is_new_part = !position || !InOnePart(ids.located[ids.indices[position - 1]], id);
    ids.positions[index] = position;
    starts_row[position] =
        feature.spec.may_merge && ids.first_occurrences.IndexIn(feature, id.slot) == index;
    starts_part[position] = is_new_part;
    starts_answer[index] = is_new_part;
  }

  static KSE_DEVICE bool InOnePart(const LocatedId& a, const LocatedId& b) {
    return a.owner == b.owner && a.feature == b.feature && a.bag == b.bag;
  }
};

// Writes where each segment starts. One thread more writes where the last one ends.
struct FindSegments : KernelBase {
  GroupedIds ids;
  const uint32_t* owners;  // By position.

  KSE_DEVICE void operator()(int64_t segment) const {
    const uint32_t owner = segment / ids.feature_count;
    const int64_t first_index = ids.features[segment % ids.feature_count].first_index;
    const int32_t position = Bisect(0, ids.id_count, [&](uint32_t at) {
      return owners[at] == owner ? ids.indices[at] < first_index : owners[at] < owner;
    });
    ids.starts[segment] = {position, ids.rows_before[position], ids.parts_before[position]};
  }
};

// Queues the grouping of the features' ids. `list` must last until the queue has been waited for.
inline GroupedIds GroupByOwner(Queue& queue, const FeatureList& list) {
  const int64_t count = list.id_count;
  const int64_t segment_count = list.ranks * list.features.size();
  GroupedIds ids{};
  ids.features = queue.CopyFromHost(list.features);
  ids.feature_count = list.features.size();
  ids.id_count = count;
  ids.first_occurrences = {queue.Take<int32_t>(2 * count)};
  ids.located = queue.Take<LocatedId>(count);
  ids.positions = queue.Take<int32_t>(count);
  ids.indices = queue.Take<int32_t>(count);
  ids.starts = queue.Take<SegmentStart>(segment_count + 1);

  const LocateIds locate{{count}, ids, queue.Take<uint32_t>(count), queue.Take<int32_t>(count)};
  uint32_t* const owners = queue.Take<uint32_t>(count);
  queue.Zero(ids.first_occurrences.slots, 2 * count * sizeof(int32_t));
  queue.Run(locate);
  queue.Sort(locate.owners, owners, locate.indices, ids.indices, count, BitsFor(list.ranks - 1));

  const auto take_flags = [&] { return queue.Take<int32_t>(count + 1); };
  const FlagStarts flag{{count + 1}, ids, take_flags(), take_flags(), take_flags()};
  queue.Run(flag);
  ids.rows_before = queue.Number(flag.starts_row, count + 1);
  ids.parts_before = queue.Number(flag.starts_part, count + 1);
  ids.answers_before = queue.Number(flag.starts_answer, count + 1);
  queue.Run(FindSegments{{segment_count + 1}, ids, owners});
  return ids;
}

}  // namespace kse::cuda
