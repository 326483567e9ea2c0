"""Pairs torch's storages with the bus's: in one process, one `UntypedStorage` for each storage id."""

import os
import threading
import weakref

import torch
from torch import UntypedStorage

from tensorbus import _native
from tensorbus._native import PrivateView, Storage, Tensor
from tensorbus.torch import _private

# A storage with no bytes has no address to be found by, so it carries its bus storage in this attribute.
_TWIN = "_tensorbus_storage"
_NO_FLAGS = _native.Flags()

_by_id: "weakref.WeakValueDictionary[str, UntypedStorage]" = weakref.WeakValueDictionary()
# Reentrant, because a signal handler or a finalizer may receive a tensor too.
_lock = threading.RLock()
_moving = threading.RLock()


def _renew_locks() -> None:
    global _lock, _moving  # noqa: PLW0603
    _lock, _moving = threading.RLock(), threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


def twin_of(storage: UntypedStorage) -> Storage | None:
    """For a meta or empty storage. One that has been resized since is another storage."""
    twin: Storage | None = getattr(storage, _TWIN, None)
    return twin if twin is not None and twin.nbytes == storage.nbytes() else None


def find(storage: UntypedStorage) -> Storage | None:
    """The bus storage that has these bytes."""
    if storage.device.type == "cpu" and storage.nbytes() > 0:
        return _native.storage_at(storage.data_ptr())
    return twin_of(storage)


def known(storage: Storage) -> UntypedStorage | None:
    found = _by_id.get(storage.id)
    # torch may have moved its bytes elsewhere.
    return found if found is not None and find(found) == storage else None


def adopt(storage: Storage, candidate: UntypedStorage) -> UntypedStorage:
    """Makes `candidate` the torch storage of `storage`, unless another thread was first. Returns the one."""
    with _lock:
        first = known(storage)
        if first is not None:
            return first
        _by_id[storage.id] = candidate
        return candidate


def _over(view: Tensor) -> UntypedStorage:
    storage: UntypedStorage = _private.from_capsule(_native.capsule(view)).untyped_storage()
    return storage


def to_torch(storage: Storage) -> UntypedStorage:
    found = known(storage)
    if found is not None:
        return found
    if storage.device == "cpu" and storage.nbytes > 0:
        return adopt(storage, _over(_native.all_bytes(storage)))
    byteless = UntypedStorage(storage.nbytes, device=storage.device)
    setattr(byteless, _TWIN, storage)
    return adopt(storage, byteless)


def identify_meta(storage: UntypedStorage, bus: _native.Bus) -> Storage:
    """A meta storage gets its identity the first time."""
    with _moving:
        twin = twin_of(storage)
        if twin is None:
            twin = bus.allocate([storage.nbytes()], "uint8", True, False).storage
            setattr(storage, _TWIN, twin)
            adopt(twin, storage)
        return twin


def as_bytes(storage: UntypedStorage) -> Tensor | None:
    """The bytes of a cpu storage that lies on a bus. After `torch.from_numpy` they can be part of one there."""
    address, nbytes = storage.data_ptr(), storage.nbytes()
    leaf = _native.leaf_at(storage, address, nbytes, address, "uint8", (nbytes,), (1,), _NO_FLAGS)
    return None if isinstance(leaf, PrivateView) else leaf


def from_bytes(view: Tensor) -> UntypedStorage:
    storage = view.storage
    return to_torch(storage) if view.nbytes == storage.nbytes else _over(view)


def is_movable(storage: UntypedStorage) -> bool:
    """Other processes map a storage that torch has shared, and moving it would cut them off."""
    return storage.device.type == "cpu" and storage.nbytes() > 0 and not _private.is_shared_by_torch(storage)


def move(storage: UntypedStorage, bus: _native.Bus) -> Tensor:
    """Puts a movable storage on the bus in place, unless it is on one. Returns its bytes."""
    with _moving:
        view = as_bytes(storage)
        if view is None:
            view = bus.copy_bytes(storage.data_ptr(), storage.nbytes())
            _private.swap_bytes(storage, _over(view))
            _by_id[view.storage.id] = storage
        return view


def allocate(nbytes: int, bus: _native.Bus) -> UntypedStorage:
    return to_torch(bus.allocate([nbytes], "uint8", False, False).storage)


def view_of(
    storage: UntypedStorage, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
