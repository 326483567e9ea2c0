"""A module's plain data: numbers, text and the like, in its attributes, containers and settings objects.

The description of a value is one of these:
- bytes: it is plain throughout, and this is its record.
- str: the same, but too large to carry, and this is the record's digest.
- a class's name, and descriptions by key: it is a container that has other things too.
- None: it is a tensor, a module or any other object.
"""

import collections
import contextlib
import copy
import dataclasses
import decimal
import enum
import fractions
import hashlib
import operator
import pathlib
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from tensorbus import _native
from tensorbus._codec import _classes, _composites, _numpy
from tensorbus._dataset import _records
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _private
from tensorbus.torch._models import _transformers
from tensorbus.torch._models._slots import join

Description = bytes | str | tuple[str, dict[Any, Any]] | None

_MOST_CARRIED_BYTES = 16 << 20
_CALL = "python.call"
_ABSENT = object()
_NONE = _native.write_record(None, _records.take_apart, [])
_PLAIN = enum.Enum, pathlib.PurePath, np.generic, torch.dtype, torch.device


class _WideInteger(int):
    """Stands for an int that is too wide for a record, such as an unsigned seed."""


# Classes that are made again by a call, and the arguments of that call.
_ARGUMENTS: dict[type, Callable[[Any], tuple[object, ...]]] = {
    _WideInteger: lambda number: (hex(number), 16),
    complex: operator.attrgetter("real", "imag"),
    fractions.Fraction: lambda number: (str(number),),
    decimal.Decimal: lambda number: (str(number),),
    range: operator.attrgetter("start", "stop", "step"),
    slice: operator.attrgetter("start", "stop", "step"),
    collections.deque: lambda items: (list(items), items.maxlen),
    torch.Size: lambda sizes: (list(sizes),),
}
_CALLABLE = {cls.__name__: int if cls is _WideInteger else cls for cls in _ARGUMENTS}


def _take_apart(node: Any) -> tuple[str | None, object]:
    cls = type(node)
    if cls in _ARGUMENTS:
        return _CALL, {"class": cls.__name__, "arguments": _ARGUMENTS[cls](node)}
    if cls in (set, frozenset):
        # Equal sets must have equal records.
        return _composites.tag_of(cls), {"items": sorted(node, key=_record_of)}
    # A copy of an array over a file, or over shared memory, would not be that array.
    is_own_array = cls is np.ndarray and isinstance(_numpy.root_of(node).base, (NoneType, bytes, bytearray))
    is_namedtuple = isinstance(node, tuple) and hasattr(cls, "_fields")
    if is_own_array or is_namedtuple or cls is collections.OrderedDict or isinstance(node, _PLAIN):
        return _records.take_apart(node)
    raise TypeError


def _record_of(value: Any) -> bytes:
    is_wide = type(value) is int and value.bit_length() > 63
    return _native.write_record(_WideInteger(value) if is_wide else value, _take_apart, [])


def _find_class(tag: str) -> _classes.Registration | None:
    cls = _classes.imported(tag)
    is_plain = cls is collections.OrderedDict or (cls and tag.startswith(_classes.NAMEDTUPLE))
    return _classes.Registration(cls) if is_plain else _classes.registered.get(tag)


def _assemble(tag: str, fields: dict[Any, Any]) -> object:
    if tag == _CALL:
        return _CALLABLE[fields["class"]](*fields["arguments"])
    return _records.assemble(_find_class, tag, fields)


def _items_of(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if isinstance(node, dict):
        return {key: item for key, item in node.items() if type(key) in (str, int)}
    is_dataclass = dataclasses.is_dataclass(type(node)) and not isinstance(node, Module)
    is_settings = isinstance(node, (Namespace, SimpleNamespace)) or _transformers.is_generation_config(node)
    return _composites.attributes_of(node) if is_dataclass or is_settings else None


def _with_items(node: Any, changes: dict[Any, Any]) -> Any:
    """A copy, since the node may be one that other modules have too, such as a default configuration."""
    if isinstance(node, tuple):
        return getattr(type(node), "_make", type(node))([changes.get(i, item) for i, item in enumerate(node)])
    changed = copy.copy(node)
    for key, item in changes.items():
        if isinstance(node, (list, dict)):
            changed[key] = item
        else:
            object.__setattr__(changed, key, item)
    return changed


def _own_attributes(module: Module) -> dict[str, Any]:
    attributes = _private.contents_of(module)[-1]
    return {key: item for key, item in attributes.items() if not _transformers.stands_for_hooks(key)}


def _class_names(module: Module) -> list[str]:
    return [cls.__qualname__ for cls in type(module).__mro__ if issubclass(cls, Module) and cls is not Module]


class PlainData:
    """For the parts of one module, which may have objects in common. It must not change meanwhile."""

    def __init__(self) -> None:
        # Keeping a value keeps its id unique.
        self._descriptions: dict[int, tuple[object, Description]] = {}
        # What a container became. The parts that have it in common may want different things.
        self._merged: dict[int, list[tuple[Description, object]]] = {}

    def note_of(self, part: Module) -> bytes:
        return _record_of([_class_names(part), self._describe_items(_own_attributes(part))])

    def changes_for(
        self, parts: Mapping[str, Module], notes: Mapping[str, bytes]
    ) -> dict[str, dict[str, Any]]:
        """The new attributes of each part. A note is left out if it is of an unrelated class."""
        changes = {}
        for path, note in notes.items():
            theirs, descriptions = _native.read_record(note, _assemble)
            ours = _class_names(parts[path])
            if ours[:1] == theirs[:1] or {*ours[:1]} & {*theirs} or {*theirs[:1]} & {*ours}:
                changes[path] = self._merge_items(_own_attributes(parts[path]), descriptions, can_add=True)
        # A part with no note, such as a head, must keep having the same configuration as the others.
        for path in parts.keys() - changes.keys():
            attributes = _own_attributes(parts[path]).items()
            changes[path] = {
                key: self._merged[id(item)][0][1] for key, item in attributes if id(item) in self._merged
            }
        return changes

    def update_closures(self, parts: Iterable[Module]) -> None:
        """After `changes_for`. A function or a hook that encloses a container gets what that has become."""
        for part in parts if self._merged else ():
            functions = [*_own_attributes(part).values(), *_private.forward_hooks_of(part)]
            for cell in (cell for f in functions if type(f) is FunctionType for cell in f.__closure__ or ()):
                # A cell may be empty.
                with contextlib.suppress(ValueError, KeyError):
                    cell.cell_contents = self._merged[id(cell.cell_contents)][0][1]

    def differences(self, path: str, built: Module, attached: Module) -> Iterator[str]:
        return self._compare_items(path, _own_attributes(built), _own_attributes(attached), set())

    def _describe(self, value: object) -> Description:
        if value is _ABSENT or isinstance(value, (torch.Tensor, Module)):
            return None
        if id(value) not in self._descriptions:
            # A container may contain itself.
            self._descriptions[id(value)] = value, None
            self._descriptions[id(value)] = value, self._describe_anew(value)
        return self._descriptions[id(value)][1]

    def _describe_anew(self, value: object) -> Description:
        try:
            record = _record_of(value)
        except (TypeError, InvalidArgument):
            items = _items_of(value)
            return None if items is None else (type(value).__qualname__, self._describe_items(items))
        return record if len(record) <= _MOST_CARRIED_BYTES else hashlib.sha256(record).hexdigest()

    def _describe_items(self, items: dict[Any, Any]) -> dict[Any, Description]:
        described = {key: self._describe(item) for key, item in items.items()}
        return {key: description for key, description in described.items() if description is not None}

    def _merge_items(
        self, own: dict[Any, Any], wanted: dict[Any, Description], *, can_add: bool
    ) -> dict[Any, Any]:
        """Those that change."""
        merged = {
            key: self._merge(own.get(key, _ABSENT), item)
            for key, item in wanted.items()
            if can_add or key in own
        }
        return {key: item for key, item in merged.items() if item is not own.get(key, _ABSENT)}

    def _merge(self, own: Any, wanted: Description) -> Any:
        current = self._describe(own)
        if current == wanted:
            return own
        for description, merged in self._merged.get(id(own), ()):
            if description == wanted:
                return merged
        merged, items = own, _items_of(own)
        if isinstance(wanted, bytes) and (own is _ABSENT or isinstance(current, (bytes, str))):
            merged = _native.read_record(wanted, _assemble)
        elif isinstance(wanted, tuple) and items is not None and wanted[0] == type(own).__qualname__:
            changes = self._merge_items(items, wanted[1], can_add=not isinstance(own, (list, tuple)))
            merged = _with_items(own, changes) if changes else own
        # Equal numbers and tuples may be one object by chance.
        if items is not None and not isinstance(own, tuple):
            self._merged.setdefault(id(own), []).append((wanted, merged))
        return merged

    def _compare_items(
        self, path: str, built: dict[Any, Any], attached: dict[Any, Any], seen: set[tuple[int, int]]
    ) -> Iterator[str]:
        for key in built | attached:
            pair = built.get(key, _ABSENT), attached.get(key, _ABSENT)
            first, second = descriptions = [self._describe(value) for value in pair]
            if first == second:
                continue
            are_plain = [isinstance(description, (bytes, str)) for description in descriptions]
            built_items, attached_items = map(_items_of, pair)
            if built_items is not None and attached_items is not None and not all(are_plain):
                if (ids := (id(pair[0]), id(pair[1]))) not in seen:
                    seen.add(ids)
                    yield from self._compare_items(join(path, key), built_items, attached_items, seen)
            # None stands for an object that is not there, and objects come from the skeleton.
            elif any(is_plain and d != _NONE for is_plain, d in zip(are_plain, descriptions, strict=True)):
                shown = ["absent" if value is _ABSENT else f"{value!r:.60}" for value in pair]
                yield f"{join(path, key)!r} is {shown[0]} from build() and {shown[1]} from skeleton()"
