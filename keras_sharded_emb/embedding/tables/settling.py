"""Storing the present values of rows that lag, where something other than an update needs it."""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from keras_sharded_emb.compat.graphs import eagerly
from keras_sharded_emb.embedding.tables.saving.changes import ChangeLog
from keras_sharded_emb.format.specs.catch_up import STAMPS
from keras_sharded_emb.kernels.interface import Kernels
from keras_sharded_emb.kernels.lag import Lag, LagLink

# After so many changes of optimizer that cost as much as the table, the user hears of it.
COSTLY_SWITCHES = 10


class Settled(Protocol):
    """What a `Settler` needs of its `LocalTable`."""

    link: LagLink | None
    label: str
    input_dim: int | None
    is_half_restored: bool

    @property
    def lag(self) -> Lag | None: ...

    @property
    def kernels(self) -> Kernels: ...

    @property
    def changes(self) -> ChangeLog: ...

    def held_ids(self) -> Iterator[np.ndarray]: ...

    def ids_to_copy(self) -> Iterator[np.ndarray]: ...

    def read_columns(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]: ...

    def store(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> None: ...


class Settler:
    """Keeps one local table's stamps and history right through all that is not a step.

    To *settle* is to store every row's present values. That costs as much as the table, and changes
    how later steps round. So only a change that the user has asked for does it, and never a read or
    a save.
    """

    def __init__(self, local_table: Settled) -> None:
        self._table: Settled = weakref.proxy(local_table)
        # The step of the history at which every row was last known to be up to date.
        self._settled_at: int | None = 0
        self._costly_switches = 0

    @eagerly()
    def settle(self) -> bool:
        """Stores every row's present values, and returns whether any row may have lagged."""
        table = self._table
        if table.lag is None or table.is_half_restored or _clock(table.lag) == self._settled_at:
            return False
        table.changes.before_changing_all()
        for ids in table.ids_to_copy():
            table.store(ids, self.completed(ids, {}))
        self._settled_at = _clock(table.lag)
        return True

    def completed(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns `values`, with all else that must be stored for these rows to be up to date."""
        lag = self._table.lag
        if lag is None or STAMPS in values:
            return values
        clock = _clock(lag)
        lagging = ["rows", *dict(lag.catch_up.fading)] if clock else []
        others = [name for name in lagging if name not in values]
        present = self._table.read_columns(ids, others) if others else {}
        return {**present, **values, STAMPS: np.full((len(ids), 1), clock)}

    def unlink(self) -> None:
        """Settles the rows and ends their lag, as their optimizer's state goes out of use."""
        table = self._table
        if table.link is None or table.lag is None:
            return
        if self.settle():
            self._costly_switches += 1
            if self._costly_switches == COSTLY_SWITCHES:
                warnings.warn(
                    f"{table.label} is trained by several optimizers in turn, and each change "
                    "costs as much as the whole table. Train it with one, or give it "
                    "lazy_updates=True.",
                    stacklevel=1,
                )
        table.kernels.link(table.link, None)

    def link(self, lag: Lag, has_old_slots: bool) -> None:
        """Lets the rows, which are all up to date, lag behind the optimizer that is now in use.

        `has_old_slots` says that the stamps are new, but the slots may hold momentum.
        """
        table = self._table
        assert table.link is not None
        table.kernels.link(table.link, lag)
        self._settled_at = _clock(lag)
        if table.input_dim is None and (has_old_slots or lag.catch_up.moves_every_row):
            # A row without a stamp would stay as it is.
            self._stamp_held_rows(self._settled_at)

    def restart_history(self) -> None:
        """Settles the rows, and makes the present step 0 of their history."""
        self.settle()
        self._stamp_held_rows(0)
        self.load_history(None)

    def load_history(self, history: np.ndarray | None) -> None:
        """Replaces any history by a saved one, or by an empty one. The caller sets the stamps."""
        lag = self._table.lag
        if lag is not None:
            lag.history.load(lag.member, history)
            self._settled_at = 0 if history is None else None

    def _stamp_held_rows(self, step: int) -> None:
        """Sets the stamp of each row that the table holds, and nothing else."""
        self._table.changes.before_changing_all()
        for ids in self._table.held_ids():
            self._table.store(ids, {STAMPS: np.full((len(ids), 1), step)})


def _clock(lag: Lag) -> int:
    return int(lag.current_timeline().clock)
