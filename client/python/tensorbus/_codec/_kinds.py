"""The one dispatch over the types that are not built in. Values, records and plans all sort objects by it."""

import enum
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbus._codec import _classes, _composites, _numpy
from tensorbus._native import Storage, Tensor

# The tags of what torch knows by a name alone.
TORCH_NAMES = "torch.dtype", "torch.device"

# From an object, a tag and fields. With no tag, a built-in value that stands for it.
Splitter = Callable[[Any], tuple[str | None, Any]]


class Leaf(enum.Enum):
    """The kinds of object that have a storage."""

    TORCH_TENSOR = enum.auto()
    TORCH_STORAGE = enum.auto()
    ARRAY = enum.auto()
    BUS_TENSOR = enum.auto()
    BUS_STORAGE = enum.auto()
    DLPACK = enum.auto()


TORCHS = Leaf.TORCH_TENSOR, Leaf.TORCH_STORAGE


def _is_torchs(cls: type, *names: str) -> bool:
    """No class is one of torch's until torch has been imported."""
    torch = sys.modules.get("torch")
    return any(issubclass(cls, getattr(torch, name, ())) for name in names)


def leaf_kind(cls: type) -> Leaf | None:
    if not hasattr(cls, "__dlpack__"):
        if cls is Storage:
            return Leaf.BUS_STORAGE
        return (
            Leaf.TORCH_STORAGE
            if hasattr(cls, "data_ptr") and _is_torchs(cls, "UntypedStorage", "TypedStorage")
            else None
        )
    if issubclass(cls, np.ndarray):
        return Leaf.ARRAY
    if cls is Tensor:
        return Leaf.BUS_TENSOR
    return Leaf.TORCH_TENSOR if _is_torchs(cls, "Tensor") else Leaf.DLPACK


@functools.lru_cache(maxsize=256)
def kind_of(cls: type) -> Leaf | Splitter | None:
    """A class that is no leaf gets the function that takes its objects apart. None if there is none."""
    tag = _composites.tag_of(cls)
    if not _classes.has_codec(cls):
        if issubclass(cls, np.str_):
            return lambda text: (None, str.__str__(text))
        if issubclass(cls, np.bytes_):
            return lambda data: (None, bytes(memoryview(data)))
        if issubclass(cls, np.generic):
            return lambda scalar: (_numpy.SCALAR, _numpy.scalar_fields(scalar))
        if leaf := leaf_kind(cls):
            return leaf
    if tag:
        return functools.partial(_composites.take_apart, tag=tag)
    if _is_torchs(cls, "dtype", "device"):
        return lambda name: (f"torch.{cls.__name__}", {"name": str(name).removeprefix("torch.")})
    if issubclass(cls, (list, tuple)):
        return lambda items: (None, _composites.plain_sequence(items))
    return None


_classes.on_change.append(kind_of.cache_clear)
