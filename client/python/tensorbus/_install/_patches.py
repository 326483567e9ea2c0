"""Changes to other modules, which can be undone."""

import contextlib
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def set_attribute(self, owner: Any, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], object]) -> None:
        """Replaces an attribute by `make(attribute)`."""
        self.set_attribute(owner, name, make(getattr(owner, name)))

    def undo(self) -> None:
        self._undo.close()
