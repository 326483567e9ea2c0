"""Turns a native value into what a receiver gets."""

from collections.abc import Callable
from typing import Any

from tensorbus import _native
from tensorbus._codec import _classes, _composites, _frameworks, _numpy
from tensorbus._codec._classes import Lookup
from tensorbus._codec._kinds import TORCH_NAMES
from tensorbus._codec._paths import locate_fault
from tensorbus._codec._torch_adapter import torch_adapter
from tensorbus._errors import Error, InvalidArgument
from tensorbus._native import Framework, Storage, Tensor

_TORCH_TAGS = "torch."
TORCH_STORAGE = "torch.storage"


def _assembler(framework: Framework | None, lookup: Lookup) -> Callable[[str, dict[Any, Any]], object]:
    torch_composites: dict[object, object] = {}

    def assemble(tag: str, fields: dict[Any, Any]) -> object:
        if framework is not Framework.NONE and tag == _numpy.SCALAR:
            return _numpy.to_scalar(fields)
        if tag in TORCH_NAMES:
            return torch_adapter().from_name(tag, fields["name"])
        if tag == TORCH_STORAGE and framework is Framework.NONE and isinstance(fields.get("bytes"), Tensor):
            whole = fields["bytes"]
            return whole.storage if whole.nbytes == whole.storage.nbytes or whole.device == "meta" else whole
        if tag == TORCH_STORAGE and framework is Framework.NUMPY:
            return fields["bytes"]
        if framework is Framework.NONE or not tag.startswith(_TORCH_TAGS):
            return _composites.assemble(tag, fields, lookup)
        if framework is Framework.NUMPY:
            raise InvalidArgument(f"NumPy has nothing like a {tag} tensor")
        # A tensor that was sent twice has the same objects as its parts, and agrees in all else.
        key = (
            tag,
            *((k, id(part) if hasattr(part, "__dlpack__") else repr(part)) for k, part in fields.items()),
        )
        if key not in torch_composites:
            torch_composites[key] = torch_adapter().assemble(tag, fields)
        return torch_composites[key]

    return assemble


def _decode(
    value: _native.Value,
    framework: Framework | None,
    assemble: Callable[[str, dict[Any, Any]], object],
    keys: list[object],
) -> Any:
    array_bases: dict[Storage, Tensor] = {}

    def to_array(leaf: Tensor) -> object:
        return _numpy.to_array(leaf, array_bases)

    return value.decode(framework, to_array, _frameworks.to_torch, assemble, keys)


def _salvage(value: _native.Value) -> Any:
    """It cannot fail, or else a value that is at fault would stay at the front of its queue for ever."""
    assemble = _assembler(Framework.NONE, lambda _: None)

    def assemble_if_possible(tag: str, fields: dict[Any, Any]) -> object:
        try:
            return assemble(tag, dict(fields))
        except Exception:
            return fields

    return _decode(value, Framework.NONE, assemble_if_possible, [])


def decode(
    value: _native.Value, framework: Framework | None, lookup: Lookup = _classes.registered.get
) -> Any:
    """Each tensor is of `framework`, or else of the one that it was sent from.

    If the value is at fault, the error has it.
    """
    try:
        return _decode(value, framework, _assembler(framework, lookup), [])
    except Exception:
        located = locate_fault(
            "receive", lambda keys: _decode(value, framework, _assembler(framework, lookup), keys)
        )
        if located is None:
            raise
    if not isinstance(located, Error):
        located = InvalidArgument(*located.args)
    located.value = _salvage(value)
    try:
        raise located
    finally:
        # This frame is in the traceback, and a cycle would keep the tensors until a collection.
        del located


def decode_quickly(value: _native.Value, framework: Framework | None) -> Any:
    """As `decode`, with a short cut for a plain array."""
    array = value.lone_array() if framework is None or framework is Framework.NUMPY else None
    return decode(value, framework) if array is None else array
