"""What a pickle is wrapped in if it has arrays on the bus, or has tensors there and is a pool's.

Its tickets are redeemed before all else. So nothing stays behind if the rest fails to load, and nothing is
lost if the pipe is closed while that takes its time.
"""

import pickle
from typing import Any

from tensorbus import _link
from tensorbus._errors import Error
from tensorbus._install._destinations import Kind
from tensorbus._install._failures import Call, raise_error
from tensorbus._install._messages import Message, Reduction

# With this, a few messages with arrays fill a pipe. So a sender still waits for a slow receiver.
_PADDING = bytes(16 << 10)


def is_needed(kind: Kind, messages: list[Message]) -> bool:
    return any(message.arrays or kind in (Kind.TASK, Kind.RESULT) for message in messages)


def enclose(kind: Kind, item: Any, messages: list[Message], pickled: bytes) -> bytes:
    padding = _PADDING if any(message.arrays for message in messages) else b""
    contents = [message.redemption for message in messages], pickled, padding
    if kind in (Kind.TASK, Kind.RESULT):
        return pickle.dumps(Call(_open_in_a_pool, kind is Kind.TASK, item[:2], contents))
    return pickle.dumps(Call(_open, *contents))


def _open(redemptions: list[Reduction], pickled: bytes, _padding: bytes) -> Any:
    try:
        for redeem, arguments in redemptions:
            _link.redeemed[arguments[-1]] = redeem(*arguments)
        return pickle.loads(pickled)
    finally:
        for _, arguments in redemptions:
            _link.redeemed.pop(arguments[-1], None)


def _open_in_a_pool(is_task: bool, task: tuple[int, int], contents: Any) -> Any:
    """An error would end the worker or the thread for results, and the task would never be finished."""
    try:
        return _open(*contents)
    except Error as error:
        return (*task, raise_error, (error,), {}) if is_task else (*task, (False, error))
