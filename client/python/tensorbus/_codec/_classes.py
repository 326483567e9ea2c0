"""The classes that travel as composites, which are tagged "python.KIND:MODULE.CLASS".

A tag is only ever looked up among classes that are registered or, for an enum, imported already. So a value
cannot make its receiver import or run code.
"""

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

NAMEDTUPLE = "python.namedtuple"
DATACLASS = "python.dataclass"
MAPPING = "python.mapping"
ENUM = "python.enum"
OBJECT = "python.object"

# The native walks take these without asking.
_BUILT_IN = (type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict)


@dataclasses.dataclass(frozen=True)
class Registration:
    cls: Any
    encode: Callable[[Any], object] | None = None
    decode: Callable[[Any], object] | None = None


# From a tag, the class that its values are to arrive as.
Lookup = Callable[[str], Registration | None]

registered: dict[str, Registration] = {}
# What depends on `registered`, and is cached.
on_change: list[Callable[[], object]] = []


def _name_of(cls: type) -> str:
    # A spawned child knows the main script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def fields_of_namedtuple(cls: Any) -> tuple[str, ...] | None:
    """Also for one that is written in C, as the result of `torch.max` is."""
    if hasattr(cls, "n_fields") and cls.n_fields == len(getattr(cls, "__match_args__", ())):
        return tuple(cls.__match_args__)
    return getattr(cls, "_fields", None)


def _kind_of(cls: type) -> str | None:
    if issubclass(cls, enum.Enum):
        return ENUM
    if issubclass(cls, Mapping):
        return MAPPING
    if issubclass(cls, tuple) and fields_of_namedtuple(cls) is not None:
        return NAMEDTUPLE
    return DATACLASS if dataclasses.is_dataclass(cls) else None


@functools.lru_cache(maxsize=256)
def tag_of(cls: type) -> str | None:
    name = _name_of(cls)
    kind = OBJECT if f"{OBJECT}:{name}" in registered else _kind_of(cls)
    return kind and f"{kind}:{name}"


on_change.append(tag_of.cache_clear)


def has_codec(cls: type) -> bool:
    return (tag_of(cls) or "").startswith(OBJECT)


def register(
    cls: Class, encode: Callable[[Any], object] | None = None, decode: Callable[[Any], object] | None = None
) -> Class:
    """Makes values of this class arrive in this process as that class. It can be used as a decorator.

    A namedtuple, a dataclass, a mapping or an enum needs no more. For any other class, and to choose what
    travels, give both functions, in the sender and in the receiver: `encode(instance)` returns a value that
    the bus takes, and `decode(value)` makes the instance from it. They do not serve subclasses.
    """
    if not isinstance(cls, type) or cls in _BUILT_IN:
        raise TypeError(f"only a class that the bus does not have built in can be registered, not {cls!r}")
    has_functions = encode is not None or decode is not None
    if has_functions and not (callable(encode) and callable(decode)):
        raise TypeError("encode and decode must both be functions")
    kind, name = OBJECT if has_functions else _kind_of(cls), _name_of(cls)
    if kind is None:
        raise TypeError(
            f"{cls.__qualname__} is no namedtuple, dataclass, mapping or enum, so it needs encode= and "
            "decode="
        )
    registered[f"{kind}:{name}"] = Registration(cls, encode, decode)
    for forget in on_change:
        forget()
    return cls


def imported(tag: str) -> type | None:
    """The class of that tag, if its module is imported. Looking runs no code, not even a `__getattr__`."""
    steps = tag.partition(":")[2].split(".")
    for count in range(len(steps) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(steps[:count]))
        for step in steps[count:]:
            found = getattr(found, "__dict__", {}).get(step)
        if isinstance(found, type) and tag_of(found) == tag:
            return found
    return None


def with_classes(classes: Iterable[type]) -> Lookup:
    """Finds the registered classes, and those of `classes` that need no knowledge of their constructor."""
    known = {
        tag: Registration(cls) for cls in classes if (tag := tag_of(cls)) and not tag.startswith(MAPPING)
    }
    return lambda tag: registered.get(tag) or known.get(tag)
