"""Brings a sender's error to whoever waits for the item, since a queue would only drop that."""

import logging
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from tensorbus import _link
from tensorbus._codec._torch_adapter import torch_adapter
from tensorbus._errors import Error
from tensorbus._install._destinations import Kind


def raise_error(error: Error) -> NoReturn:
    raise error


class Call:
    """Unpickles as the function's result."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def in_place_of(kind: Kind, item: Any, error: Exception) -> bytes | None:
    """What to send for an item that could not be pickled. None if the error is to take its usual course."""
    if kind is Kind.BATCH and (_link.installed or isinstance(error, Error)):
        return pickle.dumps(torch_adapter().failed_batch(item))
    if not isinstance(error, Error):
        return None
    if kind is Kind.RESULT:
        # The stock worker would hide the error's class in a MaybeEncodingError.
        return pickle.dumps((*item[:2], (False, error)))
    # A QueueListener would die of the error, and a fault in logging must not stop a program.
    if kind is Kind.QUEUE and not isinstance(item, logging.LogRecord):
        traceback.print_exc()
        return pickle.dumps(Call(raise_error, error))
    return None
