"""Writing rows by key, and copying whole tables, in one process."""

import numpy as np
import pytest
from support.dump_builders import shrink_buffers

import keras_sharded_emb as kse
from keras_sharded_emb.distributed import limits

ROWS = np.random.default_rng(0).standard_normal((40, 3), np.float32)


@pytest.mark.parametrize("as_key", [int, str])
@pytest.mark.parametrize("distinct", [True, False])
def test_writes_and_deletions_agree_with_a_dict(as_key, distinct):
    ids = np.random.default_rng(1).choice(50, len(ROWS), replace=not distinct)
    keys = list(map(as_key, ids.tolist()))
    table = kse.DynamicEmbedding(3, key_dtype="string" if as_key is str else "int64")
    rows = ROWS.copy()
    table.write_rows(keys, rows)
    rows[:] = 0
    table.delete_rows(keys[:15])
    pairs = zip(keys, ROWS.tolist(), strict=True)
    ((held, values),) = table.local_rows()
    found = dict(zip(held.tolist(), values.tolist(), strict=True))
    assert found == {key: row for key, row in pairs if key not in keys[:15]}


@pytest.mark.parametrize("repeated", [0, 29, 30, 38])
def test_a_key_is_found_again_after_the_keys_have_stopped_ascending(monkeypatch, repeated):
    shrink_buffers(monkeypatch)
    ids = np.concatenate([np.arange(100, 130), np.arange(10)[::-1]])
    table = kse.DynamicEmbedding(3)
    kse.load_rows(table, ROWS, ids=ids)
    ids[-1] = ids[repeated]
    with pytest.raises(ValueError, match=f"2 rows for the key {ids[-1]}"):
        kse.load_rows(table, -ROWS, ids=ids)
    np.testing.assert_array_equal(table.read_rows(ids[:-1]), ROWS[:-1])


@pytest.mark.parametrize("options", [{}, {"num_shards": 3}, {"storage_dtype": "float16"}])
def test_a_copy_of_a_table_has_its_rows_and_shares_no_memory(options):
    rows = ROWS.astype(options.get("storage_dtype", "float32")).astype(np.float32)
    table = kse.ShardedEmbedding(40, 3, weights=rows, **options)
    copies = [table.get_weights()[0], kse.to_keras_embedding(table).get_weights()[0]]
    table.get_weights()[0][:] = 0
    table.write_rows([5], np.zeros((1, 3)))
    for copy in copies:
        np.testing.assert_array_equal(copy, rows, strict=True)
    np.testing.assert_array_equal(table.read_rows(np.arange(6, 40)), rows[6:])


def test_get_weights_refuses_tables_that_fit_only_one_at_a_time(monkeypatch):
    tables = {name: kse.Feature(kse.Table(name, 100, 4)) for name in ("users", "items")}
    collection = kse.EmbeddingCollection(tables, name="both")
    limit = limits.MemoryLimit(limits.MACHINE, "the host", total=2_000, free=2_000)
    monkeypatch.setattr(limits, "memory_limits", lambda: [limit])
    with pytest.raises(MemoryError, match='"both", for get_weights, takes 3.1 KiB.*read_rows'):
        collection.get_weights()


@pytest.mark.parametrize("keys", [[7, -3, 2**40, 0], ["b", "a", "", "dd"], None])
def test_groups_keep_their_members_in_any_order_of_ids(keys):
    lists = [[4, 1], np.array([2, 2, 39]), (), {8}]
    groups = iter(lists) if keys is None else dict(zip(keys, lists, strict=True))
    layer = kse.GroupEmbedding(kse.ShardedEmbedding(40, 3, weights=ROWS), groups, combiner="sum")
    expected = [ROWS[list(members)].sum(0) for members in lists]
    np.testing.assert_allclose(layer(keys or [0, 1, 2, 3]), expected, atol=1e-6)


@pytest.mark.parametrize(
    "groups", [{0: "ab"}, {(1, 2): [0]}, {None: [0], 1: [1]}, {0.5: [0]}, [[0.5]], [3], 3]
)
def test_groups_of_another_kind_are_refused(groups):
    with pytest.raises(TypeError, match="groups must be|Use int64 ids"):
        kse.GroupEmbedding(kse.ShardedEmbedding(4, 3), groups)
