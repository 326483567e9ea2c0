"""The broker that a pickle's tensors go through, and when to leave a storage to torch instead."""

import contextlib
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

from tensorbus import _native
from tensorbus._bus import Bus, connect
from tensorbus._codec import _torch_adapter
from tensorbus._codec._decode import decode
from tensorbus._errors import BrokerLost, NotFound, OutOfMemory

Result = TypeVar("Result")

# The broker takes 200 ms to refuse an allocation, while it asks other clients for idle memory.
_SECONDS_AFTER_A_REFUSAL = 5.0
_LINGER_SECONDS = 300.0


class Link:
    """A broker, reached when first needed. If it is out of reach, the one at its socket takes its place."""

    def __init__(self, socket: str, broker_id: int, bus: _native.Bus | None = None) -> None:
        self.socket = socket
        self.broker_id = broker_id
        self._bus = bus
        self._refused_bytes = 0
        self._refused_until = 0.0

    def connect(self) -> _native.Bus:
        """A handle of its own keeps a default broker running, and outlasts a caller's close()."""
        try:
            bus = _native.connect_again(self.socket, self.broker_id)
        except BrokerLost:
            bus = _native.connect(self.socket)
        self._bus, self.broker_id = bus, bus.broker_id()
        return bus

    def bus(self) -> _native.Bus:
        return self._bus or self.connect()

    def refresh(self) -> None:
        """A daemon has closed its connection, and just needs a new one to the same broker."""
        with contextlib.suppress(BrokerLost):
            self._bus = _native.connect_again(self.socket, self.broker_id)

    def call_once(self, action: Callable[[_native.Bus], Result]) -> Result:
        try:
            return action(self.bus())
        except BrokerLost:
            self._bus = None
            raise

    def call(self, action: Callable[[_native.Bus], Result]) -> Result:
        try:
            return self.call_once(action)
        except BrokerLost:
            self.refresh()
            if self._bus is None:
                raise
        return self.call_once(action)

    def allocating(self, nbytes: int, action: Callable[[_native.Bus], Result]) -> Result | None:
        """None if the quota has no room for `nbytes`."""
        if 2 * nbytes > self._refused_bytes and time.monotonic() < self._refused_until:
            return None
        try:
            # New memory can come from any broker.
            with contextlib.suppress(BrokerLost):
                return self.call_once(action)
            return self.call_once(action)
        except OutOfMemory as error:
            self._refused_bytes = nbytes
            self._refused_until = time.monotonic() + _SECONDS_AFTER_A_REFUSAL
            warn_once(str(error))
            return None

    def linger_seconds(self) -> float:
        """How long a pickle that is made now outlasts this process."""
        # Nobody reads what a loader's worker has left behind.
        adapter = _torch_adapter.registered
        return 0.0 if adapter and adapter.is_loader_worker() else _LINGER_SECONDS

    def redeemer(self) -> Callable[[str, int, str], object]:
        """What the receiver calls, with the socket, broker and ticket, for a pickle's list of tensors."""
        return redeem_tensors

    def redeem(self, ticket: str) -> _native.Value:
        try:
            return self.call(lambda bus: bus.redeem(ticket))
        except NotFound as error:
            rule = (
                f"a pickle of tensors loads once, and until {_LINGER_SECONDS:.0f} s after its sender's exit"
            )
            raise NotFound(f"{error}: {rule}") from None


installed: Link | None = None
# A ticket starts to expire when its issuer's connection ends, so these keep the connections. By broker.
_used: dict[int, _native.Bus] = {}
_has_warned = False


def redeem_tensors(socket: str, broker_id: int, ticket: str) -> object:
    return decode(Link(socket, broker_id, _native.connect_again(socket, broker_id)).redeem(ticket), None)


def link_to(bus: _native.Bus) -> Link:
    _used[bus.broker_id()] = bus
    return Link(str(bus.socket()), bus.broker_id(), bus)


def link_for(storage: _native.Storage | None) -> Link | None:
    """The one that `install` uses, or else one to the storage's own broker, if it has one."""
    if installed or storage is None:
        return installed
    bus = _native.bus_of(storage)
    return None if bus is None else link_to(bus)


def chosen_bus(bus: Bus | None) -> _native.Bus:
    """The caller's, or the one that `install` uses, or else that of `connect()`."""
    if bus is not None:
        return bus._native
    return installed.connect() if installed else connect()._native


def warn_once(reason: str) -> None:
    global _has_warned  # noqa: PLW0603
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"tensorbus leaves some tensors to torch's own sharing: {reason}", RuntimeWarning, stacklevel=1
        )
