"""Configs in which a layer that is used twice comes back as one object."""

import contextlib

import keras
from keras.src.saving import serialization_lib

SHARED_ID = "shared_object_id"


def sharing_objects() -> contextlib.AbstractContextManager[None]:
    """What Keras's own files put around writing a config, and around reading it."""
    return serialization_lib.ObjectSharingScope()  # type: ignore[no-any-return]


def mark_as_shared(layer: keras.Layer) -> None:
    """Keras does so when it meets a layer again, too late for a config that has been copied."""
    # Keras 3.12 reads this key.
    serialization_lib.record_object_after_serialization(layer, {"module": None})
