"""Brings saved rows to their owners, while each rank reads only its part of the files."""

import contextlib
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from keras_sharded_emb.distributed.agreement import JsonValue
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.format.dump.arrays import indices_by_value
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.manifest import Piece, StoredTable, little_endian
from keras_sharded_emb.format.dump.part_checksums import PartialSum
from keras_sharded_emb.format.dump.part_reader import PartReader, Rows, join_rows, select_rows
from keras_sharded_emb.format.dump.paths import SavePath
from keras_sharded_emb.format.specs.partition import Partition
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN, object_array


class RowExchange:
    """The collectives of a restore's rows. All ranks make the same calls, in `sharing_errors`."""

    def __init__(self, job: Job, purpose: str) -> None:
        """`purpose` names the user's call, for error messages."""
        self.job = job
        self._purpose = purpose
        # Whether an exchange has raised, which it does on all ranks.
        self._has_failed = False

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raises any rank's error in the block on all ranks, and keeps a DumpError a DumpError.

        The error takes the place of that rank's next message, so the block may call `send`.
        """
        try:
            yield
        except Exception as error:
            if self._has_failed:
                raise
            if isinstance(error, DumpError):
                self._send(None, [], str(error))
            with self.job.fail_on_all_ranks(self._purpose):
                raise
        self.send(None, [])

    def send(
        self, value: JsonValue, messages: list[memoryview]
    ) -> tuple[list[JsonValue], list[memoryview]]:
        """Returns each rank's value, and its message for this one. `messages` may be empty."""
        return self._send(value, messages, None)

    def _send(
        self, value: JsonValue, messages: list[memoryview], damage: str | None
    ) -> tuple[list[JsonValue], list[memoryview]]:
        """Runs one exchange, and raises DumpError if any rank reports `damage`."""
        self._has_failed = True
        headers, arrived = self.job.send_to_each(self._purpose, [value, damage], messages)
        for _, found in headers:
            if found is not None:
                raise DumpError(found)
        self._has_failed = False
        return [each for each, _ in headers], arrived


class OwnRows:
    """The rows of one saved table that belong on this rank. The methods are collective."""

    def __init__(
        self, exchange: RowExchange, folder: SavePath, table: StoredTable, partition: Partition
    ) -> None:
        """Takes the saved `table` in `folder`, and the `partition` of the live one."""
        self._exchange = exchange
        self._job = exchange.job
        self._table = table
        self._partition = partition
        self._reader = PartReader(folder, table)

    def chunks(self, names: Sequence[str], with_full_save: bool) -> Iterator[Rows]:
        """Yields ids with their stored columns `names`, oldest first, and no deleted key.

        An id comes at most once in a chunk, and its last row is the present one. Without
        `with_full_save`, only the increments are read.
        """
        table = self._table
        deleted, deleted_in = self._deletions()
        for number, pieces in enumerate(
            [table.pieces if with_full_save else (), *table.increments]
        ):
            for rows in self._own_chunks([piece for piece in pieces if piece.columns], names):
                if len(deleted):
                    ids = rows[0]
                    found = np.minimum(deleted.searchsorted(ids), len(deleted) - 1)
                    is_deleted_later = (deleted[found] == ids) & (deleted_in[found] > number)
                    rows = select_rows(rows, np.flatnonzero(~is_deleted_later))
                if len(rows[0]):
                    yield rows

    def _deletions(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns this rank's deleted keys, ascending, and the last increment that deleted each.

        Increments are counted from 1.
        """
        keys = [np.zeros(0, np.int64)]
        numbers = [np.zeros(0, np.int32)]
        for number, pieces in reversed(list(enumerate(self._table.increments, 1))):
            for ids, _ in self._own_chunks([piece for piece in pieces if not piece.columns], []):
                keys.append(ids)
                numbers.append(np.full(len(ids), number, np.int32))
        deleted, firsts = np.unique(np.concatenate(keys), return_index=True)
        return deleted, np.concatenate(numbers)[firsts]

    def _own_chunks(self, pieces: list[Piece], names: Sequence[str]) -> Iterator[Rows]:
        """Yields this rank's rows of some pieces, in which no id comes twice."""
        partition = self._partition
        checksums = self._reader.checksums
        if partition.replicated or partition.ranks == 1:
            yield from self._reader.chunks(pieces, names, (0, 1))
            checksums.check_partial(checksums.take_partial())
            return
        if not pieces:
            return
        chunks = self._read_own_part(pieces, names)
        partial_sums: list[PartialSum] = []
        is_unfinished = True
        while is_unfinished:
            rows = next(chunks, None)
            if rows is None:
                own = []
                reports, arrived = self._exchange.send(checksums.take_partial(), [])
            else:
                by_owner = self._by_owner(rows)
                own = [by_owner.pop(self._job.rank)] if self._job.rank in by_owner else []
                reports, arrived = self._exchange.send(None, self._messages(by_owner))
            # A rank reports None until it has read all of its part.
            is_unfinished = None in reports
            partial_sums += [PartialSum(*each) for report in reports for each in report or []]
            own += [self._decode(message, names) for message in arrived if len(message)]
            if own:
                yield own[0] if len(own) == 1 else join_rows(own)
        checksums.check_partial(partial_sums)

    def _read_own_part(self, pieces: list[Piece], names: Sequence[str]) -> Iterator[Rows]:
        """Returns the chunks that this rank reads, which are none unless it has a shard.

        If the same ranks have saved the table, most rows are thus read by their owners.
        """
        partition = self._partition
        holders = [rank for rank in range(partition.ranks) if partition.local_shards(rank)]
        if self._job.rank not in holders:
            return iter(())
        if not pieces[0].keys:
            # Such pieces are in the order of their shards, and the others in that of their ranks.
            holders.sort(key=lambda rank: partition.local_shards(rank)[0])
        return self._reader.chunks(pieces, names, (holders.index(self._job.rank), len(holders)))

    def _by_owner(self, rows: Rows) -> dict[int, Rows]:
        """Returns the rows that belong on each rank, for the ranks that get any."""
        return {
            rank: select_rows(rows, indices)
            for rank, indices in indices_by_value(self._partition.owner(rows[0]))
        }

    def _messages(self, by_owner: dict[int, Rows]) -> list[memoryview]:
        """Returns a message for each rank, which is empty if it gets no rows."""
        messages = [memoryview(b"")] * self._job.size
        for rank, (ids, values) in by_owner.items():
            fields = [
                array[:, 0].tolist() if array.dtype == object else array.view(np.uint8).data
                for array in (ids, *values.values())
            ]
            messages[rank] = memoryview(msgspec.msgpack.encode(fields))
        return messages

    def _decode(self, message: memoryview, names: Sequence[str]) -> Rows:
        """Returns the rows in one of the `_messages`."""
        ids, *fields = msgspec.msgpack.decode(message)
        values = {}
        for name, field in zip(names, fields, strict=True):
            column = self._table.columns[name]
            if name == STRING_KEY_COLUMN:
                flat = object_array(field, len(field))
            else:
                flat = np.frombuffer(field, little_endian(column.dtype))
            values[name] = flat.reshape(-1, column.width)
        return np.frombuffer(ids, np.int64), values
