"""Waits for asyncio. None of them consumes anything, so each can be cancelled at any point."""

import asyncio
import concurrent.futures
import math
import threading
from collections.abc import Callable
from typing import Protocol, TypeVar

Result = TypeVar("Result")


class Closable(Protocol):
    def close(self) -> None: ...


class Readiness:
    """Lets any number of tasks wait for one descriptor. An event loop takes only one reader for each."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.AbstractEventLoop, set[asyncio.Event]] = {}

    async def wait(self, descriptor: int, seconds: float) -> None:
        """Returns when the descriptor is readable, or after `seconds`."""
        loop = asyncio.get_running_loop()
        waiters = self._waiters.setdefault(loop, set())
        if not waiters:
            loop.add_reader(descriptor, self._wake, waiters)
        woken = asyncio.Event()
        waiters.add(woken)
        timer = None if math.isinf(seconds) else loop.call_later(seconds, woken.set)
        try:
            await woken.wait()
        finally:
            if timer is not None:
                timer.cancel()
            waiters.remove(woken)
            if not waiters:
                del self._waiters[loop]
                loop.remove_reader(descriptor)

    @staticmethod
    def _wake(waiters: set[asyncio.Event]) -> None:
        for waiter in waiters:
            waiter.set()


class Helpers:
    """Blocking waits, each in a thread and on a handle of its own. Closing that handle ends the wait."""

    def __init__(self) -> None:
        self._handles: set[Closable] = set()

    async def wait(self, handle: Closable, wait: Callable[[], Result]) -> Result:
        outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(wait())
                except Exception as error:
                    outcome.set_exception(error)

        self._handles.add(handle)
        try:
            # Not the loop's executor, whose few threads these waits could take for ever.
            threading.Thread(target=run, name="tensorbus wait", daemon=True).start()
            return await asyncio.wrap_future(outcome)
        finally:
            self._handles.remove(handle)
            handle.close()

    def close(self) -> None:
        for handle in list(self._handles):
            handle.close()
