"""Namedtuples, dataclasses and mappings travel as composites, tagged "python.KIND:MODULE.CLASS".

A tag is only ever looked up among registered classes, so a value cannot make its receiver import or run code.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeVar

from tensorbus._errors import InvalidArgument

Class = TypeVar("Class", bound=type)
Fields = dict[Any, Any]

# Its fields are the state dict's items, and then the metadata.
STATE_DICT = "python.state_dict"
METADATA = "_metadata"

_NAMEDTUPLE = "python.namedtuple:"
_DATACLASS = "python.dataclass:"
_MAPPING = "python.mapping:"

registered: dict[str, type] = {}


def tag_of(cls: type) -> str | None:
    if issubclass(cls, Mapping):
        kind = _MAPPING
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        kind = _NAMEDTUPLE
    elif dataclasses.is_dataclass(cls):
        kind = _DATACLASS
    else:
        return None
    # A spawned child knows the main script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{kind}{module}.{cls.__qualname__}"


def register(cls: Class) -> Class:
    """Makes values of this namedtuple, dataclass or mapping class arrive in this process as that class.

    Without it they arrive as a tuple or a dict. It can be used as a decorator.
    """
    tag = tag_of(cls) if isinstance(cls, type) else None
    if tag is None:
        raise TypeError(f"only a namedtuple, dataclass or mapping class can be registered, not {cls!r}")
    registered[tag] = cls
    return cls


def take_apart(value: Any, tag: str) -> tuple[str, Fields]:
    """From the tag of its class, a composite's own tag and its fields."""
    if tag.startswith(_NAMEDTUPLE):
        return tag, dict(zip(value._fields, value, strict=True))
    if tag.startswith(_DATACLASS):
        return tag, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if type(value) is OrderedDict and hasattr(value, METADATA):
        if METADATA in value:
            raise InvalidArgument(f"a state dict cannot have the key {METADATA!r}")
        return STATE_DICT, {**value, METADATA: getattr(value, METADATA)}
    return tag, dict(value.items())


def assemble(tag: str, fields: Fields, cls: Any) -> Any:
    """`cls` is the class that is registered under the tag, or None."""
    if tag == STATE_DICT:
        state: Any = OrderedDict(fields)
        setattr(state, METADATA, state.pop(METADATA, None))
        return state
    if cls is None:
        return tuple(fields.values()) if tag.startswith(_NAMEDTUPLE) else fields
    if tag.startswith(_MAPPING):
        return cls(fields)
    is_tuple = tag.startswith(_NAMEDTUPLE)
    names = list(cls._fields) if is_tuple else [field.name for field in dataclasses.fields(cls)]
    if set(names) != fields.keys():
        raise InvalidArgument(f"it has the fields {list(fields)}, and {cls.__qualname__} has {names}")
    if is_tuple:
        return cls._make(fields[name] for name in names)
    # As pickle does: __init__ and __post_init__ have run at the sender.
    instance = object.__new__(cls)
    for name, item in fields.items():
        object.__setattr__(instance, name, item)
    return instance


def rebuildable(classes: Mapping[str, type]) -> dict[str, type]:
    """The registered classes, and those of `classes` that need no knowledge of their constructor."""
    return {tag: cls for tag, cls in classes.items() if not tag.startswith(_MAPPING)} | registered
