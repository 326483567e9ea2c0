"""Carries a process's registrations in a pickle, to a child that has not made them itself."""

import pickle
from typing import Any

from tensorbus._codec import _classes
from tensorbus._codec._classes import Registration
from tensorbus._errors import InvalidArgument


def _pickled(registration: Registration) -> bytes | str:
    """Or else why it cannot be."""
    try:
        return pickle.dumps(registration)
    except Exception as error:
        return str(error)


class PickledClasses:
    """Each is unpickled only when a value needs it, since that imports its module."""

    def __init__(self, pickles: dict[str, bytes | str] | None = None) -> None:
        self._pickles = pickles or {}
        self._loaded: dict[str, Registration] = {}

    def find(self, tag: str) -> Registration | None:
        found = _classes.registered.get(tag) or self._loaded.get(tag)
        if found is None and tag in self._pickles:
            found = self._loaded[tag] = self._load(tag)
        return found

    def _load(self, tag: str) -> Registration:
        pickled = self._pickles[tag]
        try:
            if isinstance(pickled, str):
                raise pickle.PicklingError(pickled)
            registration: Registration = pickle.loads(pickled)
        except Exception as error:
            raise InvalidArgument(
                f"the registration of {tag.partition(':')[2]!r} cannot be pickled for this process "
                f"({error}). Define the class and its functions at the top of a module, or register it here "
                "too."
            ) from None
        return registration

    def __reduce__(self) -> tuple[Any, ...]:
        own = {tag: _pickled(registration) for tag, registration in _classes.registered.copy().items()}
        return PickledClasses, (self._pickles | own,)
