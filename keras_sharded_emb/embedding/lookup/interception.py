"""Lets an export trace a model with its lookups and searches answered by something else."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.compat.patches import setting
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.kernels.interface import Bags, BestRows
from keras_sharded_emb.kernels.portable.bags import bag_count
from keras_sharded_emb.kernels.portable.top_k import empty_best_rows

# The name of an op whose value an export cannot give.
UNEXPORTABLE_OP = "kse_softmax_loss"


class Lookup(NamedTuple):
    """One feature's ids in one call, with the table to look them up in.

    Attributes:
        feature: The feature's name, or None outside a collection.
        padding: An id that the bags still hold. Only an interceptor gets such bags, and skips the
            id for all lookups at once.
        matrix: For an interceptor, any dense ids whose rows are the bags, in place of splits.
        is_beside: Whether its result lies to the right of the one before it, in the same matrix.
    """

    feature: str | None
    local_table: LocalTable
    bags: Bags
    combiner: str | None = None
    padding: int | str | None = None
    matrix: tf.Tensor | None = None
    is_beside: bool = False


class Search(NamedTuple):
    """One call of `TopK`, with a matrix of queries.

    Attributes:
        excluded: A bag of ascending ids for each query, which it must not return.
        matrix: The `exclude` argument, if that was dense.
        padding: An id that is excluded anyway.
    """

    local_table: LocalTable
    queries: tf.Tensor
    excluded: Bags
    k: int
    matrix: tf.Tensor | None = None
    padding: int | str | None = None


# Returns the float32 `(bags, width)` results.
Answer = Callable[[list[Lookup]], list[tf.Tensor]]
Searcher = Callable[[Search], BestRows]


class Interceptor(NamedTuple):
    """The functions that answer in place of the tables."""

    look_up: Answer
    search: Searcher


interceptor: contextvars.ContextVar[Interceptor | None]
interceptor = contextvars.ContextVar("interceptor", default=None)


def zero_results(lookups: list[Lookup]) -> list[tf.Tensor]:
    """Returns zeros in the shape of each lookup's result, for a trace that is only inspected."""
    results = []
    for lookup in lookups:
        count = bag_count(lookup.bags) if lookup.matrix is None else tf.shape(lookup.matrix)[0]
        results.append(tf.zeros((count, lookup.local_table.output_dim)))
    return results


def empty_search_result(search: Search) -> BestRows:
    """Returns a result of the search's shape in which nothing was found."""
    return empty_best_rows(search.queries, search.k, search.excluded.ids.dtype)


@contextlib.contextmanager
def intercepted(answer: Answer, search: Searcher = empty_search_result) -> Iterator[None]:
    """Has `answer` do the layers' lookups within the block, and `search` their top-k searches.

    The layers then use stock ops only, and touch neither their local tables nor other ranks.
    """
    with setting(interceptor, Interceptor(answer, search)):
        yield
