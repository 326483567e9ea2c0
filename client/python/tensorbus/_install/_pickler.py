"""Hooks into the pickler of multiprocessing. A pickle with nothing for the bus passes almost untouched."""

import functools
import io
import multiprocessing.reduction
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any

from numpy import ndarray

from tensorbus import _link, _report
from tensorbus._errors import BrokerLost
from tensorbus._frames import variables_of
from tensorbus._install import _envelopes, _failures
from tensorbus._install._destinations import Destination, destination_of
from tensorbus._install._messages import Message, Reduction
from tensorbus._link import Link
from tensorbus._native import Storage, Tensor

Reducer = Callable[[Any], Reduction]

_pickler: Any = ForkingPickler
_stock_init, _stock_dump = _pickler.__init__, _pickler.dump
_plain_init: Any = pickle.Pickler.__init__
# Another library may have come first.
_is_stock = getattr(_stock_init, "__globals__", None) is vars(multiprocessing.reduction)
_reducers: dict[type, "functools.partial[Reduction]"] = {}
# It is no part of the class's table, which other picklers borrow.
reduce_array: Reducer | None = None


class Pickle:
    """One that nobody can read before it is complete."""

    def __init__(self, destination: Destination | None) -> None:
        self.destination = destination
        self.messages: dict[int, Message] = {}
        self.takes_arrays = True

    def message_at(self, link: Link) -> Message:
        broker_id = link.bus().broker_id()
        if broker_id not in self.messages:
            self.messages[broker_id] = Message(link)
        return self.messages[broker_id]


# By the frame of their `_dump`, from when they are first needed.
_pickles: dict[FrameType, Pickle | None] = {}
os.register_at_fork(after_in_child=_pickles.clear)


def pickle_at_hand() -> Pickle | None:
    """None if the receiver may be reading already, or if another pickler has borrowed the reducers."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code is not _dump.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    if frame not in _pickles:
        is_in_memory = isinstance(variables_of(frame)["self"]._tensorbus_file, io.BytesIO)
        _pickles[frame] = Pickle(destination_of(frame.f_back)) if is_in_memory else None
    return _pickles[frame]


def add(link: Link, leaf: object) -> Reduction:
    """What unpickles as the leaf, which is a tensor or a storage of the link's broker."""
    if at_hand := pickle_at_hand():
        return at_hand.message_at(link).add(leaf)
    message = Message(link)
    reduction = message.add(leaf)
    message.issue(None)
    return reduction


def _by_itself(value: object) -> Any:
    return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def take_over(cls: type, reduce: Callable[[Reducer, Any], Reduction]) -> None:
    """`reduce(stock, value)` sees each instance first, also if a library registers another reducer later."""
    _reducers[cls] = functools.partial(reduce, _pickler._extra_reducers.get(cls, _by_itself))
    ForkingPickler.register(cls, _reducers[cls])


def _init(self: Any, file: object, protocol: int | None = None, *arguments: Any, **keywords: Any) -> None:
    # Every message of the program comes here. Doing the stock's work in place pays for most of the rest.
    if _is_stock and not arguments and not keywords:
        _plain_init(self, file, protocol)
        table = self.dispatch_table = self._copyreg_dispatch_table | self._extra_reducers
    else:
        _stock_init(self, file, protocol, *arguments, **keywords)
        table = self.dispatch_table
    self._tensorbus_file = file
    if not _reducers.items() <= table.items():
        for cls, reducer in tuple(_reducers.items()):
            if table.get(cls) is not reducer:
                table[cls] = functools.partial(reducer.func, table.get(cls, _by_itself))
    # Queues, pools and pipes choose no protocol.
    if reduce_array and protocol is None and ndarray not in table:
        table[ndarray] = reduce_array


def _dump(self: Any, item: object) -> None:
    try:
        _stock_dump(self, item)
        if _pickles and (made := _pickles.get(sys._getframe())):
            _complete(self, made, item)
    except Exception as error:
        failed = pickle_at_hand()
        substitute = (
            failed and failed.destination and _failures.in_place_of(failed.destination.kind, item, error)
        )
        if not substitute:
            raise
        _rewrite(self, substitute)
    finally:
        if _pickles:
            _pickles.pop(sys._getframe(), None)
            made = failed = None  # A traceback is not to keep their tensors.


def _complete(pickler: Any, made: Pickle, item: object) -> None:
    try:
        for message in made.messages.values():
            message.issue(made.destination)
    except BrokerLost:
        if not (arrays := sum(message.arrays for message in made.messages.values())):
            raise
        _report.fell_back[_link.NO_BROKER] += arrays
        made.messages, made.takes_arrays = {}, False
        _rewrite(pickler, b"")
        pickler.clear_memo()
        _stock_dump(pickler, item)
        _complete(pickler, made, item)
        return
    messages = [*made.messages.values()]
    if made.destination and _envelopes.is_needed(made.destination.kind, messages):
        pickled = pickler._tensorbus_file.getvalue()
        _rewrite(pickler, _envelopes.enclose(made.destination.kind, item, messages, pickled))


def _rewrite(pickler: Any, pickled: bytes) -> None:
    """Only for a pickle with a destination, which has its file to itself."""
    pickler._tensorbus_file.seek(0)
    pickler._tensorbus_file.truncate()
    pickler._tensorbus_file.write(pickled)


def _reduce_leaf(_stock: Reducer, leaf: Tensor | Storage) -> Reduction:
    storage = leaf if isinstance(leaf, Storage) else leaf.storage
    # A meta twin that was never sent has no broker yet.
    return add(_link.link_for(storage) or _link.link_to(_link.chosen_bus(None)), leaf)


def patch_pickler() -> None:
    _pickler.__init__, _pickler.dump = _init, _dump
    _pickler._tensorbus_file = None
    take_over(Tensor, _reduce_leaf)
    take_over(Storage, _reduce_leaf)
