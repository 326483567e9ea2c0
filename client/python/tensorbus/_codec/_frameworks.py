"""Calls that take or give a tensor of any library, and import none that is optional."""

import sys
from typing import TYPE_CHECKING, Any

from tensorbus import _native
from tensorbus._codec import _numpy
from tensorbus._codec._kinds import TORCHS, Leaf, leaf_kind
from tensorbus._codec._torch_adapter import torch_adapter
from tensorbus._native import PrivateView, Storage, Tensor

if TYPE_CHECKING:
    import torch


def started_torch_cuda() -> Any:
    """`torch.cuda` if torch has started CUDA in this process, and else None. Asking starts nothing."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def wait_for_torch(gpu: int) -> bool:
    """For its current stream there. False if it has not started CUDA. Unlike torch's own wait, it sleeps."""
    if cuda := started_torch_cuda():
        _native.wait_for_stream(gpu, cuda.current_stream(gpu).cuda_stream)
    return cuda is not None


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


def _storage_of(value: Any) -> Storage | None:
    kind = leaf_kind(type(value))
    if kind is None:
        raise TypeError(f"a {type(value).__name__} is not a tensor or a storage")
    if kind is Leaf.ARRAY:
        return _numpy.storage_of(value)
    if kind in TORCHS:
        return torch_adapter().storage_of(value)
    leaf = leaf_from_dlpack(value) if kind is Leaf.DLPACK else value
    return leaf.storage if isinstance(leaf, Tensor) else leaf if isinstance(leaf, Storage) else None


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
