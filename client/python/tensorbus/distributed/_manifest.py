"""A value without its storages' bytes, in a form that another host rebuilds over storages of its own."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from tensorbus import _arguments, _native
from tensorbus._codec._encode import encode
from tensorbus._native import Composite, Storage, Tensor

_TENSOR = "tensor"
_STORAGE = "storage"
_COMPOSITE = "composite:"


@dataclasses.dataclass
class _Tagged:
    tag: str
    fields: dict[Any, Any]


def describe(value: _native.Value) -> tuple[bytes, list[Storage]]:
    """The tree refers to the storages by their places in the list."""
    places: dict[Storage, int] = {}
    labels = itertools.count()

    def describe_tensor(tensor: Tensor) -> _Tagged:
        flags = _native.all_flags_of(tensor)
        fields = {
            "label": next(labels),
            "storage": places.setdefault(tensor.storage, len(places)),
            "layout": (tensor.dtype, tensor.shape, tensor.strides, tensor.offset),
            "flags": (flags.conjugate, flags.negative, flags.requires_grad, flags.parameter),
            "framework": flags.framework.name,
            "private_pages": flags.private_pages,
            "stands_for": tensor.device if _native.stands_for_a_device(tensor) else None,
        }
        return _Tagged(_TENSOR, fields)

    def describe_composite(tag: str, fields: dict[Any, Any]) -> _Tagged:
        return _Tagged(_COMPOSITE + tag, fields)

    def take_apart(node: _Tagged | Storage) -> tuple[str, object]:
        if isinstance(node, Storage):
            return _STORAGE, {"storage": places.setdefault(node, len(places))}
        return node.tag, node.fields

    # With a framework named, each tensor is passed once to that one's function, and still has its own flags.
    tree = value.decode(_native.Framework.TORCH, describe_tensor, describe_tensor, describe_composite, [])
    return _native.write_record(tree, take_apart, []), list(places)


def rebuild(bus: _native.Bus, tree: bytes, storages: Sequence[Storage]) -> _native.Value:
    tensors: dict[int, Tensor] = {}

    def assemble(tag: str, fields: dict[Any, Any]) -> object:
        if tag.startswith(_COMPOSITE):
            return Composite(tag.removeprefix(_COMPOSITE), fields)
        storage = storages[fields["storage"]]
        if tag == _STORAGE:
            return storage
        conjugate, negative, requires_grad, parameter = fields["flags"]
        dtype, shape, strides, offset = fields["layout"]
        framework = _native.Framework[fields["framework"]]
        flags = _native.Flags(
            conjugate, negative, requires_grad, parameter, framework, fields["private_pages"]
        )
        tensor = _native.tensor_of(storage, dtype, shape, strides, offset, flags)
        if fields["stands_for"] is not None:
            tensor = _native.standing_for(tensor, _arguments.named_device(fields["stands_for"]))
        return tensors.setdefault(fields["label"], tensor)

    return encode(
        bus, _native.read_record(tree, assemble), converters=lambda _: lambda composite, _: composite
    )
