"""String keys for tests: awkward ones, random ones, and ones with the same hash."""

import keras
import numpy as np
import tensorflow as tf
from support.reference import ragged

import keras_sharded_emb as kse
from keras_sharded_emb.distributed.job import current_job

SEVEN = ["a", "A", "a ", "é", "007", "7", "a\0"]
WORD = 2**64


def random_keys(random, count):
    """From all planes, with prefixes, trailing NULs and both spellings of an accent."""
    ranges = [(0, 4), (32, 127), (0x300, 0x370), (0x80, 0xD800), (0xE000, 0x110000)]
    keys = ["", "é", "e\u0301", "\ufeff", "x" * 1024, "😀" * 256]
    while len(keys) < count:
        stem = keys[random.integers(len(keys))][:30] if random.random() < 0.5 else ""
        letters = (
            chr(random.integers(*ranges[n]))
            for n in random.integers(5, size=random.integers(1, 12))
        )
        keys.append(stem + "".join(letters))
    return list(dict.fromkeys(keys))


def colliding_keys(count, target=1):
    """Keys of 32 bytes, solved to give FarmHash's last stage the same two numbers."""
    k1, k2 = 0xB492B66FBE98F273, 0x9AE16A3B2F90404F

    def rotated(value, bits):
        return (value % WORD >> bits | value << 64 - bits) % WORD

    keys = []
    for free in range(count):
        c = free * (k2 + 64) % WORD
        a = target - rotated(k2, 18) - c
        d = target - rotated(a % WORD, 43) - rotated(c, 30)
        words = [a * pow(k1, -1, WORD), 0, d * pow(k2, -1, WORD), free]
        keys.append(b"".join((word % WORD).to_bytes(8, "little") for word in words))
    assert len(set(tf.strings.to_hash_bucket_fast(keys, 2**62).numpy())) == 1
    return [key.decode(errors="surrogateescape") for key in keys]


def text_bags(bags):
    return ragged(
        [[key.encode(errors="surrogateescape") for key in bag] for bag in bags], tf.string
    )


def counting_model(width=1, **arguments):
    """Each step takes from a row's first value the times that its key occurs, over the bags."""
    arguments = {"combiner": "sum", "embeddings_initializer": "zeros", "name": "words", **arguments}
    layer = kse.DynamicEmbedding(width, key_dtype="string", **arguments)
    ids = keras.Input((None,), dtype="string", ragged=True, name="text")
    model = kse.distribute(keras.Model(ids, layer(ids)))
    model.compile(keras.optimizers.SGD(1.0), lambda y, scores: -scores[:, :1] * y)
    return model, layer


def count(model, bags):
    """Adds 1 to a row for each occurrence. The ranks share the bags unevenly."""
    own = np.array_split(np.arange(len(bags)), kse.size() + 1)
    own = np.concatenate(own[:2]) if kse.rank() == 0 else own[kse.rank() + 1]
    model.train_on_batch(
        text_bags([bags[n] for n in own]), np.full((len(own), 1), float(len(bags)))
    )


def listed(table, **options):
    """All ranks' `local_rows` as a dict of the rows' first values."""
    pairs = [
        [key, round(float(row[0]), 3)]
        for keys, rows in table.local_rows(**options)
        for key, row in zip(keys.tolist(), rows, strict=True)
    ]
    pairs = [pair for part in current_job().all_gather_object("a test", pairs) for pair in part]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)
