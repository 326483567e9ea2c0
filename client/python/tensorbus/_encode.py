"""Turns what a caller sends into a native value. The native walk asks here about types it does not know."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbus import _classes, _frameworks, _native, _numpy
from tensorbus._native import Composite
from tensorbus._paths import locate_fault

# It takes the bus that gives new meta storages their identity. Its result is walked in turn.
Converter = Callable[[Any, _native.Bus], object]


def _plain_key(key: object) -> object:
    if isinstance(key, (np.integer, np.str_)):
        return key.item()
    raise TypeError(f"a key must be a str or an int, not {type(key).__name__}")


@functools.lru_cache(maxsize=256)
def converter_for(cls: type) -> Converter:
    if _frameworks.is_torch(cls):
        to_node: Converter = _frameworks.torch_support().to_node
        return to_node
    if _frameworks.is_torch_storage(cls):
        storage_node: Converter = _frameworks.torch_support().storage_node
        return storage_node
    if issubclass(cls, np.ndarray):
        return lambda array, _: _numpy.to_leaf(array)
    if issubclass(cls, np.str_):
        return lambda text, _: str.__str__(text)
    if issubclass(cls, np.bytes_):
        return lambda data, _: bytes(memoryview(data))
    if issubclass(cls, np.generic):
        return lambda scalar, _: Composite(_numpy.SCALAR, _numpy.scalar_fields(scalar))
    if hasattr(cls, "__dlpack__"):
        return lambda producer, _: _native.leaf_from_dlpack(producer)
    if tag := _classes.tag_of(cls):
        return lambda instance, _: Composite(*_classes.take_apart(instance, tag))
    if issubclass(cls, (list, tuple)):
        return lambda items, _: list(items) if isinstance(items, list) else tuple(items)
    raise TypeError(f"the bus does not take the type {cls.__qualname__}")


def encode(
    bus: _native.Bus,
    value: object,
    copy: bool | None = None,
    converters: Callable[[type], Converter] = converter_for,
) -> _native.Value:
    """With `copy`, the result has what a framework has written over a readonly storage.

    It returns once the writes that torch has queued on its current streams are done.
    """
    walk = functools.partial(_native.encode, value, bus, converters, _plain_key, copy is True)
    try:
        encoded = walk([])
    except Exception as error:
        raise locate_fault("send", walk) or error  # noqa: B904
    for gpu in encoded.gpus:
        if cuda := _frameworks.started_torch_cuda():
            cuda.current_stream(gpu).synchronize()
    return encoded


def encode_with_classes(
    bus: _native.Bus, value: object, copy: bool | None
) -> tuple[_native.Value, dict[str, type]]:
    """Also gives the classes of its composites, by tag."""
    met: set[type] = set()

    def noting(cls: type) -> Converter:
        met.add(cls)
        return converter_for(cls)

    return encode(bus, value, copy, noting), {tag: cls for cls in met if (tag := _classes.tag_of(cls))}
