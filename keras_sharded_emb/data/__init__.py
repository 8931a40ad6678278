"""Readers that stream each rank's part of some files into `tf.data`."""

from keras_sharded_emb.data.readers import (
    read_criteo,
    read_csv,
    read_jsonl,
    read_libsvm,
    read_parquet,
    read_ratings,
    read_text,
)

__all__ = [
    "read_criteo",
    "read_csv",
    "read_jsonl",
    "read_libsvm",
    "read_parquet",
    "read_ratings",
    "read_text",
]
