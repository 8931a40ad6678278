"""Finding the rows in which training has made a NaN or an infinite value."""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_sharded_emb.internals.graphs import call_python_if
from keras_sharded_emb.specs.layout import row_chunks
from keras_sharded_emb.specs.texts import TEXT, shown
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.text import quoted


class SpoiledRow(NamedTuple):
    """`step` is the first that spoiled any row of the store, if that is known."""

    step: int | None
    key: str
    column: str
    value: float

    def describe(self, name: str, store: Store) -> str:
        part = "" if self.column == "rows" else f"the {self.column} of "
        rank = f" (on rank {store.job.rank})" if store.is_remote else ""
        return f"{self.value} in {part}row {self.key} of table {quoted(name)}{rank}"


def report_spoiled(stores: Sequence[Store], spoiled: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """An op that tells the stores what `Kernels.update` has returned. It must precede eviction."""
    weak = [weakref.proxy(store) for store in stores]

    def report(spoiled: np.ndarray, step: np.ndarray) -> None:
        for place in np.unique(spoiled[:, 0]):
            addresses = tf.constant(spoiled[spoiled[:, 0] == place, 1])
            weak[place].suspects.add(int(step), weak[place].keys_at(addresses).numpy())

    return call_python_if(tf.size(spoiled) > 0, report, lambda: [spoiled, step])


def find_spoiled_row(store: Store, names: Sequence[str]) -> SpoiledRow | None:
    """One of this rank's rows that a step has spoiled in these columns, and nothing has mended."""
    suspects = store.suspects
    if suspects.step is None and store.changes.is_complete:
        return None
    for ids in _suspected_ids(store):
        for name, values in store.read_columns(ids, [x for x in names if x != TEXT]).items():
            # With no word from a step, an infinite value may well be the user's mask.
            is_bad = np.isnan(values) if suspects.step is None else ~np.isfinite(values)
            for row, place in np.argwhere(is_bad)[:1]:
                key = store.read(ids[row : row + 1], TEXT)[0, 0] if store.has_texts else ids[row]
                return SpoiledRow(suspects.step, shown(key), name, float(values[row, place]))
    if set(names) == set(store.columns()):
        suspects.clear()
    return None


def _suspected_ids(store: Store) -> Iterator[np.ndarray]:
    if store.suspects.keys is not None and store.changes.is_complete:
        ids = store.partition.ids_of(store.suspects.keys, store.job.rank)
        yield from (ids[start:stop] for start, stop in row_chunks(len(ids), store.output_dim))
        return
    yield from store.held_ids()
