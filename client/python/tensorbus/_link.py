"""The broker that a pickle's tensors go through, and when to leave a storage to torch instead."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from tensorbus import _native, _report
from tensorbus._bus import Bus, connect
from tensorbus._codec._decode import decode
from tensorbus._errors import BrokerLost, NotFound, OutOfMemory

Result = TypeVar("Result")

# The broker takes 200 ms to refuse an allocation, while it asks other clients for idle memory.
_SECONDS_AFTER_A_REFUSAL = 5.0
# How long a pickle that is in no pipe outlasts its sender.
LINGER_SECONDS = 300.0
NO_ROOM = "the broker's quota, or a limit of the system, left no room"
NO_BROKER = "the broker had stopped"


class Link:
    """A broker, reached when first needed. If it is out of reach, the one at its socket takes its place."""

    takes_torch = False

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

    def allocating(
        self, nbytes: int, action: Callable[[_native.Bus], Result], warns: bool = True
    ) -> Result | None:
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
            if warns:
                warn_once(str(error))
            return None

    def reduction_for(self, ticket: str) -> tuple[Any, ...]:
        """What unpickles as the ticket's list of tensors. The ticket is the last argument."""
        return redeem_tensors, (self.socket, self.broker_id, ticket)

    def on_arrival(self, value: _native.Value) -> None:
        """Before it is converted."""

    def redeem(self, ticket: str) -> object:
        if ticket in redeemed:
            return redeemed[ticket]
        try:
            value = self.call(lambda bus: bus.redeem(ticket))
        except NotFound as error:
            raise NotFound(
                f"{error}: a pickle keeps its tensors until it is first loaded, its pipe is closed, or "
                f"{LINGER_SECONDS:.0f} s after its sender's exit. It then loads only while another holder "
                "keeps them."
            ) from None
        self.on_arrival(value)
        leaves = decode(value, None)
        _report.received["all"] += len(leaves)
        return leaves


installed: Link | None = None
# A ticket starts to expire when its issuer's connection ends, so these keep the connections. By broker.
_used: dict[int, _native.Bus] = {}
_has_warned = False
# By ticket, while the pickle that names it is being loaded.
redeemed: dict[str, object] = {}
os.register_at_fork(after_in_child=redeemed.clear)


def redeem_tensors(socket: str, broker_id: int, ticket: str) -> object:
    return Link(socket, broker_id, _native.connect_again(socket, broker_id)).redeem(ticket)


def for_torch() -> Link | None:
    """The one that `tensorbus.torch.install` uses."""
    return installed if installed and installed.takes_torch else None


def link_to(bus: _native.Bus) -> Link:
    _used[bus.broker_id()] = bus
    return Link(str(bus.socket()), bus.broker_id(), bus)


def link_for(storage: _native.Storage | None) -> Link | None:
    """The one for torch, or else one to the storage's own broker, if it has one."""
    if for_torch() or storage is None:
        return for_torch()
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
