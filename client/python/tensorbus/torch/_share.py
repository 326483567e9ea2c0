"""Moves a value's torch storages to the bus in place."""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import UntypedStorage

from tensorbus import _link, _native
from tensorbus._bus import Bus
from tensorbus._codec import _trees
from tensorbus._errors import Unavailable
from tensorbus._link import Link
from tensorbus._native import Storage
from tensorbus.torch import _fake, _layouts, _storages

Value = TypeVar("Value")


def _strided_tensors_in(value: object) -> Iterator[torch.Tensor]:
    for leaf in _trees.leaves_of(value):
        if isinstance(leaf, torch.Tensor):
            yield from (
                [leaf] if _layouts.is_strided(leaf) else _strided_tensors_in(_layouts.take_apart(leaf)[1])
            )


def bring_to_bus(storage: UntypedStorage, link: Link, *, writable: bool = False) -> Storage | None:
    """The bus storage that has the bytes of a cpu or cuda storage. None if it is left to torch."""
    nbytes, is_cuda = storage.nbytes(), storage.is_cuda
    if not (nbytes > 0 if is_cuda else _storages.is_movable(storage)):
        return None
    shared = _native.storage_at(storage.data_ptr(), nbytes)
    if shared and not (writable and shared.readonly):
        return shared
    if not is_cuda:
        return link.allocating(nbytes, lambda bus: _storages.move(storage, bus))
    try:
        return link.call(lambda bus: _storages.lend(storage, bus))
    except Unavailable as error:
        _link.warn_once(str(error))
        return None


def share_(value: Value, bus: Bus | None = None) -> Value:
    """Moves the storages of a tensor, a module or a nested value to the bus in place, and returns the value.

    As with `share_memory_()`, all torch views of a storage follow it, and it can no longer be resized. A
    storage that is shared already, on a bus or by torch, stays where it is. A readonly one is not, and
    moves to a writable copy. A NumPy array that was taken from it before keeps the old bytes.

    A cuda storage is borrowed where it lies, with no copy, and is valid only while this process lives. That
    raises Unavailable for memory that cannot be exported, as under expandable segments or cudaMallocAsync.

    `bus` defaults to the one that `install` uses, and else to `connect()`.
    """
    handle = _link.chosen_bus(bus)
    for tensor in _strided_tensors_in(value):
        _fake.check_is_concrete(tensor)
        storage = tensor.untyped_storage()
        if storage.device.type == "meta":
            _storages.identify_meta(storage, handle)
        elif tensor.is_cuda:
            _storages.unseal(storage, handle)
            if storage.nbytes() > 0:
                _storages.lend(storage, handle)
        elif not tensor.is_cpu:
            raise Unavailable(
                f"cannot share a tensor on {tensor.device}: the bus has cpu, cuda and meta storages"
            )
        elif _storages.is_movable(storage) and not _storages.shares_writes(storage):
            _storages.move(storage, handle)
            _storages.drop_unreachable_bytes(tensor)
    return value
