"""Fake tensors: meta tensors that stand for a device. torch's FakeTensorMode runs their operators."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tensorbus import _arguments, _native
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _plans, _private
from tensorbus.torch._private import FakeTensor

Result = TypeVar("Result")

_LARGEST_INDEX = 127
# Threads that race may each add one. The first is the default.
_modes: list[Any] = []


def current_mode() -> Any:
    """This thread's, or else the default one."""
    if active := _private.active_fake_mode():
        return active
    if not _modes:
        _modes.append(_private.SharedFakeMode(_plans.note_results))
    return _modes[0]


def outside_the_mode(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that runs operators on real or plain meta tensors, whose results a mode would fake."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Result:
        if not _private.count_dispatch_modes():
            return function(*arguments)
        with _private.without_fake_mode():
            return function(*arguments)

    return run


def check_is_concrete(tensor: torch.Tensor) -> None:
    if _private.is_symbolic(tensor):
        raise InvalidArgument(
            f"it has the symbolic sizes {tuple(tensor.shape)}, which mean nothing in another process. Make "
            "it with static shapes."
        )


def device_of(fake: Any) -> _native.Device:
    # Not `device`, which says "meta" while any thread runs an operator in the tensor's mode.
    return _arguments.named_device(str(fake.fake_device))


@outside_the_mode
def over(meta: torch.Tensor, device: str, mode: Any) -> torch.Tensor:
    if int(device.partition(":")[2] or 0) > _LARGEST_INDEX:
        raise InvalidArgument(f"it stands for {device}, and torch has no index above {_LARGEST_INDEX}")
    return FakeTensor(mode, meta, torch.device(device))
