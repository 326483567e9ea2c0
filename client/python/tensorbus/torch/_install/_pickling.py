"""The reducers of torch's tensors and storages.

What is on a bus always goes by the bus. What is private moves there after `install`, and else goes torch's
way.
"""

import torch
import torch.multiprocessing  # It registers torch's own reducers, which must be there to fall back on.
from torch import UntypedStorage
from torch.nn import Parameter
from torch.utils.hooks import warn_if_has_hooks

from tensorbus import _link, _native, _report
from tensorbus._install import _pickler
from tensorbus._install._messages import Reduction
from tensorbus._install._pickler import Reducer
from tensorbus._link import Link
from tensorbus._native import Tensor
from tensorbus.torch import _layouts, _private, _share, _storages, _values


def _link_for(value: torch.Tensor | UntypedStorage) -> Link | None:
    return _link.for_torch() or _link.link_for(_values.storage_of(value))


def _note_fallback(storage: UntypedStorage) -> None:
    if not _link.for_torch() or storage.nbytes() == 0:
        return
    if storage.is_cuda:
        reason = "a tensor's GPU memory could not be borrowed"
    elif _private.is_shared_by_torch(storage):
        reason = "a tensor was in torch's shared memory already, as a batch past the quota is"
    else:
        reason = _link.NO_ROOM
    _report.fell_back[reason] += 1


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
        if is_foreign and _link.for_torch():
            _report.fell_back["a tensor was quantized, or on a device that the bus does not have"] += 1
        return stock(tensor)
    warn_if_has_hooks(tensor)
    if not _layouts.is_strided(tensor):
        return _layouts.assemble, _layouts.take_apart(tensor)
    if tensor.is_meta and _values.has_bus_dtype(tensor):
        return _pickler.add(link, link.call(lambda bus: _values.to_leaf(tensor, bus)))
    storage = tensor.untyped_storage()
    shared = _share.bring_to_bus(storage, link)
    _storages.drop_unreachable_bytes(tensor)
    if shared is None and tensor.is_cuda:
        _note_fallback(storage)
        return stock(tensor)
    is_whole = shared is not None and shared.nbytes == storage.nbytes()
    # Views of a readonly storage have the same private pages only if they arrive in one value.
    if (
        is_whole
        and _values.has_bus_dtype(tensor)
        and (_pickler.pickle_at_hand() or _storages.shares_writes(storage))
    ):
        return _pickler.add(link, _values.to_leaf(tensor, link.bus()))
    layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, type(tensor) is Parameter
    return _rebuild_tensor, (storage, tensor.dtype, layout, flags)


def _reduce_fake(stock: Reducer, tensor: torch.Tensor) -> Reduction:
    link = _link_for(tensor)
    if link is None:
        return stock(tensor)
    return _pickler.add(link, link.call(lambda bus: _values.to_node(tensor, bus)))


def _reduce_storage(stock: Reducer, storage: UntypedStorage) -> Reduction:
    link = _link_for(storage)
    view: Tensor | None = None
    if link and storage.device.type == "meta":
        view = _native.all_bytes(link.call(lambda bus: _storages.identify_meta(storage, bus)))
    elif link and _share.bring_to_bus(storage, link) is not None:
        view = _storages.as_bytes(storage)
    if link is None or view is None:
        _note_fallback(storage)
        return stock(storage)
    return _storage_in, _pickler.add(link, view)[1]


def take_over_reducers() -> None:
    _pickler.take_over(UntypedStorage, _reduce_storage)
    _pickler.take_over(_private.FakeTensor, _reduce_fake)
    _pickler.take_over(torch.Tensor, _reduce_tensor)
    _pickler.take_over(Parameter, _reduce_tensor)
