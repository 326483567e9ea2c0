"""Channels and subscriptions."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np

from tensorbus import _arguments, _native
from tensorbus._arguments import FrameworkName
from tensorbus._codec._decode import decode
from tensorbus._codec._encode import checked_copy, encode
from tensorbus._errors import Closed, Error, LateRefusal, Timeout
from tensorbus._waits import Helpers, Readiness

Self = TypeVar("Self", bound="Receiver")


class _Opener(Protocol):
    """The Bus that a channel is from."""

    _native: _native.Bus


class Receiver:
    """What channels and subscriptions have in common. Thread-safe.

    A timeout is in seconds, and None waits for ever. A receive that times out, is interrupted or is cancelled
    consumes nothing. Iteration goes on until the stream ends or the handle is closed.
    """

    def __init__(self, name: str, handle: _native.Receiver) -> None:
        self._name = name
        self._receiver = handle
        self._readiness = Readiness()

    @property
    def capacity(self) -> int:
        """How many values the queue takes."""
        return self._receiver.capacity()

    def recv(self, timeout: float | None = None, *, framework: FrameworkName | None = None) -> Any:
        """Takes the next value. Raises Timeout, or Closed at the end of the stream."""
        return self._receive(1, timeout, framework)[0]

    def recv_many(
        self, most: int, timeout: float | None = None, *, framework: FrameworkName | None = None
    ) -> list[Any]:
        """Waits for the first value only, and returns 1 to `most` of them."""
        return self._receive(_arguments.count(most, "most", 1), timeout, framework)

    async def arecv(self, timeout: float | None = None, *, framework: FrameworkName | None = None) -> Any:
        """`recv` for asyncio."""
        deadline = time.monotonic() + _arguments.seconds(timeout)
        # A queue that is never empty must not starve the other tasks.
        await asyncio.sleep(0)
        while True:
            try:
                return self.recv(0, framework=framework)
            except Timeout:
                if time.monotonic() >= deadline:
                    raise
            await self._readiness.wait(self.fileno(), deadline - time.monotonic())

    def fileno(self) -> int:
        """A descriptor that is readable when `recv(timeout=0)` is worth trying. Do not read or close it."""
        return self._receiver.fileno()

    def close(self) -> None:
        """Ends this handle and its waits. It ends no other handle, and no tensor."""
        self._receiver.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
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

    def _receive(self, most: int, timeout: float | None, framework_name: FrameworkName | None) -> list[Any]:
        framework = None if framework_name is None else _arguments.framework(framework_name)
        arrived: list[_native.Value] = []
        values: list[Any] = []
        try:
            self._receiver.recv_into(arrived, most, _arguments.seconds(timeout))
            for value in arrived:
                array = value.lone_array() if framework is None else None
                values.append(decode(value, framework) if array is None else array)
            return values
        except BaseException as error:
            if not isinstance(error, Error) or error.value is None:
                self._put_back(arrived)
                raise
            # A value that cannot be converted is raised by a call of its own, with the value in the error.
            self._put_back(arrived[len(values) or 1 :])
            if values:
                return values
            raise

    def _put_back(self, values: list[_native.Value]) -> None:
        if values:
            # If the queue or the broker has gone, so would these values have.
            with contextlib.suppress(Error):
                self._receiver.put_back(values)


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

    def __init__(self, bus: _Opener, name: str, handle: _native.Channel) -> None:
        super().__init__(name, handle)
        self._bus = bus
        self._sender = handle
        self._helpers = Helpers()

    def send(self, value: object, timeout: float | None = None, *, copy: bool | None = None) -> None:
        """Waits for room, and returns once the value no longer depends on this process.

        After Timeout it was not sent. If the channel ended meanwhile, this handle's next call raises Closed.
        """
        seconds = _arguments.seconds(timeout)
        if type(value) is np.ndarray and copy is None and self._sender.send_if_plain(value, seconds):
            return
        deadline, policy = time.monotonic() + seconds, checked_copy(copy)
        # An encoded value has addresses, and torch may move a storage during a wait.
        self._sender.wait_for_room(seconds)
        self._sender.send(encode(self._bus._native, value, policy), deadline - time.monotonic(), policy)

    async def asend(self, value: object, timeout: float | None = None, *, copy: bool | None = None) -> None:
        """`send` for asyncio. If it is cancelled, the value was not sent."""
        deadline = time.monotonic() + _arguments.seconds(timeout)
        await asyncio.sleep(0)
        while True:
            try:
                return self.send(value, 0, copy=copy)
            except Timeout:
                if time.monotonic() >= deadline:
                    raise
            probe = self._bus._native.channel(self._name, None)
            await self._helpers.wait(
                probe, functools.partial(probe.wait_for_room, deadline - time.monotonic())
            )

    def flush(self) -> None:
        """Returns once the broker has queued all that this handle sent. Raises Closed if it refused any."""
        self._sender.flush()

    def finish(self) -> None:
        """Ends the stream for everyone: receivers drain it and then get Closed, and senders get Closed."""
        self._sender.finish()

    def close(self) -> None:
        """Ends this handle and its waits. It ends no other handle, and no tensor."""
        super().close()
        self._helpers.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, (self._bus, self._name, self.capacity, self._sender.serial())


def _rejoin(bus: _Opener, name: str, capacity: int, serial: int) -> Channel:
    return Channel(bus, name, bus._native.rejoin(name, capacity, serial))


class Subscription(Receiver):
    """One subscriber's own queue of a topic. It goes when this handle does. Get one from `Bus.subscribe`."""

    def __init__(self, topic: str, handle: _native.Subscription) -> None:
        super().__init__(topic, handle)
        self._subscription = handle

    @property
    def dropped(self) -> int:
        """How many values had been dropped from this queue at the last receive."""
        return self._subscription.dropped()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a subscription belongs to its process. Pass the Bus, and subscribe there.")
