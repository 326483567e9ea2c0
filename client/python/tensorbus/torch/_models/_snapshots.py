"""Copies a module's weights to readonly memory of the bus."""

import gc
from collections.abc import Callable
from typing import TypeVar

from tensorbus import _arguments, _native
from tensorbus._codec import _trees
from tensorbus._codec._decode import decode
from tensorbus._codec._encode import encode
from tensorbus._errors import OutOfMemory
from tensorbus.torch._models import _weights

Result = TypeVar("Result")

# In the main note, if any tensor is on a GPU: the device of each. A file does not keep those.
_DEVICES = "devices"


def with_room(allocate: Callable[[], Result]) -> Result:
    """A model that the program has dropped may be in a cycle, which keeps its name from being evicted."""
    try:
        return allocate()
    except OutOfMemory:
        gc.collect()
    return allocate()


def seal(bus: _native.Bus, state: _weights.State, previous: _native.Value | None = None) -> _native.Value:
    """It shares only what `previous` has unchanged. Any other weight would keep all of its old segment."""
    devices = [str(getattr(leaf, "device", "cpu")) for leaf in _trees.leaves_of(state)]
    if any(device.startswith("cuda") for device in devices):
        _weights.main_note(state)[_DEVICES] = devices
    return bus.seal(encode(bus, state, copy=True), encode(bus, None) if previous is None else previous)


def on_their_devices(bus: _native.Bus, sealed: _native.Value, state: object) -> _native.Value:
    """For a snapshot that has been read from a file, and `state`, which is decoded from it."""
    devices = _weights.main_note(state).get(_DEVICES)
    if not devices:
        return sealed
    leaves = list(_trees.leaves_of(state))
    moved: dict[int, object] = {}
    for device in set(devices) - {"cpu"}:
        chosen = [leaf for leaf, its in zip(leaves, devices, strict=True) if its == device]
        uploaded = bus.seal(encode(bus, chosen), None, _arguments.named_device(device))
        moved |= dict(zip(map(id, chosen), decode(uploaded, None), strict=True))
    # What stays on the cpu is copied, or it would keep the host's copy of all.
    whole = _trees.with_leaves(state, lambda leaf: moved.get(id(leaf), leaf))
    return seal(bus, whole, encode(bus, list(moved.values())))
