"""A module's structure: all of it but its tensors, signed, in the main note of its weights.

It is an HMAC-SHA256 and then the signed part: a line of JSON with the versions that made it, and a compressed
pickle. The signature covers the name and the tag too.
"""

import contextlib
import functools
import hashlib
import hmac
import importlib.metadata
import json
import sys
import zlib
from typing import Any

import torch
from torch.nn import Module

from tensorbus._errors import InvalidArgument, PermissionDenied
from tensorbus.torch._models import _key, _module_pickles, _weights, _whole_modules
from tensorbus.torch._models._slots import Slots

_STRUCTURE = "structure"
_SIGNATURE_BYTES = hashlib.sha256().digest_size
_ADVICE = "Pass skeleton=, a function that makes the module without its weights"


def _signature(key: bytes, name: str, tag: str | None, signed: bytes) -> bytes:
    return hmac.digest(
        key, json.dumps(["tensorbus structure", name, tag]).encode() + b"\n" + signed, "sha256"
    )


@functools.cache
def _version_of(package: str) -> str | None:
    if package == "python":
        return f"{sys.implementation.cache_tag} {sys.version_info.releaselevel}"
    with contextlib.suppress(ImportError):
        return str(
            getattr(importlib.import_module(package), "__version__", 0) or importlib.metadata.version(package)
        )
    return None


def _dump(slots: Slots) -> tuple[bytes, set[str], list[torch.Tensor]]:
    places: dict[int, str | int] = {id(slot.tensor): key for key, slot in slots.tensors.items()}
    others: list[torch.Tensor] = []

    def place_of(tensor: torch.Tensor) -> str | int:
        if id(tensor) not in places:
            places[id(tensor)] = len(others)
            others.append(tensor)
        return places[id(tensor)]

    return *_module_pickles.dump(slots.outermost, place_of), others


def other_tensors_in(module: Module) -> list[torch.Tensor]:
    """Those that its structure would have. Empty if it cannot have one."""
    with contextlib.suppress(Exception):
        return _dump(Slots(module))[2]
    return []


def add(state: _weights.State, slots: Slots, name: str, tag: str | None) -> None:
    """To what `_weights.take` gave. Raises InvalidArgument if the module cannot be pickled."""
    try:
        pickled, packages, others = _dump(slots)
    except Exception as error:
        raise InvalidArgument(f"the module for {name!r} cannot be pickled: {error}. {_ADVICE}.") from error
    packages = packages - sys.stdlib_module_names - {""} | {"python", "cloudpickle", "tensorbus"}
    versions = {package: _version_of(package) for package in sorted(packages)}
    signed = json.dumps(versions).encode() + b"\n" + zlib.compress(pickled, 1)
    try:
        signature = _signature(_key.read_or_make(), name, tag, signed)
    except OSError as error:
        raise PermissionDenied(
            f"cannot sign the structure of {name!r}: {error}. {_ADVICE}, or set TENSORBUS_KEY_FILE."
        ) from None
    _weights.main_note(state).update(
        {_STRUCTURE: signature + signed, _weights.OTHER_TENSORS: [*map(_weights.as_sent, others)]}
    )


def is_in(value: object) -> bool:
    return _STRUCTURE in _weights.main_note(value)


def check_signature(value: object, name: str, tag: str | None) -> bytes:
    """Gives the signed part, or raises PermissionDenied."""
    # `bytes` are this process's own, so nobody can change them between this check and their use.
    structure = _weights.main_note(value)[_STRUCTURE]
    structure = structure if type(structure) is bytes else b""
    signature, signed = structure[:_SIGNATURE_BYTES], structure[_SIGNATURE_BYTES:]
    try:
        is_ours = hmac.compare_digest(signature, _signature(_key.read(), name, tag, signed))
        fault = (
            None if is_ours else f"it was not signed for this name and tag with the key {str(_key.path())!r}"
        )
    except OSError as error:
        fault = f"its signature cannot be checked: {error}"
    if fault:
        raise PermissionDenied(
            f"the structure of {name!r} was not loaded, since it could run any code, and {fault}. {_ADVICE}, "
            "give this process the builder's key, or delete the name."
        )
    return signed


def usable_pickle(value: object, name: str, tag: str) -> bytes | None:
    """Still compressed, or None unless it is from these versions. Raises PermissionDenied if forged."""
    if not is_in(value):
        return None
    versions, _, compressed = check_signature(value, name, tag).partition(b"\n")
    is_current = all(_version_of(package) == version for package, version in json.loads(versions).items())
    return compressed if is_current else None


def load(pickled: bytes, value: Any, name: str) -> Module:
    """For what `usable_pickle` gave."""

    def tensor_at(place: str | int) -> torch.Tensor:
        tensor = (
            value[place]
            if isinstance(place, str)
            else _weights.main_note(value)[_weights.OTHER_TENSORS][place]
        )
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"it has a {type(tensor).__name__} in place of the tensor {place!r}")
        return tensor

    try:
        module = _module_pickles.load(zlib.decompress(pickled), tensor_at)
    except Exception as error:
        raise InvalidArgument(
            f"the structure of {name!r} cannot be loaded here: {error!r}. Its classes must be where "
            f"the builder had them. {_ADVICE}, or give a new tag."
        ) from error
    _whole_modules.note(module, _weights.main_note(value)[_weights.OTHER_TENSORS])
    return module
