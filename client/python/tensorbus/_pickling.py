"""Carries bus tensors through the pickler of multiprocessing. One pickle has one ticket at each broker."""

import functools
import io
import math
import operator
import pickle
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorbus import _link, _native
from tensorbus._codec import _frameworks
from tensorbus._codec._encode import encode
from tensorbus._errors import BrokerLost, Error
from tensorbus._link import Link
from tensorbus._native import Storage, Tensor

Reduction = tuple[Any, ...]
Reducer = Callable[[Any], Reduction]

_pickler: Any = ForkingPickler
_stock_init, _stock_dump = _pickler.__init__, _pickler.dump
_reducers: dict[type, "functools.partial[Reduction]"] = {}


class Destination:
    """Within its `with`, the pickle of this item goes into the pipe of a queue, and nowhere else.

    The broker then keeps the item's tensors for just as long as some process can read that pipe.
    """

    def __init__(self, writer: Any, item: object) -> None:
        self._writer = writer
        self.item = item
        self.has_tickets = False

    def __enter__(self) -> "Destination":
        self._outer, _thread.destination = _thread.destination, self
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.destination = self._outer

    def pipe_at(self, bus: _native.Bus) -> int:
        """0 if the broker cannot watch it."""
        numbers: dict[int, int] = vars(self._writer).setdefault("_tensorbus_pipes", {})
        if bus.broker_id() not in numbers:
            try:
                numbers[bus.broker_id()] = bus.watch_pipe(self._writer.fileno())
            except BrokerLost:
                return 0
            except (Error, OSError):
                numbers[bus.broker_id()] = 0
        return numbers[bus.broker_id()]


class _Message:
    """The tensors of one pickle at one broker. It unpickles as the list of them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._leaves: list[object] = []
        # A ticket can be issued only once, so that call cannot be tried again.
        if link is _link.installed:
            link.refresh()
        # The pickle needs the ticket before the rest of the message is known.
        self._ticket = link.call(_native.Bus.reserve_ticket)
        self._arguments = link.socket, link.broker_id, self._ticket.text

    def add(self, leaf: object) -> Reduction:
        self._leaves.append(leaf)
        return operator.getitem, (self, len(self._leaves) - 1)

    def issue(self, destination: Destination | None = None) -> None:
        value = encode(self._link.bus(), self._leaves)
        # A queue or a pool pickles in a thread of its own, which cannot know the sender's stream.
        for gpu in value.gpus:
            cuda = _frameworks.started_torch_cuda()
            if cuda and threading.current_thread() is not threading.main_thread():
                cuda.synchronize(gpu)
        pipe = destination.pipe_at(self._link.bus()) if destination else 0
        linger = math.inf if pipe else self._link.linger_seconds()
        try:
            self._link.call_once(lambda bus: bus.issue(self._ticket, value, linger, pipe))
        except BrokerLost:
            # A queue's thread would print the error and drop the item, and the receiver would wait for ever.
            # With a ticket that it cannot redeem, the receiver gets the error.
            if self._link is _link.installed or threading.current_thread().name != "QueueFeederThread":
                raise

    def __reduce__(self) -> Reduction:
        return self._link.redeemer(), self._arguments


class _ThreadState(threading.local):
    # By broker, while a pickle is being made that nobody can read before it is complete.
    messages: dict[int, _Message] | None = None
    destination: Destination | None = None


_thread = _ThreadState()


def gathers() -> bool:
    """Whether all that is added to the pickle at hand arrives as one value."""
    return _thread.messages is not None


def add(link: Link, leaf: object) -> Reduction:
    """What unpickles as the leaf, which is a tensor or a storage of the link's broker."""
    messages = _thread.messages
    if messages is None:
        # The receiver may be reading already, or another pickler has borrowed these reducers.
        message = _Message(link)
        reduction = message.add(leaf)
        message.issue()
        return reduction
    broker_id = link.bus().broker_id()
    if broker_id not in messages:
        messages[broker_id] = _Message(link)
    return messages[broker_id].add(leaf)


def _by_itself(value: object) -> Any:
    return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def take_over(cls: type, reduce: Callable[[Reducer, Any], Reduction]) -> None:
    """`reduce(stock, value)` sees each instance first, also if a library registers another reducer later."""
    _reducers[cls] = functools.partial(reduce, _pickler._extra_reducers.get(cls, _by_itself))
    ForkingPickler.register(cls, _reducers[cls])


def _init(self: Any, file: object, *arguments: Any, **keywords: Any) -> None:
    _stock_init(self, file, *arguments, **keywords)
    self._writes_to_memory = isinstance(file, io.BytesIO)
    table = self.dispatch_table
    for cls, reducer in tuple(_reducers.items()):
        if table.get(cls) is not reducer:
            table[cls] = functools.partial(reducer.func, table.get(cls, _by_itself))


def _dump(self: Any, value: object) -> None:
    messages: dict[int, _Message] = {}
    destination = _thread.destination if _thread.destination and _thread.destination.item is value else None
    # An item's own __reduce__ may pickle something too.
    outer, _thread.messages = (
        _thread.messages,
        messages if getattr(self, "_writes_to_memory", False) else None,
    )
    try:
        _stock_dump(self, value)
        for message in messages.values():
            message.issue(destination)
        if destination:
            destination.has_tickets = bool(messages)
    finally:
        _thread.messages = outer


def _reduce_leaf(_stock: Reducer, leaf: Tensor | Storage) -> Reduction:
    storage = leaf if isinstance(leaf, Storage) else leaf.storage
    # A meta twin that was never sent has no broker yet.
    return add(_link.link_for(storage) or _link.link_to(_link.chosen_bus(None)), leaf)


def patch_pickler() -> None:
    _pickler.__init__, _pickler.dump = _init, _dump
    take_over(Tensor, _reduce_leaf)
    take_over(Storage, _reduce_leaf)
