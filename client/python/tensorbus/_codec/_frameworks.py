"""Tells the tensors of NumPy, torch and other libraries apart, without importing those that are optional."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbus import _native
from tensorbus._codec import _numpy
from tensorbus._codec._torch_adapter import torch_adapter
from tensorbus._native import PrivateView, Storage, Tensor

if TYPE_CHECKING:
    import torch

# The tags of what torch knows by a name alone.
TORCH_NAMES = "torch.dtype", "torch.device"


def is_torch(cls: type, base: str = "Tensor") -> bool:
    """No class is one of torch's until torch has been imported."""
    return issubclass(cls, getattr(sys.modules.get("torch"), base, ()))


def is_torch_storage(cls: type) -> bool:
    return is_torch(cls, "UntypedStorage") or is_torch(cls, "TypedStorage")


def is_torch_name(cls: type) -> bool:
    return is_torch(cls, "dtype") or is_torch(cls, "device")


def take_name_apart(value: object) -> tuple[str, dict[str, str]]:
    return f"torch.{type(value).__name__}", {"name": str(value).removeprefix("torch.")}


def started_torch_cuda() -> Any:
    """`torch.cuda` if torch has started CUDA in this process, and else None. Asking starts nothing."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def to_torch(tensor: Tensor) -> "torch.Tensor":
    return torch_adapter().from_leaf(tensor)


def to_jax(tensor: Tensor) -> Any:
    """For JAX to call. It narrows an array's dtype only after it has applied the one that was asked for."""
    return (
        _numpy.to_array(tensor) if tensor.device == "cpu" else sys.modules["jax"].dlpack.from_dlpack(tensor)
    )


def leaf_from_dlpack(producer: Any) -> Tensor | PrivateView:
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 0))
        except TypeError:
            # The standard's way to ask a producer that is older than its version 1.
            capsule = producer.__dlpack__()
    except Exception as error:
        raise TypeError(f"it refuses to be exported through DLPack: {error}") from error
    return _native.leaf_from_capsule(capsule)


def _storage_of(value: object) -> Storage | None:
    if isinstance(value, Storage):
        return value
    if isinstance(value, Tensor):
        return value.storage
    if isinstance(value, np.ndarray):
        return _numpy.storage_of(value)
    if is_torch(type(value)) or is_torch_storage(type(value)):
        return torch_adapter().storage_of(value)
    if hasattr(value, "__dlpack__"):
        leaf = leaf_from_dlpack(value)
        return leaf.storage if isinstance(leaf, Tensor) else None
    raise TypeError(f"a {type(value).__name__} is not a tensor or a storage")


def storage_id(tensor: object) -> str | None:
    """The id of the storage under a tensor of any framework, or None if its memory is private.

    The id is the same in every process, and is never used again.
    """
    storage = _storage_of(tensor)
    return None if storage is None else storage.id


def is_valid(tensor: object) -> bool:
    """False if a tensor or storage borrows GPU memory from a process that has gone, and so must not be used.

    It is also False for a cuda tensor on the bus that a forked child inherited.
    """
    storage = _storage_of(tensor)
    return storage is None or _native.is_valid(storage)
