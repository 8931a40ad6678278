"""The part of a local table that knows which rows have changed since its recent saves."""

import secrets
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_sharded_emb.embedding.tables.bitmap import Bitmap
from keras_sharded_emb.format.dump.manifest import LAST_DELETION
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.kernels.interface import Shards

# A base costs a bit for each row. The first limit keeps frequent saves from pushing out the base
# of a rare export.
BASES_IN_A_FOLDER = 6
MOST_BASES = 16


class Changes(NamedTuple):
    """The addresses whose rows may differ from a base's, and keys that may have gone since."""

    addresses: Bitmap
    removed: np.ndarray


class Reader(Protocol):
    """A `Snapshot` that another thread reads while training goes on."""

    def set_aside(self, addresses: np.ndarray) -> None:
        """Copies the rows at `addresses` that are still unread, since they are about to change."""

    def wait(self) -> None:
        """Waits until the snapshot is closed."""


@dataclass
class _Base:
    """What has changed since one save or export.

    Attributes:
        folder: The folder that the saved files are in.
        columns: The first shard of each saved column, by which a replaced column is noticed.
        changed: Addresses from `changed.size` on are new since, and so count as changed.
        moving: The rows that go on changing without being written. The save fills it as it reads.
        removed: The keys that were evicted or deleted, of which there are `removed_count`.
    """

    folder: Location
    columns: dict[str, "weakref.ref[tf.Variable]"]
    changed: Bitmap
    moving: Bitmap | None
    removed: list[np.ndarray] = field(default_factory=list)
    removed_count: int = 0


class ChangeLog:
    """Tracks a local table's changes, for incremental saves and for saves in the background.

    A *base* is a moment at which some files held the same rows as the local table.

    Attributes:
        marks: Where steps note their changes; see `Update.changed_bits`. It is empty until the
            first base, and is moved into the bases whenever one is started or asked about.
        is_complete: False once a traced function may change rows without the log's knowing.
        last_deletion: A random id, which is new whenever the user has deleted keys, and which
            saves hold. Files with another one may have those keys, so no increment builds on them.
        readers: The open snapshots, which must see each row before it changes.
        writes: How often rows have been set or deleted outside a step.
    """

    def __init__(self) -> None:
        with tf.init_scope(), tf.device("/CPU:0"):
            # A bit for each address, which a step sets when it changes the row.
            self.marks = tf.Variable(tf.zeros(0, tf.uint8), shape=(None,), trainable=False)
        # False once a traced function may change rows without the log's knowing.
        self.is_complete = True
        # A random id, which is new whenever the user has deleted keys.
        self.last_deletion: str | None = None
        # The snapshots that background saves are reading.
        self.readers: list[Reader] = []
        # How often rows have been set or deleted outside a step.
        self.writes = 0
        # What has changed since each recent save or export, by its name.
        self._bases: dict[Hashable, _Base] = {}

    def start(
        self,
        name: Hashable,
        path: Location,
        size: int,
        columns: Mapping[str, Shards],
        moving: Bitmap | None = None,
    ) -> None:
        """Starts to track changes since a save, which is called the base `name`.

        The files at `path` hold these columns of all `size` rows. The oldest bases are dropped if
        there are too many, in that folder or in all. Whatever is in `moving` by the time of the
        next save counts as changed too.
        """
        self._merge_marks(size)
        self._bases.pop(name, None)
        weak = {key: weakref.ref(shards[0]) for key, shards in columns.items()}
        self._bases[name] = _Base(path.parent, weak, Bitmap(size), moving)
        neighbours = [key for key, base in self._bases.items() if base.folder == path.parent]
        for key in {*neighbours[:-BASES_IN_A_FOLDER], *list(self._bases)[:-MOST_BASES]}:
            del self._bases[key]

    def covers(self, name: Hashable, columns: Mapping[str, Shards]) -> bool:
        """Returns whether the log knows all changes to these columns since the save `name`.

        A new optimizer's slots are other columns, even under the same names.
        """
        known = self._bases[name].columns if self.is_complete and name in self._bases else {}
        return all(key in known and known[key]() is shards[0] for key, shards in columns.items())

    def since(self, name: Hashable, size: int) -> Changes:
        """Returns what has changed since the save `name`, in a table that has `size` addresses."""
        self._merge_marks(size)
        base = self._bases[name]
        addresses = Bitmap(size, filled_from=base.changed.size)
        addresses.merge(base.changed.bytes)
        if base.moving is not None:
            addresses.merge(base.moving.bytes)
        return Changes(addresses, np.unique(np.concatenate([np.zeros(0, np.int64), *base.removed])))

    def set_aside(self, addresses: np.ndarray) -> None:
        """Lets the open snapshots copy the rows at `addresses`, which are about to change."""
        for reader in list(self.readers):
            reader.set_aside(addresses)

    def wait_for_readers(self) -> None:
        """Waits until every open snapshot is closed."""
        for reader in list(self.readers):
            reader.wait()

    def before_change(self, addresses: np.ndarray) -> None:
        """Tells the snapshots and the bases that the rows at distinct `addresses` are to change.

        Snapshots are what background saves read. A base has the changes since one earlier save.
        """
        self.set_aside(addresses)
        for base in self._bases.values():
            base.changed.add(addresses)

    def before_changing_all(self) -> None:
        """Waits for the snapshots and drops all bases, since any row may be about to change.

        A base has the changes since one earlier save. Without any, the next save is a full one.
        """
        self.wait_for_readers()
        self._bases.clear()
        self.writes += 1

    def before_outside_write(self) -> None:
        """Prepares for a write by other code, such as `set_weights` or a plain optimizer.

        A traced write may run at any later time, so the log is incomplete from then on.
        """
        self.before_changing_all()
        if not tf.executing_eagerly():
            self.is_complete = False

    def before_removal(self, keys: np.ndarray) -> None:
        """Records that `keys` are about to go."""
        keys = keys.copy()
        for name, base in list(self._bases.items()):
            base.removed.append(keys)
            base.removed_count += len(keys)
            # By then an increment is no smaller than the table, and the list must not grow on.
            if base.removed_count > max(base.changed.size, 1 << 16):
                del self._bases[name]

    def note_deletion(self) -> None:
        """Notes that keys have gone which later files must not hold, unlike evicted ones."""
        self.last_deletion = secrets.token_hex(8)

    def note_restored(self, state: Mapping[str, Any]) -> None:
        """Takes over `last_deletion` from the state of the saved table that was restored."""
        self.last_deletion = state.get(LAST_DELETION)

    def _merge_marks(self, size: int) -> None:
        """Moves the steps' marks into every base, and starts empty marks for `size` addresses.

        The marks have a bit for each row that a step has changed, and a base collects those since
        one save.
        """
        marked = self.marks.numpy()
        for base in self._bases.values():
            base.changed.merge(marked)
        self.marks.assign(Bitmap(size).bytes)
