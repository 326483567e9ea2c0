"""A worker's end of a service."""

import asyncio
import contextlib
import math
import sys
import time
import weakref
from collections.abc import Awaitable
from types import FrameType
from typing import Any

from tensorbus import _arguments, _loops, _native
from tensorbus._arguments import FrameworkName
from tensorbus._codec._decode import decode_quickly
from tensorbus._errors import Closed, Error, Timeout
from tensorbus._request import Request, failure_text
from tensorbus._waits import Patience, poller_for


class Server:
    """Takes a service's requests, each of which goes to one worker. Get one from `Bus.serve`. Thread-safe.

    A receive that times out, is interrupted or is cancelled takes no request. One whose value cannot be
    converted is failed, and is not shown. Iteration goes on until the handle is closed.
    """

    def __init__(
        self, bus: _native.Bus, name: str, capacity: int | None, framework: FrameworkName | None
    ) -> None:
        self._bus = bus
        self._name = name
        self._framework = _arguments.framework(framework)
        self._native = bus.serve(name, capacity)

    def recv(self, timeout: float | None = None) -> Request:
        """Raises Timeout, or Closed."""
        return self._receive(1, _arguments.deadline(timeout), 0)[0]

    def recv_many(self, most: int, timeout: float | None = None, window: float = 0) -> list[Request]:
        """Waits up to `timeout` for the first request, and then up to `window` seconds for more."""
        terms = (
            _arguments.count(most, "most", 1),
            _arguments.deadline(timeout),
            _arguments.seconds(window, "window"),
        )
        return self._receive(*terms)

    async def arecv(self, timeout: float | None = None) -> Request:
        """`recv` for asyncio."""
        return (await self.arecv_many(1, timeout))[0]

    async def arecv_many(self, most: int, timeout: float | None = None, window: float = 0) -> list[Request]:
        """`recv_many` for asyncio."""
        most, deadline = _arguments.count(most, "most", 1), _arguments.deadline(timeout)
        window = _arguments.seconds(window, "window")
        return await poller_for(self._bus).in_turn(
            self, deadline, lambda: self._areceive(most, deadline, window)
        )

    def depth(self) -> int:
        """How many requests no worker has yet."""
        return self._native.depth()

    def close(self) -> None:
        """Ends this handle and its waits. The callers of its unanswered requests get RemoteError."""
        self._native.close("")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The callers get an exception's text. A worker that is stopped, as by Ctrl-C, counts as lost."""
        if error is None or isinstance(error, Exception):
            self._native.close("" if error is None else failure_text(error))
        else:
            self._native.abort()

    def __iter__(self) -> "_Requests":
        return _Requests(self)

    def __aiter__(self) -> "_Requests":
        return _Requests(self)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a server belongs to its process. Pass the Bus, and serve there.")

    def __repr__(self) -> str:
        return f"<tensorbus.Server {self._name!r}>"

    def _receive(self, most: int, deadline: float, window: float) -> list[Request]:
        while True:
            arrived: list[_native.Request] = []
            try:
                self._native.recv_into(arrived, most, deadline - time.monotonic())
                if window > 0:
                    closes = time.monotonic() + window
                    with contextlib.suppress(Timeout, Closed):
                        while len(arrived) < most and (left := closes - time.monotonic()) > 0:
                            self._native.recv_into(arrived, most - len(arrived), left)
                if requests := self._convert(arrived, window > 0):
                    return requests
            except BaseException:
                self._put_back(arrived, math.inf)
                raise

    async def _areceive(self, most: int, deadline: float, window: float) -> list[Request]:
        poller = poller_for(self._bus)
        arrived: list[_native.Request] = []

        def take(pending: _native.Pending) -> None:
            self._native.recv_into(arrived, most - len(arrived), pending)

        while True:
            try:
                await poller.run(take, deadline)
                closes = time.monotonic() + window
                with contextlib.suppress(Timeout, Closed):
                    while len(arrived) < most and time.monotonic() < closes:
                        await poller.run(take, closes)
                if requests := self._convert(arrived, window > 0):
                    return requests
            except BaseException:
                self._put_back(arrived, poller.new_call()[1])
                raise
            arrived.clear()

    def _convert(self, arrived: list[_native.Request], have_waited: bool) -> list[Request]:
        requests = []
        for request in arrived:
            if have_waited and request.cancelled():
                continue
            try:
                requests.append(Request(self._bus, request, decode_quickly(request.value(), self._framework)))
            except Error as error:
                request.fail(failure_text(error))
        return requests

    def _put_back(self, arrived: list[_native.Request], patience: Patience) -> None:
        if arrived:
            with contextlib.suppress(Error):
                self._native.put_back(arrived, patience)


class _Requests:
    """Iterates over a server's requests, in a `for` or an `async for`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._last: weakref.ref[Request] | None = None

    def __iter__(self) -> "_Requests":
        return self

    def __aiter__(self) -> "_Requests":
        return self

    def __next__(self) -> Request:
        try:
            try:
                return self._noted(self._server._receive(1, time.monotonic() + _loops.IDLE_SECONDS, 0)[0])
            except Timeout:
                if self._last is not None and _loops.is_at_loop_head(sys._getframe(1)):
                    _loops.let_go_if_only_in(sys._getframe(1), self._last)
            return self._noted(self._server._receive(1, math.inf, 0)[0])
        except Closed:
            raise StopIteration from None

    def __anext__(self) -> Awaitable[Request]:
        return self._anext(sys._getframe(1) if _loops.is_at_loop_head(sys._getframe(1)) else None)

    async def _anext(self, loop: FrameType | None) -> Request:
        look = None
        if loop is not None and self._last is not None:
            look = asyncio.get_running_loop().call_later(
                _loops.IDLE_SECONDS, _loops.let_go_if_only_in, loop, self._last
            )
        try:
            return self._noted(await self._server.arecv())
        except Closed:
            raise StopAsyncIteration from None
        finally:
            if look is not None:
                look.cancel()

    def _noted(self, request: Request) -> Request:
        self._last = weakref.ref(request)
        return request
