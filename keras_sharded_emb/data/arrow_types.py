"""Brings the many types that Parquet and JSON store down to the few that tensors have."""

import dataclasses

import numpy as np
import pyarrow as pa

from keras_sharded_emb.data.cells import Cells, ErrorAt, first_refused
from keras_sharded_emb.data.columns import TYPES
from keras_sharded_emb.data.text_columns import TextColumn
from keras_sharded_emb.model_inputs.arrow_values import is_list, is_string, microseconds

# The `list_size` of lists that may have any length.
RAGGED = -1


@dataclasses.dataclass(frozen=True)
class ColumnForm:
    """The element type and the list shape that a stored column has as a tensor.

    Attributes:
        kind: A key of `TYPES`; "null" if the file does not tell; "decimal" if it has a fraction.
        list_size: None for a scalar, and `RAGGED` for lists of any length.
    """

    kind: str
    list_size: int | None = None

    def __str__(self) -> str:
        return self.kind if self.list_size is None else f"lists of {self.kind}"

    def joined(self, other: "ColumnForm") -> "ColumnForm | None":
        """Returns the form that holds both forms' values without loss, or None if none does.

        Integers and floats have no common form, since the integers may be ids.
        """
        if ColumnForm("null") in (self, other):
            return other if self == ColumnForm("null") else self
        kinds = {self.kind, other.kind} - {"null"} or {"null"}
        if kinds == {"float32", "float64"}:
            kinds = {"float64"}
        if len(kinds) > 1 or (self.list_size is None) != (other.list_size is None):
            return None
        list_size = self.list_size if self.list_size == other.list_size else RAGGED
        return ColumnForm(kinds.pop(), list_size)


def form_of(stored: pa.DataType) -> ColumnForm | None:
    """Returns the tensor form of an Arrow type, or None for structs, maps and lists of lists."""
    if isinstance(stored, pa.BaseExtensionType):
        return form_of(stored.storage_type)
    if pa.types.is_dictionary(stored):
        return form_of(stored.value_type)
    if is_list(stored):
        inner = form_of(stored.value_type)
        if inner is None or inner.list_size is not None:
            return None
        return ColumnForm(inner.kind, getattr(stored, "list_size", RAGGED))
    if is_string(stored):
        return ColumnForm("string")
    if pa.types.is_decimal(stored):
        return ColumnForm("int64" if stored.scale <= 0 else "decimal")
    if pa.types.is_integer(stored):
        return ColumnForm("int64")
    if pa.types.is_floating(stored):
        return ColumnForm("float64" if stored == pa.float64() else "float32")
    if pa.types.is_temporal(stored):
        return ColumnForm("timestamp")
    if stored in (pa.bool_(), pa.null()):
        return ColumnForm(str(stored))
    return None


def tensor_type(kind: str) -> pa.DataType:
    """Returns the Arrow type for a key of `TYPES`. Strings are binary: Parquet's are any bytes."""
    return pa.binary() if kind == "string" else TYPES[kind]


def convert(values: pa.Array, name: str, kind: str, error: ErrorAt) -> pa.Array:
    """Casts a column's values to the type `kind`, and keeps their nulls.

    Args:
        values: A result of `plain`.
        name: The column's name, for messages.
        kind: A key of `TYPES`.
        error: Makes the error that is raised for a value which cannot be cast.
    """
    stored = values.type
    target = tensor_type(kind)
    if stored == target:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    if pa.types.is_temporal(stored) and kind != "string":
        return microseconds(values).cast(target, safe=False)
    if kind == "string":
        return (values if is_string(stored) else values.cast(pa.string())).cast(target)
    if kind == "int64" and pa.types.is_floating(stored):
        return _floats_to_int64(values, error)
    if kind == "int64" and form_of(stored) == ColumnForm(kind):
        return _integers_to_int64(values, name, error)
    is_number = pa.types.is_integer(stored) or pa.types.is_floating(stored) or stored == pa.bool_()
    if is_number and kind != "bool":
        return values.cast(target, safe=False)
    return _convert_through_text(values, name, kind, error)


def _floats_to_int64(values: pa.Array, error: ErrorAt) -> pa.Array:
    """Casts floats to int64. Raises for one that has a fraction, or may have been rounded."""
    numbers = np.asarray(values.fill_null(0))
    # From this size on, neighbouring integers share a float.
    is_exact = np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    is_bad = ~is_exact | (numbers != np.rint(numbers))
    if is_bad.any():
        raise error(int(np.argmax(is_bad)), "is a float that is no exact whole number.")
    return values.cast(pa.int64())


def _integers_to_int64(values: pa.Array, name: str, error: ErrorAt) -> pa.Array:
    """Casts the integers or whole decimals of column `name`. Raises for one that is too large."""
    try:
        return values.cast(pa.int64())
    except pa.ArrowInvalid:
        index = first_refused(len(values), lambda count: values[:count].cast(pa.int64()))
        raise error(index, f"does not fit in int64. Pass types={{{name!r}: 'string'}}.") from None


def _convert_through_text(values: pa.Array, name: str, kind: str, error: ErrorAt) -> pa.Array:
    """Writes the values as text and parses that as `kind`, like a CSV column. Keeps nulls."""
    try:
        text = values.cast(pa.string())
    except pa.ArrowInvalid:
        index = first_refused(len(values), lambda count: values[:count].cast(pa.string()))
        raise error(index, f"holds bytes that are not text, so it is not {kind}.") from None
    return TextColumn(name, kind).values(Cells(text, error))
