"""DLRM's interaction of features."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from typing_extensions import Unpack

from keras_sharded_emb import kernels
from keras_sharded_emb.analysis.regions import by_example, declared
from keras_sharded_emb.compat.graphs import in_xla, is_taping
from keras_sharded_emb.embedding.layers.arguments import LayerOptions, Shape
from keras_sharded_emb.embedding.lookup.interception import interceptor
from keras_sharded_emb.embedding.lookup.running_step import in_step
from keras_sharded_emb.kernels.portable.interaction import dot_products, pair_count

_STACK = 'Give an EmbeddingCollection output="stack".'


@keras.saving.register_keras_serializable("keras_sharded_emb")
class DotInteraction(keras.Layer):
    """Gives the dot product of each pair of an example's vectors, as DLRM does.

    The products are in the order of `np.tril_indices`: (1, 0), (2, 0), (2, 1), (3, 0) and so on.
    An export of the layer has only stock TensorFlow ops. Any rank may make or call it alone.

    Args:
        self_interaction: Whether each vector's product with itself is there too: (0, 0), (1, 0),
            (1, 1), (2, 0) and so on.
        **kwargs: Keras's layer arguments, such as `name` and `dtype`.

    Shapes:
        It takes a tensor of `(batch, n, width)`, or a list of such tensors and of `(batch, width)`
        ones. For `n` vectors in all it returns `(batch, n * (n - 1) / 2)`, and with
        `self_interaction` `(batch, n * (n + 1) / 2)`.

    Raises:
        ValueError: When it is called, if the widths differ, a width or an `n` is unknown, or there
            is no pair.

    Example:

    ```python
    features = {name: kse.Feature(kse.Table(name, 100, 8)) for name in ("user", "item")}
    vectors = kse.EmbeddingCollection(features, output="stack")({"user": [7], "item": [3]})
    summary = keras.ops.ones((1, 8))
    assert kse.DotInteraction()([summary, vectors]).shape == (1, 3)
    ```
    """

    def __init__(self, self_interaction: bool = False, **kwargs: Unpack[LayerOptions]) -> None:
        if not isinstance(self_interaction, bool):
            raise TypeError(
                f"self_interaction is {self_interaction!r}. Give True or False, and pass the "
                "vectors to the layer: kse.DotInteraction()(vectors)."
            )
        super().__init__(**kwargs)
        self.self_interaction = self_interaction

    def call(self, vectors: tf.Tensor | Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the products of the vectors of each example."""
        self.compute_output_shape(keras.tree.map_structure(lambda part: tuple(part.shape), vectors))
        given = vectors if isinstance(vectors, Sequence) else [vectors]
        parts = [tf.cast(part, self.compute_dtype) for part in given]
        parts = [tf.expand_dims(part, 1) if part.shape.rank == 2 else part for part in parts]
        if _needs_stock_ops():
            return dot_products(parts, self.self_interaction)
        # `declared` tells the batch-axis analysis that the examples stay apart.
        return declared(
            by_example, parts, lambda: kernels.active().interact(parts, self.self_interaction)
        )

    def compute_output_shape(self, vectors_shape: Shape | Sequence[Shape]) -> Shape:
        if isinstance(vectors_shape, Mapping):
            raise TypeError(f"DotInteraction got a dict. Give it a list of tensors. {_STACK}")
        shapes: Any = vectors_shape if isinstance(vectors_shape[0], Sequence) else [vectors_shape]
        pairs = pair_count(_count_vectors(shapes), self.self_interaction)
        if not pairs:
            raise ValueError(f"DotInteraction got one vector, of {shapes[0]}, so no pair. {_STACK}")
        return shapes[0][0], pairs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "self_interaction": self.self_interaction}


def _needs_stock_ops() -> bool:
    """Returns whether the ops may go to XLA, or to a SavedModel that is run without this package.

    Any tool may save a trace, unless it belongs to one of our steps or is being differentiated.
    """
    if interceptor.get() is not None or in_xla():
        return True
    return not (tf.executing_eagerly() or in_step() or is_taping())


def _count_vectors(shapes: Sequence[Shape]) -> int:
    """Returns the number of an example's vectors, or raises ValueError if the shapes do not fit."""
    are_known = all(len(shape) in (2, 3) and None not in shape[1:] for shape in shapes)
    if not are_known or len({shape[-1] for shape in shapes}) != 1:
        raise ValueError(
            f"DotInteraction got the shapes {', '.join(map(str, shapes))}. Give it tensors of "
            "(batch, n, width) or (batch, width), with one width and a fixed n. A Dense layer can "
            "bring an input to the tables' width."
        )
    return sum(shape[1] or 0 if len(shape) == 3 else 1 for shape in shapes)
