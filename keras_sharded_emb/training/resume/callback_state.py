"""What callbacks have learnt during `fit`, such as the patience that is left."""

import collections
import json
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Keras flips its sign on first use, along with an attribute that is no number.
DERIVED = ("min_delta",)
LARGEST_VARIABLE = 1024
Values = dict[str, Any]


class CallbackStates:
    """Make it before `on_train_begin`, and call `note_beginning` after.

    A callback's state is what its `get_state` returns. Without that method, it is those of its
    numbers, texts and small variables that have changed since the training began.
    """

    def __init__(self, callbacks: list[keras.callbacks.Callback]) -> None:
        counts: dict[str, int] = collections.Counter()
        self._callbacks = {}
        for callback in filter(_may_have_state, callbacks):
            name = type(callback).__name__
            self._callbacks[f"{name} {counts[name]}"], counts[name] = callback, counts[name] + 1
        self._given = self._begun = self._values()
        self._loaded: dict[str, set[str]] = collections.defaultdict(set)

    def note_beginning(self) -> None:
        self._begun = self._values()

    def capture(self) -> dict[str, Any]:
        states = {}
        for key, now in self._values().items():
            if _has_own_state(self._callbacks[key]):
                states[key] = {"own": _own_state(self._callbacks[key])}
                continue
            changed = set(_differing(now, self._begun[key])) | self._loaded[key]
            moved = {*changed, *_differing(now, self._given[key])}
            states[key] = {
                "changed": {name: now[name] for name in now if name in changed},
                "arguments": {name: now[name] for name in now if name not in moved},
            }
        return states

    def load(self, states: dict[str, Any], is_quiet: bool) -> None:
        for key in (key for key in self._callbacks if key in states):
            callback, state = self._callbacks[key], states[key]
            if "own" in state and _has_own_state(callback):
                callback.set_state(state["own"])
            if not state.get("changed"):
                continue
            others = _differing(state["arguments"], {**state["arguments"], **self._given[key]})
            if others and not hasattr(callback, "monitor"):
                if not is_quiet:
                    warnings.warn(
                        f"The callback {type(callback).__name__} has another {others[0]} than the "
                        "one that was saved, so it starts afresh. To resume it anyway, give it "
                        "get_state() and set_state(state).",
                        stacklevel=1,
                    )
                continue
            self._loaded[key].update(state["changed"])
            for name, value in state["changed"].items():
                _set(callback, name, value)

    def _values(self) -> dict[str, Values]:
        return {key: _values_of(callback) for key, callback in self._callbacks.items()}


def _may_have_state(callback: keras.callbacks.Callback) -> bool:
    package = type(callback).__module__.partition(".")[0]
    return hasattr(callback, "monitor") if package == "keras" else package != "keras_sharded_emb"


def _has_own_state(callback: keras.callbacks.Callback) -> bool:
    return all(callable(getattr(callback, name, None)) for name in ("get_state", "set_state"))


def _own_state(callback: Any) -> Any:
    state = callback.get_state()
    try:
        return json.loads(json.dumps(state, default=lambda value: value.tolist()))
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"{type(callback).__name__}.get_state() must return numbers, text, arrays, lists and "
            f"dicts, but holds something else: {error}"
        ) from None


def _values_of(callback: keras.callbacks.Callback) -> Values:
    values = {}
    for name, value in vars(callback).items():
        if isinstance(value, keras.Variable | tf.Variable | tf.Tensor | np.ndarray | np.generic):
            is_small = np.prod(value.shape) <= (LARGEST_VARIABLE if _is_variable(value) else 1)
            if is_small and (array := np.asarray(value)).dtype.kind in "biuf":
                values[name] = {"dtype": array.dtype.name, "values": array.tolist()}
        elif value is None or type(value) in (bool, int, float, str):
            values[name] = value
    return {name: value for name, value in values.items() if name not in DERIVED}


def _set(callback: keras.callbacks.Callback, name: str, value: Any) -> None:
    if isinstance(value, dict):
        value = np.array(value["values"], value["dtype"])[()]
    present: Any = getattr(callback, name, None)
    if _is_variable(present):
        present.assign(value)
    else:
        setattr(callback, name, value)


def _is_variable(value: Any) -> Any:
    return isinstance(value, keras.Variable | tf.Variable)


def _differing(values: Values, others: Values) -> list[str]:
    # As text, so that NaN equals itself.
    return [name for name in values if repr(values[name]) != repr(others.get(name, ...))]
