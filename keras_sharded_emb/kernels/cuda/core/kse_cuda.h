/* The C interface of the CUDA core, which needs no TensorFlow. CONTRIBUTING.md describes its use.
 *
 * Structs and the arrays of structs or of pointers that they name are in host memory, and are read
 * before a call returns. Other pointers are to device memory, unless they say otherwise. Calls
 * queue work on the caller's stream. None allocates device memory, and only those that say so wait.
 * Every field is 8 bytes wide.
 */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum { KSE_OK, KSE_MORE_SCRATCH, KSE_INVALID, KSE_FAILED } kse_status;

/* A call's stream and scratch memory. A call that finds `scratch_bytes` too few sets them, queues
 * nothing, and returns KSE_MORE_SCRATCH. The next call on the same stream may reuse the scratch. */
typedef struct {
  void* stream;
  void* scratch; /* Aligned to 16 bytes. */
  int64_t scratch_bytes;
  /* Optional. It gets 1 if an address lies beyond its table. Such an address counts as missing. */
  int32_t* fault;
  const char* error; /* Set by a call that fails. */
} kse_context;

/* One column of a table. Address `a` is row `a / shard_count` of shard `a % shard_count`. */
typedef struct {
  void* const* shards;
  int64_t shard_count, width;
  int64_t limit;  /* Every address below it exists. */
  int64_t format; /* 0 float32, 1 float16, 2 bfloat16. */
} kse_rows;

/* Bags of addresses. A negative one is missing, and stands for a row of zeros. One call takes under
 * 2^31 ids. */
typedef struct {
  const int64_t* ids;
  const int64_t* splits; /* bag_count + 1 of them, or null when every bag has one id. */
  const float* weights;  /* Null when every weight is 1. */
  int64_t id_count, bag_count;
} kse_bags;

/* What a table's rows need to make up for the optimizer steps that they have missed. */
typedef struct {
  const double* numbers; /* In host memory: those of `CatchUp` in shared/catch_up.h. */
  kse_rows stamps;       /* Float32, 1 wide. */
  kse_rows slots[2];     /* As many as `numbers` says. */
  /* The history, and the table's place in it; see kernels/history.py. */
  const double* entries;
  int64_t entry_count, lanes, newest;
} kse_lag;

/* One feature's lookup. */
typedef struct {
  kse_rows rows;
  kse_bags bags;
  float* sums;        /* One row for each bag. */
  const kse_lag* lag; /* Null if every row is up to date. */
} kse_lookup;

/* Adds up the weighted present rows of each bag, for all lookups at once. */
kse_status kse_pool(kse_context*, const kse_lookup* lookups, int64_t count);

/* The gradients of some bags' sums. Those of one table come together, the tables in order. */
typedef struct {
  kse_bags bags;
  const float* values; /* One row for each bag. */
  int64_t table;
  const int64_t* row_ids; /* For rounding to 16 bits: the user's id behind each of the bags' ids. */
} kse_gradient;

/* One table's result of kse_merge. Its arrays have room for each of the table's ids. */
typedef struct {
  int64_t width, limit;
  int64_t* addresses;
  float* sums;
  int64_t* count;
} kse_merged;

/* Writes each table's distinct addresses, ascending, with their summed gradients. */
kse_status kse_merge(kse_context*, const kse_gradient* gradients, int64_t count,
                     const kse_merged* tables, int64_t table_count);

/* Sets every row of float32 tables of one shard to its summed gradient, times `*scale`. */
kse_status kse_spread(kse_context*, const kse_gradient* gradients, int64_t count,
                      const kse_rows* tables, int64_t table_count, const float* scale);

/* A table with its optimizer, for kse_update. */
typedef struct {
  int64_t rule;          /* `Rule` in shared/formulas.h. */
  const float* settings; /* The six of `Settings` there. */
  kse_rows rows;
  kse_rows slots[2];          /* Float32, as wide as the rows; 1 wide for row-wise Adagrad. */
  const int64_t *seed, *step; /* For rounding to 16 bits. */
  /* Optional, with room for each of the table's ids. Gets each changed address once, and -1s. */
  int64_t* changed;
  /* Optional. Each touched row first catches up, and gets the stamp of the history's next step. */
  const kse_lag* lag;
} kse_table;

/* Merges the gradients, and applies each table's rule to the touched rows and their slots.
 *
 * `non_finite` is optional, and has room for a pair of numbers for each id. It gets the table and
 * the address of each row in which a finite value is so no longer, or an infinite one is now NaN.
 */
kse_status kse_update(kse_context*, const kse_gradient* gradients, int64_t count,
                      const kse_table* tables, int64_t table_count, int64_t* non_finite,
                      int64_t* non_finite_count);

/* The rows from `first_address` on. Without `ids`, the i-th has the id `first_id + i * id_step`. */
typedef struct {
  kse_rows rows;
  int64_t first_address, count;
  const int64_t* ids;
  int64_t first_id, id_step;
  const int64_t* seed;
  double offset, scale;
} kse_new_rows;

/* Gives the rows their initial values, from `offset` to `offset + scale`. */
kse_status kse_fill_rows(kse_context*, const kse_new_rows* rows);

/* One feature's ids, which must be from 0 to `limit - 1`. The limit 0 allows any id. */
typedef struct {
  const int64_t* ids;
  int64_t count, limit;
} kse_limited_ids;

/* Writes the first feature that has an id out of range and its first such id, or -1 twice. `bad_id`
 * is in host memory. It waits. */
kse_status kse_find_bad_id(kse_context*, const kse_limited_ids* features, int64_t count,
                           int64_t* bad_id);

/* How a table's ids are divided among shards and ranks. */
typedef struct {
  int64_t kind; /* 0 mod, 1 div, 2 hash. */
  int64_t rows, shards, ranks, first_rank;
} kse_partition;

/* The form of a feature's requests; see `RequestSpec` in kernels/interface.py. Each is 0 or 1. */
typedef struct {
  int64_t may_merge, has_short_keys, has_splits, has_weights;
} kse_request_spec;

/* Gets the bags of answers that pool into a feature's own bags. Each array has the room of the
 * feature's own, and is not written if the feature has none. */
typedef struct {
  int64_t *ids, *splits;
  float* weights;
} kse_answers;

/* One feature to route. All of a call have the same number of ranks. */
typedef struct {
  kse_bags bags;
  kse_partition partition;
  kse_request_spec spec;
  kse_answers answers;
} kse_feature;

/* The result of kse_route, all in host memory; see `Routes` in kernels/interface.py. */
typedef struct {
  int32_t* words;   /* With room for 4 for each id, and for `4 + 2 * count` for each rank. */
  int32_t* lengths; /* One for each rank. */
  int32_t *request_counts, *word_counts; /* For each feature, one for each rank. */
  int64_t* answer_counts;                /* For each feature, how many ids its answers have. */
} kse_routed;

/* Turns all features' bags into requests, and writes a message for each rank. With `may_merge` a
 * feature asks for its distinct rows, unless there are more of those than of the owners' parts of
 * its bags. `bad_id` is two numbers in host memory, which start each message. It waits. */
kse_status kse_route(kse_context*, const kse_feature* features, int64_t count,
                     const int64_t* bad_id, const kse_routed* routed);

/* A map from any key to an address. Zeroed slots are an empty one. The caller keeps it at most half
 * full, and moves it to a larger one before then. */
typedef struct {
  int64_t* slots;   /* Two numbers each, aligned to 16 bytes. */
  int64_t capacity; /* 0, or a power of two. */
} kse_index;

/* Writes each key's address, or -1. */
kse_status kse_index_find(kse_context*, const kse_index*, const int64_t* keys, int64_t count,
                          int64_t* addresses);
/* Lists where each key that it lacks first occurs, ascending. `firsts` has room for `count`. */
kse_status kse_index_missing(kse_context*, const kse_index*, const int64_t* keys, int64_t count,
                             int64_t* firsts, int64_t* first_count);
/* Gives distinct keys these addresses, whether it had them or not. */
kse_status kse_index_put(kse_context*, const kse_index*, const int64_t* keys, int64_t count,
                         const int64_t* addresses);
/* Removes keys, if it has them. */
kse_status kse_index_erase(kse_context*, const kse_index*, const int64_t* keys, int64_t count);
/* Makes `to` hold just what `from` does. */
kse_status kse_index_move(kse_context*, const kse_index* from, const kse_index* to);

/* For callers that include no header of CUDA's. The second may copy to or from host memory. */
kse_status kse_copy(kse_context*, void* target, const void* source, int64_t bytes);
kse_status kse_copy_and_wait(kse_context*, void* target, const void* source, int64_t bytes);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
