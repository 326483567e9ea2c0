"""Sees through `torch.compile`, `DistributedDataParallel` and `DataParallel`, in modules and in keys."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from tensorbus.torch import _private

Item = TypeVar("Item")

_PARALLEL_KEY = "module"


def layers_of(module: Module) -> list[Module]:
    """Its wrappers from the outside in, and last the module itself."""
    is_parallel = isinstance(module, (DistributedDataParallel, DataParallel))
    inner = getattr(module, _PARALLEL_KEY) if is_parallel else _private.compiled_module_in(module)
    return [module] if inner is None else [module, *layers_of(inner)]


def unwrapped(module: Module) -> Module:
    return layers_of(module)[-1]


def plain_keys(items: Mapping[str, Item], wanted: Collection[str]) -> dict[str, Item]:
    """For what was saved from a wrapper. `wanted` are the keys of the module that is to take the items."""
    steps = [[step for step in key.split(".") if step != _private.COMPILED_KEY] for key in items]
    is_parallel = all(path[:1] in ([_PARALLEL_KEY], [""], []) for path in steps) and not any(
        key.partition(".")[0] == _PARALLEL_KEY for key in wanted
    )
    return {".".join(path[is_parallel:]): item for path, item in zip(steps, items.values(), strict=True)}
