"""Takes Python's objects apart, into a tag and fields, and assembles them.

docs/reference/python.md lists the tags.
"""

import dataclasses
import enum
import functools
import os
import pathlib
import types
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from tensorbus._codec import _classes, _stand_ins, _tensordict
from tensorbus._codec._classes import Lookup
from tensorbus._errors import InvalidArgument

Fields = dict[Any, Any]

# Its fields are the state dict's items, and then the metadata.
STATE_DICT = "python.state_dict"
METADATA = "_metadata"

# The field that has an instance's attributes, other than its declared fields or its items.
_STATE = "__dict__"
# In that field: the attributes of a mapping that its sender kept back.
_LEFT_OUT = "__left_out__"
_PATH = "python.path"
_PATH_CLASSES = {
    cls.__name__: cls for cls in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
}
_SETS: dict[str, type] = {"python.set": set, "python.frozenset": frozenset}
_TAGS: dict[type, str] = {cls: tag for tag, cls in _SETS.items()} | dict.fromkeys(
    _PATH_CLASSES.values(), _PATH
)


def tag_of(cls: type) -> str | None:
    """None unless `take_apart` takes its instances."""
    return _classes.tag_of(cls) or _TAGS.get(cls)


@functools.lru_cache(maxsize=256)
def _slots_of(cls: type) -> list[str]:
    tables = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [
        name for table in tables for name, item in table.items() if type(item) is types.MemberDescriptorType
    ]


def attributes_of(value: Any) -> dict[str, Any]:
    """Those of the instance, in its slots too."""
    slots = {name: getattr(value, name) for name in _slots_of(value.__class__) if hasattr(value, name)}
    attributes = slots | getattr(value, "__dict__", {})
    # `Generic[int]()` leaves this note of a type.
    attributes.pop("__orig_class__", None)
    return attributes


def plain_sequence(items: list[Any] | tuple[Any, ...]) -> list[Any] | tuple[Any, ...]:
    """For an instance of a subclass."""
    if lost := attributes_of(items):
        raise TypeError(
            f"a {type(items).__qualname__} would lose its attribute {next(iter(lost))!r}. Register its class "
            "with encode= and decode=."
        )
    return list(items) if isinstance(items, list) else tuple(items)


def is_scalar(value: object) -> bool:
    return (
        value is None
        or type(value) in (bool, float, str, bytes)
        or (type(value) is int and abs(value) < 2**63)
    )


def _with_state(fields: Fields, state: dict[str, Any]) -> Fields:
    if _STATE in fields:
        raise InvalidArgument(f"only a plain dict can have the key {_STATE!r}")
    return fields | {_STATE: state} if state else fields


def _mapping_fields(value: Mapping[Any, Any], tag: str) -> Fields:
    if _tensordict.is_tensordict(type(value)):
        return _with_state(*_tensordict.take_apart(value))
    if tag in _classes.registered and (type(value) is defaultdict or _tensordict.is_lazy_stack(type(value))):
        raise TypeError(
            f"a {type(value).__name__} cannot be made from its items. Register it with encode= and decode=."
        )
    items = dict(value.items())

    def repeats_the_items(name: str, attribute: Any) -> bool:
        if isinstance(attribute, dict) and attribute.keys() == items.keys():
            return all(attribute[key] is item for key, item in items.items())
        return name in items and items[name] is attribute

    state = {name: item for name, item in attributes_of(value).items() if not repeats_the_items(name, item)}
    # Most receivers want a dict. For them, an attribute that is large, or cannot travel, must not matter.
    if tag not in _classes.registered and (
        left_out := [n for n, item in state.items() if not is_scalar(item)]
    ):
        state = {name: item for name, item in state.items() if name not in left_out} | {_LEFT_OUT: left_out}
    return _with_state(items, state)


def _enum_fields(member: enum.Enum) -> Fields:
    value = member.value
    is_simple = is_scalar(value) or (type(value) is tuple and all(map(is_scalar, value)))
    # A combination of flags has no name of its own.
    name = member.name if member.name in type(member).__members__ else None
    is_its_value = type(value) in (int, str) and isinstance(member, (int, str))
    return {"name": name, "value": value if is_simple or not name else None, "is_its_value": is_its_value}


def take_apart(value: Any, tag: str) -> tuple[str, Fields]:
    """From the tag of its class, a composite's own tag and its fields."""
    kind = tag.partition(":")[0]
    if kind in (_classes.NAMEDTUPLE, _classes.DATACLASS):
        if kind == _classes.NAMEDTUPLE:
            fields = dict(zip(_classes.fields_of_namedtuple(type(value)) or (), value, strict=True))
        else:
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return tag, _with_state(
            fields, {n: item for n, item in attributes_of(value).items() if n not in fields}
        )
    if kind == _classes.OBJECT:
        encode: Any = _classes.registered[tag].encode
        return tag, {"value": encode(value)}
    if kind == _classes.ENUM:
        return tag, _enum_fields(value)
    if kind == _PATH:
        return tag, {"class": type(value).__name__, "bytes": os.fsencode(value)}
    if kind in _SETS:
        return tag, {"items": list(value)}
    if type(value) is OrderedDict and hasattr(value, METADATA):
        if METADATA in value:
            raise InvalidArgument(f"a state dict cannot have the key {METADATA!r}")
        return STATE_DICT, {**value, METADATA: getattr(value, METADATA)}
    return tag, _mapping_fields(value, tag)


def _set_attributes(instance: Any, attributes: Mapping[str, Any]) -> Any:
    for name, item in attributes.items():
        object.__setattr__(instance, name, item)
    return instance


def _check_fields(cls: type, names: list[str], fields: Fields) -> None:
    if set(names) != fields.keys():
        raise InvalidArgument(f"it has the fields {list(fields)}, and {cls.__qualname__} has {names}")


def _assemble_namedtuple(tag: str, cls: Any, fields: Fields, state: dict[str, Any]) -> Any:
    if cls is None:
        return _stand_ins.namedtuple(tag, fields)
    names = list(_classes.fields_of_namedtuple(cls) or ())
    _check_fields(cls, names, fields)
    return _set_attributes(getattr(cls, "_make", cls)([fields[name] for name in names]), state)


def _assemble_dataclass(tag: str, cls: Any, fields: Fields, state: dict[str, Any]) -> Any:
    if cls is None:
        return fields | state
    _check_fields(cls, [field.name for field in dataclasses.fields(cls)], fields)
    # As pickle does: __init__ and __post_init__ have run at the sender.
    return _set_attributes(object.__new__(cls), fields | state)


def _assemble_mapping(tag: str, cls: Any, items: Fields, state: dict[str, Any]) -> Any:
    if cls is None:
        return items
    if _tensordict.is_tensordict(cls) and state:
        return _tensordict.assemble(cls, items, state)
    if _LEFT_OUT in state:
        raise InvalidArgument(
            f"this {cls.__qualname__} came without its attributes {state[_LEFT_OUT]}. Register the class in "
            "its sender too."
        )
    return _set_attributes(cls(items), state)


def _assemble_enum(tag: str, cls: Any, fields: Fields) -> Any:
    name, value = fields["name"], fields["value"]
    cls = cls or _classes.imported(tag)
    if cls is None:
        return _stand_ins.member(tag, name or str(value), value, fields["is_its_value"])
    if name in cls.__members__:
        return cls[name]
    if issubclass(cls, enum.Flag) and name in (None, str(value)):
        return cls(value)
    raise InvalidArgument(f"{cls.__qualname__} has no member {name!r}")


_WITH_STATE = {
    _classes.NAMEDTUPLE: _assemble_namedtuple,
    _classes.DATACLASS: _assemble_dataclass,
    _classes.MAPPING: _assemble_mapping,
}


def assemble(tag: str, fields: Fields, lookup: Lookup) -> Any:
    """For a tag that it does not know, the fields."""
    kind, _, name = tag.partition(":")
    found = lookup(tag) if name else None
    if kind in _WITH_STATE:
        state = fields.pop(_STATE, {})
        return _WITH_STATE[kind](tag, found and found.cls, fields, state)
    if kind == _classes.ENUM:
        return _assemble_enum(tag, found and found.cls, fields)
    if kind == _classes.OBJECT:
        if found is None or found.decode is None:
            raise InvalidArgument(
                f"this process has not registered the class {name!r} with encode= and decode="
            )
        return found.decode(fields["value"])
    if kind == STATE_DICT:
        state_dict: Any = OrderedDict(fields)
        setattr(state_dict, METADATA, state_dict.pop(METADATA, None))
        return state_dict
    if kind == _PATH:
        return _PATH_CLASSES[fields["class"]](os.fsdecode(fields["bytes"]))
    return _SETS[kind](fields["items"]) if kind in _SETS else fields
