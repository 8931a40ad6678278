"""A dynamic table in Keras's own files, which otherwise see only its empty anchor."""

from typing import Any

import numpy as np

from keras_sharded_emb.specs.layout import row_chunks
from keras_sharded_emb.tables.store import KEYS, Store

CANDIDATES = "candidates_"


def save_table(store: Store, arrays: Any, prefix: str) -> None:
    """`arrays` is what Keras gives to `save_own_variables`. It takes each array whole."""
    size = store.local_rows()
    arrays[prefix + KEYS] = store.segment_keys(0, 0, size)
    for column in store.columns():
        arrays[prefix + _name(store, column)] = store.read_segment(0, column, 0, size)
    for name, value in store.get_state().items():
        arrays[prefix + name] = np.array([value], np.int64)
    if store.candidates is not None:
        save_table(store.candidates, arrays, prefix + CANDIDATES)


def load_table(store: Store, arrays: Any, prefix: str) -> None:
    """As with any weight, the optimizer's state is loaded only if the optimizer is built."""
    names = set(arrays.keys())
    if prefix + KEYS not in names:
        raise ValueError(f"{store.label} is dynamic, but the file has no keys for it.")
    keys = np.asarray(arrays[prefix + KEYS])
    saved = {x: prefix + _name(store, x) for x in store.columns()}
    columns = {column: arrays[name] for column, name in saved.items() if name in names}
    for column, values in columns.items():
        if values.shape != (len(keys), store.columns()[column].width):
            raise ValueError(f"{store.label} does not fit the file's {column}: {values.shape}.")
    store.set_state({name: int(arrays[prefix + name][0]) for name in store.get_state()})
    store.clear()
    for start, stop in row_chunks(len(keys), store.output_dim):
        store.write(keys[start:stop], {name: x[start:stop] for name, x in columns.items()})
    store.note_total_rows(len(keys))
    if store.candidates is not None:
        store.candidates.clear()
        if prefix + CANDIDATES + KEYS in names:
            load_table(store.candidates, arrays, prefix + CANDIDATES)


def _name(store: Store, column: str) -> str:
    """A slot's has its optimizer's, since another optimizer may use the same word."""
    return f"{store.optimizer_name}_{column}" if column in store.slot_names else column
