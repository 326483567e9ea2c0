"""Keeps torch from moving a storage off the bus, with or without `install`.

torch takes bus memory for private memory. To share it, it would copy it elsewhere and free it, which cuts the
tensor off from its other holders, and leaves its arrays over memory that the bus uses again.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from tensorbus import _link
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _layouts, _private, _share, _storages
from tensorbus.torch._install import _graphs, _pickling

Method = Callable[..., Any]


def _wrap(owner: type, name: str, wrapper: Method) -> None:
    """`wrapper(stock, self, ...)` takes the method's place for good."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(stock, *arguments, **keywords)

    setattr(owner, name, method)


def _share_storage(stock: Method, storage: UntypedStorage, *arguments: Any, **keywords: Any) -> Any:
    link = _link.for_torch() or _link.link_for(_storages.find(storage))
    if link and storage.is_cuda:
        link.call(lambda bus: _storages.unseal(storage, bus))
    elif link and _share.bring_to_bus(storage, link, writable=True) is not None:
        return storage
    return stock(storage, *arguments, **keywords)


def _share_tensor(stock: Method, tensor: torch.Tensor) -> Any:
    result = stock(tensor)
    if _layouts.is_strided(tensor):
        _storages.drop_unreachable_bytes(tensor)
    return result


def _is_shared(stock: Method, storage: UntypedStorage) -> bool:
    return stock(storage) or (storage.device.type == "cpu" and _storages.shares_writes(storage))


def _move_to_torchs_memory(stock: Method, storage: UntypedStorage, *arguments: Any, **keywords: Any) -> Any:
    if storage.nbytes() > 0 and _storages.shares_writes(storage):
        raise InvalidArgument(
            "torch's own sharing would move this tensor off the bus. Pickle it with multiprocessing's "
            "ForkingPickler, or send a clone() of it."
        )
    if _link.for_torch() or _storages.find(storage):
        _storages.leave_bytes_to_arrays(storage)
    return stock(storage, *arguments, **keywords)


def _export(stock: Method, tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    capsule = stock(tensor, *arguments, **keywords)
    _storages.note_export(tensor.untyped_storage())
    return capsule


def _replace_new_shared() -> None:
    """After `install`, a loader's collate writes straight into bus memory."""
    stock = getattr(*_private.NEW_SHARED)

    def new_shared(size: int, *, device: Any = "cpu") -> UntypedStorage:
        storage, link = None, _link.for_torch()
        if link and size > 0 and torch.device(device).type == "cpu":
            zeroed = not _private.serves_the_stock_collate()
            storage = link.allocating(size, lambda bus: _storages.allocate(size, bus, zeroed=zeroed))
        return stock(size, device=device) if storage is None else storage

    setattr(*_private.NEW_SHARED, staticmethod(new_shared))


def guard() -> None:
    _pickling.take_over_reducers()
    _wrap(UntypedStorage, "share_memory_", _share_storage)
    _wrap(UntypedStorage, "is_shared", _is_shared)
    for name in _private.MOVES_TO_TORCHS_MEMORY:
        _wrap(UntypedStorage, name, _move_to_torchs_memory)
    _wrap(torch.Tensor, "share_memory_", _share_tensor)
    _wrap(torch.Tensor, "__dlpack__", _export)
    _replace_new_shared()
    for graph in _graphs.classes():
        _wrap(graph, "capture_begin", _graphs.begin)
        for name in vars(graph).keys() & _graphs.ENDINGS:
            _wrap(graph, name, _graphs.end)
