"""Storage for a table whose ids run from 0 to `input_dim - 1`."""

import numpy as np

from keras_sharded_emb.distributed import job
from keras_sharded_emb.kernels.interface import Kernels, Shards, Uniform
from keras_sharded_emb.kernels.portable.rows import fill_in_chunks
from keras_sharded_emb.tables.buffers import Fill, read_run, use_huge_pages, write_rows
from keras_sharded_emb.tables.partition import Partition
from keras_sharded_emb.tables.specs import Table
from keras_sharded_emb.tables.store import Column, Segment, Store


class FixedStore(Store):
    def __init__(self, table: Table, partition: Partition, kernels: Kernels, seed: int) -> None:
        super().__init__(table, partition, kernels)
        self._seed = seed
        self._ids = list(map(partition.shard_ids, partition.local_shards(job.rank())))
        self._add_column("rows", Column("float32", table.output_dim))
        self.anchors = self.variables["rows"]

    def segments(self) -> list[Segment]:
        return [Segment(len(ids), ids) for ids in self._ids]

    def read_segment(self, index: int, column: str, start: int, stop: int) -> np.ndarray:
        return read_run(self.variables[column][index], start, min(stop, len(self._ids[index])))

    def segment_keys(self, index: int, start: int, stop: int) -> np.ndarray:
        ids = self._ids[index][start:stop]
        return np.arange(ids.start, ids.stop, ids.step, dtype=np.int64)

    def write_segment(self, index: int, column: str, count: int, fill: Fill) -> None:
        write_rows(self.variables[column][index], count, fill)

    def ids_at(self, addresses: np.ndarray) -> np.ndarray:
        return self.partition.ids_at(addresses, job.rank())

    def _addresses(self, ids: np.ndarray, create: bool) -> np.ndarray:
        return np.asarray(self.partition.address(ids))

    def _new_column(self, name: str, column: Column) -> Shards:
        initializer = self.table.row_initializer()
        initial = initializer.uniform if name == "rows" else Uniform(column.fill, 0.0)
        shards = []
        for ids in self._ids or [range(0)]:
            shards.append(self.kernels.new_shard(ids, column.width, self._seed, initial))
            if name == "rows" and not initializer.is_uniform:
                fill_in_chunks(
                    shards[-1], ids, lambda ids: initializer.rows(ids, column.width, self._seed)
                )
            if self.kernels.name == "portable":
                use_huge_pages(shards[-1])
        return shards
