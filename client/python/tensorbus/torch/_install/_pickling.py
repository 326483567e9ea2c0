"""The reducers of torch's tensors and storages.

What is on a bus always goes by the bus. What is private moves there after `install`, and else goes torch's
way.
"""

import torch
import torch.multiprocessing  # It registers torch's own reducers, which must be there to fall back on.
from torch import UntypedStorage
from torch.nn import Parameter
from torch.utils.hooks import warn_if_has_hooks

from tensorbus import _link, _native, _pickling
from tensorbus._link import Link
from tensorbus._native import Tensor
from tensorbus._pickling import Reducer, Reduction
from tensorbus.torch import _layouts, _private, _share, _storages, _values


def _link_for(value: torch.Tensor | UntypedStorage) -> Link | None:
    return _link.installed or _link.link_for(_values.storage_of(value))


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


def _reduce_tensor(stock: Reducer, tensor: torch.Tensor) -> Reduction:
    is_refused = tensor.requires_grad and not tensor.is_leaf
    is_foreign = (
        tensor.is_quantized or tensor.is_mkldnn or not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta)
    )
    link = None if is_refused or is_foreign else _link_for(tensor)
    if link is None:
        return stock(tensor)
    warn_if_has_hooks(tensor)
    if not _layouts.is_strided(tensor):
        return _layouts.assemble, _layouts.take_apart(tensor)
    if tensor.is_meta and _values.has_bus_dtype(tensor):
        return _pickling.add(link, link.call(lambda bus: _values.to_leaf(tensor, bus)))
    storage = tensor.untyped_storage()
    shared = _share.bring_to_bus(storage, link)
    _storages.drop_unreachable_bytes(tensor)
    if shared is None and tensor.is_cuda:
        return stock(tensor)
    is_whole = shared is not None and shared.nbytes == storage.nbytes()
    # Views of a readonly storage have the same private pages only if they arrive in one value.
    if (
        is_whole
        and _values.has_bus_dtype(tensor)
        and (_pickling.gathers() or _storages.shares_writes(storage))
    ):
        return _pickling.add(link, _values.to_leaf(tensor, link.bus()))
    layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, type(tensor) is Parameter
    return _rebuild_tensor, (storage, tensor.dtype, layout, flags)


def _reduce_fake(stock: Reducer, tensor: torch.Tensor) -> Reduction:
    link = _link_for(tensor)
    if link is None:
        return stock(tensor)
    return _pickling.add(link, link.call(lambda bus: _values.to_node(tensor, bus)))


def _reduce_storage(stock: Reducer, storage: UntypedStorage) -> Reduction:
    link = _link_for(storage)
    view: Tensor | None = None
    if link and storage.device.type == "meta":
        view = _native.all_bytes(link.call(lambda bus: _storages.identify_meta(storage, bus)))
    elif link and _share.bring_to_bus(storage, link) is not None:
        view = _storages.as_bytes(storage)
    if link is None or view is None:
        return stock(storage)
    return _storage_in, _pickling.add(link, view)[1]


def take_over_reducers() -> None:
    _pickling.take_over(UntypedStorage, _reduce_storage)
    _pickling.take_over(_private.FakeTensor, _reduce_fake)
    _pickling.take_over(torch.Tensor, _reduce_tensor)
    _pickling.take_over(Parameter, _reduce_tensor)
