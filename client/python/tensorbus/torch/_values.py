"""torch tensors as the leaves of values."""

import functools
from typing import Any

import torch
from torch.nn import Parameter

from tensorbus import _native
from tensorbus._errors import InvalidArgument, Unavailable
from tensorbus._native import Composite, PrivateView, Storage, Tensor
from tensorbus.torch import _layouts, _private, _storages

_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in _native.DTYPES if hasattr(torch, name)
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# Every release of torch takes these through DLPack.
_DLPACK_DTYPES = frozenset(
    {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
)
_CLASSES = (torch.Tensor, Parameter, _private.JaggedTensor)


@functools.cache
def _flags(conjugate: bool, negative: bool, requires_grad: bool, parameter: bool) -> _native.Flags:
    return _native.Flags(conjugate, negative, requires_grad, parameter, _native.Framework.TORCH)


def has_bus_dtype(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _NAMES


def to_leaf(tensor: torch.Tensor, bus: _native.Bus) -> Tensor | PrivateView:
    """For a strided tensor."""
    dtype = _NAMES.get(tensor.dtype)
    if dtype is None:
        raise TypeError(f"the bus does not take the dtype {tensor.dtype}")
    flags = _flags(tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, type(tensor) is Parameter)
    storage = tensor.untyped_storage()
    offset = int(tensor.storage_offset())
    if tensor.is_cpu or tensor.is_cuda:
        owner = _storages.keep_bytes(storage)
        base, nbytes = storage.data_ptr(), storage.nbytes()
        twin = None if nbytes else _storages.twin_of(storage)
    elif tensor.is_meta:
        twin = _storages.identify_meta(storage, bus)
    else:
        raise Unavailable(f"it is on {tensor.device}, and the bus has cpu, cuda and meta storages")
    if twin is not None:
        return _native.tensor_of(twin, dtype, tensor.shape, tensor.stride(), offset, flags)
    first = base + offset * tensor.element_size()
    device = _native.CPU if tensor.is_cpu else _native.Device.cuda(tensor.get_device())
    return _native.leaf_at(owner, base, nbytes, first, dtype, tensor.shape, tensor.stride(), flags, device)


def to_node(tensor: torch.Tensor, bus: _native.Bus) -> Tensor | PrivateView | Composite:
    if type(tensor) not in _CLASSES:
        raise TypeError(f"{type(tensor).__qualname__} is a subclass of Tensor, which the bus does not take")
    if tensor.requires_grad and not tensor.is_leaf:
        raise InvalidArgument(
            "it requires grad and is no leaf, and autograd cannot cross processes. Send detach() of it."
        )
    if _layouts.is_strided(tensor):
        return to_leaf(tensor, bus)
    return Composite(*_layouts.take_apart(tensor))


def _view_of_storage(leaf: Tensor) -> torch.Tensor:
    dtype, strides = _DTYPES.get(leaf.dtype), leaf.strides
    if dtype is None:
        raise InvalidArgument(f"torch {torch.__version__} has no {leaf.dtype}")
    if strides and min(strides) < 0:
        raise InvalidArgument(f"its strides are {strides}, and torch has no negative strides")
    return _storages.view_of(_storages.to_torch(leaf.storage), dtype, leaf.offset, leaf.shape, strides)


def from_leaf(leaf: Tensor) -> torch.Tensor:
    tensor = _native.first_torch_view(leaf, _private.from_capsule) if leaf.dtype in _DLPACK_DTYPES else None
    if tensor is None:
        tensor = _view_of_storage(leaf)
    flags = _native.flags_of(leaf)
    if flags is None:
        return tensor
    _private.set_lazy_bits(tensor, flags.conjugate, flags.negative)
    return _layouts.with_autograd(tensor, flags.requires_grad, flags.parameter)


def assemble(tag: str, fields: dict[str, Any]) -> torch.Tensor:
    # C++ marks its tensors with no framework.
    converted = {name: from_leaf(field) for name, field in fields.items() if isinstance(field, Tensor)}
    return _layouts.assemble(tag, fields | converted)


def storage_of(value: torch.Tensor | torch.UntypedStorage) -> Storage | None:
    """For a sparse or nested tensor, that of its values."""
    if isinstance(value, torch.UntypedStorage):
        return _storages.find(value)
    if not _layouts.is_strided(value):
        value = _layouts.take_apart(value)[1]["values"]
    return _storages.find(value.untyped_storage())
