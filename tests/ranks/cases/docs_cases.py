"""Runs every Python block of the manual, a page at a time, in one process."""

import os
import re

import keras
import numpy as np
import tensorflow as tf
from support.paths import ROOT

import keras_sharded_emb as kse


def a_trained_model(input_name="clicks", table_name="items"):
    ids = keras.Input((None,), dtype="int64", ragged=True, name=input_name)
    layer = kse.ShardedEmbedding(50, 2, combiner="sum", name=table_name)
    model = kse.distribute(keras.Model({input_name: ids}, layer(ids)))
    model.compile("sgd", "mse", run_eagerly=True)
    return model, layer


def checkpoints_context():
    model, layer = a_trained_model()
    kse.save(model, "yesterday")
    kse.save(a_trained_model(table_name="table0_0")[0], "imported")
    np.save("vectors.npy", np.ones((50, 2), "float32"))
    batch = {"clicks": tf.ragged.constant([[1]], tf.int64)}, tf.zeros((1, 2))
    return {
        "model": model,
        "layer": layer,
        "data": tf.data.Dataset.from_tensors(batch),
        "collection": kse.EmbeddingCollection({"x": kse.Feature(kse.Table("items", None, 2))}),
        "item_ids": np.arange(50) * 7,
    }


# What a page's fragments take for granted: at its start, or before the block with this text.
CONTEXTS = {
    "checkpoints.md": checkpoints_context,
    "serving.md": lambda: {"model": a_trained_model()[0]},
    "tags_values": lambda: kse.export(a_trained_model("tags")[0], "serving", self_contained=True),
}


def case_python_blocks_run(folder):
    count, start = 0, os.getcwd()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        (folder / page.stem).mkdir()
        os.chdir(folder / page.stem)
        try:
            names = {"kse": kse, "tf": tf, **CONTEXTS.get(page.name, dict)()}
            for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S):
                for text, prepare in CONTEXTS.items():
                    if not text.endswith(".md") and text in block:
                        prepare()
                exec(compile(block, str(page), "exec"), names)
                count += 1
        finally:
            os.chdir(start)
    assert count >= 15
