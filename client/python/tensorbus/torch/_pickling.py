"""Pickles tensors for multiprocessing: their layouts go in the pickle, and their storages under one ticket."""

import math
import operator
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.nn import Parameter
from torch.utils.data import get_worker_info
from torch.utils.hooks import warn_if_has_hooks

from tensorbus import _native
from tensorbus._native import Tensor
from tensorbus.torch import _feeding, _layouts, _link, _private, _storages
from tensorbus.torch._link import Link
from tensorbus.torch._patches import Patches

Reduction = tuple[Any, ...]
Reducer = Callable[[Any], Reduction]

_LINGER_SECONDS = 300.0


class _Message:
    """The storages of one pickle. It unpickles as the list of them."""

    def __init__(self, link: Link, redeem: Callable[[str, str], object]) -> None:
        self._link = link
        self._redeem = redeem
        self._views: list[Tensor] = []
        self._ticket = ""

    def add(self, view: Tensor) -> Reduction:
        # The pickle needs the ticket before the rest of the message is known.
        self._ticket = self._ticket or self._link.call(_native.Bus.reserve_ticket)
        self._views.append(view)
        return operator.getitem, (self, len(self._views) - 1)

    def issue(self) -> None:
        if not self._views:
            return
        # Nobody reads what a loader's worker has left behind.
        in_worker = _feeding.feeds_a_loader() or get_worker_info() is not None
        linger = 0.0 if in_worker else _LINGER_SECONDS
        value = _native.value_of(self._views)
        self._link.call(lambda bus: bus.ticket(value, 1, math.inf, linger, None, self._ticket))

    def __reduce__(self) -> Reduction:
        return self._redeem, (self._link.socket, self._ticket)


class _ThreadState(threading.local):
    message: _Message | None = None


_thread = _ThreadState()


def redeem_storages(link: Link, ticket: str) -> list[UntypedStorage]:
    return [_storages.from_bytes(view) for view in link.call(lambda bus: bus.redeem(ticket)).tree()]


def bring_to_bus(storage: UntypedStorage, link: Link) -> Tensor | None:
    """The bytes of a cpu storage, once it is on the bus. None if it is left to torch."""
    if not _storages.is_movable(storage):
        return None
    if _native.storage_at(storage.data_ptr()) is not None:
        return _storages.as_bytes(storage)
    if not _private.can_move_storages():
        _link.warn_once(f"torch {torch.__version__} cannot move a storage in place")
        return None
    return link.allocating(storage.nbytes(), lambda bus: _storages.move(storage, bus))


def _rebuild_tensor(
    storage: UntypedStorage,
    dtype: torch.dtype,
    layout: tuple[int, tuple[int, ...], tuple[int, ...]],
    flags: tuple[bool, bool, bool, bool],
) -> torch.Tensor:
    conjugate, negative, requires_grad, parameter = flags
    tensor = _storages.view_of(storage, dtype, *layout)
    if conjugate or negative:
        _private.set_lazy_bits(tensor, conjugate, negative)
    return _layouts.with_autograd(tensor, requires_grad, parameter)


def _reduce_tensor(torchs_way: Reducer) -> Reducer:
    def reduce(tensor: torch.Tensor) -> Reduction:
        is_refused = tensor.requires_grad and not tensor.is_leaf
        if is_refused or tensor.is_quantized or tensor.is_mkldnn or not (tensor.is_cpu or tensor.is_meta):
            return torchs_way(tensor)
        warn_if_has_hooks(tensor)
        if not _layouts.is_strided(tensor):
            return _layouts.assemble, _layouts.take_apart(tensor)
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, type(tensor) is Parameter
        return _rebuild_tensor, (tensor.untyped_storage(), tensor.dtype, layout, flags)

    return reduce


def patch_pickler(patches: Patches, link: Link, redeem: Callable[[str, str], object]) -> None:
    """The receiver calls `redeem(socket, ticket)` for the list of a message's storages."""
    pickler: Any = ForkingPickler
    reducers = pickler._extra_reducers
    torchs_way: Reducer = reducers[UntypedStorage]
    stock_dump = pickler.dump

    def reduce_storage(storage: UntypedStorage) -> Reduction:
        view: Tensor | None
        if storage.device.type == "meta":
            view = _native.all_bytes(link.call(lambda bus: _storages.identify_meta(storage, bus)))
        else:
            view = bring_to_bus(storage, link)
        if view is None:
            return torchs_way(storage)
        if _thread.message is not None:
            return _thread.message.add(view)
        # Another pickler has borrowed this function, and will not say when it is done.
        alone = _Message(link, redeem)
        reduction = alone.add(view)
        alone.issue()
        return reduction

    def dump(self: ForkingPickler, value: object) -> None:
        outer, message = _thread.message, _Message(link, redeem)
        _thread.message = message
        try:
            stock_dump(self, value)
        finally:
            _thread.message = outer
        message.issue()

    patches.set_attribute(pickler, "dump", dump)
    patches.set_item(reducers, UntypedStorage, reduce_storage)
    for cls in (torch.Tensor, Parameter):
        patches.set_item(reducers, cls, _reduce_tensor(reducers[cls]))
