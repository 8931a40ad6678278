"""Checks a file against its checksums while it is read, also if several ranks each read a part."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from keras_sharded_emb.format.dump import manifest as spec
from keras_sharded_emb.format.dump.checksums import combine, crc32
from keras_sharded_emb.format.dump.manifest import File, StoredTable
from keras_sharded_emb.format.dump.paths import SavePath
from keras_sharded_emb.format.dump.verification import checksum_error


class PartialSum(NamedTuple):
    """The CRC-32 of `size` bytes of one block of a file, from `start` on in the file's data."""

    file_name: str
    block: int
    start: int
    size: int
    checksum: int


class PartChecksums:
    """The checksums of what one rank has read of a table's files. It reads each file in order."""

    def __init__(self, folder: SavePath, table: StoredTable) -> None:
        self._folder = folder
        self._files = {file.name: file for file in table.files()}
        # The blocks of which some bytes have been read, but not all, by file name and number.
        self._open: dict[tuple[str, int], PartialSum] = {}

    def add(self, file: File, start: int, data: memoryview) -> None:
        """Sums a file's next bytes, which begin at `start`. Raises if they end a damaged block."""
        while len(data):
            block, filled = divmod(start, spec.BLOCK_BYTES)
            part = data[: spec.BLOCK_BYTES - filled]
            before = self._open.pop((file.name, block), PartialSum(file.name, block, start, 0, 0))
            after = before._replace(
                size=before.size + len(part), checksum=crc32(part, before.checksum)
            )
            if after.size == _block_bytes(file, block):
                self._check([after])
            else:
                self._open[file.name, block] = after
            data = data[len(part) :]
            start += len(part)

    def take_partial(self) -> list[PartialSum]:
        """Returns the sums that need other ranks' to be checked, and forgets them."""
        partial = list(self._open.values())
        self._open.clear()
        return partial

    def check_partial(self, sums: Iterable[PartialSum]) -> None:
        """Raises if a block is damaged, given what `take_partial` has returned on all ranks."""
        by_block = collections.defaultdict(list)
        for each in sorted(sums):
            by_block[each.file_name, each.block].append(each)
        for block_sums in by_block.values():
            self._check(block_sums)

    def _check(self, sums: list[PartialSum]) -> None:
        """Raises unless the sums of one block's parts, in order, make its checksum."""
        file = self._files[sums[0].file_name]
        block = sums[0].block
        checksum = sums[0].checksum
        for each in sums[1:]:
            checksum = combine(checksum, each.checksum, each.size)
        if checksum != file.crc32[block]:
            raise checksum_error(self._folder / file.name, file, block)


def _block_bytes(file: File, block: int) -> int:
    return min(spec.BLOCK_BYTES, file.data_bytes - block * spec.BLOCK_BYTES)
