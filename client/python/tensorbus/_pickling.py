"""Carries bus tensors through the pickler of multiprocessing. One pickle has one ticket at each broker."""

import functools
import io
import operator
import pickle
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorbus import _link, _native
from tensorbus._codec import _frameworks
from tensorbus._codec._encode import encode
from tensorbus._errors import BrokerLost
from tensorbus._link import Link
from tensorbus._native import Storage, Tensor

Reduction = tuple[Any, ...]
Reducer = Callable[[Any], Reduction]

_pickler: Any = ForkingPickler
_stock_init, _stock_dump = _pickler.__init__, _pickler.dump
_reducers: dict[type, "functools.partial[Reduction]"] = {}


class _Message:
    """The tensors of one pickle at one broker. It unpickles as the list of them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._leaves: list[object] = []
        # The pickle needs the ticket before the rest of the message is known.
        self._ticket = link.call(_native.Bus.reserve_ticket)
        self._text = self._ticket.text

    def add(self, leaf: object) -> Reduction:
        self._leaves.append(leaf)
        return operator.getitem, (self, len(self._leaves) - 1)

    def issue(self) -> None:
        value = encode(self._link.bus(), self._leaves)
        # A queue or a pool pickles in a thread of its own, which cannot know the sender's stream.
        for gpu in value.gpus:
            cuda = _frameworks.started_torch_cuda()
            if cuda and threading.current_thread() is not threading.main_thread():
                cuda.synchronize(gpu)
        try:
            self._link.call(lambda bus: bus.issue(self._ticket, value, self._link.linger_seconds()))
        except BrokerLost:
            # A queue's thread would print the error and drop the item, and the receiver would wait for ever.
            # With a ticket that it cannot redeem, the receiver gets the error.
            if self._link is _link.installed or threading.current_thread().name != "QueueFeederThread":
                raise

    def __reduce__(self) -> Reduction:
        return self._link.redeemer(), (self._link.socket, self._text)


class _ThreadState(threading.local):
    # By socket, while a pickle is being made that nobody can read before it is complete.
    messages: dict[str, _Message] | None = None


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
    if link.socket not in messages:
        messages[link.socket] = _Message(link)
    return messages[link.socket].add(leaf)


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
    messages: dict[str, _Message] = {}
    # An item's own __reduce__ may pickle something too.
    outer, _thread.messages = (
        _thread.messages,
        messages if getattr(self, "_writes_to_memory", False) else None,
    )
    try:
        _stock_dump(self, value)
        for message in messages.values():
            message.issue()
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
