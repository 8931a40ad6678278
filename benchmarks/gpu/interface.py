"""kse_cuda.h for ctypes. A struct `kse_new_rows` there is `NewRows` here."""

from collections.abc import Sequence
from ctypes import POINTER, Array, Structure, c_char_p, c_double, c_int64, c_void_p

OK, MORE_SCRATCH, INVALID, FAILED = range(4)
FORMATS = ("float32", "float16", "bfloat16")
RULES = ("sgd", "momentum", "adagrad", "row_wise_adagrad", "rmsprop", "adam", "ftrl")
PARTITIONS = ("mod", "div", "hash")


def _fields(**types: type) -> list[tuple[str, type]]:
    """Returns a struct's `_fields_`, in the order of the arguments."""
    return list(types.items())


class Context(Structure):
    _fields_ = _fields(
        stream=c_void_p, scratch=c_void_p, scratch_bytes=c_int64, fault=c_void_p, error=c_char_p
    )


class Rows(Structure):
    _fields_ = _fields(
        shards=POINTER(c_void_p), shard_count=c_int64, width=c_int64, limit=c_int64, format=c_int64
    )


class Bags(Structure):
    _fields_ = _fields(
        ids=c_void_p, splits=c_void_p, weights=c_void_p, id_count=c_int64, bag_count=c_int64
    )


class Lag(Structure):
    _fields_ = _fields(
        numbers=c_void_p,
        stamps=Rows,
        slots=Rows * 2,
        entries=c_void_p,
        entry_count=c_int64,
        lanes=c_int64,
        newest=c_int64,
    )


class Lookup(Structure):
    _fields_ = _fields(rows=Rows, bags=Bags, sums=c_void_p, lag=c_void_p)


class Gradient(Structure):
    _fields_ = _fields(bags=Bags, values=c_void_p, table=c_int64, row_ids=c_void_p)


class Merged(Structure):
    _fields_ = _fields(
        width=c_int64, limit=c_int64, addresses=c_void_p, sums=c_void_p, count=c_void_p
    )


class Table(Structure):
    _fields_ = _fields(
        rule=c_int64,
        settings=c_void_p,
        rows=Rows,
        slots=Rows * 2,
        seed=c_void_p,
        step=c_void_p,
        changed=c_void_p,
        lag=c_void_p,
    )


class NewRows(Structure):
    _fields_ = _fields(
        rows=Rows,
        first_address=c_int64,
        count=c_int64,
        ids=c_void_p,
        first_id=c_int64,
        id_step=c_int64,
        seed=c_void_p,
        offset=c_double,
        scale=c_double,
    )


class LimitedIds(Structure):
    _fields_ = _fields(ids=c_void_p, count=c_int64, limit=c_int64)


class Partition(Structure):
    _fields_ = _fields(
        kind=c_int64, rows=c_int64, shards=c_int64, ranks=c_int64, first_rank=c_int64
    )


class RequestSpec(Structure):
    _fields_ = _fields(
        may_merge=c_int64, has_short_keys=c_int64, has_splits=c_int64, has_weights=c_int64
    )


class Answers(Structure):
    _fields_ = _fields(ids=c_void_p, splits=c_void_p, weights=c_void_p)


class Feature(Structure):
    _fields_ = _fields(bags=Bags, partition=Partition, spec=RequestSpec, answers=Answers)


class Routed(Structure):
    _fields_ = _fields(
        words=c_void_p,
        lengths=c_void_p,
        request_counts=c_void_p,
        word_counts=c_void_p,
        answer_counts=c_void_p,
    )


class Index(Structure):
    _fields_ = _fields(slots=c_void_p, capacity=c_int64)


_GRADIENTS: list[type] = [POINTER(Gradient), c_int64]
_KEYS: list[type] = [POINTER(Index), c_void_p, c_int64]
# Each function's arguments after the context.
FUNCTIONS: dict[str, list[type]] = {
    "kse_pool": [POINTER(Lookup), c_int64],
    "kse_merge": [*_GRADIENTS, POINTER(Merged), c_int64],
    "kse_spread": [*_GRADIENTS, POINTER(Rows), c_int64, c_void_p],
    "kse_update": [*_GRADIENTS, POINTER(Table), c_int64, c_void_p, c_void_p],
    "kse_fill_rows": [POINTER(NewRows)],
    "kse_find_bad_id": [POINTER(LimitedIds), c_int64, c_void_p],
    "kse_route": [POINTER(Feature), c_int64, c_void_p, POINTER(Routed)],
    "kse_index_find": [*_KEYS, c_void_p],
    "kse_index_missing": [*_KEYS, c_void_p, c_void_p],
    "kse_index_put": [*_KEYS, c_void_p],
    "kse_index_erase": _KEYS,
    "kse_index_move": [POINTER(Index), POINTER(Index)],
    "kse_copy": [c_void_p, c_void_p, c_int64],
    "kse_copy_and_wait": [c_void_p, c_void_p, c_int64],
}


def counted(structs: Sequence[Structure]) -> tuple["Array[Structure]", int]:
    """Returns the two arguments that pass a list of structs: a C array, and its length."""
    return (type(structs[0]) * len(structs))(*structs), len(structs)


def rows_at(shards: list[int], width: int, limit: int, held_as: str = "float32") -> Rows:
    """Returns the `kse_rows` for shards that start at these addresses in the device's memory."""
    pointers = (c_void_p * len(shards))(*shards)
    return Rows(pointers, len(shards), width, limit, FORMATS.index(held_as))
