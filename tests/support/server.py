"""A small trained recommender, and TensorFlow Serving's own client for asking it."""

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2

import keras_sharded_emb as kse

# A float64 cannot tell these apart.
USERS = [2**62 + 1, 2**62 + 2, -(2**63)]
WORDS = ["tea", "café", "milk", "jam"]
TAGS = 7


def recommender():
    """Has ragged string keys, padded bags, large ids, a top-k and a ragged output."""
    keras.utils.set_random_seed(0)
    inputs = {
        "words": keras.Input((None,), dtype="string", ragged=True, name="words"),
        "tags": keras.Input((None,), dtype="int64", name="tags"),
        "user-id": keras.Input((), dtype="int64", name="user-id"),
        "price": keras.Input((2,), name="price"),
    }
    wide = {"embeddings_initializer": keras.initializers.RandomNormal(stddev=1.0, seed=1)}
    words = kse.DynamicEmbedding(4, combiner="mean", key_dtype="string", name="word_rows", **wide)
    tags = kse.ShardedEmbedding(TAGS, 4, combiner="sum", padding_id=-1, name="tag_rows", **wide)
    users = kse.DynamicEmbedding(4, name="users", **wide)
    parts = [words(inputs["words"]), tags(inputs["tags"]), users(inputs["user-id"])]
    query = keras.layers.Dense(4)(keras.layers.Concatenate()([*parts, inputs["price"]]))
    trainer = kse.distribute(keras.Model(inputs, query))
    trainer.compile(keras.optimizers.SGD(0.1), "mse")
    trainer.train_on_batch(as_tensors(EXAMPLES), np.ones((len(EXAMPLES), 4), np.float32))

    scores, best = kse.TopK(words, len(WORDS))(query, exclude=inputs["words"])
    echo = keras.layers.Identity()(inputs["words"])
    return keras.Model(inputs, {"query": query, "scores": scores, "best": best, "echo": echo})


EXAMPLES = [
    {"words": WORDS[:2], "tags": [1, 2, 6], "user-id": USERS[0], "price": [0.5, 2]},
    {"words": [], "tags": [3], "user-id": USERS[1], "price": [1.5, -1]},
    {"words": WORDS[1:], "tags": [], "user-id": USERS[2], "price": [0, 0.25]},
]


def as_columns(examples):
    return {name: [example[name] for example in examples] for name in examples[0]}


def as_tensors(examples):
    columns = as_columns(examples)
    return {
        "words": tf.ragged.constant(columns["words"], tf.string, ragged_rank=1),
        "tags": tf.ragged.constant(columns["tags"], tf.int64, ragged_rank=1).to_tensor(-1),
        "user-id": tf.constant(columns["user-id"], tf.int64),
        "price": tf.constant(columns["price"], tf.float32),
    }


def as_signature(examples):
    tensors = as_tensors(examples)
    words = tensors.pop("words")
    tensors.update(words_values=words.values, words_row_lengths=words.row_lengths())
    return {name.replace("-", "_"): tensor.numpy() for name, tensor in tensors.items()}


def predict_request(arrays, name="model"):
    request = predict_pb2.PredictRequest(model_spec={"name": name})
    for key, array in arrays.items():
        request.inputs[key].CopyFrom(tf.make_tensor_proto(array))
    return request


def answers_of(model, examples):
    """The model's own outputs, as the lists that JSON would hold."""

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode() if isinstance(value, bytes) else value

    outputs = model(as_tensors(examples))
    return {
        name: plain(x.to_list() if isinstance(x, tf.RaggedTensor) else x.numpy().tolist())
        for name, x in outputs.items()
    }


def assert_same(served, expected):
    assert served.keys() == expected.keys()
    for name in ("query", "scores"):
        np.testing.assert_allclose(served[name], expected[name], atol=1e-5)
    assert (served["best"], served["echo"]) == (expected["best"], expected["echo"])
