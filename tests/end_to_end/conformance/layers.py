"""A program for each name in `keras.layers`."""

import keras
import numpy as np
import tensorflow as tf
from end_to_end.conformance.programs import LENGTH, ROWS, WIDTH, Program
from keras import layers, ops

SEQUENCE, IMAGE, VOLUME = (LENGTH, WIDTH), (4, 4, 3), (2, 2, 4, 3)
SHAPES = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}
UNIT = {"value_range": (0, 1)}
SEEDED = {**UNIT, "seed": 1}
PROGRAMS = {}


def use(name, body, **more):
    PROGRAMS[name] = lambda place: Program(body, predict={}, **more)


def on(shape, name, *args, **kwargs):
    """The layer, on the vectors in that shape."""

    def body(vectors, ids, table):
        return getattr(layers, name)(*args, **kwargs)(layers.Reshape(shape)(vectors - 0.3) + 0.3)

    use(name, body)


def words(ids):
    return layers.Lambda(tf.strings.as_string, (LENGTH,), dtype="string")(ids)


class Own(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], regularizer="l2")

    def call(self, vectors):
        self.add_loss(ops.mean(ops.square(vectors)))
        return vectors * self.scale


class Twice(layers.Wrapper):
    def call(self, vectors):
        return 2 * self.layer(vectors)


class Specified(Own):
    def __init__(self):
        super().__init__()
        self.input_spec = layers.InputSpec(ndim=3, axes={-1: WIDTH})


class Sentences(keras.Layer):
    def call(self, ids):
        return tf.strings.reduce_join(tf.strings.as_string(ids), -1, separator=" ")


for name in """ELU Flatten Identity LayerNormalization LeakyReLU PReLU RMSNormalization ReLU Softmax
    UnitNormalization BatchNormalization""".split():
    on(SEQUENCE, name)
for rank, shape in SHAPES.items():
    for kind in ("Conv{}D", "Conv{}DTranspose"):
        on(shape, kind.format(rank), 2, 2)
    for kind in ("Average", "Max"):
        on(shape, f"{kind}Pooling{rank}D", 2)
        on(shape, f"Global{kind}Pooling{rank}D")
        on(shape, f"Adaptive{kind}Pooling{rank}D", 2)
    on(shape, f"Cropping{rank}D", ((1, 0),) * rank if rank > 1 else (1, 0))
    on(shape, f"UpSampling{rank}D")
    on(shape, f"ZeroPadding{rank}D")
    on(shape, f"SpatialDropout{rank}D", 0.5, seed=1)
    on({1: IMAGE, 2: VOLUME, 3: (2, 2, 2, 2, 3)}[rank], f"ConvLSTM{rank}D", 2, 2)
for rank in (1, 2):
    on(SHAPES[rank], f"DepthwiseConv{rank}D", 2)
    on(SHAPES[rank], f"SeparableConv{rank}D", 2, 2)
for name in ("Dense", "TernaryDense", "GRU", "LSTM", "SimpleRNN"):
    on(SEQUENCE, name, 3)
for name in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"):
    on(SEQUENCE, name, 0.3, seed=1)
on(SEQUENCE, "Activation", "gelu")
on(SEQUENCE, "ActivityRegularization", l1=0.01, l2=0.01)
on(SEQUENCE, "Discretization", [0.3, 0.6])
on(SEQUENCE, "EinsumDense", "abc,cd->abd", (LENGTH, 2), bias_axes="d")
on(SEQUENCE, "GroupNormalization", 2)
on(SEQUENCE, "Lambda", lambda x: x**2)
on(SEQUENCE, "Normalization", mean=0.5, variance=0.1)
on(SEQUENCE, "Permute", (2, 1))
on(SEQUENCE, "Rescaling", 2.0, 0.5)
on(SEQUENCE, "Reshape", (-1, 2))
on((48,), "RepeatVector", 2)
on((48,), "MelSpectrogram", 16, 8, num_mel_bins=3, power_to_db=False)
on((48, 1), "STFTSpectrogram", "psd", 16, 8, window=None)

on(IMAGE, "CenterCrop", 2, 2)
on(IMAGE, "Resizing", 3, 5)
on(IMAGE, "AutoContrast", **UNIT)
on(IMAGE, "ContrastLimitedAdaptiveHistogramEqualization", tile_grid_size=(2, 2), **UNIT)
on(IMAGE, "RandomTranslation", 0.3, 0.3, seed=1)
on(IMAGE, "RandomShear", 0.3, 0.3, seed=1)
on(IMAGE, "RandomPosterization", (1, 6), **SEEDED)
on(IMAGE, "RandomColorJitter", brightness_factor=0.3, **SEEDED)
on(IMAGE, "Solarization", 0.3, 0.5, **SEEDED)
on(IMAGE, "AugMix", num_chains=1, chain_depth=1, all_ops=False, **SEEDED)
for name in ("CutMix", "MixUp", "Mosaic", "RandomFlip", "RandomGrayscale", "RandomPerspective"):
    on(IMAGE, name, seed=1)
for name in ("RandomRotation", "RandomZoom"):
    on(IMAGE, name, 0.3, seed=1)
on(IMAGE, "RandAugment", num_ops=1, **SEEDED)
for name in ("RandomErasing", "RandomGaussianBlur"):
    on(IMAGE, name, **SEEDED)
for name in "Brightness ColorDegeneration Contrast Hue Invert Saturation Sharpness".split():
    on(IMAGE, f"Random{name}", 0.5, **SEEDED)


def boxes(vectors, ids, table):
    found = {"boxes": layers.Reshape((12, 4))(vectors), "labels": vectors[:, 0]}
    given = {"images": layers.Reshape(IMAGE)(vectors), "bounding_boxes": found}
    return Padded()(given)


class Padded(keras.Layer):
    def __init__(self):
        super().__init__()
        self.inner = layers.MaxNumBoundingBoxes(14, bounding_box_format="xyxy")

    def call(self, given):
        return self.inner(given)["bounding_boxes"]["boxes"]

    def compute_output_shape(self, given_shape):
        return (None, 14, 4)


class Equalized(keras.Layer):
    """Keras cannot put this layer into a functional model directly."""

    def __init__(self):
        super().__init__()
        self.inner = layers.Equalization(**UNIT)

    def call(self, images):
        return self.inner(images)

    def compute_output_shape(self, images_shape):
        return images_shape


def cropped(vectors, ids, table):
    crops = layers.RandomCrop(2, 2, seed=1)(layers.Reshape(IMAGE)(vectors))
    return layers.GlobalAveragePooling2D()(crops)


def elastic(place):
    """What it draws depends on whether the batch size is static, so that is kept the same."""

    def body(vectors, ids, table):
        return layers.RandomElasticTransform(**SEEDED)(layers.Reshape(IMAGE)(vectors))

    return Program(body, fit={"batch_size": min(place.batch_size, 4)}, predict={})


def pooled_without_ties(vectors, ids, table):
    """A repeated id makes ties, whose gradients differ with oneDNN on and off."""
    ramp = np.arange(48, dtype="float32").reshape(VOLUME) / 100
    return layers.MaxPooling3D(2)(layers.Reshape(VOLUME)(vectors) + ramp)


use("MaxPooling3D", pooled_without_ties)
use("MaxNumBoundingBoxes", boxes)
use("Equalization", lambda x, *_: Equalized()(layers.Reshape(IMAGE)(x)))
use("RandomCrop", cropped)
PROGRAMS["RandomElasticTransform"] = elastic

for name in "Add Average Concatenate Maximum Minimum Multiply Subtract".split():
    use(name, lambda x, *_, name=name: getattr(layers, name)()([x, ops.flip(x, 1) ** 2]))
    use(name.lower(), lambda x, *_, name=name: getattr(layers, name.lower())([x, ops.flip(x, 2)]))
use("Dot", lambda x, *_: layers.Dot(2, normalize=True)([x, x**2]))
use("dot", lambda x, *_: layers.dot([x, x**2], 2))

MASKED = {"table": {"mask_zero": True}}
use("Attention", lambda x, *_: layers.Attention(use_scale=True)([x, x]), **MASKED)
use("AdditiveAttention", lambda x, *_: layers.AdditiveAttention()([x, x]), **MASKED)
use("MultiHeadAttention", lambda x, *_: layers.MultiHeadAttention(2, 3)(x, x), **MASKED)
use("GroupQueryAttention", lambda x, *_: layers.GroupQueryAttention(3, 2, 1)(x, x), **MASKED)
use("Bidirectional", lambda x, *_: layers.Bidirectional(layers.GRU(2))(x), **MASKED)
use("Masking", lambda x, *_: layers.SimpleRNN(2)(layers.Masking()(x * ops.round(x[..., :1]))))
use("RNN", lambda x, *_: layers.RNN(layers.GRUCell(2), return_sequences=True)(x))
for name in ("GRUCell", "LSTMCell", "SimpleRNNCell"):
    use(name, lambda x, *_, name=name: layers.RNN(getattr(layers, name)(2))(x))
use(
    "StackedRNNCells",
    lambda x, *_: layers.RNN(layers.StackedRNNCells([layers.GRUCell(2), layers.GRUCell(3)]))(x),
)
use("TimeDistributed", lambda x, *_: layers.TimeDistributed(layers.Dense(2))(x))
use("SpectralNormalization", lambda x, *_: layers.SpectralNormalization(layers.Dense(2))(x))
use("Pipeline", lambda x, *_: layers.Pipeline([layers.Rescaling(2.0), layers.Softmax()])(x))
use("Layer", lambda x, *_: Own()(x))
use("Wrapper", lambda x, *_: Twice(layers.Dense(2))(x))
use("InputSpec", lambda x, *_: Specified()(x))
use("serialize", lambda x, *_: layers.Dense(**layers.serialize(layers.Dense(2))["config"])(x))
use("deserialize", lambda x, *_: layers.deserialize(layers.serialize(layers.Dense(2)))(x))
use("Input", lambda x, *_: x, make_input=lambda: layers.Input((LENGTH,), dtype="int16"))
use(
    "InputLayer",
    lambda x, *_: x,
    make_input=lambda: layers.InputLayer((LENGTH,), dtype="int32").output,
)

use("Embedding", lambda _, ids, table: layers.Embedding(ROWS, 2)(ids))
use("CategoryEncoding", lambda _, ids, table: layers.CategoryEncoding(ROWS, "count")(ids))
use("Hashing", lambda _, ids, table: table(layers.Hashing(ROWS)(ids)))
use(
    "HashedCrossing",
    lambda _, ids, table: table(layers.HashedCrossing(ROWS)((ids[:, 0], ids[:, 1]))),
)
use("IntegerLookup", lambda _, ids, table: table(layers.IntegerLookup(vocabulary=[5, 2])(ids)))
use(
    "StringLookup",
    lambda _, ids, table: table(layers.StringLookup(vocabulary=["5", "2"])(words(ids))),
)


def text(vectors, ids, table):
    tokens = layers.TextVectorization(vocabulary=["5", "2", "7"])(Sentences()(ids))
    return layers.GlobalMaxPooling1D()(layers.Conv1D(2, 3)(table(tokens)))


def tied(vectors, ids, table):
    layer = layers.ReversibleEmbedding(ROWS, WIDTH)
    return layer(layer(ids) + vectors, reverse=True)


def saved_model(place):
    module = tf.Module()
    signature = [tf.TensorSpec((None, *SEQUENCE))]
    module.serve = tf.function(lambda x: tf.sin(x), input_signature=signature)
    tf.saved_model.save(module, str(place.folder / "saved"))
    return Program(lambda x, *_: layers.TFSMLayer(str(place.folder / "saved"))(x), predict={})


use("TextVectorization", text)
use("ReversibleEmbedding", tied)
PROGRAMS["TFSMLayer"] = saved_model
use("JaxLayer", lambda x, *_: layers.JaxLayer(lambda inputs: np.sin(inputs))(x))
use("FlaxLayer", lambda x, *_: layers.FlaxLayer(None)(x))
use("TorchModuleWrapper", lambda x, *_: layers.TorchModuleWrapper(None)(x))
