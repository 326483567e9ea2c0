"""Puts a module under a name, and attaches a module to one."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import TypeVar

from torch.nn import Module

from tensorbus import _arguments, _link, _native
from tensorbus._arguments import seconds, text
from tensorbus._bus import Bus
from tensorbus._codec._decode import decode
from tensorbus._errors import InvalidArgument, NotFound, OutOfMemory, PermissionDenied
from tensorbus.torch._models import _giving, _snapshots, _structures, _weights, _wrappers
from tensorbus.torch._models._cache import CacheFile
from tensorbus.torch._models._slots import Slots

AnyModule = TypeVar("AnyModule", bound=Module)


def checked(module: AnyModule, what: str) -> AnyModule:
    if not isinstance(module, Module):
        raise TypeError(f"{what} must be a torch.nn.Module, not {type(module).__name__}")
    return module


def _renew_structure(
    state: _weights.State, slots: Slots, name: str, tag: str, previous: _native.Value, old_tag: str | None
) -> None:
    """Gives an update a structure if the last version has one."""
    try:
        old_state = decode(previous, _native.Framework.NONE)
    except InvalidArgument as error:
        old_state = error.value
    if not _structures.is_in(old_state):
        return
    try:
        # Workers would refuse a structure that another key than theirs has signed.
        _structures.check_signature(old_state, name, old_tag)
        _structures.add(state, slots, name, tag)
    except (InvalidArgument, PermissionDenied) as error:
        message = f"each new worker with no skeleton will now run build() to get one, since {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _next_version(
    bus: _native.Bus, name: str, old_tag: str | None, tag: str | None, module: Module
) -> _native.Value:
    slots = Slots(_wrappers.unwrapped(module))
    state, previous = _weights.take(slots), None
    with contextlib.suppress(NotFound):
        previous = bus.inspect(name)
    # Only `shared_module` has use for a structure, and it asks for a tag.
    if tag is not None and previous is not None:
        _renew_structure(state, slots, name, tag, previous, old_tag)
    elif tag is not None:
        with contextlib.suppress(InvalidArgument, PermissionDenied):
            _structures.add(state, slots, name, tag)
    with contextlib.suppress(OutOfMemory):
        return _snapshots.seal(bus, state, previous)
    # Now the old version can be evicted.
    del previous
    return _snapshots.with_room(lambda: _snapshots.seal(bus, state))


def put_module(
    name: str,
    module: Module,
    *,
    tag: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    bus: Bus | None = None,
) -> int:
    """Puts a readonly snapshot of the module under `name`, and returns its version.

    The snapshot shares the weights that the last version has too. The name keeps its tag and its cache unless
    others are given, so a worker that then calls `shared_module` gets these weights, after a reboot too. If
    the cache's file cannot be written, nothing is put.
    """
    name, tag = text(name, "name"), _arguments.tag(tag)
    checked(module, "module")
    handle = _link.chosen_bus(bus)
    known = handle.describe(name)
    old_tag, old_folder = (known.tag, known.cache) if known else (None, b"")
    tag = old_tag if tag is None else tag
    if cache is None and not old_folder:
        return handle.put(name, _next_version(handle, name, old_tag, tag, module), True, None, tag)
    file = CacheFile(
        Path(os.fsdecode(old_folder)) if cache is None else _arguments.path(cache, "cache"), name
    )
    if cache is not None:
        _arguments.required_tag(tag, "put_module with a cache")
        if file.is_apart_from(old_folder):
            raise InvalidArgument(
                f"{name!r} is cached in {os.fsdecode(old_folder)!r}, and a reboot would bring back "
                "that version. Leave out cache=, or delete the name first."
            )
        file.make_folder()
    snapshot = _next_version(handle, name, old_tag, tag, module)
    with file.locked():
        file.write(snapshot, tag, is_built=False)
        return handle.put(name, snapshot, True, None, tag, cache=os.fsencode(file.folder))


def attach(
    module: Module, name: str, *, newer_than: int = 0, timeout: float | None = 0, bus: Bus | None = None
) -> int:
    """Replaces the module's tensors with those of one version of the name, with no copy. Returns the version.

    The name is from `put_module` or `tensorbus load`, or is a state dict. The module may be on meta, and
    takes the name's dtypes, devices and plain attributes. What it writes to readonly weights stays in pages
    of its own. It may be wrapped by `torch.compile` or `DistributedDataParallel`. No other thread
    may use it meanwhile.

    It waits, and raises NotFound or Timeout, as `Bus.get_versioned` does. A mismatch raises InvalidArgument
    with the keys, and changes nothing.
    """
    checked(module, "module")
    wanted = text(name, "name"), _arguments.count(newer_than, "newer_than", 0), seconds(timeout)
    version, value, _, _ = _link.chosen_bus(bus).get(*wanted)
    _giving.give(module, name, decode(value, _native.Framework.TORCH))
    return version
