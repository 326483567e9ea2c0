"""Carries `tensorbus.install` to a child that is not forked, where it waits until the program needs it.

It lies outside the package, because importing that imports NumPy. So a child that uses neither NumPy nor
torch stays small, and one that sets OMP_NUM_THREADS before it imports them is obeyed.
"""

import importlib
import sys
from typing import Any, NamedTuple

import wrapt

_MODULES = "numpy", "torch", "tensorbus"
_waiting: list["Setup"] = []


class Setup(NamedTuple):
    """It is kept in a process's configuration, which its children inherit. Unpickling it installs."""

    socket: str
    broker_id: int
    takes_torch: bool
    pins: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, tuple(self)


def _inherit(*fields: Any) -> Setup:
    setup = Setup(*fields)
    _waiting[:] = [setup]
    for name in _MODULES:
        wrapt.register_post_import_hook(_on_import, name)
    return setup


def _is_being_imported(module: object) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def _on_import(module: object) -> None:
    """The modules import each other, so only the outermost import counts."""
    others = (other for other in map(sys.modules.get, _MODULES) if other is not module)
    if _waiting and module is not None and not any(map(_is_being_imported, others)):
        setup = _waiting.pop()
        importlib.import_module("tensorbus._install._switch").inherit(setup)
