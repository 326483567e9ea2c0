"""Every use of a private name of torch. When a release of torch breaks tensorbus, look here."""

import sys
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.nested._internal.nested_tensor import NestedTensor, nested_view_from_values_offsets_lengths
from torch.utils.data._utils import collate, worker

JaggedTensor = NestedTensor

# What the stock collate allocates a batch with, in a worker.
NEW_SHARED = torch.UntypedStorage, "_new_shared"
WORKER_LOOP = worker, "_worker_loop"

from_capsule: Any = torch._C._from_dlpack


def can_move_storages() -> bool:
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_bytes(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Existing views follow their storage."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def is_shared_by_torch(storage: torch.UntypedStorage) -> bool:
    base: Any = torch._C.StorageBase
    return bool(base.is_shared(storage))


def set_lazy_bits(tensor: torch.Tensor, conjugate: bool, negative: bool) -> None:
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)


def serves_the_stock_collate() -> bool:
    """For a replacement of `NEW_SHARED` to call. That collate writes every byte, and others may not."""
    # The frames between are the replacement's, and TypedStorage's.
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_globals is vars(collate)


def results_queue(worker_loop_arguments: tuple[Any, ...]) -> Any:
    return worker_loop_arguments[3]


def failed_batch(result: tuple[object, object]) -> tuple[object, object]:
    """What a worker sends in place of `result`, to raise the exception being handled in the loader."""
    return result[0], ExceptionWrapper(where="while a DataLoader worker sent a batch")


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values, coalesced or not."""
    return tensor._indices(), tensor._values()


def nested_geometry(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "sizes": tensor._nested_tensor_size(),
        "strides": tensor._nested_tensor_strides(),
        "offsets": tensor._nested_tensor_storage_offsets(),
    }


def nested_view(
    values: torch.Tensor, sizes: torch.Tensor, strides: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return torch._nested_view_from_buffer(values, sizes, strides, offsets)


def jagged_parts(tensor: Any) -> dict[str, Any]:
    """The offsets and lengths are the tensor's own objects, since torch compares ragged sizes by them."""
    return {
        "values": tensor._values.detach(),
        "offsets": tensor._offsets,
        "lengths": tensor._lengths,
        "ragged_dim": tensor._ragged_idx,
        "min_length": tensor._maybe_min_seqlen,
        "max_length": tensor._maybe_max_seqlen,
    }


def jagged_view(parts: dict[str, Any]) -> torch.Tensor:
    view: torch.Tensor = nested_view_from_values_offsets_lengths(
        parts["values"],
        parts["offsets"],
        parts["lengths"],
        ragged_idx=parts["ragged_dim"],
        min_seqlen=parts["min_length"],
        max_seqlen=parts["max_length"],
    )
    return view
