"""The part of a local table that maps keys to addresses, and back."""

from typing import Protocol

import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.gpus import HOST
from keras_sharded_emb.embedding.tables.columns import INTEGER_COLUMN, growing_column
from keras_sharded_emb.kernels.interface import Kernels, Shards, Uniform
from keras_sharded_emb.kernels.keys import KeyedRows, KeyQuery
from keras_sharded_emb.kernels.portable.rows import gather_rows, replace_shard


class KeyMap(Protocol):
    """A one-to-one map between a local table's keys and the addresses from 0 to `size() - 1`."""

    @property
    def keys(self) -> Shards | None:
        """The column with the key at each address, or None if a key is its own address."""

    def size(self) -> int:
        """Returns the number of addresses in use, between steps."""

    def read_size(self) -> tf.Tensor:
        """Returns the number of addresses in use as an int64 scalar, also in a trace."""

    def find(self, keys: tf.Tensor, create: bool = False) -> tf.Tensor:
        """Returns the keys' addresses. An unknown key gets -1 or, with `create`, a new address."""

    def keys_at(self, addresses: tf.Tensor) -> tf.Tensor:
        """Returns the key at each address."""

    def clear(self) -> None:
        """Forgets every key that `find` has added."""


class DirectKeyMap:
    """A `KeyMap` for the keys from 0 to `size - 1`, each of which is its own address."""

    keys = None

    def __init__(self, size: int) -> None:
        self._size = size

    def size(self) -> int:
        return self._size

    def read_size(self) -> tf.Tensor:
        return tf.constant(self._size, tf.int64)

    def find(self, keys: tf.Tensor, create: bool = False) -> tf.Tensor:
        return keys

    def keys_at(self, addresses: tf.Tensor) -> tf.Tensor:
        return addresses

    def clear(self) -> None:
        """Does nothing, since this map holds no keys."""


class HashKeyMap:
    """A `KeyMap` for any int64 keys, which gives each new key the next address.

    Attributes:
        keyed: The map's variables in the form that the kernels take, without any other column.
    """

    def __init__(self, kernels: Kernels, seed: tf.Variable, initial: Uniform) -> None:
        """Makes an empty map. `seed` and `initial` fix the values that kernels give new rows."""
        self._kernels = kernels
        with tf.device(HOST):
            size = tf.Variable(np.int64(0), trainable=False)
        # The key at each address.
        self.keys = growing_column(INTEGER_COLUMN, kernels)
        # The hash index and the map's variables, in the form that the kernels take.
        self.keyed = KeyedRows(kernels.new_index(), size, seed, self.keys, None, initial, [])

    def size(self) -> int:
        return int(self.keyed.size)

    def read_size(self) -> tf.Tensor:
        return self.keyed.size.read_value()

    def find(self, keys: tf.Tensor, create: bool = False) -> tf.Tensor:
        return self._kernels.find_rows([self.keyed], [KeyQuery(keys)], create)[0]

    def keys_at(self, addresses: tf.Tensor) -> tf.Tensor:
        return gather_rows(self.keys, addresses)[:, 0]

    def clear(self) -> None:
        self.keyed.size.assign(0)
        for shard in self.keys:
            replace_shard(shard, tf.zeros((0, 1), tf.int64))
        self._kernels.empty_index(self.keyed)
