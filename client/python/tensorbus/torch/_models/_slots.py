"""Finds every place where a module keeps a tensor, and replaces them."""

import dataclasses
import functools
import types
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from tensorbus._codec import _trees
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _private
from tensorbus.torch._models import _subclasses, _wrappers

Store = Callable[[Any], object]

_MOST_LISTED = 50


@dataclasses.dataclass
class Slot:
    tensor: torch.Tensor
    store: Store
    is_saved: bool
    """Whether a state dict has it."""


def join(path: str, step: object) -> str:
    return f"{path}.{step}" if path else str(step)


def listed(items: list[str], separator: str = ", ") -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return separator.join(items[:_MOST_LISTED]) + more


def _fields_of(node: Any) -> dict[str, Any]:
    """Of any object but a dataclass, only the tensors: the rest could lead through the whole program."""
    if dataclasses.is_dataclass(type(node)):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    if isinstance(node, (type, types.ModuleType, types.MethodType)):
        return {}
    return {
        key: item for key, item in getattr(node, "__dict__", {}).items() if isinstance(item, torch.Tensor)
    }


def check_nothing_hides_on_meta(module: Module, replaceable: Container[int] = ()) -> None:
    """Some operations take a meta tensor, and give garbage."""
    for leaf, owner, _ in _trees.reachable_leaves(module):
        if isinstance(leaf, torch.Tensor) and leaf.is_meta and id(leaf) not in replaceable:
            raise InvalidArgument(
                f"a tensor of shape {tuple(leaf.shape)} would stay on meta, deep inside a "
                f"{type(owner).__qualname__}. Make it a buffer, or give it device='cpu'."
            )


class Slots:
    """Keys are a state dict's, and go on in the same way into attributes, lists, tuples and dicts.

    A tensor or a module that is reached by several paths is here under each. A wrapper, such as that of
    `torch.compile`, adds no step to a path.
    """

    def __init__(self, module: Module) -> None:
        self.outermost = module
        self.tensors: dict[str, Slot] = {}
        self.modules: dict[str, Module] = {}
        # Tensors of subclasses. The tensors inside them, and any bytes of their own, are in `tensors`.
        self.subclasses: dict[str, torch.Tensor] = {}
        # The ids of the parameters whose gradients DistributedDataParallel waits for.
        self.synchronized: set[int] = set()
        self._registered = {id(part) for part in module.modules()}
        self._ancestors: set[int] = set()
        # The containers that have no tensor and no module. One may be reached by very many paths.
        self._bare: set[int] = set()
        self._add_module("", module, is_saved=True)

    def _add_module(self, path: str, module: Module, *, is_saved: bool) -> None:
        *wrappers, module = _wrappers.layers_of(module)
        if any(isinstance(wrapper, DistributedDataParallel) for wrapper in wrappers):
            self.synchronized.update(id(tensor) for tensor in module.parameters() if tensor.requires_grad)
        self.modules[path] = module
        self._ancestors.add(id(module))
        parameters, buffers, unsaved, children, attributes = _private.contents_of(module)
        for table in parameters, buffers:
            for key, tensor in table.items():
                if tensor is not None:
                    store = functools.partial(table.__setitem__, key)
                    self._add_tensor(join(path, key), Slot(tensor, store, is_saved and key not in unsaved))
        for key, child in children.items():
            if child is not None and id(_wrappers.unwrapped(child)) not in self._ancestors:
                self._add_module(join(path, key), child, is_saved=is_saved)
        self._add_items(path, attributes.items(), vars(module).__setitem__)
        self._ancestors.remove(id(module))

    def _add_tensor(self, path: str, slot: Slot) -> None:
        tensor = slot.tensor
        if not _subclasses.is_subclass(tensor):
            self.tensors[path] = slot
        elif id(tensor) not in self._ancestors:
            self.subclasses[path] = tensor
            if not _private.only_wraps_others(tensor):
                self.tensors[path] = slot
            self._ancestors.add(id(tensor))
            self._add_items(path, vars(tensor).items(), vars(tensor).__setitem__)
            self._ancestors.remove(id(tensor))

    def _add_items(
        self, path: str, items: Iterable[tuple[Any, Any]], store: Callable[[Any, Any], object]
    ) -> None:
        for key, item in items:
            if isinstance(item, (torch.Tensor, Module, list, tuple, dict)) or _fields_of(item):
                self._add(join(path, key), item, functools.partial(store, key))

    def _add(self, path: str, node: Any, store: Store) -> None:
        if isinstance(node, torch.Tensor):
            self._add_tensor(path, Slot(node, store, is_saved=False))
        elif isinstance(node, Module):
            if id(node) not in self._registered and id(_wrappers.unwrapped(node)) not in self._ancestors:
                self._add_module(path, node, is_saved=False)
        elif id(node) not in self._ancestors and id(node) not in self._bare:
            found = len(self.tensors) + len(self.modules)
            self._ancestors.add(id(node))
            self._add_container(path, node, store)
            self._ancestors.remove(id(node))
            if found == len(self.tensors) + len(self.modules):
                self._bare.add(id(node))

    def _add_container(self, path: str, node: Any, store: Store) -> None:
        if isinstance(node, tuple):
            items = list(node)

            def replace(index: int, item: object) -> None:
                items[index] = item
                store(getattr(type(node), "_make", type(node))(items))

            self._add_items(path, enumerate(node), replace)
        elif isinstance(node, (list, dict)):
            self._add_items(
                path, node.items() if isinstance(node, dict) else enumerate(node), node.__setitem__
            )
        else:
            self._add_items(path, _fields_of(node).items(), functools.partial(object.__setattr__, node))
