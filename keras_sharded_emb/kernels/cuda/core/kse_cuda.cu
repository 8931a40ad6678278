// The core's one translation unit. A C++ compiler makes the host build of it.
#include "bad_id.h"
#include "fill.h"
#include "gradients.h"
#include "index.h"
#include "pool.h"
#include "requests.h"
#include "update.h"

using namespace kse::cuda;

kse_status kse_pool(kse_context* context, const kse_lookup* lookups, int64_t count) {
  return Call(context, [&](Queue& queue) { Pool(queue, lookups, count); });
}

kse_status kse_merge(kse_context* context, const kse_gradient* gradients, int64_t count,
                     const kse_merged* tables, int64_t table_count) {
  return Call(context, [&](Queue& queue) { Merge(queue, gradients, count, tables, table_count); });
}

kse_status kse_spread(kse_context* context, const kse_gradient* gradients, int64_t count,
                      const kse_rows* tables, int64_t table_count, const float* scale) {
  return Call(context,
              [&](Queue& queue) { Spread(queue, gradients, count, tables, table_count, scale); });
}

kse_status kse_update(kse_context* context, const kse_gradient* gradients, int64_t count,
                      const kse_table* tables, int64_t table_count, int64_t* non_finite,
                      int64_t* non_finite_count) {
  return Call(context, [&](Queue& queue) {
    Update(queue, gradients, count, tables, table_count, non_finite, non_finite_count);
  });
}

kse_status kse_fill_rows(kse_context* context, const kse_new_rows* rows) {
  return Call(context, [&](Queue& queue) { FillRows(queue, *rows); });
}

kse_status kse_find_bad_id(kse_context* context, const kse_limited_ids* features, int64_t count,
                           int64_t* bad_id) {
  return Call(context, [&](Queue& queue) { FindBadId(queue, features, count, bad_id); });
}

kse_status kse_route(kse_context* context, const kse_feature* features, int64_t count,
                     const int64_t* bad_id, const kse_routed* routed) {
  return Call(context,
              [&](Queue& queue) { Route(queue, FeatureList(features, count), bad_id, *routed); });
}

kse_status kse_index_find(kse_context* context, const kse_index* index, const int64_t* keys,
                          int64_t count, int64_t* addresses) {
  return Call(context, [&](Queue& queue) {
    queue.Run(FindAddresses{KeysIn(*index, keys, count), addresses});
  });
}

kse_status kse_index_missing(kse_context* context, const kse_index* index, const int64_t* keys,
                             int64_t count, int64_t* firsts, int64_t* first_count) {
  return Call(context, [&](Queue& queue) {
    ListMissing(queue, KeysIn(*index, keys, count), firsts, first_count);
  });
}

kse_status kse_index_put(kse_context* context, const kse_index* index, const int64_t* keys,
                         int64_t count, const int64_t* addresses) {
  return Call(context, [&](Queue& queue) { Put(queue, KeysIn(*index, keys, count), addresses); });
}

kse_status kse_index_erase(kse_context* context, const kse_index* index, const int64_t* keys,
                           int64_t count) {
  return Call(context, [&](Queue& queue) { Erase(queue, KeysIn(*index, keys, count)); });
}

kse_status kse_index_move(kse_context* context, const kse_index* from, const kse_index* to) {
  return Call(context,
              [&](Queue& queue) { Move(queue, Index::Checked(*from), Index::Checked(*to)); });
}

kse_status kse_copy(kse_context* context, void* target, const void* source, int64_t bytes) {
  return Call(context, [&](Queue& queue) { queue.Copy(target, source, bytes); });
}

kse_status kse_copy_and_wait(kse_context* context, void* target, const void* source,
                             int64_t bytes) {
  return Call(context, [&](Queue& queue) { queue.CopyAndWait(target, source, bytes); });
}

#ifndef __CUDACC__
// Returns how many launches the host build has stood in for, in this process. It is for tests.
extern "C" __attribute__((visibility("default"))) int64_t kse_host_launches() { return launches; }
#endif
