"""The arguments about a table's columns that `read_csv`, `read_jsonl` and `read_parquet` share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

import numpy as np
import pyarrow as pa

TypeName = Literal["int64", "float32", "float64", "bool", "string", "timestamp"]
_Value = TypeVar("_Value")

TYPES = {
    "int64": pa.int64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "bool": pa.bool_(),
    "string": pa.string(),
    "timestamp": pa.int64(),
}
_PYTHON_TYPES: dict[object, str] = {
    bool: "bool",
    int: "int64",
    float: "float64",
    str: "string",
    bytes: "string",
}


@dataclasses.dataclass(frozen=True)
class ColumnChoices:
    """The user's `columns`, `types` and `defaults`."""

    columns: Sequence[str] | None
    types: Mapping[str, str]
    defaults: Mapping[str, object]

    def names(self) -> list[str]:
        """Returns every column name that the user's arguments mention, perhaps more than once."""
        return [*(self.columns or ()), *self.types, *self.defaults]


def choose_columns(
    columns: Sequence[str] | None,
    types: Mapping[str, str | type] | None,
    defaults: Mapping[str, object] | None,
) -> ColumnChoices:
    """Checks a reader's arguments about columns, and returns them in one form.

    Repeated columns are dropped, and Python types such as `int` become keys of `TYPES`.
    """
    if columns is not None and (isinstance(columns, str) or not len(columns)):
        raise ValueError(f"columns is {columns!r}, but must be None or a list of column names.")
    kinds = {}
    for name, given in by_name("types", types).items():
        kind = _PYTHON_TYPES.get(given, given)
        if not isinstance(kind, str) or kind not in TYPES:
            raise ValueError(f"types[{name!r}] is {kind!r}, but must be one of {tuple(TYPES)}.")
        kinds[name] = kind
    picked = None if columns is None else list(dict.fromkeys(columns))
    return ColumnChoices(picked, kinds, by_name("defaults", defaults))


def by_name(argument: str, value: Mapping[str, _Value] | None) -> dict[str, _Value]:
    """Returns a copy of an optional dict by column name. `argument` is its name in the error."""
    if value and not isinstance(value, Mapping):
        raise ValueError(f"{argument} is {value!r}, but must be a dict by column name.")
    return dict(value or {})


def type_of_default(default: object) -> str | None:
    """Returns the key of `TYPES` for a Python or NumPy scalar, and None for anything else."""
    if np.isscalar(default):
        default = np.asarray(default).item()
    return _PYTHON_TYPES.get(type(default))


def fill_gaps(values: pa.Array, name: str, default: object) -> pa.Array:
    """Returns a column with its default for each null. Raises ValueError if that does not fit."""
    try:
        return values.fill_null(pa.scalar(default).cast(values.type))
    except pa.ArrowException:
        raise ValueError(
            f"defaults[{name!r}] is {default!r}, but the column is {values.type}. "
            f"Change the default, or pass types={{{name!r}: ...}}."
        ) from None


def default_cure(name: str) -> str:
    """Returns the advice for a column that has a gap and no default."""
    return f"Give its value with defaults={{{name!r}: ...}}."
