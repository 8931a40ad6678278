"""Brings Arrow's many types down to a few, and shows their buffers. It needs no TensorFlow."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_LARGE_TYPES = (pa.large_string(), pa.large_binary())
_STRING_IDS = {kind.id for kind in (pa.string(), pa.binary(), pa.binary(1), *_LARGE_TYPES)}
_STRING_IDS |= {kind.id for kind in _VIEW_TYPES}
_MICROSECONDS_IN = {"s": 1_000_000, "ms": 1000, "us": 1}
_UUID_DASHES = [8, 12, 16, 20]


def is_string(kind: pa.DataType) -> bool:
    """Returns whether this is one of Arrow's types of text or bytes."""
    return kind.id in _STRING_IDS


def is_list(kind: pa.DataType) -> bool:
    """Returns whether this is one of Arrow's types of list. A map is not."""
    return isinstance(kind, LIST_TYPES) and not isinstance(kind, pa.MapType)


def plain(values: pa.Array) -> pa.Array:
    """Returns `values` in a type that Arrow's compute functions support.

    Extension types, dictionaries and views are unwrapped, float16 and narrow decimals are
    widened, and UUIDs become their text. The items of lists stay as they are.
    """
    kind = values.type
    if isinstance(kind, pa.UuidType):
        return _uuid_text(values.storage)
    if isinstance(values, pa.ExtensionArray):
        return plain(values.storage)
    if isinstance(values, pa.DictionaryArray):
        return plain(values.dictionary).take(values.indices)
    if isinstance(values, pa.HalfFloatArray):
        return values.cast(pa.float32())
    if isinstance(kind, pa.Decimal32Type | pa.Decimal64Type):
        return values.cast(pa.decimal128(kind.precision, kind.scale))
    if kind in _VIEW_TYPES:
        return values.cast(pa.large_binary())
    return values


def list_lengths(lists: pa.Array) -> npt.NDArray[np.int64]:
    """Returns the length of each list. A null list is empty."""
    lengths = pc.list_value_length(lists)
    return np.asarray(lengths.fill_null(0) if lists.null_count else lengths, np.int64)


def microseconds(values: pa.Array) -> pa.Array:
    """Returns int64 microseconds: since 1970 for dates and timestamps, since midnight for times."""
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    counts = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    if values.type.unit != "ns":
        return pc.multiply_checked(counts, _MICROSECONDS_IN[values.type.unit])
    # Arrow's division would round the times before 1970 up.
    return pa.array(np.asarray(counts.fill_null(0)) // 1000, mask=np.asarray(counts.is_null()))


def string_buffers(strings: pa.Array) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.integer]]:
    """Returns the strings' bytes end to end, and the offsets at which each starts and all end."""
    _, offset_buffer, content = strings.buffers()
    if not len(strings) or content is None:
        return np.zeros(0, np.uint8), np.zeros(len(strings) + 1, np.int32)
    dtype = np.int64 if strings.type in _LARGE_TYPES else np.int32
    offsets: np.ndarray = np.frombuffer(offset_buffer, dtype)
    offsets = offsets[strings.offset : strings.offset + len(strings) + 1]
    start = offsets[0]
    return np.frombuffer(content, np.uint8)[
        start : offsets[-1]
    ], offsets - start if start else offsets


def _uuid_text(raw: pa.Array) -> pa.Array:
    """Returns UUIDs of 16 bytes each as their usual text, and keeps the nulls."""
    content = raw.buffers()[1].slice(16 * raw.offset, 16 * len(raw))
    digits = np.frombuffer(content.to_pybytes().hex().encode(), np.uint8).reshape(-1, 32)
    text = np.insert(digits, _UUID_DASHES, ord("-"), axis=1).ravel().view("S36")
    return pa.array(text, mask=np.asarray(raw.is_null())).cast(pa.string())
