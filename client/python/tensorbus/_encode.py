"""Turns what a caller sends into a native value."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorbus import _classes, _frameworks, _native, _numpy
from tensorbus._errors import InvalidArgument
from tensorbus._native import Composite
from tensorbus._paths import FaultAt, with_path

_MAX_DEPTH = 128
_PLAIN = frozenset({type(None), bool, float, str, bytes, _native.Tensor, _native.Storage})


def _integer(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise InvalidArgument("it does not fit a signed 64-bit integer")
    return number


def _key(key: object) -> str | int:
    if type(key) is str:
        return key
    if type(key) is int or isinstance(key, np.integer):
        return _integer(int(key))
    if isinstance(key, np.str_):
        return str(key)
    raise TypeError(f"a key must be a str or an int, not {type(key).__name__}")


class Encoder:
    """Encodes one value. Meta storages that are new to it get their identity from `bus`."""

    def __init__(self, bus: _native.Bus) -> None:
        self.classes: dict[str, type] = {}
        """Those that the value had, by tag."""
        self._bus = bus
        self._depth = 0
        # By id, so that a tensor which is sent twice is one leaf. Keeping the tensor keeps its id unique.
        self._leaves: dict[int, tuple[object, object]] = {}

    def encode(self, value: object) -> _native.Value:
        try:
            tree = self._node(value)
        except Exception as error:
            located = with_path("send", error, InvalidArgument)
            raise located from located.__cause__
        return _native.value_of(tree)

    def _node(self, value: Any) -> object:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if cls is int:
            return _integer(value)
        if cls is dict:
            return self._fields(value)
        if isinstance(value, np.generic):
            return self._numpy_scalar(value)
        if hasattr(cls, "__dlpack__"):
            return self._tensor(value)
        if parts := _classes.take_apart(value):
            self.classes[parts[0]] = cls
            return Composite(parts[0], self._fields(parts[1]))
        if isinstance(value, (list, tuple)):
            items = self._items(enumerate(value))
            return items if isinstance(value, list) else tuple(items)
        raise TypeError(f"the bus does not take a {cls.__qualname__}")

    def _items(self, items: Iterable[tuple[object, object]]) -> list[object]:
        self._depth += 1
        nodes = []
        for key, item in items:
            try:
                if self._depth > _MAX_DEPTH:
                    raise InvalidArgument(f"it is nested more than {_MAX_DEPTH} deep, or contains itself")
                nodes.append(self._node(item))
            except Exception as error:
                raise FaultAt.under(key, error) from None
        self._depth -= 1
        return nodes

    def _fields(self, mapping: Mapping[Any, Any]) -> dict[str | int, object]:
        items = list(mapping.items())
        return dict(zip([_key(key) for key, _ in items], self._items(items), strict=True))

    @staticmethod
    def _numpy_scalar(scalar: np.generic) -> object:
        if isinstance(scalar, (str, bytes)):
            return scalar
        return Composite(_numpy.SCALAR, _numpy.scalar_fields(scalar))

    def _tensor(self, tensor: object) -> object:
        if known := self._leaves.get(id(tensor)):
            return known[1]
        leaf: object
        if isinstance(tensor, np.ndarray):
            leaf = _numpy.to_leaf(tensor)
        elif _frameworks.is_torch(tensor):
            leaf = _frameworks.torch_support().to_node(tensor, self._bus, self._fields)
        else:
            leaf = _native.leaf_from_dlpack(tensor)
        self._leaves[id(tensor)] = tensor, leaf
        return leaf


def encode(bus: _native.Bus, value: object) -> _native.Value:
    return Encoder(bus).encode(value)
