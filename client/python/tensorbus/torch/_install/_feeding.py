"""What happens as an item goes into a queue: its pickle is tied to the pipe, or its error is passed on.

The stock feeder thread prints the error and drops the item, so whoever waits for that item waits for ever.
"""

import contextlib
import logging
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue, SimpleQueue
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from tensorbus import _pickling
from tensorbus.torch import _private
from tensorbus.torch._install._patches import Patches

_queue_class: Any = Queue
_stock_worker_loop = getattr(*_private.WORKER_LOOP, None)


class _ThreadState(threading.local):
    passes_errors_on = False
    feeds_a_loader = False
    # In a feeder thread: the code of its loop, and the pipe that it writes to.
    feeder: tuple[object, object] = (None, None)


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
        # A loader's batches go with their worker, since it keeps its queue open after its last batch.
        if not _thread.feeds_a_loader:
            ends = (getattr(handler, "__self__", None) for handler in handlers)
            writer = next((end for end in ends if isinstance(end, Connection) and end.writable), None)
            _thread.feeder = (stock_feed.__code__, writer) if writer else (None, None)
        stock_feed(*arguments)

    return staticmethod(feed)


def _wrap_simple_put(stock_put: Callable[[Any, Any], None]) -> object:
    def put(queue: Any, obj: Any) -> None:
        with _pickling.Destination(queue._writer, obj):
            stock_put(queue, obj)

    return put


def _wrap_close(stock_close: Callable[[Any], None]) -> object:
    def close(queue: Any) -> None:
        stock_close(queue)
        # The stock leaves this to the feeder thread, which a process that only reads does not have. A thread
        # that is in get() must not lose its message.
        if queue._thread is None and queue._rlock._semlock._count() == 0:
            queue._reader.close()

    return close


def patch_queues(patches: Patches) -> None:
    stock_dumps = vars(ForkingPickler)["dumps"].__func__

    def dumps(cls: type, item: Any, protocol: int | None = None) -> Any:
        # An item's own __reduce__ may call this again, and must get its errors.
        passes_errors_on, _thread.passes_errors_on = _thread.passes_errors_on, False
        # A callback may run in a feeder thread too, and pickle for another pipe.
        loop, writer = _thread.feeder
        is_fed = sys._getframe(1).f_code is loop
        try:
            with _pickling.Destination(writer, item) if is_fed else contextlib.nullcontext():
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
    patches.wrap(Queue, "close", _wrap_close)
    patches.wrap(SimpleQueue, "put", _wrap_simple_put)
    patches.wrap(*_private.WORKER_LOOP, _wrap_worker_loop)
