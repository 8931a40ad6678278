"""Row-sharded embedding tables for Keras, trained under Horovod.

The names load on first use, so that the file commands start without TensorFlow.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keras_sharded_emb import data as data
    from keras_sharded_emb.public import *  # noqa: F403

__version__ = "0.2.0"

__all__ = [  # noqa: F405
    "Checkpoint",
    "Disk",
    "DistributedOptimizer",
    "DotInteraction",
    "DynamicEmbedding",
    "EmbeddingCollection",
    "Feature",
    "GroupEmbedding",
    "MeanReciprocalRank",
    "NDCGAtK",
    "PrecomputedLoss",
    "Predictor",
    "Publisher",
    "RecallAtK",
    "RowWiseAdagrad",
    "ShardedEmbedding",
    "SoftmaxLoss",
    "Table",
    "TableStatistics",
    "TopK",
    "active_kernels",
    "all_gather",
    "broadcast_variables",
    "distribute",
    "export",
    "global_sum",
    "init",
    "load_model",
    "load_rows",
    "rank",
    "restore",
    "save",
    "size",
    "to_keras_embedding",
    "traffic",
]


def _load_public_name(name: str) -> object:
    """Imports and returns what `kse.<name>` stands for, or raises AttributeError."""
    if name == "data":
        __import__("keras_sharded_emb.data")
        return sys.modules["keras_sharded_emb.data"]
    if name == "Predictor":
        # A process that only serves need not load the code that trains and saves.
        from keras_sharded_emb.serving.predictor import Predictor

        return Predictor
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keras_sharded_emb import public

    return getattr(public, name)


# A type checker that saw a `__getattr__` would accept every name, misspelt ones too.
if not TYPE_CHECKING:
    __getattr__ = _load_public_name


def __dir__() -> list[str]:
    return list(__all__)


# Keras can only load a file with our layers once they are registered.
if "keras" in sys.modules:
    _load_public_name("init")
