"""torch tensors as the leaves of values."""

import functools
from typing import Any

import torch
from torch.nn import Parameter

from tensorbus import _native
from tensorbus._codec._decode import TORCH_STORAGE
from tensorbus._errors import InvalidArgument, Unavailable
from tensorbus._native import Composite, PrivateView, Storage, Tensor
from tensorbus.torch import _fake, _layouts, _private, _storages
from tensorbus.torch._private import FakeTensor

_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in _native.DTYPES if hasattr(torch, name)
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# For the dtypes that every release of torch takes through DLPack.
_NEW_META = {
    name: functools.partial(torch.empty_strided, dtype=_DTYPES[name], device=torch.device("meta"))
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    )
}
CLASSES = (torch.Tensor, Parameter, FakeTensor, _private.JaggedTensor)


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
    is_fake = type(tensor) is FakeTensor
    if is_fake:
        _fake.check_is_concrete(tensor)
    is_parameter = isinstance(tensor, Parameter) if is_fake else type(tensor) is Parameter
    flags = _flags(tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, is_parameter)
    storage = tensor.untyped_storage()
    offset = int(tensor.storage_offset())
    if is_fake or tensor.is_meta:
        view = _native.meta_leaf(
            storage, storage.nbytes(), bus, dtype, tensor.shape, tensor.stride(), offset, flags
        )
        return _native.standing_for(view, _fake.device_of(tensor)) if is_fake else view
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Unavailable(f"it is on {tensor.device}, and the bus has cpu, cuda and meta storages")
    owner = _storages.keep_bytes(storage)
    base, nbytes = storage.data_ptr(), storage.nbytes()
    if not nbytes and (empty := _storages.attached_to(storage)):
        return _native.tensor_of(empty, dtype, tensor.shape, tensor.stride(), offset, flags)
    first = base + offset * tensor.element_size()
    device = _native.CPU if tensor.is_cpu else _native.Device.cuda(tensor.get_device())
    return _native.leaf_at(owner, base, nbytes, first, dtype, tensor.shape, tensor.stride(), flags, device)


def check_class(tensor: torch.Tensor) -> None:
    if type(tensor) not in CLASSES:
        raise TypeError(f"{type(tensor).__qualname__} is a subclass of Tensor, which the bus does not take")


def storage_node(storage: Any, _bus: _native.Bus) -> Composite:
    untyped = _private.untyped_storage(storage)
    whole = _storages.view_of(untyped, torch.uint8, 0, (untyped.nbytes(),), (1,))
    if untyped is not storage and storage.dtype not in _NAMES:
        raise TypeError(f"the bus does not take the dtype {storage.dtype}")
    return Composite(
        TORCH_STORAGE, {"bytes": whole, "dtype": None if untyped is storage else _NAMES[storage.dtype]}
    )


def to_node(tensor: torch.Tensor, bus: _native.Bus) -> Tensor | PrivateView | Composite:
    check_class(tensor)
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
    return _storages.view_of(_storages.to_torch(leaf), dtype, leaf.offset, leaf.shape, strides)


def from_leaf(leaf: Tensor) -> torch.Tensor:
    new_meta, tensor = _NEW_META.get(leaf.dtype), None
    if new_meta and not _private.count_dispatch_modes():
        tensor = _native.first_torch_view(leaf, _private.from_capsule, new_meta)
    if tensor is None:
        tensor = _view_of_storage(leaf)
    flags = _native.flags_of(leaf)
    if flags is not None:
        _private.set_lazy_bits(tensor, flags.conjugate, flags.negative)
    if _native.stands_for_a_device(leaf):
        tensor = _fake.over(tensor, leaf.device, _fake.current_mode())
    return tensor if flags is None else _layouts.with_autograd(tensor, flags.requires_grad, flags.parameter)


def _assemble_storage(whole: torch.Tensor, dtype: str | None) -> Any:
    storage = whole.untyped_storage()
    if not whole.is_meta and whole.numel() != storage.nbytes():
        # Its sender had it from `torch.from_numpy`, over a part of a storage of the bus.
        storage = _private.from_capsule(whole.__dlpack__()).untyped_storage()
    return storage if dtype is None else _private.typed_storage(storage, _DTYPES[dtype])


def assemble(tag: str, fields: dict[str, Any]) -> Any:
    # C++ marks its tensors with no framework.
    converted = {name: from_leaf(field) for name, field in fields.items() if isinstance(field, Tensor)}
    fields = fields | converted
    if tag == TORCH_STORAGE:
        return _assemble_storage(fields["bytes"], fields.get("dtype"))
    return _layouts.assemble(tag, fields)


def from_name(tag: str, name: str) -> torch.dtype | torch.device:
    if tag == "torch.device":
        return torch.device(name)
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InvalidArgument(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def to_fields(tensor: torch.Tensor) -> dict[str, Any]:
    """A copy of the elements, for a record."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and _layouts.is_strided(tensor)
    if not is_plain or not has_bus_dtype(tensor) or tensor.requires_grad:
        raise TypeError("a record's tensor must be a plain, dense one on the cpu that does not require grad")
    fields = {"dtype": _NAMES[tensor.dtype], "shape": tuple(tensor.shape), "bytes": bytearray(tensor.nbytes)}
    from_fields(fields).copy_(tensor)
    return fields


def from_fields(fields: dict[str, Any]) -> torch.Tensor:
    """Over the fields' own bytes."""
    dtype, data = _DTYPES[fields["dtype"]], fields["bytes"]
    elements = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return elements.view(fields["shape"])


def storage_of(value: Any) -> Storage | None:
    """For a sparse or nested tensor, that of its values."""
    if not isinstance(value, torch.Tensor):
        return _storages.find(_private.untyped_storage(value))
    if not _layouts.is_strided(value):
        value = _layouts.take_apart(value)[1]["values"]
    return _storages.find(value.untyped_storage())
