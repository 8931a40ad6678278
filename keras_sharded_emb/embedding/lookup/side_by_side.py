"""Lookups whose results share a matrix, which the kernels then fill and differentiate in place."""

from keras_sharded_emb.embedding.lookup.combiners import is_divided
from keras_sharded_emb.embedding.lookup.interception import Lookup, interceptor
from keras_sharded_emb.embedding.lookup.leader import needs_leader


def sharing_matrices(lookups: list[Lookup]) -> list[Lookup]:
    """Returns the lookups, each marked to lie beside the one before it wherever it can.

    A lookup keeps a matrix of its own if its sums need work that its neighbours' cannot share.
    """
    if interceptor.get() is not None or needs_leader():
        return lookups
    has_one_width = len({lookup.local_table.output_dim for lookup in lookups}) == 1
    can_share = [
        lookup.bags.weights is None
        and (has_one_width or not is_divided(lookup.bags, lookup.combiner))
        for lookup in lookups
    ]
    return [
        lookup._replace(is_beside=position > 0 and can_share[position - 1] and can_share[position])
        for position, lookup in enumerate(lookups)
    ]


def by_matrix(lookups: list[Lookup]) -> list[list[Lookup]]:
    """Returns the lookups of each matrix of results."""
    matrices: list[list[Lookup]] = []
    for lookup in lookups:
        if not lookup.is_beside:
            matrices.append([])
        matrices[-1].append(lookup)
    return matrices


def widths_by_matrix(lookups: list[Lookup]) -> list[list[int]]:
    """Returns the widths of the lookups of each matrix of results."""
    return [[lookup.local_table.output_dim for lookup in own] for own in by_matrix(lookups)]
