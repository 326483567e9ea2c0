"""Waits for asyncio. None blocks the loop, and each can be cancelled at any point."""

import asyncio
import collections
import itertools
import math
import time
import weakref
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar, cast

from tensorbus import _native
from tensorbus._codec._encode import encode
from tensorbus._errors import Timeout, Unavailable, WouldBlock
from tensorbus._helper import helper_for

Result = TypeVar("Result")
# What a native call takes in place of a timeout, if it is not to block. It then raises WouldBlock.
Patience = float | _native.Pending
# It sends a value, with this policy for copies.
Sender = Callable[[object, Patience, bool | None], Result]
ShortCut = Callable[[], object] | None

# How long a broker may be silent once a wait is over. A call that never meant to wait allows more.
_SILENCE_AFTER_A_WAIT, _SILENCE_WITHOUT_A_WAIT = 1, 10

_pollers: "weakref.WeakValueDictionary[tuple[int, int], Poller]" = weakref.WeakValueDictionary()


def poller_for(bus: _native.Bus) -> "Poller":
    """The one of the running loop."""
    loop = asyncio.get_running_loop()
    key = id(loop), bus.broker_id()
    poller = _pollers.get(key)
    if poller is None or not poller.native.serves(bus):
        poller = _pollers[key] = Poller(loop, bus)
    return poller


def rest_of(patience: Patience, began: float) -> Patience:
    return patience if isinstance(patience, _native.Pending) else patience - (time.monotonic() - began)


def _seconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else max(0, deadline - time.monotonic())


def _settle(future: "asyncio.Future[Any]", result: bool) -> None:
    if not future.done():
        future.set_result(result)


class Poller:
    """Runs the calls of one event loop on one connection. Deadlines are on `time.monotonic`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, bus: _native.Bus) -> None:
        self.native = _native.Poller(bus)
        self.loop = loop
        self._tokens = itertools.count()
        self._parked: dict[int, tuple[asyncio.Future[bool], asyncio.TimerHandle | None]] = {}
        self._lines: dict[Hashable, collections.OrderedDict[asyncio.Future[object], ShortCut]] = {}
        self._is_listening = False
        self._idle_check: asyncio.TimerHandle | None = None
        self._helper = helper_for(bus.broker_id())

    def new_call(self, waits: bool = True) -> tuple[int, _native.Pending]:
        """With its token."""
        token = next(self._tokens)
        return token, _native.Pending(self.native, token, waits)

    def park(self, token: int, deadline: float) -> "asyncio.Future[bool]":
        """True once the call is worth another try, or False at the deadline. If cancelled, unpark it."""
        if not self._is_listening:
            self.loop.add_reader(self.native.fileno(), self._wake)
            self._is_listening = True
        woken = self.loop.create_future()
        timer = None
        if deadline != math.inf:
            timer = self.loop.call_later(deadline - time.monotonic(), self._time_out, token)
        self._parked[token] = woken, timer
        return woken

    def unpark(self, token: int, is_woken: bool = False) -> None:
        if parked := self._parked.pop(token, None):
            woken, timer = parked
            if timer is not None:
                timer.cancel()
            if not self.loop.is_closed():
                _settle(woken, is_woken)
                if not self._parked and self._idle_check is None:
                    self._idle_check = self.loop.call_later(0.05, self._rest_if_idle)

    def has_line(self, line: Hashable) -> bool:
        return line in self._lines

    def count_waiters(self, line: Hashable) -> int:
        """Behind the one whose turn it is."""
        return len(self._lines.get(line, ()))

    async def run(self, attempt: Callable[[_native.Pending], Result], deadline: float) -> Result:
        """Repeats the attempt until it no longer raises WouldBlock, unless it needs a thread for that."""
        waits = deadline > time.monotonic()
        token, pending = self.new_call(waits)
        if not waits:
            deadline = time.monotonic() + (_SILENCE_AFTER_A_WAIT if deadline else _SILENCE_WITHOUT_A_WAIT)
        try:
            while True:
                try:
                    return attempt(pending)
                except WouldBlock:
                    if not pending.is_parked():
                        raise
                while not await self.park(token, deadline):
                    if not waits:
                        raise Timeout("the broker does not answer, and may be stopped")
                    pending.end_wait()
                    waits, deadline = False, time.monotonic() + _SILENCE_AFTER_A_WAIT
        finally:
            self.unpark(token)
            pending.cancel()

    async def send(
        self, bus: _native.Bus, sender: Sender[Result], value: object, copy: bool | None, deadline: float
    ) -> Result:
        """A copy that is long, or needs more memory from the broker, is made in a thread."""
        try:
            return await self.run(lambda pending: sender(value, pending, copy), deadline)
        except WouldBlock:
            pass
        shared = await self._in_a_thread(lambda: bus.share(encode(bus, value, copy), copy), deadline)
        return await self.run(lambda pending: sender(shared, pending, False), deadline)

    async def flush(self, deadline: float) -> None:
        """Returns once the kernel has all that was sent."""
        try:
            if self.native.has_output():
                await self.run(_native.Pending.ping, max(deadline, time.monotonic() + _SILENCE_AFTER_A_WAIT))
        except Timeout:
            # After a Timeout, a caller would rightly send the value again.
            raise Unavailable(
                "the broker does not read, and may be stopped. The value is still delivered if it goes on "
                "while this process is connected."
            ) from None

    async def in_turn(
        self,
        line: Hashable,
        deadline: float,
        work: Callable[[], Awaitable[Result]],
        short_cut: Callable[[], Result | None] | None = None,
    ) -> Result:
        """Only the first of a line works, so a value costs the same with any number of waiters.

        One whose time is up works out of turn, which is then just a look. The one ahead tries `short_cut` on
        its behalf, which saves a round of the loop. A cancellation may then drop that result.
        """
        if line not in self._lines:
            self._lines[line] = collections.OrderedDict()
        elif (outcome := await self._turn(line, deadline, short_cut)) is not True:
            return await work() if outcome is False else cast(Result, outcome)
        try:
            return await work()
        finally:
            self._pass_turn_on(line)

    async def _turn(self, line: Hashable, deadline: float, short_cut: ShortCut) -> object:
        """True for its turn, False at the deadline, or what the short cut gave."""
        waiters, turn = self._lines[line], self.loop.create_future()
        waiters[turn] = short_cut
        seconds = _seconds_until(deadline)
        timer = None if seconds is None else self.loop.call_later(seconds, _settle, turn, False)
        try:
            return await turn
        except BaseException:
            if turn.done() and not turn.cancelled() and turn.result() is True:
                self._pass_turn_on(line)
            raise
        finally:
            waiters.pop(turn, None)
            if timer is not None:
                timer.cancel()
            del turn  # A traceback is not to keep its result.

    def _pass_turn_on(self, line: Hashable) -> None:
        waiters = self._lines[line]
        while waiters and not self.loop.is_closed():
            turn, short_cut = waiters.popitem(last=False)
            if not turn.done():
                outcome = short_cut and short_cut()
                turn.set_result(outcome or True)
                if not outcome:
                    return
        del self._lines[line]

    def _wake(self) -> None:
        tokens = self.native.take()
        for token in list(self._parked) if tokens is None else tokens:
            self.unpark(token, True)

    def _time_out(self, token: int) -> None:
        # The reply may be there, if it was the loop that was held up.
        self._wake()
        self.unpark(token)

    def _rest_if_idle(self) -> None:
        """Otherwise the loop would wake for the replies of other threads, and keep the connection."""
        self._idle_check = None
        if not self._parked:
            self.loop.remove_reader(self.native.fileno())
            self._is_listening = False

    async def _in_a_thread(self, share: Callable[[], _native.Value], deadline: float) -> _native.Value:
        finished = asyncio.wrap_future(self._helper.submit(share))
        try:
            while not (await asyncio.wait([finished], timeout=_seconds_until(deadline)))[0]:
                # A copy times out only if the broker is silent.
                await self.run(_native.Pending.ping, time.monotonic() + 0.001)
                deadline = time.monotonic() + _SILENCE_AFTER_A_WAIT
            return finished.result()
        finally:
            finished.cancel()
