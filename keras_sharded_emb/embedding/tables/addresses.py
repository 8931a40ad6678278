"""Turning the keys of a lookup into addresses, for many local tables in one call."""

from collections.abc import Collection

import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.graphs import in_control_flow
from keras_sharded_emb.distributed.errors import refuse_if
from keras_sharded_emb.embedding.tables.admission import find_in_training
from keras_sharded_emb.embedding.tables.dynamic import DynamicTable, find_rows
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.format.specs.string_keys import collision_message
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.kernels.keys import KeyQuery
from keras_sharded_emb.kernels.portable.string_keys import key_hashes_of


def find_addresses(
    local_tables: list[LocalTable], requests: list[Bags], creating: Collection[LocalTable]
) -> list[Bags]:
    """Returns each request with addresses in place of its keys.

    `requests[i]` is for `local_tables[i]`, and a table may occur more than once. The dynamic tables
    in `creating` count the keys, and make rows for new ones. An address is a row's position in this
    rank's storage.
    """
    results = list(requests)
    positions_of: dict[DynamicTable, list[int]] = {}
    for position, local_table in enumerate(local_tables):
        if isinstance(local_table, DynamicTable):
            positions_of.setdefault(local_table, []).append(position)
        else:
            request = requests[position]
            results[position] = request._replace(ids=local_table.find(request.ids))

    creating_tables = [table for table in positions_of if table in creating]
    keys = {
        table: _concat([requests[position].ids for position in positions])
        for table, positions in positions_of.items()
    }
    queries = _key_queries(keys, creating_tables)
    only_read = {table: query for table, query in queries.items() if table not in creating}
    found = find_rows(only_read, create=False)
    found.update(find_in_training({table: queries[table] for table in creating_tables}))
    for table, positions in positions_of.items():
        addresses = found[table]
        if in_control_flow():
            addresses = table.after_new_rows(addresses)
        parts = [addresses]
        if len(positions) > 1:
            parts = tf.split(addresses, [tf.size(requests[position].ids) for position in positions])
        may_lack_rows = table not in creating_tables or table.candidates is not None
        for position, part in zip(positions, parts, strict=True):
            results[position] = requests[position]._replace(
                ids=part, has_missing_rows=may_lack_rows
            )
    return results


def prefetch(local_tables: list[LocalTable], keys: list[tf.Tensor]) -> None:
    """Has the tables on disk start to read a coming lookup's rows. `keys[i]` is for table `i`."""
    keys_of: dict[LocalTable, list[tf.Tensor]] = {}
    for local_table, own_keys in zip(local_tables, keys, strict=True):
        if local_table.is_on_disk:
            keys_of.setdefault(local_table, []).append(own_keys)
    for local_table, parts in keys_of.items():
        joined = _concat(parts)
        # All but a very few string keys have their key hash as their id.
        local_table.prefetch(key_hashes_of(joined) if local_table.has_string_keys else joined)


def _key_queries(
    keys: dict[DynamicTable, tf.Tensor], creating: list[DynamicTable]
) -> dict[DynamicTable, KeyQuery]:
    """Returns each table's keys as a query, with int64 ids for string keys.

    The step fails before any row is made if a table in `creating` has no free id for a string. A
    string's id comes from its hash, so other strings may have taken the ids that it can have.
    """
    queries: dict[DynamicTable, KeyQuery] = {}
    collisions: dict[DynamicTable, tf.Tensor] = {}
    for table, own_keys in keys.items():
        if table.has_string_keys:
            ids, colliding = table.string_ids(own_keys, table in creating)
            queries[table] = KeyQuery(ids, own_keys)
            if table in creating:
                collisions[table] = colliding
        else:
            queries[table] = KeyQuery(own_keys)
    if not collisions:
        return queries
    with tf.control_dependencies([_refuse_collisions(collisions)]):
        checked_ids = tf.identity_n([queries[table].keys for table in collisions])
    for table, ids in zip(collisions, checked_ids, strict=True):
        queries[table] = queries[table]._replace(keys=ids)
    return queries


def _refuse_collisions(collisions: dict[DynamicTable, tf.Tensor]) -> tf.Tensor:
    """Returns an op that fails if any table's tensor holds a string key that found no free id."""
    labels = [table.label for table in collisions]
    colliding = list(collisions.values())

    def describe(*strings_by_table: np.ndarray) -> str:
        return next(
            collision_message(label, strings[0])
            for label, strings in zip(labels, strings_by_table, strict=True)
            if len(strings)
        )

    return refuse_if(tf.size(_concat(colliding)) > 0, describe, *colliding)


def _concat(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, 0)
