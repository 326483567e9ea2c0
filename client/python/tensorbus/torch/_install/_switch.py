"""Turns the bus on and off as the transport of `torch.multiprocessing`."""

import contextlib
import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from tensorbus import _link, _native
from tensorbus._bus import Bus
from tensorbus._codec._decode import decode
from tensorbus._errors import OutOfMemory, Unavailable
from tensorbus._link import Link
from tensorbus.torch import _private, _storages
from tensorbus.torch._install import _feeding, _pools
from tensorbus.torch._install._patches import Patches

_patches = Patches()
_was_uninstalled = False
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

    def redeemer(self) -> Callable[[str, int, str], object]:
        return _redeem

    def redeem(self, ticket: str) -> _native.Value:
        value = super().redeem(ticket)
        if self.pins and torch.cuda.is_initialized():
            try:
                value.pin_items(_native.Device.cuda(torch.cuda.current_device()))
            except (OutOfMemory, Unavailable) as error:
                self.pins = False
                warnings.warn(f"tensorbus leaves pinning to torch: {error}", RuntimeWarning, stacklevel=1)
        return value


class _InstallInChild:
    """Kept in a process's configuration, which its children inherit. Unpickling it installs."""

    def __reduce__(self) -> tuple[Any, ...]:
        link = _link.installed
        return _inherit, (link.socket, link.broker_id, link.pins) if isinstance(link, _InstalledLink) else (
            None,
        )


def _inherit(socket: str | None, broker_id: int = 0, pins: bool = False) -> _InstallInChild:
    if socket is not None:
        _install(socket, broker_id).pins = pins
    return _InstallInChild()


def _redeem(socket: str, broker_id: int, ticket: str) -> object:
    with _lock:
        # This process may be older than its sender's install(), as a pool's worker can be.
        if _link.installed is None and not _was_uninstalled:
            _install(socket, broker_id)
        link = _link.installed
    if link is None or link.broker_id != broker_id:
        return _link.redeem_tensors(socket, broker_id, ticket)
    return decode(link.redeem(ticket), None)


def _patch_collate(link: Link) -> None:
    def wrap_new_shared(stock_new: Callable[..., UntypedStorage]) -> object:
        def new_shared(size: int, *, device: Any = "cpu") -> UntypedStorage:
            storage = None
            if size > 0 and torch.device(device).type == "cpu":
                zeroed = not _private.serves_the_stock_collate()
                storage = link.allocating(size, lambda bus: _storages.allocate(size, bus, zeroed=zeroed))
            return stock_new(size, device=device) if storage is None else storage

        return staticmethod(new_shared)

    _patches.wrap(*_private.NEW_SHARED, wrap_new_shared)


def _install(socket: str, broker_id: int) -> _InstalledLink:
    with _lock:
        if isinstance(_link.installed, _InstalledLink) and _link.installed.broker_id == broker_id:
            return _link.installed
        _patches.undo()
        link = _link.installed = _InstalledLink(socket, broker_id)
        _patch_collate(link)
        _feeding.patch_queues(_patches)
        _pools.patch_pools(_patches)
        process: Any = multiprocessing.current_process()
        _patches.set_item(process._config, "tensorbus", _InstallInChild())
        return link


def install(bus: Bus | None = None, *, pin: bool = False) -> None:
    """Makes `torch.multiprocessing` and `DataLoader` go through the bus, here and in child processes.

    Queues, pipes, pools, process arguments, `share_memory_()` and `is_shared()` keep their meaning. What the
    bus cannot take goes torch's own way. So does everything past a full quota, with one warning.

    `bus` names the broker, and defaults to `connect()`. Calling this again changes only the broker and `pin`.

    With `pin`, a process that uses CUDA page-locks the bus memory that it receives, so that
    `DataLoader(pin_memory=True)` need not copy batches. That starts CUDA in no process.
    """
    if bus is not None and not isinstance(bus, Bus):
        raise TypeError(f"bus must be a tensorbus.Bus or None, not {type(bus).__name__}")
    handle = _native.connect(None) if bus is None else bus._native
    link = _install(str(handle.socket()), handle.broker_id())
    link.pins = bool(pin)
    link.connect()


def uninstall() -> None:
    """Undoes `install` in this process. Tensors that are on the bus stay valid, and stay shared."""
    global _was_uninstalled  # noqa: PLW0603
    with _lock:
        _patches.undo()
        _link.installed = None
        _was_uninstalled = True
