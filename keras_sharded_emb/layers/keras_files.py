"""What Keras's own files would miss: a table's seed, and rows that are not among the weights."""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from keras_sharded_emb.specs.layout import ROW_DTYPE, row_chunks
from keras_sharded_emb.specs.texts import TEXT, join_texts, split_texts
from keras_sharded_emb.tables.store import KEYS, Store

CANDIDATES, INITIAL, TEXT_ENDS = "candidates_", "initial", "key_text_ends"


def save_table(store: Store, arrays: Any, prefix: str) -> None:
    """`arrays` is what Keras gives to `save_own_variables`. It takes each array whole."""
    for name, value in store.get_state().items():
        arrays[prefix + name] = np.array([value], np.int64)
    if store.rows_are_weights:
        return
    keys = np.concatenate([np.zeros(0, np.int64), *store.held_ids()])
    arrays[prefix + KEYS] = keys
    for column, values in store.read_columns(keys, list(store.columns())).items():
        if column == TEXT:
            arrays[prefix + TEXT], arrays[prefix + TEXT_ENDS] = join_texts(values)
            continue
        # HDF5 has no bfloat16.
        held = values.astype(ROW_DTYPE, copy=False) if column == "rows" else values
        arrays[prefix + _name(store, column)] = held
    if store.is_sparse:
        arrays[prefix + INITIAL] = _initial(store)
    if store.candidates is not None:
        save_table(store.candidates, arrays, prefix + CANDIDATES)


def check_kind(store: Store, arrays: Any, prefix: str) -> None:
    names = set(arrays.keys())
    initial = np.asarray(arrays[prefix + INITIAL] if prefix + INITIAL in names else [])
    expected = _initial(store) if store.is_sparse else np.zeros(0)
    has_same_keys = [prefix + x in names for x in (KEYS, TEXT)] == [
        not store.rows_are_weights,
        store.has_texts,
    ]
    if not (has_same_keys and np.array_equal(initial, expected)):
        kind = f"fixed and {'on disk' if store.is_sparse else 'in memory'}"
        kind = kind if store.input_dim else f"dynamic with {store.table.key_dtype} keys"
        raise ValueError(
            f"{store.label} is {kind}, but the file has another kind of table, or one with other "
            "initial rows. Use kse.save and kse.restore."
        )


def load_table(store: Store, arrays: Any, prefix: str) -> None:
    """As with any weight, the optimizer's state is loaded only if the optimizer is built."""
    names = set(arrays.keys())
    state = {x: int(arrays[prefix + x][0]) for x in store.get_state() if prefix + x in names}
    if store.rows_are_weights:
        store.set_state(state)
        return
    keys = np.asarray(arrays[prefix + KEYS])
    saved = {x: prefix + _name(store, x) for x in store.columns()}
    columns = {column: arrays[name] for column, name in saved.items() if name in names}
    if store.has_texts:
        columns[TEXT] = split_texts(*(np.asarray(arrays[prefix + x]) for x in (TEXT, TEXT_ENDS)))
    for column, values in columns.items():
        if values.shape != (len(keys), store.columns()[column].width):
            raise ValueError(f"{store.label} does not fit the file's {column}: {values.shape}.")
    store.set_state(state)
    store.clear(overwritten=["rows"])
    for start, stop in row_chunks(len(keys), store.output_dim):
        store.write(keys[start:stop], {name: x[start:stop] for name, x in columns.items()})
    store.note_total_rows(len(keys))
    if store.candidates is not None:
        store.candidates.clear()
        if prefix + CANDIDATES + KEYS in names:
            load_table(store.candidates, arrays, prefix + CANDIDATES)


def _initial(store: Store) -> np.ndarray:
    """What the rows that the file lacks depend on, besides the seed."""
    initial = store.describe_initial_rows([])
    text = json.dumps([store.input_dim, asdict(replace(initial, seed=0))])
    return np.frombuffer(text.encode(), np.uint8)


def _name(store: Store, column: str) -> str:
    """A slot's has its optimizer's, since another optimizer may use the same word."""
    return f"{store.optimizer_name}_{column}" if column in store.slot_names else column
