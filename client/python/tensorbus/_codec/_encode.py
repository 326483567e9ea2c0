"""Turns what a caller sends into a native value. The native walk asks here about types it does not know."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbus import _native
from tensorbus._codec import _classes, _frameworks, _numpy
from tensorbus._codec._kinds import Leaf, Splitter, kind_of
from tensorbus._codec._paths import locate_fault
from tensorbus._codec._torch_adapter import torch_adapter
from tensorbus._native import Composite

# It takes the bus that gives new meta storages their identity. Its result is walked in turn.
Converter = Callable[[Any, _native.Bus], object]


def checked_copy(value: bool | None) -> bool | None:
    if value is None or isinstance(value, bool):
        return value
    raise TypeError(f"copy must be True, False or None, not {type(value).__name__}")


def _plain_key(key: object) -> object:
    if isinstance(key, (np.integer, np.str_)):
        return key.item()
    raise TypeError(f"a key must be a str or an int, not {type(key).__name__}")


def _split_by(split: Splitter) -> Converter:
    def convert(instance: object, _bus: _native.Bus) -> object:
        tag, parts = split(instance)
        return parts if tag is None else Composite(tag, parts)

    return convert


@functools.lru_cache(maxsize=256)
def converter_for(cls: type) -> Converter:
    kind = kind_of(cls)
    if callable(kind):
        return _split_by(kind)
    if kind is Leaf.TORCH_TENSOR:
        return torch_adapter().to_node
    if kind is Leaf.TORCH_STORAGE:
        return torch_adapter().storage_node
    if kind is Leaf.ARRAY:
        return lambda array, _: _numpy.to_leaf(array)
    if kind is Leaf.DLPACK:
        return lambda producer, _: _frameworks.leaf_from_dlpack(producer)
    raise TypeError(
        f"the bus does not take the type {cls.__qualname__}. Give tensorbus.register its encode= and decode=."
    )


_classes.on_change.append(converter_for.cache_clear)


def encode_at_once(
    bus: _native.Bus,
    value: object,
    copy: bool | None = None,
    converters: Callable[[type], Converter] = converter_for,
) -> _native.Value:
    """The result has private copy-on-write bytes in place of a readonly storage that a framework has written.

    With `copy`, it has them whether written or not.
    """
    walk = functools.partial(_native.encode, value, bus, converters, _plain_key, checked_copy(copy))
    try:
        return walk([])
    except Exception as error:
        raise locate_fault("send", walk) or error  # noqa: B904


def encode(
    bus: _native.Bus,
    value: object,
    copy: bool | None = None,
    converters: Callable[[type], Converter] = converter_for,
) -> _native.Value:
    """As `encode_at_once`, and waits for the writes that torch has queued on its current streams."""
    encoded = encode_at_once(bus, value, copy, converters)
    for gpu in encoded.gpus:
        _frameworks.wait_for_torch(gpu)
    return encoded


def encode_quickly(bus: _native.Bus, value: object, copy: bool | None) -> _native.Value:
    """As `encode`, with a short cut for a plain array. A native value stays as it is."""
    if type(value) is np.ndarray and copy is None and (lone := _native.encode_lone_array(value)):
        return lone
    return value if type(value) is _native.Value else encode(bus, value, copy)


def encode_with_classes(
    bus: _native.Bus, value: object, copy: bool | None
) -> tuple[_native.Value, set[type]]:
    """Also gives the classes in it that are not built in."""
    met: set[type] = set()

    def noting(cls: type) -> Converter:
        met.add(cls)
        return converter_for(cls)

    return encode(bus, value, copy, noting), met
