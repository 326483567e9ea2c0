"""A module as a pickle that has no tensor's bytes, and no code that has a name to be imported by."""

import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import cloudpickle
import torch
from torch.nn import Module
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from tensorbus.torch import _private, _values
from tensorbus.torch._models import _subclasses, _transformers

_MAIN = "__main__", "__mp_main__"
_PLAIN = torch.Tensor, torch.nn.Parameter
_FUNCTION_FIELDS = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__"


def _is_importable(item: Any) -> bool:
    steps = item.__qualname__.split(".")
    return (
        functools.reduce(lambda at, step: getattr(at, step, None), steps, sys.modules.get(item.__module__))
        is item
    )


# Stored pickles refer to these five by name.
def new_function(code: types.CodeType, home: types.ModuleType, cells: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(home), closure=cells)


def set_fields(instance: object, fields: dict[str, Any]) -> None:
    for key, item in fields.items():
        setattr(instance, key, item)


def set_parametrized_state(module: Module, state: tuple[dict[str, Any], list[str]]) -> None:
    module.__setstate__(state[0])
    _private.parametrize_class(module, state[1])


def set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def new_instance(cls: type) -> Any:
    return object.__new__(cls)


def _reduce_parametrized(module: Any) -> Any:
    """torch refuses it, because its class is made at run time."""
    cls: Any = parametrize.type_before_parametrizations(module)
    state = cls.__getstate__(module), list(module.parametrizations)
    return new_instance, (cls,), state, None, None, set_parametrized_state


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle would copy a script's classes and functions, and a later edit of those would be ignored."""

    def __init__(self, file: io.BytesIO, id_of: Callable[[torch.Tensor], object]) -> None:
        super().__init__(file)
        self._id_of = id_of
        # By the id of the plain tensor that stands for a subclass's own bytes: that, and the original.
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self.homes: set[str] = set()

    def persistent_id(self, item: Any) -> object:
        if type(item) not in _values.CLASSES or not _values.has_bus_dtype(item):
            return None
        if id(item) in self._stand_ins:
            return self._id_of(self._stand_ins[id(item)][1])
        self.tensors[id(item)] = item
        return self._id_of(item)

    def reducer_override(self, item: Any) -> Any:
        cls = type(item)
        if issubclass(cls, type):
            return self._reduce_class(item)
        if cls is types.FunctionType:
            return self._reduce_function(item)
        if issubclass(cls, Module) and parametrize.is_parametrized(item):
            return _reduce_parametrized(item)
        # torch would copy the bytes of such a tensor, and make a subclass of Parameter a plain one.
        if (
            issubclass(cls, torch.Tensor)
            and _subclasses.is_subclass(item)
            and not _private.only_wraps_others(item)
        ):
            plain = _subclasses.own_bytes_of(item)
            self._stand_ins[id(plain)] = plain, item
            return _private.as_class, (cls, plain), vars(item), None, None, set_attributes
        return NotImplemented

    def _reduce_class(self, cls: type) -> Any:
        self.homes.update(base.__module__ for base in cls.__mro__)
        if _is_importable(cls):
            return NotImplemented
        if cls.__module__ == "builtins":
            return super().reducer_override(cls)
        raise pickle.PicklingError(f"the class {cls.__qualname__} is not at the top level of a Python module")

    def _reduce_function(self, function: types.FunctionType) -> Any:
        home = function.__globals__.get("__name__", "")
        self.homes.add(home)
        if _is_importable(function):
            return NotImplemented
        if home in _MAIN or getattr(sys.modules.get(home), "__dict__", None) is not function.__globals__:
            return super().reducer_override(function)
        # A library's closure must see the library's own globals, of which cloudpickle would give it copies.
        fields = {key: getattr(function, key) for key in _FUNCTION_FIELDS}
        parts = function.__code__, sys.modules[home], function.__closure__
        return new_function, parts, fields, None, None, set_fields


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensor_at: Callable[[Any], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensor_at = tensor_at

    def persistent_load(self, place: Any) -> torch.Tensor:
        return self._tensor_at(place)

    def find_class(self, home: str, name: str) -> Any:
        """A script has another name in the children that multiprocessing spawns."""
        return super().find_class("__main__" if home in _MAIN else home, name)


def dump(module: Module, id_of: Callable[[torch.Tensor], object]) -> tuple[bytes, set[str]]:
    """Also gives the packages that its classes and functions come from."""
    file = io.BytesIO()
    pickler = _Pickler(file, id_of)
    pickler.dump((module, RemovableHandle.next_id))
    # The attributes and hooks of tensors follow in batches, since each may lead to more tensors.
    done = 0
    while True:
        tensors, done = list(pickler.tensors.values())[done:], len(pickler.tensors)
        extras = [(tensor, vars(tensor), *_private.gradient_hooks_of(tensor)) for tensor in tensors]
        pickler.dump(batch := [extra for extra in extras if any(extra[1:]) and type(extra[0]) in _PLAIN])
        if not batch:
            return file.getvalue(), {home.partition(".")[0] for home in pickler.homes} - set(_MAIN)


def load(data: bytes, tensor_at: Callable[[Any], torch.Tensor]) -> Module:
    """Runs whatever code the pickle names."""
    unpickler = _Unpickler(data, tensor_at)
    module, next_hook = cast(tuple[Module, int], unpickler.load())
    # Hooks are kept by their numbers. A new one that got the number of one of these would replace it.
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook)
    while batch := unpickler.load():
        for tensor, attributes, hooks, later_hooks in batch:
            set_attributes(tensor, attributes)
            for hook in hooks:
                tensor.register_hook(hook)
            for hook in later_hooks:
                tensor.register_post_accumulate_grad_hook(hook)
    _transformers.register_classes(module)
    return module
