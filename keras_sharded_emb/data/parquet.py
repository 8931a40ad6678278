"""Parquet files, with scalar and list columns."""

import dataclasses
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from keras_sharded_emb.data.rows import Block

BLOCK_ROWS = 8192
_BUFFER_BYTES = 1 << 16


def parquet_blocks(
    path: Path, *, columns: Sequence[str] | None = None, defaults: Mapping[str, Any] | None = None
) -> Generator[Block, None, None]:
    if columns is not None and (isinstance(columns, str) or not columns):
        raise ValueError(f"columns is {columns!r}, but must be None or a list of column names.")
    defaults, seen = defaults or {}, 0
    with open(path, "rb") as stream:
        try:
            # By default Arrow loads whole row groups, which may be as large as the file.
            file = pq.ParquetFile(
                stream, pre_buffer=False, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
            )
            schema = _output_schema(path, file.schema_arrow, columns, defaults)
            for batch in file.iter_batches(BLOCK_ROWS, columns=schema.names, use_threads=False):
                yield Block(len(batch), _Batch(path, batch, seen, schema, defaults).parse)
                seen += len(batch)
        except (pa.ArrowException, OSError) as failure:
            raise ValueError(
                f"{path}, from row {seen + 1}: this is not a whole Parquet file ({failure})"
            ) from None


def _output_schema(
    path: Path, stored: pa.Schema, columns: Sequence[str] | None, defaults: Mapping[str, Any]
) -> pa.Schema:
    # Sorted, so that files which order their columns differently still go together.
    names = sorted(set(columns or stored.names))
    for name in [*names, *defaults]:
        if stored.names.count(name) != 1:
            raise ValueError(f"{path} has no single column {name!r}. It has {stored.names}.")
    fields = []
    for name in names:
        kind = stored.field(name).type
        element = _scalar_type(kind.value_type if _is_list(kind) else kind)
        if element is None:
            raise ValueError(
                f"{path}: column {name!r} has the type {kind}, but only numbers, booleans, strings "
                "and flat lists of them can be read. Name the other columns in columns=."
            )
        if _is_list(kind):
            element = pa.list_(element, getattr(kind, "list_size", -1))
        fields.append((name, element))
    return pa.schema(fields)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _scalar_type(kind: pa.DataType) -> pa.DataType | None:
    if pa.types.is_dictionary(kind):
        return _scalar_type(kind.value_type)
    if pa.types.is_integer(kind):
        return pa.int64()
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pa.binary()
    if kind == pa.float16():
        return pa.float32()
    return kind if kind in (pa.float32(), pa.float64(), pa.bool_()) else None


@dataclasses.dataclass(frozen=True)
class _Batch:
    path: Path
    stored: pa.RecordBatch
    rows_before: int
    schema: pa.Schema
    defaults: Mapping[str, Any]

    def parse(self, indices: npt.NDArray[np.int64]) -> pa.RecordBatch:
        columns = [self._column(field, indices) for field in self.schema]
        return pa.record_batch(columns, schema=self.schema)

    def _column(self, field: pa.Field, indices: npt.NDArray[np.int64]) -> pa.Array:
        column = self.stored.column(field.name).take(indices)
        if not _is_list(field.type):
            return self._scalars(field.name, column, field.type, indices)
        # A null list is an empty bag.
        sizes = np.asarray(pc.list_value_length(column).fill_null(0))
        rows = np.repeat(indices, sizes)
        values = self._scalars(field.name, column.flatten(), field.type.value_type, rows)
        if isinstance(field.type, pa.FixedSizeListType):
            self._refuse(field.name, column.is_null(), indices, "is null, but has a fixed length.")
            return pa.FixedSizeListArray.from_arrays(values, field.type.list_size)
        return pa.ListArray.from_arrays(np.append(0, np.cumsum(sizes)).astype(np.int32), values)

    def _scalars(
        self, name: str, values: pa.Array, kind: pa.DataType, rows: npt.NDArray[np.int64]
    ) -> pa.Array:
        if values.type == pa.uint64():
            too_large = np.asarray(values.fill_null(0)) >= 2**63
            self._refuse(name, too_large, rows, "does not fit in int64. Store it as int64.")
        values = values.cast(kind)
        if values.null_count and name in self.defaults:
            default = self.defaults[name]
            try:
                values = values.fill_null(pa.scalar(default).cast(kind))
            except pa.ArrowException:
                self._refuse(
                    name, values.is_null(), rows, f"is {kind}, unlike the default {default!r}."
                )
        if values.null_count:
            cure = f"has a null. Give its value with defaults={{{name!r}: ...}}."
            self._refuse(name, values.is_null(), rows, cure)
        return values

    def _refuse(
        self, name: str, bad: npt.ArrayLike, rows: npt.NDArray[np.int64], complaint: str
    ) -> None:
        found = rows[np.asarray(bad)]
        if len(found):
            row = self.rows_before + found[0] + 1
            raise ValueError(f"{self.path}, row {row}: column {name!r} {complaint}")
