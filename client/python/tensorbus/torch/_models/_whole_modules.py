"""Modules that came whole from `shared_module`, and not from a skeleton.

Such a module may have tensors in closures and other places where `attach` cannot replace them. So `attach`
changes its tensors in place, and those others too.
"""

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from tensorbus._errors import InvalidArgument
from tensorbus.torch._models import _weights, _wrappers

_other_tensors = WeakIdKeyDictionary()


def note(module: Module, other_tensors: list[torch.Tensor]) -> None:
    _other_tensors[_wrappers.unwrapped(module)] = other_tensors


def is_whole(module: Module) -> bool:
    return _wrappers.unwrapped(module) in _other_tensors


def other_changes(module: Module, name: str, value: object) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each of its other tensors, and what that is to become. They are matched by their order."""
    own = _other_tensors.get(_wrappers.unwrapped(module), [])
    # With no structure there are no new ones. Copies let go of the old version's memory.
    new = _weights.main_note(value).get(_weights.OTHER_TENSORS) if own else []
    if new is None:
        new = [tensor.detach().clone() for tensor in own]
    if [tensor.shape for tensor in own] != [getattr(tensor, "shape", None) for tensor in new]:
        raise InvalidArgument(
            f"{name!r} does not fit the module, which is unchanged: their hooks or other objects keep "
            "different tensors. Call shared_module again."
        )
    return list(zip(own, new, strict=True))
