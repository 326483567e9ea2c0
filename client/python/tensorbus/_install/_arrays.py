"""Copies a large NumPy array into bus memory and out again. So it arrives as its pickle would."""

import pickle
from typing import Any, Literal, cast

import numpy as np

from tensorbus import _link, _native, _report
from tensorbus._codec._numpy import Array
from tensorbus._errors import BrokerLost, Error
from tensorbus._install import _pickler
from tensorbus._install._destinations import Kind
from tensorbus._install._messages import Reduction
from tensorbus._native import Tensor

Order = Literal["C", "F"]

# A smaller array gains less than its ticket costs.
LEAST_BYTES = 256 << 10


def _array_from(
    message: list[Any],
    index: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    order: Order,
) -> Array:
    array = np.empty(shape, dtype, order)
    _native.copy_out(message[index], array.ctypes.data)
    # The bus's memory is free for the next array, however long the rest of the pickle takes.
    message[index] = None
    _report.received["arrays"] += 1
    return array


def _copy_to(bus: _native.Bus, array: Array, order: Order) -> Tensor:
    # Assigning leaves out the gaps between a structure's fields.
    copy = bus.allocate([array.nbytes], "uint8", _native.CPU, array.dtype.names is not None)
    if array.flags.forc:
        _native.copy_in(copy, array.ctypes.data)
    else:
        np.ndarray(array.shape, array.dtype, cast(Any, copy), order=order)[...] = array
    return copy


def _by_the_bus(array: Array) -> Reduction | str | None:
    """Or else the reason why not, if that is worth reporting."""
    link, at_hand = _link.installed, _pickler.pickle_at_hand()
    if link is None or (at_hand and not at_hand.takes_arrays):
        return None
    if at_hand is None or (destination := at_hand.destination) is None:
        return "the pickle of an array was not for a queue, a pool or a Pipe"
    if array.dtype.hasobject or not array.dtype.isnative:
        return "an array had Python objects, or a foreign byte order"
    order: Order = "F" if array.flags.fnc else "C"
    try:
        if destination.kind is not Kind.BATCH and not link.call(destination.pipe_at):
            return "the broker cannot watch the connection that an array was for"
        copy = link.allocating(array.nbytes, lambda bus: _copy_to(bus, array, order), warns=False)
        if copy is None:
            return _link.NO_ROOM
        message = at_hand.message_at(link)
    except Error as error:
        return _link.NO_BROKER if isinstance(error, BrokerLost) else "the system refused the bus a resource"
    message.arrays += 1
    return _array_from, (*message.add(copy)[1], array.dtype, array.shape, order)


def reduce_array(array: Array) -> Any:
    if array.nbytes >= LEAST_BYTES and (outcome := _by_the_bus(array)):
        if not isinstance(outcome, str):
            return outcome
        _report.fell_back[outcome] += 1
    return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
