"""Readers that stream each rank's part of some files into `tf.data`."""

try:
    import pyarrow  # noqa: F401
except ImportError as error:
    raise ImportError(
        "keras_sharded_emb.data needs pyarrow. "
        'Install it with: pip install "keras_sharded_emb[data]"'
    ) from error

from keras_sharded_emb.data.readers import (
    read_criteo,
    read_csv,
    read_libsvm,
    read_parquet,
    read_ratings,
    read_text,
)

__all__ = ["read_criteo", "read_csv", "read_libsvm", "read_parquet", "read_ratings", "read_text"]
