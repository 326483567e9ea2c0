"""Turns the bus on and off as the transport of `torch.multiprocessing`."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.multiprocessing  # It registers torch's own reducers, which must be there to be replaced.
from torch import UntypedStorage

from tensorbus import _native
from tensorbus._bus import Bus
from tensorbus.torch import _feeding, _link, _pickling, _private, _storages
from tensorbus.torch._link import Link
from tensorbus.torch._patches import Patches

_patches = Patches()
_was_uninstalled = False
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Heirloom:
    """Kept in a process's configuration, which its children inherit. Unpickling it installs."""

    def __reduce__(self) -> tuple[Any, ...]:
        link = _link.installed
        return _inherit, (None,) if link is None else (link.socket, link.pins)


def _inherit(socket: str | None, pins: bool = False) -> _Heirloom:
    if socket is not None:
        _install(socket).pins = pins
    return _Heirloom()


def _redeem(socket: str, ticket: str) -> object:
    with _lock:
        # This process may be older than its sender's install(). If it sent these storages on in torch's way,
        # that would move them off the bus, and the sender would no longer see its writes.
        if _link.installed is None and not _was_uninstalled:
            _install(socket)
        link = _link.installed
    return _pickling.redeem_tensors(link if link and link.socket == socket else Link(socket), ticket)


def _patch_storages(link: Link) -> None:
    stock_share: Callable[..., UntypedStorage] = UntypedStorage.share_memory_

    def share_memory_(self: UntypedStorage, *arguments: Any, **keywords: Any) -> UntypedStorage:
        if self.is_cuda:
            link.call(lambda bus: _storages.unseal(self, bus))
        if self.is_cuda or _pickling.bring_to_bus(self, link, writable=True) is None:
            return stock_share(self, *arguments, **keywords)
        return self

    def is_shared(self: UntypedStorage) -> bool:
        return _private.is_shared_by_torch(self) or (
            self.device.type == "cpu" and _storages.shares_writes(self)
        )

    def wrap_new_shared(stock_new: Callable[..., UntypedStorage]) -> object:
        def new_shared(size: int, *, device: Any = "cpu") -> UntypedStorage:
            storage = None
            if size > 0 and torch.device(device).type == "cpu":
                zeroed = not _private.serves_the_stock_collate()
                storage = link.allocating(size, lambda bus: _storages.allocate(size, bus, zeroed=zeroed))
            return stock_new(size, device=device) if storage is None else storage

        return staticmethod(new_shared)

    _patches.set_attribute(UntypedStorage, "share_memory_", share_memory_)
    _patches.set_attribute(UntypedStorage, "is_shared", is_shared)
    _patches.wrap(*_private.NEW_SHARED, wrap_new_shared)


def _install(socket: str) -> Link:
    with _lock:
        if _link.installed is not None and _link.installed.socket == socket:
            return _link.installed
        _patches.undo()
        link = _link.installed = Link(socket)
        _patch_storages(link)
        _pickling.patch_pickler(_patches, link, _redeem)
        _feeding.patch_queues(_patches)
        process: Any = multiprocessing.current_process()
        _patches.set_item(process._config, "tensorbus", _Heirloom())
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
    link = _install(str(handle.socket()))
    link.pins = bool(pin)
    link.connect()


def uninstall() -> None:
    """Undoes `install` in this process. Tensors that are on the bus stay valid, and stay shared.

    If torch then pickles one, it moves the storage off the bus, and other processes no longer see its writes.
    """
    global _was_uninstalled  # noqa: PLW0603
    with _lock:
        _patches.undo()
        _link.installed = None
        _was_uninstalled = True
