"""`get_weights` and `set_weights`, with one entry for each table in place of its shards."""

import hashlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_sharded_emb.compat.graphs import eagerly
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.layers.dynamic_weights import DynamicWeights, copied_columns
from keras_sharded_emb.embedding.layers.fixed_weights import (
    TOO_LARGE,
    ShardedArray,
    check_fixed,
    read_fixed,
    write_fixed,
)
from keras_sharded_emb.embedding.layers.variables import Shard
from keras_sharded_emb.embedding.tables.census import count_rows
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.memory import check_room
from keras_sharded_emb.format.specs.layout import Column
from keras_sharded_emb.text import quoted

PURPOSE = "set_weights"
ADVICE = "Give what get_weights of the same kind of model returns, or use write_rows."
Target: TypeAlias = keras.Variable | LocalTable
# What `get_weights` gives for one target.
WeightCopy: TypeAlias = np.ndarray | ShardedArray | DynamicWeights


@eagerly()
def get_weights(layer: keras.Layer) -> list[WeightCopy]:
    """Returns a copy of each weight and table. It is not collective."""
    targets = _targets(layer)
    size = sum(_copy_bytes(target) for target in targets if isinstance(target, LocalTable))
    check_room(size, f"A copy of the tables of {quoted(layer.name)}, for get_weights,", TOO_LARGE)
    return list(map(_read, targets))


@eagerly()
def set_weights(job: Job, layer: keras.Layer, weights: Sequence[Any]) -> None:
    """Sets each weight and table, once every rank has checked all of them. It is collective."""
    targets = _targets(layer)
    with job.fail_on_all_ranks(PURPOSE):
        if len(weights) != len(targets):
            raise ValueError(
                f"{quoted(layer.name)} has {len(targets)} weights, counting each table as one, but "
                f"set_weights got {len(weights)}. Give what get_weights returns."
            )
        pairs = [
            (target, _checked(target, value))
            for target, value in zip(targets, weights, strict=True)
        ]
    tables = {target: value for target, value in pairs if isinstance(target, LocalTable)}
    if job.size > 1:
        _check_same(job, list(tables.values()))
    # Rows that the ranks hold in another way than the table are gathered before anything changes.
    for local_table, value in tables.items():
        if isinstance(value, ShardedArray) and not value.fits(local_table):
            value.gather()
    with job.fail_on_all_ranks(PURPOSE):
        for target, value in pairs:
            _write(target, value)
    count_rows(job, PURPOSE, tables)


def _targets(layer: keras.Layer) -> list[Target]:
    """Returns the weights in Keras's order, with each table once and in its own layer's order.

    Keras would put the tables that were made frozen last, and so mix up two models' tables.
    """
    targets: dict[int, Target] = {}
    for weight in layer.weights:
        if not isinstance(weight, Shard):
            targets[id(weight)] = weight
        elif id(weight.local_table) not in targets:
            targets.update({id(local_table): local_table for local_table in weight.layer_tables})
    return list(targets.values())


def _copy_bytes(local_table: LocalTable) -> int:
    """Returns the size of a copy of this rank's part of a table, with any candidates."""
    if local_table.input_dim is not None:
        return local_table.local_rows() * Column(local_table.output_dim).row_bytes
    row_bytes = sum(column.row_bytes for column in copied_columns(local_table).values())
    candidates = 0 if local_table.candidates is None else _copy_bytes(local_table.candidates)
    return local_table.local_rows() * row_bytes + candidates


def _read(target: Target) -> WeightCopy:
    """Returns a copy of one weight, or of this rank's part of one table."""
    if not isinstance(target, LocalTable):
        return target.numpy()
    return DynamicWeights(target) if target.input_dim is None else read_fixed(target)


def _checked(target: Target, value: Any) -> Any:
    """Returns the value as `_write` takes it, or raises if it does not fit."""
    if not isinstance(target, LocalTable):
        _check_shape(f"The weight {quoted(target.path)}", tuple(target.shape), value)
        return keras.ops.convert_to_tensor(value, target.dtype)
    if target.input_dim is not None:
        _check_shape(target.label, (target.input_dim, target.output_dim), value)
        return check_fixed(target, value)
    if not isinstance(value, DynamicWeights):
        raise ValueError(f"{target.label} got an array without keys from set_weights. {ADVICE}")
    value.check(target)
    return value


def _check_shape(label: str, shape: tuple[int, ...], value: Any) -> None:
    """Raises ValueError unless `value` is an array of `shape`. `label` names the target."""
    if isinstance(value, DynamicWeights):
        raise ValueError(f"{label} got a dynamic table's rows from set_weights. {ADVICE}")
    found = tuple(np.shape(value))
    if found != shape:
        raise ValueError(f"{label} has the shape {shape}, but set_weights got {found}.")


def _write(target: Target, value: Any) -> None:
    """Sets one weight or table to a value that `_checked` has returned."""
    if not isinstance(target, LocalTable):
        target.assign(value)
    elif isinstance(value, DynamicWeights):
        value.write(target)
    else:
        write_fixed(target, value)


def _check_same(job: Job, values: list[WeightCopy]) -> None:
    """Raises unless the tables that are given whole are the same on every rank."""
    digests = [
        hashlib.sha256(value.data).hexdigest() if isinstance(value, np.ndarray) else None
        for value in values
    ]
    problem = "gave set_weights different tables. Every rank must pass the same rows."
    job.agree(PURPOSE, digests, lambda found: f"Ranks 0 and {found.rank} {problem}")
