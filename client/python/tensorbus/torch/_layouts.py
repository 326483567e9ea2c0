"""Sparse and nested tensors, as a tag and fields whose tensors are all strided."""

import contextlib
import weakref
from typing import Any

import torch
from torch.nn import Parameter

from tensorbus._errors import InvalidArgument
from tensorbus.torch import _fake, _private

_NESTED = "torch.nested"
_JAGGED = "torch.jagged"
_COO = "torch.sparse_coo"
_COMPRESSED = {
    str(layout): layout for layout in (torch.sparse_csr, torch.sparse_bsr, torch.sparse_csc, torch.sparse_bsc)
}
_NESTED_GEOMETRY = "sizes", "strides", "offsets"

# torch compares ragged sizes by the object that has the offsets or lengths. So each view has one that serves.
_ragged: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


@_fake.outside_the_mode
def with_autograd(tensor: torch.Tensor, requires_grad: bool, parameter: bool) -> torch.Tensor:
    if parameter:
        return Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def place_of(view: torch.Tensor) -> object:
    return id(view.untyped_storage()), view.dtype, view.storage_offset(), view.shape, view.stride()


def _first_seen(view: torch.Tensor) -> torch.Tensor:
    place = place_of(view)
    first = _private.revived(_ragged.setdefault(place, view))
    # It may have been changed in place since.
    if place_of(first) != place:
        first = _ragged[place] = view
    return first


def _with_known_raggedness(parts: dict[str, Any]) -> dict[str, Any]:
    return parts | {key: _first_seen(parts[key]) for key in ("offsets", "lengths") if parts[key] is not None}


def _parts(tag: str, tensor: torch.Tensor) -> dict[str, Any]:
    if tag == _NESTED:
        return {"values": tensor.values(), **_private.nested_geometry(tensor)}
    if tag == _JAGGED:
        return _with_known_raggedness(_private.jagged_parts(tensor))
    shape = tuple(tensor.shape)
    if tag == _COO:
        indices, values = _private.sparse_parts(tensor)
        return {"shape": shape, "indices": indices, "values": values, "coalesced": tensor.is_coalesced()}
    if tag not in _COMPRESSED:
        raise TypeError(f"the bus does not take the layout {tag}")
    compressed, plain, values = _private.sparse_parts(tensor)
    return {"shape": shape, "compressed_indices": compressed, "plain_indices": plain, "values": values}


@_fake.outside_the_mode
def take_apart(tensor: torch.Tensor) -> tuple[str, dict[str, Any]]:
    """The fields alias the tensor."""
    tag = _NESTED if tensor.layout is torch.strided else str(tensor.layout)
    autograd = {"requires_grad": tensor.requires_grad, "parameter": isinstance(tensor, Parameter)}
    return tag, _parts(tag, tensor.detach()) | autograd


def on_device(fields: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The fields that lie where the tensor does. A strided nested tensor keeps its geometry on the host."""
    on_host = _NESTED_GEOMETRY if "sizes" in fields else ()
    return {
        key: part for key, part in fields.items() if isinstance(part, torch.Tensor) and key not in on_host
    }


def _whole(tag: str, parts: dict[str, Any]) -> torch.Tensor:
    values = parts["values"]
    if tag == _JAGGED:
        return _private.jagged_view(_with_known_raggedness(parts)).detach()
    if tag == _NESTED:
        if parts["offsets"].numel() == 0:
            return torch.nested.nested_tensor([], dtype=values.dtype, device=values.device)
        return _private.nested_view(values, parts["sizes"], parts["strides"], parts["offsets"]).detach()
    # A check would read every index, and would refuse tensors that torch lets the sender use.
    options: dict[str, Any] = {"size": parts["shape"], "device": values.device, "check_invariants": False}
    if tag == _COO:
        return torch.sparse_coo_tensor(parts["indices"], values, is_coalesced=parts["coalesced"], **options)
    if tag not in _COMPRESSED:
        raise InvalidArgument(f"{tag!r} is no kind of tensor that this release knows")
    indices = parts["compressed_indices"], parts["plain_indices"]
    return torch.sparse_compressed_tensor(*indices, values, layout=_COMPRESSED[tag], **options)


@_fake.outside_the_mode
def assemble(tag: str, fields: dict[str, Any]) -> torch.Tensor:
    with getattr(fields["values"], "fake_mode", None) or contextlib.nullcontext():
        whole = _whole(tag, fields)
    return with_autograd(whole, fields.get("requires_grad", False), fields.get("parameter", False))
