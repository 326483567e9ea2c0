"""A module's properties that have a setter and a plain value.

To their user they are plain attributes, but the value may lie in an object that comes from the skeleton. So
`max_seq_length` of sentence-transformers lies in its tokenizer.
"""

import functools
from collections.abc import Mapping

from torch.nn import Module

from tensorbus._codec._composites import is_scalar

# Their properties have their values in plain data, and some warn when they are read.
_SKIPPED_PACKAGES = "torch", "transformers"


@functools.lru_cache(maxsize=1024)
def _settable(cls: type) -> list[str]:
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _SKIPPED_PACKAGES]
    found = {key: item for base in reversed(bases) for key, item in vars(base).items()}
    return [key for key, item in found.items() if isinstance(item, property) and item.fset and key[0] != "_"]


def _read(module: Module, key: str) -> object:
    try:
        return getattr(module, key)
    except Exception:
        return None


def values_of(module: Module) -> dict[str, object]:
    cls: type = type(module)
    values = {key: _read(module, key) for key in _settable(cls)}
    return {key: value for key, value in values.items() if value is not None and is_scalar(value)}


def restore(module: Module, wanted: Mapping[str, object]) -> None:
    """Runs only the setters of those that differ."""
    cls: type = type(module)
    for key, value in wanted.items():
        if key not in _settable(cls):
            continue
        current = _read(module, key)
        if is_scalar(current) and repr(current) != repr(value):
            setattr(module, key, value)
