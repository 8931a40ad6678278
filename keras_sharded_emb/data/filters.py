"""The `filter` of `read_parquet`: which row groups it rules out, and which rows pass it."""

import hashlib
import pickle
import re
from typing import BinaryIO

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from keras_sharded_emb.data.columns import TYPES, ColumnChoices
from keras_sharded_emb.data.folders import TableListing
from keras_sharded_emb.data.stored_columns import flat_schema, flatten_structs
from keras_sharded_emb.format.locations import Location


class RowFilter:
    """A pyarrow expression over a table's stored columns and those in its folders' names.

    Attributes:
        digest: Tells this filter from others, in any process.
    """

    def __init__(
        self,
        condition: pc.Expression,
        listing: TableListing,
        choices: ColumnChoices,
        schemas: dict[pa.Schema, Location],
    ) -> None:
        """Raises ValueError unless `condition` can be tested on files of all these `schemas`."""
        if not isinstance(condition, pc.Expression) or "FieldPath(" in str(condition):
            raise ValueError(
                f"filter is {condition!r:.200}, but must be a pyarrow expression on named columns, "
                'such as pyarrow.compute.field("day") >= 3.'
            )
        self._condition = condition
        self._listing = listing
        self._choices = choices
        # The printed form leaves out the middle of a long list of values.
        self.digest = hashlib.sha256(pickle.dumps(condition, protocol=4)).hexdigest()
        # Arrow does not tell which columns an expression uses, but it prints their names.
        printed = str(condition)
        types = {x.name: x.type for schema in schemas for x in [*schema, *flat_schema(schema)]}
        self._folder_kinds = {x: listing.folder_type(x, choices) for x in listing.folder_names()}
        types = {name: TYPES[kind] for name, kind in self._folder_kinds.items()} | types
        self._types = {
            name: kind
            for name, kind in types.items()
            if re.search(rf"(?<!\w){re.escape(name)}(?![\w.])", printed)
        }
        for schema, path in schemas.items():
            self.passes(path, pa.Table.from_batches([], schema))

    def stored_names(self, schema: pa.Schema) -> list[str]:
        """Returns the columns that the filter needs from a file of this schema."""
        names = dict.fromkeys([*schema.names, *flat_schema(schema).names])
        return [name for name in names if name in self._types]

    def possible_groups(self, path: Location, stream: BinaryIO, file: pq.ParquetFile) -> list[int]:
        """Returns the row groups that neither their statistics nor the file's folders rule out."""
        stored = self.stored_names(file.schema_arrow)
        if not stored:
            is_wanted = self.passes(path, pa.table({"": [0]}))[0]
            return list(range(file.num_row_groups)) if is_wanted else []
        guarantee = pc.scalar(True)
        for name in self._folder_kinds.keys() & self._types.keys() - set(stored):
            value = self._constant(path, name)
            guarantee &= pc.field(name) == value if value.is_valid else pc.field(name).is_null()
        schema = self._columns(path, pa.Table.from_batches([], file.schema_arrow)).schema
        # Statistics say nothing of NaNs, which pass a test such as `x != 1`.
        if any(map(pa.types.is_floating, flat_schema(schema).types)):
            return list(range(file.num_row_groups))
        fragment = ds.ParquetFileFormat().make_fragment(stream, partition_expression=guarantee)
        return sorted(group.id for group in fragment.subset(self._condition, schema).row_groups)

    def passes(self, path: Location, stored: pa.Table) -> npt.NDArray[np.bool_]:
        """Returns a mask of the rows of a block that pass. As in SQL, a null does not."""
        try:
            scanned = ds.dataset(self._columns(path, stored))
            result = scanned.to_table(columns={"passes": self._condition}, use_threads=False)[0]
        except pa.ArrowException as failure:
            cause = str(failure).partition("\n")[0]
            raise ValueError(
                f"{path}: the filter {self._condition!s:.200} fails ({cause}). Check its names and "
                "the types of its values."
            ) from None
        if result.type != pa.bool_():
            raise ValueError(f"filter gives {result.type}, but must give true or false.")
        return np.asarray(result.fill_null(False))

    def _columns(self, path: Location, stored: pa.Table) -> pa.Table:
        """Returns the columns that the filter uses. A struct's field has both of its names."""
        flat = flatten_structs(stored)
        # This one keeps the number of rows, if the filter uses no column.
        columns = {"": pa.nulls(len(stored))}
        for name in self._types:
            if name in stored.column_names:
                columns[name] = stored[name]
            elif name in flat.column_names:
                columns[name] = flat[name]
            else:
                columns[name] = pa.repeat(self._constant(path, name), len(stored))
        return pa.table(columns)

    def _constant(self, path: Location, name: str) -> pa.Scalar:
        """Returns the value of a column that a file does not store: its folder's, or else null."""
        if self._listing.folder_text[path].get(name) is None:
            return pa.scalar(None, self._types[name])
        return self._listing.constant(path, name, self._folder_kinds[name], self._choices)[0]
