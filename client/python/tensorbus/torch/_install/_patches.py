"""Changes to other modules, which can be undone."""

import contextlib
from collections.abc import Callable, MutableMapping
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def set_attribute(self, owner: Any, name: str, value: object) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def set_item(self, table: MutableMapping[Any, Any], key: object, value: object) -> None:
        if key in table:
            self._undo.callback(table.__setitem__, key, table[key])
        else:
            self._undo.callback(table.pop, key, None)
        table[key] = value

    def wrap(self, owner: Any, name: str, make: Callable[[Any], object]) -> None:
        """Replaces an attribute by `make(attribute)`, if there is such an attribute."""
        if hasattr(owner, name):
            self.set_attribute(owner, name, make(getattr(owner, name)))

    def undo(self) -> None:
        self._undo.close()
