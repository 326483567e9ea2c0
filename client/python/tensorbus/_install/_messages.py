"""The tensors and arrays of one pickle at one broker, which travel under one ticket."""

import contextlib
import math
import operator
import threading
from typing import Any

from tensorbus import _link, _native, _report
from tensorbus._codec import _frameworks
from tensorbus._codec._encode import encode_at_once
from tensorbus._errors import InvalidArgument
from tensorbus._install._destinations import Destination, Kind
from tensorbus._link import Link

Reduction = tuple[Any, ...]


class Message:
    """It unpickles as the list of them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._leaves: list[object] = []
        self.arrays = 0
        # A ticket can be issued only once, so that call cannot be tried again.
        if link is _link.installed:
            link.refresh()
        # The pickle needs the ticket before the rest of the message is known.
        self._ticket = link.call(_native.Bus.reserve_ticket)
        self.redemption = link.reduction_for(self._ticket.text)

    def add(self, leaf: object) -> Reduction:
        self._leaves.append(leaf)
        return operator.getitem, (self, len(self._leaves) - 1)

    def issue(self, destination: Destination | None) -> None:
        value = encode_at_once(self._link.bus(), self._leaves)
        for gpu in value.gpus:
            _wait_for_writes(gpu)
        # A loader keeps its queue open after its last batch, so what is left there goes with the worker.
        is_batch = destination is not None and destination.kind is Kind.BATCH
        pipe = self._link.call_once(destination.pipe_at) if destination and not is_batch else 0
        linger = math.inf if pipe else 0 if is_batch else _link.LINGER_SECONDS
        loads_again = not is_batch and self.arrays == 0
        self._link.call_once(lambda bus: bus.issue(self._ticket, value, linger, pipe, loads_again))
        _report.sent["all"] += len(self._leaves)
        _report.sent["arrays"] += self.arrays

    def __reduce__(self) -> Reduction:
        return self.redemption


def _wait_for_writes(gpu: int) -> None:
    # A stream that is being captured has run nothing since its capture began, and was waited for then.
    with contextlib.suppress(InvalidArgument):
        # A queue or a pool pickles in a thread of its own, which cannot know the sender's stream.
        if _frameworks.wait_for_torch(gpu) and threading.current_thread() is not threading.main_thread():
            _native.wait_for_all_streams(gpu)
