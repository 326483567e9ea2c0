"""Turns the bus on and off as the transport of `multiprocessing`."""

import contextlib
import multiprocessing
import os
import threading
import warnings
from typing import Any

from _tensorbus_child import Setup
from tensorbus import _link, _native
from tensorbus._bus import Bus
from tensorbus._codec import _frameworks
from tensorbus._errors import OutOfMemory, Unavailable
from tensorbus._install import _arrays, _pickler, _queues
from tensorbus._install._patches import Patches
from tensorbus._link import Link

_patches = Patches()
# Whether this process has called `install` or `uninstall`.
_has_chosen = False
_lock = threading.RLock()


def _release_after_fork() -> None:
    # It was not taken if this module was imported by another hook of the same fork.
    with contextlib.suppress(RuntimeError):
        _lock.release()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_release_after_fork, after_in_child=_release_after_fork
)


class _InstalledLink(Link):
    pins = False

    def reduction_for(self, ticket: str) -> tuple[Any, ...]:
        return _redeem, (self.socket, self.broker_id, self.takes_torch, ticket)

    def on_arrival(self, value: _native.Value) -> None:
        if self.pins and (cuda := _frameworks.started_torch_cuda()):
            try:
                value.pin_items(_native.Device.cuda(cuda.current_device()))
            except (OutOfMemory, Unavailable) as error:
                self.pins = False
                warnings.warn(f"tensorbus leaves pinning to torch: {error}", RuntimeWarning, stacklevel=1)


def _redeem(socket: str, broker_id: int, takes_torch: bool, ticket: str) -> object:
    with _lock:
        # This process may be older than its sender's install(), as a pool's worker can be.
        if not _has_chosen and not (_link.for_torch() if takes_torch else _link.installed):
            _apply(Setup(socket, broker_id, takes_torch, False))
        link = _link.installed
    if link is None or link.broker_id != broker_id:
        return _link.redeem_tensors(socket, broker_id, ticket)
    return link.redeem(ticket)


def _apply(setup: Setup) -> Link:
    link = _link.installed
    if not isinstance(link, _InstalledLink) or link.broker_id != setup.broker_id:
        link = _InstalledLink(setup.socket, setup.broker_id)
    link.takes_torch, link.pins = setup.takes_torch, setup.pins
    _patches.undo()
    _link.installed = link
    _queues.patch_queues(_patches)
    _patches.set_attribute(_pickler, "reduce_array", _arrays.reduce_array)
    process: Any = multiprocessing.current_process()
    process._config["tensorbus"] = setup
    return link


def inherit(setup: Setup) -> None:
    with _lock:
        _apply(setup)


def install_on(bus: Bus | None, takes_torch: bool, pins: bool) -> None:
    global _has_chosen  # noqa: PLW0603
    if bus is not None and not isinstance(bus, Bus):
        raise TypeError(f"bus must be a tensorbus.Bus or None, not {type(bus).__name__}")
    handle = _native.connect(None) if bus is None else bus._native
    with _lock:
        link = _apply(Setup(str(handle.socket()), handle.broker_id(), takes_torch, pins))
        _has_chosen = True
    link.connect()


def install(bus: Bus | None = None) -> None:
    """Makes large NumPy arrays cross queues, pipes and pools through the bus, here and in child processes.

    The receiver still gets a writable copy of its own. What the bus cannot take is pickled as before, and
    `report` says why. `tensorbus.torch.install` includes this.

    `bus` names the broker, and defaults to `connect()`. Calling this again changes only the broker.
    """
    link = _link.for_torch()
    install_on(bus, link is not None, isinstance(link, _InstalledLink) and link.pins)


def uninstall() -> None:
    """Undoes either `install` in this process. Tensors that are on the bus stay valid, and stay shared."""
    global _has_chosen
    process: Any = multiprocessing.current_process()
    with _lock:
        _patches.undo()
        process._config.pop("tensorbus", None)
        _link.installed, _has_chosen = None, True
