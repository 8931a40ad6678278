"""Changing the class of a model that the user has made, which is how `distribute` works in place.

A wrapper model would lose the user's own methods, and every reference that they already hold.
"""

import functools

import keras
from typing_extensions import Self

_inserted: set[type] = set()


class WithoutAutoConfig:
    """A first base for a layer that has its own `get_config`, and may get large arguments.

    Keras's `__new__` visits every value in the lists and dicts among the arguments, to see whether
    it could make a config of them.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        return super().__new__(cls)


def set_untracked(owner: object, name: str, value: object) -> None:
    """Sets an attribute behind Keras's back, which would list, save and wrap what it holds."""
    object.__setattr__(owner, name, value)


def insert_base(model: keras.Model, base: type) -> None:
    """Puts `base` between the model's own class and `keras.Model`."""
    own: type = type(model)
    _inserted.add(base)
    set_untracked(model, "__class__", _with_base(own, base))
    # Keras 3.12 binds its `quantize` to each instance, which would hide the base's. That only adds
    # checks, which each layer makes again.
    vars(model).pop("quantize", None)


def copy_without_base(model: keras.Model, base: type) -> keras.Model:
    """Returns a shallow copy that has the class from before `insert_base`, for a Keras file.

    The model itself keeps its class, since another thread may be calling it.
    """
    config = model.get_compile_config()
    own = type(model).__bases__[0]
    copy: keras.Model = object.__new__(keras.Model if own is base else own)
    # The model's present class gives the compile config, which the copy repeats.
    vars(copy).update(vars(model), get_compile_config=lambda: config)
    return copy


def overrides(model: keras.Model, method: str) -> bool:
    """Returns whether the method is the user's own: neither Keras's nor an inserted base's."""
    function = getattr(getattr(model, method), "__func__", None)
    return all(function is not getattr(base, method) for base in (keras.Model, *_inserted))


def changed_copy(loss: keras.losses.Loss, **attributes: object) -> keras.losses.Loss:
    """Returns a shallow copy of a loss, with some attributes replaced."""
    # copy.copy would save the loss to a Keras file and load it back.
    changed = object.__new__(type(loss))
    vars(changed).update(vars(loss), **attributes)
    return changed


@functools.cache
def _with_base(own: type, base: type) -> type:
    """Returns a class that inherits from `own` and then `base`, under the name of `own`."""
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__doc__": own.__doc__}
    joined = type(own)(own.__name__, (base,) if own is keras.Model else (own, base), names)
    package, is_registered, name = keras.saving.get_registered_name(own).partition(">")
    if is_registered:
        # Both classes are saved under that name, and the one registered last is loaded.
        keras.saving.register_keras_serializable(package, name)(joined)
        keras.saving.register_keras_serializable(package, name)(own)
    return joined
