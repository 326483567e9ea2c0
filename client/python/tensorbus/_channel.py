"""Channels and subscriptions."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np

from tensorbus import _arguments, _native
from tensorbus._arguments import FrameworkName
from tensorbus._codec._decode import decode_quickly
from tensorbus._codec._encode import checked_copy, encode_quickly
from tensorbus._errors import Closed, Error, LateRefusal
from tensorbus._leases import Job
from tensorbus._waits import Patience, poller_for, rest_of

Self = TypeVar("Self", bound="Receiver")
Result = TypeVar("Result")


class Opener(Protocol):
    """The Bus that a handle is from."""

    _native: _native.Bus


class Receiver:
    """What channels and subscriptions have in common. Thread-safe.

    A timeout is in seconds, and None waits for ever. A receive that times out, is interrupted or is cancelled
    consumes nothing. Iteration goes on until the stream ends or the handle is closed.
    """

    def __init__(
        self, bus: Opener, name: str, handle: _native.Receiver, framework: FrameworkName | None
    ) -> None:
        self._bus = bus
        self._name = name
        self._receiver = handle
        self._framework = framework

    @property
    def capacity(self) -> int:
        """How many values the queue takes."""
        return self._receiver.capacity()

    def recv(self, timeout: float | None = None, *, framework: FrameworkName | None = None) -> Any:
        """Takes the next value. Raises Timeout, or Closed at the end of the stream."""
        return self._receive(1, _arguments.seconds(timeout), framework)[0]

    def recv_many(
        self, most: int, timeout: float | None = None, *, framework: FrameworkName | None = None
    ) -> list[Any]:
        """Waits for the first value only, and returns 1 to `most` of them."""
        return self._receive(_arguments.count(most, "most", 1), _arguments.seconds(timeout), framework)

    async def arecv(self, timeout: float | None = None, *, framework: FrameworkName | None = None) -> Any:
        """`recv` for asyncio. Tasks that wait are served in order."""
        return (await self.arecv_many(1, timeout, framework=framework))[0]

    async def arecv_many(
        self, most: int, timeout: float | None = None, *, framework: FrameworkName | None = None
    ) -> list[Any]:
        """`recv_many` for asyncio."""
        most = _arguments.count(most, "most", 1)
        return await self._in_turn(lambda pending: self._receive(most, pending, framework), timeout)

    def depth(self) -> int:
        """How many values wait in the queue."""
        return self._receiver.depth()

    def fileno(self) -> int:
        """A descriptor that is readable when `recv(timeout=0)` is worth trying. Do not read or close it."""
        return self._receiver.fileno()

    def close(self) -> None:
        """Ends this handle and its waits, and finishes a channel that it owns. It ends no tensor."""
        self._receiver.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        with _until_closed():
            while True:
                yield self.recv()

    async def __aiter__(self) -> AsyncIterator[Any]:
        with _until_closed():
            while True:
                yield await self.arecv()

    def __repr__(self) -> str:
        return f"<tensorbus.{type(self).__name__} {self._name!r}>"

    async def _in_turn(self, receive: Callable[[_native.Pending], Result], timeout: float | None) -> Result:
        poller, deadline = poller_for(self._bus._native), _arguments.deadline(timeout)
        return await poller.in_turn(self, deadline, lambda: poller.run(receive, deadline))

    def _chosen(self, framework: FrameworkName | None) -> _native.Framework | None:
        return _arguments.framework(self._framework if framework is None else framework)

    def _receive(self, most: int, patience: Patience, framework_name: FrameworkName | None) -> list[Any]:
        framework = None if framework_name is self._framework is None else self._chosen(framework_name)
        arrived: list[_native.Value] = []
        values: list[Any] = []
        try:
            self._receiver.recv_into(arrived, most, patience)
            for value in arrived:
                values.append(decode_quickly(value, framework))  # noqa: PERF401 (those before an error count)
            return values
        except BaseException as error:
            if not isinstance(error, Error) or error.value is None:
                self._put_back(arrived, patience)
                raise
            # A value that cannot be converted is raised by a call of its own, with the value in the error.
            self._put_back(arrived[len(values) or 1 :], patience)
            if values:
                return values
            raise

    def _put_back(self, values: list[_native.Value], patience: Patience) -> None:
        if values:
            # If the queue or the broker has gone, so would these values have.
            with contextlib.suppress(Error):
                self._receiver.put_back(values, patience)


@contextlib.contextmanager
def _until_closed() -> Iterator[None]:
    try:
        yield
    except LateRefusal:
        raise
    except Closed:
        pass


class Channel(Receiver):
    """A bounded first-in first-out queue. Each value goes to one receiver. Get one from `Bus.channel`.

    It can be passed to a child process.
    """

    def __init__(
        self, bus: Opener, name: str, handle: _native.Channel, framework: FrameworkName | None
    ) -> None:
        super().__init__(bus, name, handle, framework)
        self._sender = handle

    def send(self, value: object, timeout: float | None = None, *, copy: bool | None = None) -> None:
        """Waits for room, and returns once the value no longer depends on this process.

        After Timeout it was not sent. It raises Closed if the channel has ended. If that ends just then, this
        handle's next call raises Closed.
        """
        seconds = _arguments.seconds(timeout)
        if (
            type(value) is not np.ndarray
            or copy is not None
            or not self._sender.send_if_plain(value, seconds)
        ):
            self._send(value, seconds, copy)

    async def asend(self, value: object, timeout: float | None = None, *, copy: bool | None = None) -> None:
        """`send` for asyncio. Tasks get room in order. One that is cancelled as it waits has sent nothing.

        But a value with more text or bytes than the socket takes at once is sent once it has begun to go.
        """
        bus, deadline = self._bus._native, _arguments.deadline(timeout)
        poller = poller_for(bus)

        def send(outgoing: object, pending: Patience, policy: bool | None) -> bool:
            """Returns whether the kernel has yet to take some of it."""
            had_output = poller.native.has_output()
            self._send(outgoing, pending, policy)
            return not had_output and poller.native.has_output()

        # A queue that is never full must not starve the other tasks.
        await asyncio.sleep(0)
        if await poller.in_turn(
            self._sender, deadline, lambda: poller.send(bus, send, value, copy, deadline)
        ):
            await poller.flush(deadline)

    def lease(
        self, timeout: float | None = None, attempts: int = 3, *, framework: FrameworkName | None = None
    ) -> Job:
        """As `recv`, for a value that must not be lost with this process. Use the job in a `with` block.

        After its last attempt, the value moves to the channel "NAME.failed", and the broker logs that.
        """
        return self._lease(_arguments.seconds(timeout), attempts, framework)

    async def alease(
        self, timeout: float | None = None, attempts: int = 3, *, framework: FrameworkName | None = None
    ) -> Job:
        """`lease` for asyncio."""
        return await self._in_turn(lambda pending: self._lease(pending, attempts, framework), timeout)

    def flush(self) -> None:
        """Returns once the broker has queued all that this handle sent. Raises Closed if it refused any."""
        self._sender.flush()

    def finish(self) -> None:
        """Ends the stream for everyone: receivers drain it and then get Closed, and senders get Closed."""
        self._sender.finish()

    def __exit__(self, kind: object, *details: object) -> None:
        """After an exception an owner does not finish its channel, whose receivers get OwnerGone."""
        self.close() if kind is None else self._sender.abort()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, (self._bus, self._name, self.capacity, self._sender.serial(), self._framework)

    def _send(self, value: object, patience: Patience, copy: bool | None) -> None:
        began, policy = time.monotonic(), checked_copy(copy)
        # An encoded value has addresses, and torch may move a storage during a wait.
        self._sender.wait_for_room(patience)
        self._sender.send(encode_quickly(self._bus._native, value, policy), rest_of(patience, began), policy)

    def _lease(self, patience: Patience, attempts: int, framework: FrameworkName | None) -> Job:
        chosen = self._chosen(framework)
        lease = self._sender.lease(patience, min(_arguments.count(attempts, "attempts", 1), 2**32 - 1))
        try:
            return Job(lease, decode_quickly(lease.value(), chosen))
        except BaseException as error:
            lease.fail() if isinstance(error, Exception) else lease.put_back()
            raise


def _rejoin(bus: Opener, name: str, capacity: int, serial: int, framework: FrameworkName | None) -> Channel:
    return Channel(bus, name, bus._native.rejoin(name, capacity, serial), framework)


class Subscription(Receiver):
    """One subscriber's own queue of a topic. It goes when this handle does. Get one from `Bus.subscribe`."""

    def __init__(
        self, bus: Opener, topic: str, handle: _native.Subscription, framework: FrameworkName | None
    ) -> None:
        super().__init__(bus, topic, handle, framework)
        self._subscription = handle

    @property
    def dropped(self) -> int:
        """How many values had been dropped from this queue at the last receive."""
        return self._subscription.dropped()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a subscription belongs to its process. Pass the Bus, and subscribe there.")
