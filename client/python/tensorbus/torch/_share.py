"""Moves a value's torch storages to the bus in place."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from tensorbus import _classes
from tensorbus._bus import Bus, connect
from tensorbus._errors import Unavailable
from tensorbus.torch import _layouts, _link, _private, _storages

Value = TypeVar("Value")


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    items: Iterable[object] = ()
    if isinstance(value, torch.Tensor):
        if _layouts.is_strided(value):
            yield value
            return
        if value.is_cuda:
            _check_torch_can_move()
        items = _layouts.take_apart(value)[1].values()
    elif isinstance(value, torch.nn.Module):
        items = [*value.parameters(), *value.buffers()]
    elif isinstance(value, (list, tuple)):
        items = value
    elif tag := _classes.tag_of(type(value)):
        items = _classes.take_apart(value, tag)[1].values()
    for item in items:
        yield from _tensors_in(item)


def _check_torch_can_move() -> None:
    if not _private.can_move_storages():
        raise Unavailable(f"torch {torch.__version__} cannot move a storage in place. Use Bus.share.")


def share_(value: Value, bus: Bus | None = None) -> Value:
    """Moves the storages of a tensor, a module or a nested value to the bus in place, and returns the value.

    As with `share_memory_()`, all torch views of a storage follow it, and it can no longer be resized. A
    storage that is shared already, on a bus or by torch, stays where it is. A readonly one is not, and
    moves to a writable copy.

    A cuda storage is borrowed where it lies, with no copy, and is valid only while this process lives. That
    raises Unavailable for memory that cannot be exported, as under expandable segments or cudaMallocAsync.

    `bus` defaults to the one that `install` uses, and else to `connect()`.
    """
    handle = bus._native if bus is not None else _link.installed_bus() or connect()._native
    for tensor in _tensors_in(value):
        storage = tensor.untyped_storage()
        if tensor.is_meta:
            _storages.identify_meta(storage, handle)
        elif tensor.is_cuda:
            if storage.nbytes() > 0 and _private.can_move_storages():
                _storages.lend(storage, handle)
            elif storage.nbytes() > 0:
                _storages.lend_view(tensor, handle)
        elif not tensor.is_cpu:
            raise Unavailable(
                f"cannot share a tensor on {tensor.device}: the bus has cpu, cuda and meta storages"
            )
        elif _storages.is_movable(storage) and not _storages.shares_writes(storage):
            _check_torch_can_move()
            _storages.move(storage, handle)
    return value
