"""Runs a function that makes a module, so that the module's weights take no memory."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tensorbus._codec import _trees
from tensorbus._errors import InvalidArgument
from tensorbus.torch import _private
from tensorbus.torch._models._slots import Slots

Result = TypeVar("Result")


class _WithoutRandomFills(TorchFunctionMode):
    """On meta they do nothing, but the first has torch import sympy, which takes 35 MB."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _private.is_importing_dynamo():
            with _private.without_function_modes():
                return func(*args, **kwargs)
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


def _with_parameters_on_meta(skeleton: Callable[[], Result]) -> Result:
    """Other tensors are real. A parameter is real only until it is assigned, which is before it is filled."""
    thread, twins = threading.get_ident(), WeakIdKeyDictionary()

    def move(_module: Module, _key: str, parameter: Parameter) -> Any:
        if threading.get_ident() != thread or type(parameter) is not Parameter or parameter.is_meta:
            return None
        # A constructor that ties weights may assign one real parameter twice.
        twin = Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(twin).update(vars(parameter))
        return twins.setdefault(parameter, twin)

    with register_module_parameter_registration_hook(move), _WithoutRandomFills():
        return skeleton()


def _check_all_can_be_replaced(module: Module) -> None:
    """A real tensor that `attach` cannot reach would keep what each worker's own constructor gave it."""
    replaceable = {id(slot.tensor) for slot in Slots(module).tensors.values()}
    for leaf, owner, _ in _trees.reachable_leaves(module):
        if isinstance(leaf, torch.Tensor) and id(leaf) not in replaceable:
            raise InvalidArgument(
                f"a tensor of shape {tuple(leaf.shape)} would not be shared, deep inside a "
                f"{type(owner).__qualname__}. Make it a buffer, or leave out skeleton=."
            )


def run(skeleton: Callable[[], Result]) -> Result:
    """A meta tensor has no values. So a constructor that reads one, as for dropout rates, is run again."""
    try:
        with torch.device("meta"), _WithoutRandomFills():
            return skeleton()
    except (RuntimeError, TypeError) as error:
        if "meta" not in str(error).lower():
            raise
    module = _with_parameters_on_meta(skeleton)
    if isinstance(module, Module):
        _check_all_can_be_replaced(module)
    return module
