"""Subclasses of Tensor, as quantized weights often are. The bus takes the plain tensors inside them."""

import re
from typing import Any

import torch

from tensorbus._codec._composites import is_scalar
from tensorbus.torch import _private, _values


def is_subclass(tensor: torch.Tensor) -> bool:
    return type(tensor) not in _values.CLASSES and not torch.nn.parameter.is_lazy(tensor)


def own_bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return _private.as_class(torch.Tensor, tensor)


def describe(tensor: Any) -> str:
    """Its class and settings. Two tensors that agree in these give the same meaning to the same bytes."""
    settings = {key: item for key, item in vars(tensor).items() if is_scalar(item) and key[0] != "_"}
    context = tensor.__tensor_flatten__()[1] if hasattr(tensor, "__tensor_flatten__") else ""
    return re.sub(" at 0x[0-9a-f]+", "", f"{type(tensor).__qualname__} {sorted(settings.items())} {context}")


def with_bytes(old: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """It shares its attributes with `old`, so a tensor that is later replaced there is replaced in both."""
    new = _private.as_class(type(old), plain)
    new.__dict__ = vars(old)
    return new
