"""Passes an error in a queue's feeder thread on to the receiver.

The stock thread prints the error and drops the item, and so whoever waits for that item waits for ever.
"""

import logging
import pickle
import threading
import traceback
from collections.abc import Callable
from multiprocessing.queues import Queue
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from tensorbus.torch import _private
from tensorbus.torch._install._patches import Patches

_queue_class: Any = Queue
_stock_worker_loop = getattr(*_private.WORKER_LOOP, None)


class _ThreadState(threading.local):
    passes_errors_on = False
    feeds_a_loader = False


_thread = _ThreadState()


def is_loader_worker() -> bool:
    """The feeder thread may start before torch has noted that its process is a worker."""
    return _thread.feeds_a_loader or get_worker_info() is not None


def _raise(error: Exception) -> NoReturn:
    raise error


class _Failure:
    """Raises the error when it is unpickled."""

    def __init__(self, error: Exception) -> None:
        try:
            self._error: Exception = pickle.loads(pickle.dumps(error))
        except Exception:
            self._error = RuntimeError(f"the sender could not pickle an item: {error!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, (self._error,)


def _on_loader_error(error: Exception, item: object) -> None:
    """The stock handler under another name, which marks the queue of a loader's results."""
    _queue_class._on_queue_feeder_error(error, item)


def _worker_loop(*arguments: Any, **keywords: Any) -> None:
    _private.results_queue(arguments)._on_queue_feeder_error = _on_loader_error
    assert _stock_worker_loop is not None
    _stock_worker_loop(*arguments, **keywords)


def _wrap_worker_loop(current: Callable[..., None]) -> object:
    """The result is pickled by name, so it cannot be a closure."""
    global _stock_worker_loop  # noqa: PLW0603
    _stock_worker_loop = current
    return _worker_loop


def _wrap_feed(stock_feed: Callable[..., None]) -> object:
    def feed(*arguments: Any) -> None:
        handlers = [argument for argument in arguments if callable(argument)]
        _thread.feeds_a_loader = _on_loader_error in handlers
        # A queue with a handler of its own, as ProcessPoolExecutor's has, reports errors already.
        _thread.passes_errors_on = _thread.feeds_a_loader or _queue_class._on_queue_feeder_error in handlers
        stock_feed(*arguments)

    return staticmethod(feed)


def patch_queues(patches: Patches) -> None:
    stock_dumps = vars(ForkingPickler)["dumps"].__func__

    def dumps(cls: type, item: Any, protocol: int | None = None) -> Any:
        # An item's own __reduce__ may call this again, and must get its errors.
        passes_errors_on, _thread.passes_errors_on = _thread.passes_errors_on, False
        try:
            return stock_dumps(cls, item, protocol)
        except Exception as error:
            # A QueueListener would die of the error, and a fault in logging must not stop a program.
            if not passes_errors_on or isinstance(item, logging.LogRecord):
                raise
            if _thread.feeds_a_loader:
                return pickle.dumps(_private.failed_batch(item))
            traceback.print_exc()
            return pickle.dumps(_Failure(error))
        finally:
            _thread.passes_errors_on = passes_errors_on

    patches.set_attribute(ForkingPickler, "dumps", classmethod(dumps))
    patches.wrap(Queue, "_feed", _wrap_feed)
    patches.wrap(*_private.WORKER_LOOP, _wrap_worker_loop)
