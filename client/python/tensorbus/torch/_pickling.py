"""Pickles tensors for multiprocessing. All that one pickle has on the bus goes under one ticket."""

import io
import operator
import threading
import warnings
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.nn import Parameter
from torch.utils.data import get_worker_info
from torch.utils.hooks import warn_if_has_hooks

from tensorbus import _native
from tensorbus._decode import decode
from tensorbus._encode import encode
from tensorbus._errors import NotFound, OutOfMemory, Unavailable
from tensorbus._native import Storage, Tensor
from tensorbus.torch import _feeding, _layouts, _link, _private, _storages, _values
from tensorbus.torch._link import Link
from tensorbus.torch._patches import Patches

Reduction = tuple[Any, ...]
Reducer = Callable[[Any], Reduction]

_LINGER_SECONDS = 300.0


class _Message:
    """The tensors of one pickle. It unpickles as the list of them."""

    def __init__(self, link: Link, redeem: Callable[[str, str], object]) -> None:
        self._link = link
        self._redeem = redeem
        self._leaves: list[object] = []
        # The pickle needs the ticket before the rest of the message is known.
        self._ticket = link.call(_native.Bus.reserve_ticket)
        self._text = self._ticket.text

    def add(self, leaf: object) -> Reduction:
        self._leaves.append(leaf)
        return operator.getitem, (self, len(self._leaves) - 1)

    def issue(self) -> None:
        # Nobody reads what a loader's worker has left behind.
        in_worker = _feeding.feeds_a_loader() or get_worker_info() is not None
        linger = 0.0 if in_worker else _LINGER_SECONDS
        value = encode(self._link.bus(), self._leaves)
        # A queue or a pool pickles in a thread of its own, which cannot know the sender's stream.
        for gpu in value.gpus:
            if threading.current_thread() is not threading.main_thread():
                torch.cuda.synchronize(gpu)
        self._link.call(lambda bus: bus.issue(self._ticket, value, linger))

    def __reduce__(self) -> Reduction:
        return self._redeem, (self._link.socket, self._text)


class _ThreadState(threading.local):
    gathers = False
    message: _Message | None = None


_thread = _ThreadState()


def redeem_tensors(link: Link, ticket: str) -> object:
    try:
        value = link.call(lambda bus: bus.redeem(ticket))
    except NotFound as error:
        rule = f"a pickle of tensors loads once, and until {_LINGER_SECONDS:.0f} s after its sender's exit"
        raise NotFound(f"{error}: {rule}") from None
    if link.pins and torch.cuda.is_initialized():
        try:
            value.pin_items(_native.Device.cuda(torch.cuda.current_device()))
        except (OutOfMemory, Unavailable) as error:
            link.pins = False
            warnings.warn(f"tensorbus leaves pinning to torch: {error}", RuntimeWarning, stacklevel=1)
    return decode(value, None)


def bring_to_bus(storage: UntypedStorage, link: Link, *, writable: bool = False) -> Storage | None:
    """The bus storage that has the bytes of a cpu or cuda storage. None if it is left to torch."""
    nbytes, is_cuda = storage.nbytes(), storage.is_cuda
    if not (nbytes > 0 if is_cuda else _storages.is_movable(storage)):
        return None
    shared = _native.storage_at(storage.data_ptr(), nbytes)
    if shared and not (writable and shared.readonly):
        return shared
    if not _private.can_move_storages():
        _link.warn_once(f"torch {torch.__version__} cannot move a storage in place")
        return None
    if not is_cuda:
        return link.allocating(nbytes, lambda bus: _storages.move(storage, bus))
    try:
        return link.call(lambda bus: _storages.lend(storage, bus))
    except Unavailable as error:
        _link.warn_once(str(error))
        return None


def _storage_in(message: list[Tensor], index: int) -> UntypedStorage:
    return _storages.from_bytes(message[index])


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


class _Reducers:
    def __init__(self, link: Link, redeem: Callable[[str, str], object], stock: dict[type, Reducer]) -> None:
        self._link = link
        self._redeem = redeem
        self._stock = stock

    def tensor(self, tensor: torch.Tensor) -> Reduction:
        is_refused = tensor.requires_grad and not tensor.is_leaf
        if (
            is_refused
            or tensor.is_quantized
            or tensor.is_mkldnn
            or not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta)
        ):
            return self._stock[type(tensor)](tensor)
        warn_if_has_hooks(tensor)
        if not _layouts.is_strided(tensor):
            return _layouts.assemble, _layouts.take_apart(tensor)
        if tensor.is_meta and _values.has_bus_dtype(tensor):
            return self._add(self._link.call(lambda bus: _values.to_leaf(tensor, bus)))
        storage = tensor.untyped_storage()
        shared = bring_to_bus(storage, self._link)
        if shared is None and tensor.is_cuda:
            return self._stock[type(tensor)](tensor)
        if shared is not None and shared.nbytes == storage.nbytes() and _values.has_bus_dtype(tensor):
            return self._add(_values.to_leaf(tensor, self._link.bus()))
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, type(tensor) is Parameter
        return _rebuild_tensor, (storage, tensor.dtype, layout, flags)

    def fake(self, tensor: torch.Tensor) -> Reduction:
        return self._add(self._link.call(lambda bus: _values.to_node(tensor, bus)))

    def storage(self, storage: UntypedStorage) -> Reduction:
        view: Tensor | None
        if storage.device.type == "meta":
            view = _native.all_bytes(self._link.call(lambda bus: _storages.identify_meta(storage, bus)))
        else:
            view = None if bring_to_bus(storage, self._link) is None else _storages.as_bytes(storage)
        if view is None:
            return self._stock[UntypedStorage](storage)
        return _storage_in, self._add(view)[1]

    def _add(self, leaf: object) -> Reduction:
        message = _thread.message or _Message(self._link, self._redeem)
        reduction = message.add(leaf)
        if _thread.gathers:
            _thread.message = message
        else:
            # The receiver may be reading already, or another pickler has borrowed these reducers.
            message.issue()
        return reduction


def patch_pickler(patches: Patches, link: Link, redeem: Callable[[str, str], object]) -> None:
    """The receiver calls `redeem(socket, ticket)` for the list of a message's tensors."""
    pickler: Any = ForkingPickler
    reducers = _Reducers(link, redeem, dict(pickler._extra_reducers))
    stock_init, stock_dump = pickler.__init__, pickler.dump

    def init(self: Any, file: object, *arguments: Any, **keywords: Any) -> None:
        stock_init(self, file, *arguments, **keywords)
        self._writes_to_memory = isinstance(file, io.BytesIO)

    def dump(self: Any, value: object) -> None:
        # An item's own __reduce__ may pickle something too.
        outer = _thread.gathers, _thread.message
        _thread.gathers, _thread.message = getattr(self, "_writes_to_memory", False), None
        try:
            stock_dump(self, value)
            if _thread.message is not None:
                _thread.message.issue()
        finally:
            _thread.gathers, _thread.message = outer

    patches.set_attribute(pickler, "__init__", init)
    patches.set_attribute(pickler, "dump", dump)
    patches.set_item(pickler._extra_reducers, UntypedStorage, reducers.storage)
    patches.set_item(pickler._extra_reducers, _private.FakeTensor, reducers.fake)
    for cls in (torch.Tensor, Parameter):
        patches.set_item(pickler._extra_reducers, cls, reducers.tensor)
