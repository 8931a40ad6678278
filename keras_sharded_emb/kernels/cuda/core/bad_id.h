// Finds the first id that is out of range, among those of all features.
#pragma once

#include "queue.h"

namespace kse::cuda {

// One feature's ids, which are from `first_index` on among those that a call checks.
struct CheckedFeature {
  const int64_t* ids;
  uint64_t limit;
  int64_t number, first_index;
};

// The ids that a call checks, in the device's memory.
struct CheckedIds {
  const CheckedFeature* features;
  int64_t feature_count, id_count;

  KSE_DEVICE const CheckedFeature& FeatureOf(int64_t index) const {
    const auto has_begun = [&](uint32_t at) { return features[at].first_index <= index; };
    return features[Bisect(1, feature_count, has_begun) - 1];
  }
};

// Raises `*distance` from 0 to how far before the end of all ids the first bad one is.
struct FindFirstBadId : KernelBase {
  CheckedIds ids;
  int32_t* distance;

  KSE_DEVICE void operator()(int64_t index) const {
    const CheckedFeature& feature = ids.FeatureOf(index);
    const uint64_t id = feature.ids[index - feature.first_index];
    if (id >= feature.limit) KeepHighest(distance, ids.id_count - index);
  }
};

// Writes the feature and the id that FindFirstBadId has found, or -1 twice. It has one thread.
struct WriteBadId : KernelBase {
  CheckedIds ids;
  const int32_t* distance;
  int64_t* bad_id;

  KSE_DEVICE void operator()(int64_t) const {
    const int64_t index = ids.id_count - *distance;
    const CheckedFeature& feature = ids.FeatureOf(index);
    bad_id[0] = *distance ? feature.number : -1;
    bad_id[1] = *distance ? feature.ids[index - feature.first_index] : -1;
  }
};

// Does the work of kse_find_bad_id. It waits for the result, unless no id has a limit.
inline void FindBadId(Queue& queue, const kse_limited_ids* given, int64_t count, int64_t* bad_id) {
  std::vector<CheckedFeature> features;
  int64_t id_count = 0;
  for (int64_t number = 0; number < count; ++number) {
    const kse_limited_ids& feature = given[number];
    Require(feature.count >= 0 && feature.limit >= 0, "A count or a limit is negative.");
    if (!feature.limit) continue;
    Require(feature.count <= kMostIds - id_count,
            "There are 2^31 ids or more. Use smaller batches.");
    features.push_back({feature.ids, uint64_t(feature.limit), number, id_count});
    id_count += feature.count;
  }
  if (!id_count) {
    std::fill_n(bad_id, 2, -1);
    return;
  }
  const CheckedIds ids{queue.CopyFromHost(features), int64_t(features.size()), id_count};
  int32_t* const distance = queue.Take<int32_t>(1);
  int64_t* const found = queue.Take<int64_t>(2);
  queue.Zero(distance, sizeof(int32_t));
  queue.Run(FindFirstBadId{{id_count}, ids, distance});
  queue.Run(WriteBadId{{1}, ids, distance, found});
  queue.CopyAndWait(bad_id, found, 2 * sizeof(int64_t));
}

}  // namespace kse::cuda
