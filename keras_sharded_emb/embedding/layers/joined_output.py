"""The checks and the shape of a collection's output with `output="concat"` or `"stack"`."""

from collections.abc import Mapping
from typing import get_args

from keras_sharded_emb.distributed.agreement import Disagreement
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.layers.arguments import OutputName, Shape
from keras_sharded_emb.embedding.tables.table import Feature
from keras_sharded_emb.text import quoted


def check_output(output: OutputName, features: Mapping[str, Feature]) -> None:
    """Raises ValueError if `output` is unknown, or would stack features of different widths."""
    if output not in get_args(OutputName):
        raise ValueError(f'output is {output!r}. Use "dict", "concat" or "stack".')
    by_width: dict[int, list[str]] = {}
    for name, feature in features.items():
        by_width.setdefault(feature.table.output_dim, []).append(name)
    if output == "stack" and len(by_width) > 1:
        found = "; ".join(f"{width} for {_listed(names)}" for width, names in by_width.items())
        raise ValueError(
            f'output="stack" needs features of one width, but it is {found}. Give the tables one '
            'output_dim, or use output="concat".'
        )


def agree_on_order(job: Job, names: list[str]) -> None:
    """Raises ValueError on every rank unless all have the features in this order."""

    def describe(found: Disagreement) -> str:
        return (
            "The order of a collection's features is that of its output, but it is "
            f"{found.first} on rank {found.first_rank}, and {found.other} on rank "
            f"{found.rank}. Build the dict from a list, and not from a set."
        )

    job.agree("EmbeddingCollection", list(names), describe)


def joined_shape(
    output: OutputName, features: Mapping[str, Feature], ids_shapes: Mapping[str, Shape]
) -> Shape:
    """Returns the shape of the output for the features that `ids_shapes` has.

    Raises ValueError unless each of those gives one vector for an example.
    """
    sequences = [
        name for name, shape in ids_shapes.items() if not _is_one_vector(features[name], shape)
    ]
    if sequences:
        found = ", ".join(f"{quoted(name)} has ids of {ids_shapes[name]}" for name in sequences)
        raise ValueError(
            f'output="{output}" needs one vector for each example and feature, but {found}. Give '
            "ids of (batch,), or of (batch, length) with a combiner. For a sequence, use a "
            'collection with output="dict".'
        )
    batch_size = next(iter(ids_shapes.values()))[0]
    widths = [features[name].table.output_dim for name in ids_shapes]
    return (batch_size, sum(widths)) if output == "concat" else (batch_size, len(widths), widths[0])


def _is_one_vector(feature: Feature, shape: Shape) -> bool:
    """Returns whether ids of this shape are one id, or one bag to pool, for each example."""
    return len(shape) == 1 or (len(shape) == 2 and (feature.combiner is not None or shape[1] == 1))


def _listed(names: list[str]) -> str:
    return ", ".join(map(quoted, names))
