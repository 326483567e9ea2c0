"""Walks values in Python, for calls that leave most of a value as it is."""

import copy
import gc
import logging
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tensorbus import _native
from tensorbus._codec import _classes, _composites
from tensorbus._codec._kinds import leaf_kind
from tensorbus._errors import InvalidArgument

# What these refer to belongs to the whole program.
_GLOBAL = (type, types.ModuleType, types.FrameType, logging.Logger)


def _is_leaf(node: object) -> bool:
    return leaf_kind(type(node)) is not None


def _is_module(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _check_hides_no_leaf(node: object) -> None:
    if isinstance(node, Iterable) and not isinstance(node, (str, bytes)):
        raise TypeError(f"cannot look into a {type(node).__name__}. Pass a list of its items.")


def reachable_leaves(root: object) -> Iterator[tuple[Any, object, bool]]:
    """Follows every reference but those to globals.

    With each leaf come the object that has it, and whether a function's closure or defaults lead to it. A
    leaf comes at most once in each of those two ways.
    """
    seen = {(id(root), False)}
    holders: list[tuple[Any, object, bool]] = [(root, root, False)]
    while holders:
        node, owner, is_enclosed = holders.pop()
        is_function = type(node) is types.FunctionType
        is_enclosed = is_enclosed or is_function
        for item in [node.__closure__, node.__defaults__] if is_function else gc.get_referents(node):
            if (id(item), is_enclosed) in seen or issubclass(type(item), _GLOBAL):
                continue
            seen.add((id(item), is_enclosed))
            if _is_leaf(item):
                yield item, owner, is_enclosed
            else:
                holders.append((item, owner if type(item).__module__ == "builtins" else item, is_enclosed))


def leaves_of(value: Any, *, misses_none: bool = False) -> Iterator[Any]:
    """Tensors and storages, each once. A module's are its parameters and buffers.

    With `misses_none`, they are all that a module or any other object can reach, and an unknown container is
    a TypeError.
    """
    # Keeping a node keeps its id unique.
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen[id(node)] = node
        if _is_leaf(node):
            yield node
        else:
            pending += reversed(_items_of(node, misses_none))


def _items_of(node: Any, misses_none: bool) -> list[Any]:
    if _is_module(node):
        others = [leaf for leaf, _, _ in reachable_leaves(node)] if misses_none else []
        return [*node.parameters(), *node.buffers(), *others]
    if type(node) is dict:
        return list(node.values())
    if tag := _composites.tag_of(type(node)):
        return list(_composites.take_apart(node, tag)[1].values())
    if isinstance(node, (list, tuple)):
        return list(node)
    if not misses_none or issubclass(type(node), _GLOBAL):
        return []
    _check_hides_no_leaf(node)
    return [leaf for leaf, _, _ in reachable_leaves(node)]


class _Rebuilder:
    def __init__(
        self, convert: Callable[[Any], Any], check_enclosed: Callable[[Any, object], object]
    ) -> None:
        self._convert = convert
        self._check_enclosed = check_enclosed
        # Keeping the original keeps its id unique.
        self._rebuilt: dict[int, tuple[object, object]] = {}

    def __call__(self, node: Any, depth: int = 0) -> Any:
        if id(node) not in self._rebuilt:
            if depth > _native.MAX_DEPTH:
                raise InvalidArgument(
                    f"the value is nested more than {_native.MAX_DEPTH} deep, or contains itself"
                )
            self._rebuilt[id(node)] = node, self._rebuild(node, depth + 1)
        return self._rebuilt[id(node)][1]

    def _rebuild(self, node: Any, depth: int) -> Any:
        if _is_leaf(node):
            return self._convert(node)
        if _is_module(node):
            return self._copy(node)
        if type(node) is dict:
            return {key: self(item, depth) for key, item in node.items()}
        if class_tag := _composites.tag_of(type(node)):
            tag, fields = _composites.take_apart(node, class_tag)
            fields = {key: self(item, depth) for key, item in fields.items()}
            return _composites.assemble(tag, fields, _classes.with_classes([type(node)]))
        if isinstance(node, (list, tuple)):
            items = [self(item, depth) for item in node]
            return items if isinstance(node, list) else tuple(items)
        _check_hides_no_leaf(node)
        return node if issubclass(type(node), _GLOBAL) else self._copy(node)

    def _copy(self, node: Any) -> Any:
        """A module is always copied, and another object only if one of its leaves changes."""
        replaced: dict[int, Any] = {}
        for leaf, owner, is_enclosed in reachable_leaves(node):
            if is_enclosed:
                self._check_enclosed(leaf, owner)
            # A module's code needs its arrays as they are.
            elif not (isinstance(leaf, np.ndarray) and _is_module(node)):
                replaced[id(leaf)] = self(leaf)
        if _is_module(node) or any(key != id(leaf) for key, leaf in replaced.items()):
            return copy.deepcopy(node, replaced)
        return node


def with_leaves(
    value: Any,
    convert: Callable[[Any], Any],
    check_enclosed: Callable[[Any, object], object] = lambda leaf, owner: None,
) -> Any:
    """The same structure, as `Bus.share` rebuilds it. A leaf that is in it twice is converted once.

    A leaf that a function keeps cannot be replaced. `check_enclosed` gets it, with the object that has it.
    """
    return _Rebuilder(convert, check_enclosed)(value)
