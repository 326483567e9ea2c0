"""Pairs torch's storages with the bus's.

A process has one `UntypedStorage` for each writable storage. For a readonly one on the cpu it has one for
each call that received it, over private pages of its own.
"""

import contextlib
import os
import threading

import torch
from torch import UntypedStorage

from tensorbus import _native
from tensorbus._codec._decode import decode
from tensorbus._codec._encode import encode
from tensorbus._native import PrivateView, Storage, Tensor
from tensorbus.torch import _fake, _lending, _private

# An empty storage has no address to be found by, so it carries its bus storage in this attribute.
_ATTACHED = "_tensorbus_storage"
# The bytes from before a move: a list for the sends that are under way, and one for arrays.
_OLD_BYTES = "_tensorbus_old_bytes"
_BYTES_OF_ARRAYS = "_tensorbus_bytes_of_arrays"
_WAS_EXPORTED = "_tensorbus_was_exported"
_NO_FLAGS = _native.Flags()

# Reentrant, because a signal handler or a finalizer may send a tensor too.
_moving = threading.RLock()


def _renew_lock() -> None:
    global _moving  # noqa: PLW0603
    _moving = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def attached_to(storage: UntypedStorage) -> Storage | None:
    """For an empty cpu or cuda storage."""
    return getattr(storage, _ATTACHED, None)


def find(storage: UntypedStorage) -> Storage | None:
    """The bus storage that has these bytes."""
    device, nbytes = storage.device.type, storage.nbytes()
    if device == "meta":
        return _native.meta_of(storage, nbytes)
    if device in ("cpu", "cuda") and nbytes > 0:
        # The storage of a subclass that only wraps other tensors has a size, and refuses to give an address.
        with contextlib.suppress(RuntimeError):
            return _native.storage_at(storage.data_ptr(), nbytes)
    return attached_to(storage)


def shares_writes(storage: UntypedStorage) -> bool:
    """On the bus. What torch writes to a readonly storage stays in this process."""
    shared = find(storage)
    return shared is not None and not shared.readonly


def _over(view: Tensor) -> UntypedStorage:
    storage: UntypedStorage = _private.from_capsule(_native.capsule(view)).untyped_storage()
    return storage


def _meta_to_torch(view: Tensor) -> UntypedStorage:
    nbytes, storage = view.storage.nbytes, _native.torch_storage_of(view)
    if storage is None:
        storage = _native.adopt_torch_storage(view, UntypedStorage(nbytes, device="meta"))
    if storage.nbytes() < nbytes:
        storage.resize_(nbytes)
    return storage


def to_torch(view: Tensor) -> UntypedStorage:
    """All of the storage under the view."""
    storage = view.storage
    if storage.device == "meta":
        return _meta_to_torch(view)
    found = _native.torch_storage_of(view)
    if found is not None:
        return found
    if storage.nbytes > 0:
        return _native.adopt_torch_storage(view, _over(_native.all_bytes(view)))
    byteless = UntypedStorage(0, device=storage.device)
    setattr(byteless, _ATTACHED, storage)
    return _native.adopt_torch_storage(view, byteless)


def identify_meta(storage: UntypedStorage, bus: _native.Bus) -> Storage:
    """A meta storage gets its identity the first time."""
    return _native.identify_meta(storage, storage.nbytes(), bus)


def as_bytes(storage: UntypedStorage) -> Tensor | None:
    """The bytes of a storage that is on a bus. After `torch.from_numpy` they may be part of one there."""
    address, nbytes = storage.data_ptr(), storage.nbytes()
    device = _native.Device.cuda(storage.device.index) if storage.is_cuda else _native.CPU
    leaf = _native.leaf_at(storage, address, nbytes, address, "uint8", (nbytes,), (1,), _NO_FLAGS, device)
    return None if isinstance(leaf, PrivateView) else leaf


def from_bytes(view: Tensor) -> UntypedStorage:
    storage = view.storage
    return to_torch(view) if view.nbytes == storage.nbytes or storage.device == "meta" else _over(view)


def is_movable(storage: UntypedStorage) -> bool:
    """Other processes map a storage that torch has shared, and moving it would cut them off."""
    return storage.device.type == "cpu" and storage.nbytes() > 0 and not _private.is_shared_by_torch(storage)


def keep_bytes(storage: UntypedStorage) -> object:
    """While the result lives, an address that is read after this call stays valid, even through `move`."""
    return storage, _private.notes_of(storage).setdefault(_OLD_BYTES, [])


def note_export(storage: UntypedStorage) -> None:
    """DLPack has given the storage's address out."""
    _private.notes_of(storage)[_WAS_EXPORTED] = True


def _may_have_arrays(storage: UntypedStorage) -> bool:
    """`Tensor.numpy()` makes a storage one that cannot be resized."""
    return hasattr(storage, _WAS_EXPORTED) or (not storage.is_cuda and not storage.resizable())


def _replace_bytes(storage: UntypedStorage, other: UntypedStorage) -> None:
    """An array does not follow its tensor to new bytes. It keeps the storage, which keeps the old ones."""
    if _may_have_arrays(storage):
        _private.notes_of(storage).setdefault(_BYTES_OF_ARRAYS, []).append(other)
    _private.swap_bytes(storage, other)
    vars(storage).pop(_OLD_BYTES, []).append(other)


def leave_bytes_to_arrays(storage: UntypedStorage) -> None:
    """For a storage that torch is about to move, and whose bytes it would free."""
    with _moving:
        if is_movable(storage) and _may_have_arrays(storage):
            _replace_bytes(storage, storage.clone())


def drop_unreachable_bytes(tensor: torch.Tensor) -> None:
    """Frees the bytes from before a move, if the storage has no array after all, as after `from_numpy`.

    An array from `Tensor.numpy()` has a view of its own, and one from DLPack cannot be told.
    """
    storage = tensor.untyped_storage()
    if (
        hasattr(storage, _BYTES_OF_ARRAYS)
        and not hasattr(storage, _WAS_EXPORTED)
        and _private.is_only_view(tensor)
    ):
        vars(storage).pop(_BYTES_OF_ARRAYS, None)


def move(storage: UntypedStorage, bus: _native.Bus) -> Storage:
    """Puts a movable storage on the bus in place, unless it is on one and shares its writes."""
    with _moving:
        address = storage.data_ptr()
        shared = _native.storage_at(address, storage.nbytes())
        if shared is None or shared.readonly:
            view = bus.copy_bytes(address, storage.nbytes())
            shared = view.storage
            _replace_bytes(storage, _over(view))
            _native.adopt_torch_storage(view, storage)
        return shared


def unseal(storage: UntypedStorage, bus: _native.Bus) -> None:
    """Moves a cuda storage that is readonly on a bus to a writable copy. Any other stays as it is."""
    with _moving:
        shared = find(storage)
        if shared is None or not shared.readonly:
            return
        view = decode(bus.share(encode(bus, as_bytes(storage)), True), _native.Framework.NONE)
        _replace_bytes(storage, _over(view))
        _native.adopt_torch_storage(view, storage)


def lend(storage: UntypedStorage, bus: _native.Bus) -> Storage:
    """Puts a cuda storage that has bytes on the bus, where they lie, unless it is on one.

    The storage trades its allocation for the bus's view of the same bytes. So it keeps the loan, and the loan
    keeps the allocation from being reused, for as long as any process holds it.
    """
    with _moving:
        if shared := find(storage):
            return shared
        view, owners = _lending.lend(bus, storage)
        # In this order, the list has the allocation wherever an interrupt comes.
        owners.append(_over(view))
        _private.swap_bytes(*owners)
        del owners[0]
        _native.adopt_torch_storage(view, storage)
        return view.storage


def allocate(nbytes: int, bus: _native.Bus, *, zeroed: bool) -> UntypedStorage:
    return to_torch(bus.allocate([nbytes], "uint8", _native.CPU, zeroed))


@_fake.outside_the_mode
def view_of(
    storage: UntypedStorage, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
