"""One thread for each broker, for the work that an event loop must not do itself.

The standard library's executors join their threads at exit, and so would wait for a stopped broker.
"""

import collections
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class Helper:
    """Its thread lasts only while it has work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: collections.deque[tuple[Callable[[], Any], Future[Any]]] = collections.deque()
        self._is_running = False

    def submit(self, work: Callable[[], Result]) -> "Future[Result]":
        outcome: Future[Result] = Future()
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="tensorbus copy", daemon=True).start()
                self._is_running = True
            self._jobs.append((work, outcome))
        return outcome

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            self._is_running = bool(self._jobs)
            if not self._jobs:
                return False
            work, outcome = self._jobs.popleft()
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
        return True


_helpers: "weakref.WeakValueDictionary[int, Helper]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_helpers.clear)


def helper_for(broker_id: int) -> Helper:
    return _helpers.setdefault(broker_id, Helper())
