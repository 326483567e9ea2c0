"""`get_or_create` for a thread that may run several callers in turns, as it does under gevent."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from tensorbus import _native
from tensorbus._errors import Timeout

# By the kernel's thread: for each make() that runs there, its caller, its broker and its name.
_running: dict[int, list[tuple[int, int, str]]] = {}


class Made(NamedTuple):
    value: _native.Value
    evictable: bool = False
    cache: bytes = b""
    """The folder that has a copy."""


def get_or_create(
    bus: _native.Bus,
    name: str,
    make: Callable[[], Made],
    tag: str | None,
    readonly: bool,
    seconds: float,
    newer_than: int = 0,
) -> tuple[int, _native.Value]:
    """The version and the value.

    A blocking wait would stop the other callers' make(), so beside those it looks and sleeps instead.
    """
    thread, caller, wanted = threading.get_native_id(), threading.get_ident(), (bus.broker_id(), name)
    deadline, has_made = time.monotonic() + seconds, False

    def make_in_the_open() -> Made:
        nonlocal has_made
        has_made = True
        _running.setdefault(thread, []).append((caller, *wanted))
        try:
            return make()
        finally:
            _running[thread].remove((caller, *wanted))
            if not _running[thread]:
                del _running[thread]

    while others := [entry[1:] for entry in _running.get(thread, []) if entry[0] != caller]:
        try:
            if wanted not in others:
                return bus.get_or_create(name, make_in_the_open, tag, readonly, newer_than, 0)
        except Timeout:
            if has_made:
                raise
        if time.monotonic() >= deadline:
            raise Timeout(f"another caller is still making {name!r}")
        time.sleep(0.005)
    return bus.get_or_create(name, make_in_the_open, tag, readonly, newer_than, deadline - time.monotonic())
