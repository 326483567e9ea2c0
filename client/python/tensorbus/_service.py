"""A caller's end of a service."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator
from typing import Any

from tensorbus import _arguments, _native
from tensorbus._arguments import FrameworkName
from tensorbus._channel import Opener
from tensorbus._codec._decode import decode_quickly
from tensorbus._codec._encode import checked_copy, encode_quickly
from tensorbus._errors import RemoteError, Timeout, WorkerLost
from tensorbus._waits import Patience, poller_for, rest_of

# The value, or None if the worker has replied with none, and whether that was the last.
Answer = tuple[_native.Value | None, bool]

# A burst of so many calls that fills the queue waits so long, before it asks the broker for room.
_LEAST_BURST, _NAP_SECONDS = 32, 0.001


class Service:
    """Calls the workers of one name. Get one from `Bus.service`. Thread-safe. It can go to a child process.

    A call ends in an answer, or in RemoteError, WorkerLost or Timeout. One that times out, is interrupted or
    is cancelled reaches no worker afterwards. With `retries`, a request whose worker is lost is sent again
    so many times, and may then be carried out more than once.
    """

    def __init__(self, bus: Opener, name: str, framework: FrameworkName | None) -> None:
        self._bus = bus
        self._name = name
        self._framework_name = framework
        self._framework = _arguments.framework(framework)
        self._native = bus._native.service(name)
        self._sent_at_once = 0

    def call(
        self, value: object, timeout: float | None = None, retries: int = 0, *, copy: bool | None = None
    ) -> Any:
        """The timeout is for all of it: the wait for room, for a worker, and for every attempt."""
        deadline = _arguments.deadline(timeout)
        call, answer = self._answer(value, deadline, _checked_retries(retries), checked_copy(copy))
        return self._whole(call, answer)

    async def acall(
        self, value: object, timeout: float | None = None, retries: int = 0, *, copy: bool | None = None
    ) -> Any:
        """`call` for asyncio."""
        deadline = _arguments.deadline(timeout)
        call, answer = await self._aanswer(value, deadline, _checked_retries(retries), checked_copy(copy))
        return self._whole(call, answer)

    def stream(
        self, value: object, timeout: float | None = None, retries: int = 0, *, copy: bool | None = None
    ) -> Generator[Any, None, None]:
        """Sends the request, and gives the parts of its answer. Leaving them early cancels the call.

        The timeout is for each part. There is no retry after the first.
        """
        seconds, terms = _arguments.seconds(timeout), (_checked_retries(retries), checked_copy(copy))

        def parts(sent: _native.Call) -> Generator[Any, None, None]:
            call, (part, is_last) = self._answer(value, time.monotonic() + seconds, *terms, sent)
            try:
                while part is not None:
                    yield decode_quickly(part, self._framework)
                    part, is_last = (None, True) if is_last else self._in_time(call.next(seconds))
            finally:
                call.cancel()

        return parts(self._send(value, seconds, copy))

    async def astream(
        self, value: object, timeout: float | None = None, retries: int = 0, *, copy: bool | None = None
    ) -> AsyncGenerator[Any, None]:
        """`stream` for asyncio. The request is sent when the first part is asked for."""
        seconds, terms = _arguments.seconds(timeout), (_checked_retries(retries), checked_copy(copy))
        call, (part, is_last) = await self._aanswer(value, time.monotonic() + seconds, *terms)
        try:
            while part is not None:
                yield decode_quickly(part, self._framework)
                if is_last:
                    break
                # A stream that is never empty must not starve the other tasks.
                await asyncio.sleep(0)
                _, (part, is_last) = await self._aanswer(None, time.monotonic() + seconds, 0, None, call)
        finally:
            call.cancel()

    def depth(self) -> int:
        """How many requests no worker has yet."""
        return self._native.depth()

    def close(self) -> None:
        """Ends this handle and its calls, which raise Closed."""
        self._native.close()

    def __enter__(self) -> "Service":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Service, (self._bus, self._name, self._framework_name)

    def __repr__(self) -> str:
        return f"<tensorbus.Service {self._name!r}>"

    def _send(self, value: object, patience: Patience, copy: bool | None) -> _native.Call:
        """Each attempt copies a private value anew, since a lost worker may have written to the last copy."""
        began = time.monotonic()
        call = self._native.prepare(patience)
        try:
            call.send(encode_quickly(self._bus._native, value, copy), rest_of(patience, began), copy)
        except BaseException:
            call.cancel()
            raise
        return call

    def _answer(
        self,
        value: object,
        deadline: float,
        retries: int,
        copy: bool | None,
        call: _native.Call | None = None,
    ) -> tuple[_native.Call, Answer]:
        """The next part of `call`. The value is sent if there is no call yet, and for each retry."""
        while True:
            call = call or self._send(value, deadline - time.monotonic(), copy)
            try:
                return call, self._in_time(call.next(deadline - time.monotonic()))
            except BaseException as error:
                call.cancel()
                if not isinstance(error, WorkerLost) or retries == 0:
                    raise
            call, retries = None, retries - 1

    async def _aanswer(
        self,
        value: object,
        deadline: float,
        retries: int,
        copy: bool | None,
        call: _native.Call | None = None,
    ) -> tuple[_native.Call, Answer]:
        """`_answer` for asyncio. A call that need not wait for room takes a short cut."""
        poller = poller_for(self._bus._native)
        while True:
            token, pending = poller.new_call()
            if call is None and not poller.has_line(self):
                call = self._send_at_once(value, deadline, copy, pending)
            call = call or await self._asend(value, deadline, copy)
            try:
                while (answer := call.next(pending)) is None and await poller.park(token, deadline):
                    pass
                return call, self._in_time(answer)
            except BaseException as error:
                poller.unpark(token)
                call.cancel()
                if not isinstance(error, WorkerLost) or retries == 0:
                    raise
            call, retries = None, retries - 1

    def _send_at_once(
        self, value: object, deadline: float, copy: bool | None, pending: _native.Pending
    ) -> _native.Call | None:
        """None if it takes a wait, or fails. `_asend` then finds out which."""
        try:
            if self._native.has_room() and time.monotonic() < deadline:
                self._sent_at_once += 1
                return self._send(value, pending, copy)
        except Exception:
            pending.cancel()
        return None

    async def _asend(self, value: object, deadline: float, copy: bool | None) -> _native.Call:
        bus = self._bus._native
        poller = poller_for(bus)

        async def send() -> _native.Call:
            # Asking the broker for room moves the queue there, which slows workers that are catching up.
            if self._sent_at_once >= _LEAST_BURST:
                self._sent_at_once = 0
                await asyncio.sleep(0)
                await asyncio.sleep(_NAP_SECONDS if poller.count_waiters(self) else 0)
            if time.monotonic() >= deadline:
                self._in_time(None)
            return await poller.send(bus, self._send, value, copy, deadline)

        return await poller.in_turn(
            self, deadline, send, lambda: self._send_at_once(value, deadline, copy, poller.new_call()[1])
        )

    def _in_time(self, answer: Answer | None) -> Answer:
        if answer is None:
            raise Timeout(
                f"service {self._name!r} gave no answer in time. `tensorbus show` lists any workers."
            )
        return answer

    def _whole(self, call: _native.Call, answer: Answer) -> Any:
        value, is_last = answer
        if not is_last:
            call.cancel()
            raise RemoteError(f"service {self._name!r} answers with a stream, which only stream() takes")
        return None if value is None else decode_quickly(value, self._framework)


def _checked_retries(retries: int) -> int:
    return 0 if retries == 0 else _arguments.count(retries, "retries", 0)
