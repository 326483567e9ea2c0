"""The broker that `install` uses, and when to leave a storage to torch instead."""

import time
import warnings
from collections.abc import Callable
from typing import TypeVar

from tensorbus import _native
from tensorbus._bus import Bus, connect
from tensorbus._errors import BrokerLost, OutOfMemory

Result = TypeVar("Result")

# The broker takes 200 ms to refuse an allocation, while it asks other clients for idle memory.
_SECONDS_AFTER_A_REFUSAL = 5.0


class Link:
    """A broker's socket. It connects when it is first needed, and again after the broker was lost."""

    def __init__(self, socket: str) -> None:
        self.socket = socket
        self.pins = False
        self._bus: _native.Bus | None = None
        self._refused_bytes = 0
        self._refused_until = 0.0

    def connect(self) -> _native.Bus:
        """A handle of its own keeps a default broker running, and outlasts a caller's close()."""
        bus = self._bus = _native.connect(self.socket)
        return bus

    def bus(self) -> _native.Bus:
        return self._bus or self.connect()

    def call(self, action: Callable[[_native.Bus], Result]) -> Result:
        try:
            return action(self._bus or self.connect())
        except BrokerLost:
            self._bus = None
            raise

    def allocating(self, nbytes: int, action: Callable[[_native.Bus], Result]) -> Result | None:
        """None if the quota has no room for `nbytes`."""
        if 2 * nbytes > self._refused_bytes and time.monotonic() < self._refused_until:
            return None
        try:
            return self.call(action)
        except OutOfMemory as error:
            self._refused_bytes = nbytes
            self._refused_until = time.monotonic() + _SECONDS_AFTER_A_REFUSAL
            warn_once(str(error))
            return None


installed: Link | None = None
_has_warned = False


def installed_bus() -> _native.Bus | None:
    return None if installed is None else installed.bus()


def chosen_bus(bus: Bus | None) -> _native.Bus:
    """The caller's, or the one that `install` uses, or else that of `connect()`."""
    return bus._native if bus is not None else installed_bus() or connect()._native


def warn_once(reason: str) -> None:
    global _has_warned  # noqa: PLW0603
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"tensorbus leaves some tensors to torch's own sharing: {reason}", RuntimeWarning, stacklevel=1
        )
