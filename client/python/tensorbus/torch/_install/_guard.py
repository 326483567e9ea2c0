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
from tensorbus.torch._install import _pickling

Method = Callable[..., Any]


def _wrap(owner: type, name: str, wrapper: Method) -> None:
    """`wrapper(stock, self, ...)` takes the method's place for good."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(stock, *arguments, **keywords)

    setattr(owner, name, method)


def _share_storage(stock: Method, storage: UntypedStorage, *arguments: Any, **keywords: Any) -> Any:
    link = _link.installed or _link.link_for(_storages.find(storage))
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
    if _link.installed or _storages.find(storage):
        _storages.leave_bytes_to_arrays(storage)
    return stock(storage, *arguments, **keywords)


def _export(stock: Method, tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    capsule = stock(tensor, *arguments, **keywords)
    _storages.note_export(tensor.untyped_storage())
    return capsule


def guard() -> None:
    _pickling.take_over_reducers()
    _wrap(UntypedStorage, "share_memory_", _share_storage)
    _wrap(UntypedStorage, "is_shared", _is_shared)
    for name in _private.MOVES_TO_TORCHS_MEMORY:
        _wrap(UntypedStorage, name, _move_to_torchs_memory)
    _wrap(torch.Tensor, "share_memory_", _share_tensor)
    _wrap(torch.Tensor, "__dlpack__", _export)
