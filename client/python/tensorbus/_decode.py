"""Turns a native value into what a receiver gets."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensorbus import _classes, _frameworks, _native, _numpy
from tensorbus._errors import Error, InvalidArgument
from tensorbus._native import Composite, Framework, Storage, Tensor
from tensorbus._paths import FaultAt, with_path

_TORCH_TAGS = "torch."


class _Decoder:
    def __init__(self, framework: Framework | None, classes: Mapping[str, type]) -> None:
        self._framework = framework
        self._classes = classes
        # By the ids of their leaves, so that a tensor which was sent twice is one object.
        self._tensors: dict[object, object] = {}
        self._array_bases: dict[Storage, Tensor] = {}

    def node(self, node: Any) -> Any:
        cls = type(node)
        if cls is Tensor:
            return self._tensor(node)
        if cls is dict:
            return self._fields(node)
        if cls is list:
            return self._items(enumerate(node))
        if cls is tuple:
            return tuple(self._items(enumerate(node)))
        return self._composite(node) if cls is Composite else node

    def _items(self, items: Iterable[tuple[object, object]]) -> list[Any]:
        decoded = []
        for key, item in items:
            try:
                decoded.append(self.node(item))
            except Exception as error:
                raise FaultAt.under(key, error) from None
        return decoded

    def _fields(self, fields: dict[Any, Any]) -> dict[Any, Any]:
        return dict(zip(fields, self._items(fields.items()), strict=True))

    def _tensor(self, leaf: Tensor) -> object:
        framework = _native.sent_as(leaf) if self._framework is None else self._framework
        if framework is Framework.NONE:
            return leaf
        tensor = self._tensors.get(id(leaf))
        if tensor is None:
            if framework is Framework.TORCH:
                tensor = _frameworks.torch_support().from_leaf(leaf)
            else:
                tensor = _numpy.to_array(leaf, self._array_bases)
            self._tensors[id(leaf)] = tensor
        return tensor

    def _composite(self, composite: Composite) -> object:
        tag = composite.tag
        if self._framework is not Framework.NONE:
            if tag == _numpy.SCALAR:
                return _numpy.to_scalar(composite.fields)
            if tag.startswith(_TORCH_TAGS):
                return self._torch_composite(composite)
        return _classes.assemble(tag, self._fields(composite.fields), self._classes.get(tag))

    def _torch_composite(self, composite: Composite) -> object:
        if self._framework is Framework.NUMPY:
            raise InvalidArgument(f"NumPy has nothing like a {composite.tag} tensor")
        key = tuple(id(field) for field in composite.fields.values() if type(field) is Tensor)
        if key not in self._tensors:
            # C++ marks its tensors with no framework.
            chosen, self._framework = self._framework, Framework.TORCH
            fields = self._fields(composite.fields)
            self._framework = chosen
            self._tensors[key] = _frameworks.torch_support().assemble(composite.tag, fields)
        return self._tensors[key]


def decode(
    value: _native.Value, framework: Framework | None, classes: Mapping[str, type] = _classes.registered
) -> Any:
    """Each tensor is of `framework`, or else of the one that it was sent from."""
    tree = value.tree()
    try:
        return _Decoder(framework, classes).node(tree)
    except Exception as error:
        located = with_path("receive", error, InvalidArgument)
    if not isinstance(located, Error):
        located = InvalidArgument(*located.args)
    located.value = _Decoder(Framework.NONE, {}).node(tree)
    try:
        raise located
    finally:
        # This frame is in the traceback, and a cycle would keep the tensors until a collection.
        del located
