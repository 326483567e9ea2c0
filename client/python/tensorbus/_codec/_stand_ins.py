"""Stand-ins for namedtuple and enum classes that the receiver lacks. Each is sent on under the same tag."""

import collections
import enum
import functools
from typing import Any

from tensorbus._codec import _classes
from tensorbus._errors import InvalidArgument


def _named_as(cls: Any, tag: str) -> Any:
    cls.__module__, _, cls.__qualname__ = tag.partition(":")[2].rpartition(".")
    cls.__name__ = cls.__qualname__
    return cls


@functools.lru_cache(maxsize=256)
def _namedtuple_class(tag: str, names: tuple[str, ...]) -> Any:
    # Renaming lets in the names that an earlier renaming gave, such as `_1`.
    cls: Any = collections.namedtuple("StandIn", names, rename=True)  # type: ignore[misc]
    if cls._fields != names:
        raise InvalidArgument(f"a namedtuple cannot have the fields {names!r:.200}")
    setattr(cls, "__reduce__", lambda self: (namedtuple, (tag, self._asdict())))  # noqa: B010
    return _named_as(cls, tag)


def namedtuple(tag: str, fields: dict[str, Any]) -> Any:
    return _namedtuple_class(tag, tuple(fields))._make(fields.values())


@functools.lru_cache(maxsize=1024, typed=True)
def member(tag: str, name: str, value: Any, is_its_value: bool) -> Any:
    """It equals the real member, whose module may be imported later. An IntEnum's member `is_its_value`."""

    def equals(self: object, other: Any) -> bool:
        if _classes.tag_of(other.__class__) == tag:
            return bool(other.name == name)
        return is_its_value and bool(other == value)

    make: Any = enum.Enum
    cls = make("StandIn", {name: value}, type=type(value) if is_its_value else None)
    cls.__eq__, cls.__ne__ = equals, lambda self, other: not equals(self, other)
    cls.__reduce_ex__ = lambda self, protocol: (member, (tag, name, value, is_its_value))
    return _named_as(cls, tag)[name]
