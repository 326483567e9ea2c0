"""Turns a native value into what a receiver gets."""

from collections.abc import Mapping
from typing import Any

from tensorbus import _classes, _frameworks, _native, _numpy
from tensorbus._errors import Error, InvalidArgument
from tensorbus._native import Framework, Storage, Tensor
from tensorbus._paths import locate_fault

_TORCH_TAGS = "torch."
TORCH_STORAGE = "torch.storage"


def _decode(
    value: _native.Value, framework: Framework | None, classes: Mapping[str, type], keys: list[object]
) -> Any:
    array_bases: dict[Storage, Tensor] = {}
    torch_composites: dict[object, object] = {}

    def to_array(leaf: Tensor) -> object:
        return _numpy.to_array(leaf, array_bases)

    def assemble(tag: str, fields: dict[Any, Any]) -> object:
        if framework is not Framework.NONE and tag == _numpy.SCALAR:
            return _numpy.to_scalar(fields)
        if tag == TORCH_STORAGE and framework is Framework.NONE and isinstance(fields.get("bytes"), Tensor):
            whole = fields["bytes"]
            return whole.storage if whole.nbytes == whole.storage.nbytes or whole.device == "meta" else whole
        if tag == TORCH_STORAGE and framework is Framework.NUMPY:
            return fields["bytes"]
        if framework is Framework.NONE or not tag.startswith(_TORCH_TAGS):
            return _classes.assemble(tag, fields, classes.get(tag))
        if framework is Framework.NUMPY:
            raise InvalidArgument(f"NumPy has nothing like a {tag} tensor")
        # A tensor that was sent twice has the same objects as its parts.
        key = tuple(id(field) for field in fields.values() if hasattr(field, "__dlpack__"))
        if key not in torch_composites:
            torch_composites[key] = _frameworks.torch_support().assemble(tag, fields)
        return torch_composites[key]

    return value.decode(framework, to_array, _frameworks.to_torch, assemble, keys)


def decode(
    value: _native.Value, framework: Framework | None, classes: Mapping[str, type] = _classes.registered
) -> Any:
    """Each tensor is of `framework`, or else of the one that it was sent from.

    If the value is at fault, the error has it.
    """
    try:
        return _decode(value, framework, classes, [])
    except Exception:
        located = locate_fault("receive", lambda keys: _decode(value, framework, classes, keys))
        if located is None:
            raise
    if not isinstance(located, Error):
        located = InvalidArgument(*located.args)
    located.value = _decode(value, Framework.NONE, {}, [])
    try:
        raise located
    finally:
        # This frame is in the traceback, and a cycle would keep the tensors until a collection.
        del located
