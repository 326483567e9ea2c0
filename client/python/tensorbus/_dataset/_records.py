"""Records hold all their own bytes. The native code has the built-in types, and asks here about the rest."""

import functools
from typing import Any

import numpy as np

from tensorbus import _native
from tensorbus._codec import _classes, _composites, _numpy
from tensorbus._codec._kinds import TORCH_NAMES, Leaf, kind_of
from tensorbus._codec._paths import locate_fault
from tensorbus._codec._torch_adapter import torch_adapter

_ARRAY = "numpy.array"
_TENSOR = "torch.tensor"


def take_apart(node: Any) -> tuple[str | None, object]:
    kind = kind_of(node.__class__)
    if callable(kind):
        return kind(node)
    if kind is Leaf.ARRAY:
        _numpy.check_class(node)
        dtype = _numpy.name_of_dtype_like(node.dtype)
        return _ARRAY, {"dtype": dtype, "shape": node.shape, "bytes": bytearray(node.tobytes())}
    if kind is Leaf.TORCH_TENSOR:
        return _TENSOR, torch_adapter().to_fields(node)
    raise TypeError(f"a record cannot have the type {type(node).__qualname__}")


def assemble(lookup: _classes.Lookup, tag: str, fields: dict[Any, Any]) -> object:
    if tag == _ARRAY:
        return np.ndarray(fields["shape"], _numpy.dtype_named(fields["dtype"]), fields["bytes"])
    if tag == _numpy.SCALAR:
        return _numpy.to_scalar(fields)
    if tag == _TENSOR:
        return torch_adapter().from_fields(fields)
    if tag in TORCH_NAMES:
        return torch_adapter().from_name(tag, fields["name"])
    return _composites.assemble(tag, fields, lookup)


def read(record: bytes) -> Any:
    return _native.read_record(record, functools.partial(assemble, _classes.registered.get))


def write(record: object, index: int) -> bytes:
    try:
        return _native.write_record(record, take_apart, [])
    except Exception as error:
        walk = functools.partial(_native.write_record, record, take_apart)
        raise locate_fault("store", walk, f"records[{index}]") or error  # noqa: B904
