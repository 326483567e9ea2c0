"""A TensorDict, which has its batch size and more beside its items. The library is never imported here."""

import sys
from typing import Any


def is_tensordict(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("tensordict"), "TensorDict", ()))


def is_lazy_stack(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("tensordict"), "LazyStackedTensorDict", ()))


def take_apart(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its items, and the rest."""
    library = sys.modules["tensordict"]
    items = dict(value.items())
    if stacks := [key for key, item in items.items() if is_lazy_stack(type(item))]:
        raise TypeError(f"its item {stacks[0]!r} is a lazy stack, which the bus does not take")
    plain = {key: item.data for key, item in items.items() if isinstance(item, library.NonTensorData)}
    return items | plain, {
        "batch_size": tuple(value.batch_size),
        "names": list(value.names),
        "device": value.device and str(value.device),
        "is_locked": value.is_locked,
        "non_tensors": list(plain),
    }


def assemble(cls: Any, items: dict[str, Any], state: dict[str, Any]) -> Any:
    whole = cls({}, batch_size=state["batch_size"])
    for key, item in items.items():
        (whole.set_non_tensor if key in state["non_tensors"] else whole.set)(key, item)
    if any(state["names"]):
        whole.names = state["names"]
    if state["device"]:
        # This process may know the sender's GPU by another index.
        devices = (leaf.device for leaf in whole.values(include_nested=True, leaves_only=True))
        whole = whole.to(next(devices, state["device"]))
    return whole.lock_() if state["is_locked"] else whole
