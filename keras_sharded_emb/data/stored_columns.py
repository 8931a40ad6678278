"""The columns of files that store their types, as Parquet and JSON do, on their way to tensors."""

import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from keras_sharded_emb.data.arrow_types import RAGGED, ColumnForm, convert, form_of
from keras_sharded_emb.data.cells import ErrorAt
from keras_sharded_emb.data.columns import ColumnChoices, default_cure, fill_gaps, type_of_default
from keras_sharded_emb.data.folders import TableListing
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.model_inputs.arrow_values import list_lengths, plain

# Takes a row's index in a block and a cause, and returns an error that names its file and row.
RowError = Callable[[int, str], ValueError]


def flatten_structs(table: pa.Table) -> pa.Table:
    """Returns the table with a column such as "user.id" for each field of a struct."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def flat_schema(schema: pa.Schema) -> pa.Schema:
    """Returns the schema that `flatten_structs` gives a table of this one."""
    fields: list[pa.Field] = []
    for field in schema:
        fields += flat_schema(field.flatten()) if pa.types.is_struct(field.type) else [field]
    return pa.schema(fields)


def is_within(name: str, outer: str) -> bool:
    """Returns whether the column `name` is the column `outer`, or a field of that struct."""
    return f"{name}.".startswith(f"{outer}.")


class StoredColumns:
    """Settles which columns of a table are read and what they become, and converts them.

    Attributes:
        forms: The element type and the list shape of each column that is read.
    """

    def __init__(
        self, listing: TableListing, choices: ColumnChoices, schemas: dict[pa.Schema, Location]
    ) -> None:
        """Raises ValueError unless the user's `choices` fit the files.

        Args:
            listing: The table's files, with the columns that their folders' names give.
            schemas: Maps each `flat_schema` of the files to the first file that has it.
        """
        self._listing = listing
        self._choices = choices
        self.forms = {name: self._form(name, schemas) for name in self._names(schemas)}

    def convert(
        self,
        path: Location,
        stored: pa.Table,
        indices: npt.NDArray[np.int64],
        error: RowError,
    ) -> pa.RecordBatch:
        """Returns the rows at `indices` of a block of the file `path`, in their tensors' types."""

        def column_error(name: str, index: int, complaint: str) -> ValueError:
            return error(int(indices[index]), f"column {name!r} {complaint}")

        stored = flatten_structs(stored)
        columns = dict(zip(stored.column_names, stored.columns, strict=True))
        constants = self.constants(path, stored.column_names)
        # A run of rows needs no copy.
        is_run = indices[-1] - indices[0] + 1 == len(indices)
        chosen = slice(indices[0], indices[-1] + 1) if is_run else pa.array(indices)
        result = {}
        for name, form in self.forms.items():
            if name in constants:
                column = pa.repeat(constants[name][0], len(indices))
            else:
                (whole,) = columns[name].chunks
                column = plain(whole) if form.list_size is None else _plain_lists(plain(whole))
                column = column[chosen] if is_run else column.take(chosen)
            converter = self._scalars if form.list_size is None else self._lists
            result[name] = converter(name, column, functools.partial(column_error, name))
        return pa.record_batch(result)

    def _scalars(self, name: str, values: pa.Array, error: ErrorAt) -> pa.Array:
        """Casts values to their column's type, and replaces nulls by the column's default."""
        values = convert(values, name, self.forms[name].kind, error)
        if not values.null_count:
            return values
        if self._choices.defaults.get(name) is None:
            raise error(int(np.argmax(values.is_null())), f"has a null. {default_cure(name)}")
        return fill_gaps(values, name, self._choices.defaults[name])

    def _lists(self, name: str, column: pa.Array, error: ErrorAt) -> pa.Array:
        """Converts the items of a column of lists. A null list is an empty bag."""
        if column.type == pa.null():
            column = _plain_lists(column)
        sizes = list_lengths(column)
        offsets = np.append(0, sizes.cumsum())

        def item_error(index: int, complaint: str) -> ValueError:
            return error(int(np.searchsorted(offsets, index, "right")) - 1, complaint)

        values = self._scalars(name, column.flatten(), item_error)
        list_size = self.forms[name].list_size
        if list_size == RAGGED:
            return pa.ListArray.from_arrays(offsets.astype(np.int32), values)
        if (sizes != list_size).any():
            raise error(int(np.argmax(sizes != list_size)), "is null, but has a fixed length.")
        return pa.FixedSizeListArray.from_arrays(values, list_size)

    def _names(self, schemas: dict[pa.Schema, Location]) -> list[str]:
        """Returns the columns to read. Raises ValueError if the user asks for an unknown one.

        In the user's `columns`, a struct stands for all its fields.
        """
        stored = [name for schema in schemas for name in schema.names]
        known = dict.fromkeys([*stored, *self._listing.folder_names()])
        chosen = []
        for name in self._choices.columns or known:
            fields = [name] if name in known else [x for x in known if is_within(x, name)]
            chosen += fields or [name]
        for name in [*chosen, *self._choices.types, *self._choices.defaults]:
            if name not in known:
                first = self._listing.paths[0]
                raise ValueError(f"{first} has no single column {name!r}. It has {list(known)}.")
        # Sorted, so that files which order their columns differently still go together.
        return sorted(set(chosen))

    def _form(self, name: str, schemas: dict[pa.Schema, Location]) -> ColumnForm:
        """Returns the type and list shape that suit a column in all files, or raises ValueError.

        `schemas` maps each schema to the first file that has it. If no file tells the type, the
        folders' names or the user's arguments do, and else it is int64.
        """
        chosen_type = self._choices.types.get(name)
        form = ColumnForm("null")
        decided_by = None
        for schema, path in schemas.items():
            if name not in schema.names:
                continue
            found = _stored_form(path, schema, name, chosen_type)
            joined = form.joined(found)
            if joined is None:
                raise ValueError(
                    f"{path} has {found} in column {name!r}, but {decided_by} has {form}. Pass "
                    f"types={{{name!r}: ...}}, or name the other columns in columns=."
                )
            if joined != form:
                decided_by = path
            form = joined
        if form.kind != "null":
            return form
        if name in self._listing.folder_names():
            return ColumnForm(self._listing.folder_type(name, self._choices))
        kind = chosen_type or type_of_default(self._choices.defaults.get(name)) or "int64"
        return ColumnForm(kind, form.list_size)

    def constants(self, path: Location, stored: list[str]) -> dict[str, pa.Array]:
        """Returns the one value of each column that is not among a file's `stored` columns.

        A list column that has a default is null, which is read as an empty list.
        """
        constants = {}
        for name, form in self.forms.items():
            if name in stored:
                continue
            if form.list_size is not None and name in self._choices.defaults:
                constants[name] = pa.nulls(1)
            else:
                constants[name] = self._listing.constant(path, name, form.kind, self._choices)
        return constants


def _plain_lists(column: pa.Array) -> pa.ListArray:
    """Returns lists of any of Arrow's types in one from which Arrow can take rows."""
    if column.type == pa.null():
        column = column.cast(pa.list_(pa.null()))
    offsets = np.append(0, list_lengths(column).cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, plain(column.flatten()))


def _stored_form(
    path: Location, schema: pa.Schema, name: str, chosen_type: str | None
) -> ColumnForm:
    """Returns a column's type and list shape in one file, with any `chosen_type` of the user's.

    Raises ValueError if the column is repeated, or no tensor can hold it.
    """
    if schema.names.count(name) != 1:
        raise ValueError(f"{path} has no single column {name!r}. It has {schema.names}.")
    stored = schema.field(name).type
    form = form_of(stored)
    if form is None:
        raise ValueError(
            f"{path}: column {name!r} has the type {stored}, but only numbers, booleans, strings, "
            "times, flat lists and structs of them can be read. "
            "Name the other columns in columns=."
        )
    if form.kind == "decimal" and not chosen_type:
        raise ValueError(
            f"{path}: column {name!r} has the type {stored}, which no tensor holds exactly. Pass "
            f"types={{{name!r}: 'float64'}} to round it, or 'string' for its digits."
        )
    return (
        form if form == ColumnForm("null") else ColumnForm(chosen_type or form.kind, form.list_size)
    )
