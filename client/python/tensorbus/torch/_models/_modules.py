"""One copy of a module's weights for every process."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from tensorbus import _arguments, _link, _making, _native
from tensorbus._arguments import seconds, text
from tensorbus._bus import Bus
from tensorbus._codec import _trees
from tensorbus._codec._decode import decode
from tensorbus._codec._encode import encode
from tensorbus._errors import InvalidArgument, NotFound
from tensorbus.torch import _private
from tensorbus.torch._models import _likeness, _weights
from tensorbus.torch._models._slots import check_nothing_hides_on_meta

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
    """It copies unwritten weights too, which would otherwise keep all of their old version's memory."""
    return bus.seal(encode(bus, _weights.take(module), copy=True))


def put_module(name: str, module: Module, *, tag: str | None = None, bus: Bus | None = None) -> int:
    """Puts a readonly snapshot of the module's tensors, modes and plain attributes under `name`.

    It returns the version, and leaves the module as it is. The name keeps its tag unless one is given, so a
    worker that then calls `shared_module` gets these weights.
    """
    name, tag = text(name, "name"), _arguments.tag(tag)
    handle = _link.chosen_bus(bus)
    snapshot = _snapshot(handle, _checked(module, "module"))
    if tag is None:
        with contextlib.suppress(NotFound):
            tag = handle.tag_of(name)
    return handle.put(name, snapshot, True, None, tag)


def attach(
    module: Module, name: str, *, newer_than: int = 0, timeout: float | None = 0, bus: Bus | None = None
) -> int:
    """Replaces the module's tensors with those of one version of the name, with no copy. Returns the version.

    The name is from `put_module` or `tensorbus load`, or is a state dict. The module may be on meta, and
    takes the name's dtypes, devices and plain attributes. What it writes to readonly weights stays in pages
    of its own. No other thread may use it meanwhile.

    It waits, and raises NotFound or Timeout, as `Bus.get_versioned` does. A mismatch raises InvalidArgument
    with the keys, and changes nothing.
    """
    _checked(module, "module")
    wanted = text(name, "name"), _arguments.count(newer_than, "newer_than", 0), seconds(timeout)
    version, value, _, _ = _link.chosen_bus(bus).get(*wanted)
    _weights.give(module, name, decode(value, _native.Framework.TORCH))
    return version


def _on_meta(skeleton: Callable[[], AnyModule]) -> AnyModule:
    _private.prepare_for_meta_operators()
    with torch.device("meta"), _WithoutRandomFills():
        return _checked(skeleton(), "the result of skeleton()")


def _fill(module: AnyModule, name: str, value: object) -> AnyModule:
    _weights.give(module, name, value)
    # A closure may still have a tensor that was replaced.
    check_nothing_hides_on_meta(module)
    return module


def _storages_of(value: _native.Value) -> list[_native.Storage]:
    leaves = _trees.leaves_of(decode(value, _native.Framework.NONE))
    return [leaf.storage for leaf in leaves if isinstance(leaf, _native.Tensor)]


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

    The first process to ask runs `build()` and puts the result. Every caller, that one too, runs `skeleton()`
    on the meta device and attaches, so all get the same model. If it would differ from the built one in a
    class or in plain data, that raises InvalidArgument, and nothing is put.

    `tag` must be given, and must change whenever `build` would give another model: weights that were made
    under another tag are built anew. If the builder fails or dies, a waiter takes over, and `timeout` bounds
    the wait.
    """
    for what, function in ("build", build), ("skeleton", skeleton):
        if isinstance(function, Module) or not callable(function):
            raise TypeError(f"{what} must be a function that returns a module, not {type(function).__name__}")
    name, tag = text(name, "name"), _arguments.required_tag(tag, "shared_module")
    handle = _link.chosen_bus(bus)
    made: list[tuple[AnyModule, _native.Value]] = []

    def make() -> _native.Value:
        built, module = _checked(build(), "the result of build()"), _on_meta(skeleton)
        _likeness.check_classes(name, built, module)
        snapshot = _snapshot(handle, built)
        _likeness.check_plain_data(
            name, built, _fill(module, name, decode(snapshot, _native.Framework.TORCH))
        )
        made.append((module, snapshot))
        return snapshot

    stored = _making.get_or_create(handle, name, make, tag, True, seconds(timeout))
    if made and _storages_of(made[0][1]) == _storages_of(stored):
        return made[0][0]
    value = decode(stored, _native.Framework.TORCH)
    if not _weights.has_modes(value):
        raise InvalidArgument(
            f"the value named {name!r} is not from put_module, so it has no train or eval mode. "
            "Use attach() for it, or give a new tag to build anew."
        )
    return _fill(_on_meta(skeleton), name, value)
