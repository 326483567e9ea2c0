"""Walks values in Python, for calls that leave most of a value as it is."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorbus import _classes, _frameworks
from tensorbus._native import Storage


def _is_leaf(node: object) -> bool:
    cls = type(node)
    return hasattr(cls, "__dlpack__") or cls is Storage or _frameworks.is_torch_storage(cls)


def _is_module(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _check_hides_no_leaf(node: object) -> None:
    if isinstance(node, Iterable) and not isinstance(node, (str, bytes)):
        raise TypeError(f"cannot look into a {type(node).__name__}. Pass a list of its items.")


def leaves_of(node: Any, *, misses_none: bool = False) -> Iterator[Any]:
    """Tensors and storages. A module's are its parameters and buffers.

    With `misses_none`, they are its other tensor attributes too, and an unknown container is a TypeError.
    """
    if _is_leaf(node):
        yield node
        return
    items: Any = ()
    if _is_module(node):
        items = [*node.parameters(), *node.buffers()]
        if misses_none:
            attributes = (value for part in node.modules() for value in vars(part).values())
            items += [value for value in attributes if _frameworks.is_torch(type(value))]
    elif isinstance(node, (list, tuple)):
        items = node
    elif tag := _classes.tag_of(type(node)):
        items = _classes.take_apart(node, tag)[1].values()
    elif misses_none:
        _check_hides_no_leaf(node)
    for item in items:
        yield from leaves_of(item, misses_none=misses_none)


class _Rebuilder:
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        # Keeping the original keeps its id unique.
        self._converted: dict[int, tuple[object, object]] = {}

    def __call__(self, node: Any) -> Any:
        if _is_leaf(node) or _is_module(node):
            if id(node) not in self._converted:
                self._converted[id(node)] = node, (self._convert if _is_leaf(node) else self._copy)(node)
            return self._converted[id(node)][1]
        if class_tag := _classes.tag_of(type(node)):
            tag, fields = _classes.take_apart(node, class_tag)
            cls = _classes.rebuildable({tag: type(node)}).get(tag)
            return _classes.assemble(tag, {key: self(item) for key, item in fields.items()}, cls)
        if isinstance(node, (list, tuple)):
            return [*map(self, node)] if isinstance(node, list) else tuple(map(self, node))
        _check_hides_no_leaf(node)
        return node

    def _copy(self, module: Any) -> Any:
        return copy.deepcopy(module, {id(leaf): self(leaf) for leaf in leaves_of(module, misses_none=True)})


def with_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The same structure, as `Bus.share` rebuilds it. A leaf that is in it twice is converted once."""
    return _Rebuilder(convert)(value)
