"""A dynamic table as `get_weights` gives it: a copy of its keys and rows, for `set_weights`."""

from typing import Any, NoReturn

import numpy as np

from keras_sharded_emb.embedding.tables import by_key
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.format.specs.layout import ROW_DTYPE, Column, row_chunks
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN


class DynamicWeights:
    """A copy of this rank's keys, with their rows and their counts for admission and eviction.

    As with any weight, the optimizer's state is not part of it.
    """

    def __init__(self, local_table: LocalTable) -> None:
        """Copies the table and its candidates for admission."""
        self._label = local_table.label
        # How the keys are spread over the ranks, or None if this copy has all of them.
        self._partition = local_table.partition if local_table.is_remote else None
        # The table's seed and step count.
        self._state = local_table.get_state()
        self._ids = _held_ids(local_table)
        self._columns = local_table.read_columns(self._ids, list(copied_columns(local_table)))
        self._candidates = (
            None if local_table.candidates is None else DynamicWeights(local_table.candidates)
        )

    def check(self, local_table: LocalTable) -> None:
        """Raises ValueError unless a dynamic table can take these rows."""
        rows = self._columns["rows"]
        has_string_keys = STRING_KEY_COLUMN in self._columns
        if (
            rows.shape[1] != local_table.output_dim
            or has_string_keys != local_table.has_string_keys
        ):
            raise ValueError(
                f"{local_table.label} has {local_table.table.key_dtype} keys and rows of width "
                f"{local_table.output_dim}, but set_weights got another kind of table."
            )
        if self._partition not in (None, local_table.partition):
            raise ValueError(
                f"{local_table.label} has another placement than the table that set_weights got. "
                "Use kse.save and kse.restore."
            )
        for start, stop in row_chunks(len(rows), local_table.output_dim):
            local_table.check_range(rows[start:stop].astype(ROW_DTYPE))

    def write(self, local_table: LocalTable) -> None:
        """Replaces a table's keys and rows by these. A key that stays keeps its optimizer state."""
        owned = np.flatnonzero(local_table.owns(self._ids))
        keys = self._columns[STRING_KEY_COLUMN][:, 0] if local_table.has_string_keys else self._ids
        extra = np.setdiff1d(_held_ids(local_table), by_key.ids_for(local_table, keys[owned]))
        if len(extra):
            local_table.delete(extra)
        # Also without extra keys here, since another rank may have some.
        local_table.changes.note_deletion()
        local_table.set_state(self._state)
        names = [name for name in self._columns if name in local_table.columns()]
        for start, stop in row_chunks(len(owned), local_table.output_dim):
            chunk = owned[start:stop]
            values = {name: self._columns[name][chunk] for name in names}
            if "rows" in values:
                values["rows"] = values["rows"].astype(ROW_DTYPE)
            local_table.write(by_key.ids_for(local_table, keys[chunk], create=True), values)
        if local_table.candidates is not None:
            local_table.candidates.clear()
            if self._candidates is not None:
                self._candidates.write(local_table.candidates)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._not_an_array()

    def __getitem__(self, index: object) -> NoReturn:
        raise self._not_an_array()

    def __deepcopy__(self, memo: dict[int, Any]) -> "DynamicWeights":
        # The copy never changes, so it can be shared.
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state for a pickle, or raises if other ranks hold part of the table."""
        if self._partition is not None:
            raise TypeError(
                f"{self._label} is split over the ranks, so a pickle of its weights would hold "
                "only this rank's keys. Use kse.save, on every rank."
            )
        return vars(self)

    def __repr__(self) -> str:
        return f"<{self._label}, with {len(self._ids):,} keys on this rank, for set_weights>"

    def _not_an_array(self) -> TypeError:
        return TypeError(
            f"{self._label} is dynamic, so its entry in get_weights is not an array, and is only "
            "for set_weights. For its values use read_rows or local_rows."
        )


def copied_columns(local_table: LocalTable) -> dict[str, Column]:
    """Returns the columns that a copy holds, which are all but the optimizer's state."""
    columns = local_table.columns()
    return {name: columns[name] for name in columns if name not in local_table.slot_names}


def _held_ids(local_table: LocalTable) -> np.ndarray:
    """Returns the ids of all rows that this rank holds, as one array."""
    return np.concatenate([np.zeros(0, np.int64), *local_table.held_ids()])
