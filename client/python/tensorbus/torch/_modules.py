"""One copy of a module's weights for every process."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from tensorbus import _arguments, _native
from tensorbus._arguments import seconds, text
from tensorbus._bus import Bus
from tensorbus._decode import decode
from tensorbus._encode import encode
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _link, _weights
from tensorbus.torch._slots import check_nothing_hides_on_meta

AnyModule = TypeVar("AnyModule", bound=Module)


class _WithoutRandomFills(TorchFunctionMode):
    """On meta they do nothing, but the first has torch import sympy, which takes 35 MB."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


def _checked(module: AnyModule, what: str) -> AnyModule:
    if not isinstance(module, Module):
        raise TypeError(f"{what} must be a torch.nn.Module, not {type(module).__name__}")
    return module


def _snapshot(bus: _native.Bus, module: Module) -> _native.Value:
    """It has what this process has written over weights that it had attached."""
    return encode(bus, _weights.take(module), copy=True)


def put_module(name: str, module: Module, *, tag: str | None = None, bus: Bus | None = None) -> int:
    """Puts a readonly snapshot of all the module's tensors, and its modes, under `name`. Returns the version.

    The module is left as it is. To replace the weights of `shared_module`, give its `tag`: otherwise the next
    process to start takes them for another model's, and builds its own again.
    """
    handle = _link.chosen_bus(bus)
    snapshot = _snapshot(handle, _checked(module, "module"))
    return handle.put(text(name, "name"), snapshot, True, None, _arguments.tag(tag))


def attach(
    module: Module, name: str, *, newer_than: int = 0, timeout: float | None = 0, bus: Bus | None = None
) -> int:
    """Replaces the module's tensors with those of one version of the name, with no copy. Returns the version.

    The name is from `put_module` or `tensorbus load`, or is a state dict. The module may be on meta, and
    takes the name's dtypes and devices. No other thread may use it meanwhile.

    It waits, and raises NotFound or Timeout, as `Bus.get_versioned` does. A mismatch raises InvalidArgument
    with the keys, and changes nothing.
    """
    _checked(module, "module")
    wanted = text(name, "name"), _arguments.count(newer_than, "newer_than", 0), seconds(timeout)
    version, value, _, _ = _link.chosen_bus(bus).get(*wanted)
    _weights.give(module, name, decode(value, _native.Framework.TORCH))
    return version


def shared_module(
    name: str,
    build: Callable[[], AnyModule],
    *,
    skeleton: Callable[[], AnyModule],
    tag: str | None = None,
    timeout: float | None = None,
    bus: Bus | None = None,
) -> AnyModule:
    """A module whose weights all processes share, readonly, under `name`.

    The first process to ask runs `build()` and puts the result. Any other runs `skeleton()` on the meta
    device and attaches. If the builder fails or dies, a waiter takes over, and `timeout` bounds the wait.
    Weights that were made under another `tag` are built anew.
    """
    for what, function in ("build", build), ("skeleton", skeleton):
        if isinstance(function, Module) or not callable(function):
            raise TypeError(f"{what} must be a function that returns a module, not {type(function).__name__}")
    handle = _link.chosen_bus(bus)
    built: list[AnyModule] = []

    def make() -> _native.Value:
        built.append(_checked(build(), "the result of build()"))
        return _snapshot(handle, built[-1])

    stored = handle.get_or_create(text(name, "name"), make, _arguments.tag(tag), True, seconds(timeout))
    value = decode(stored, _native.Framework.TORCH)
    if not _weights.has_modes(value):
        raise InvalidArgument(
            f"the value named {name!r} is not from put_module, so it has no train or eval mode. "
            "Use attach() for it, or give a new tag to build anew."
        )
    if built:
        module = built.pop()
    else:
        with torch.device("meta"), _WithoutRandomFills():
            module = _checked(skeleton(), "the result of skeleton()")
    _weights.give(module, name, value)
    # A closure may still have a tensor that was replaced.
    check_nothing_hides_on_meta(module)
    return module
