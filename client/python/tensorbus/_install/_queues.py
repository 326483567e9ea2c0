"""Frees what a closed queue or a terminated pool leaves, and reports a worker that cannot start."""

from collections.abc import Callable
from multiprocessing.pool import Pool
from multiprocessing.queues import Queue, SimpleQueue
from typing import Any

from tensorbus._errors import Error
from tensorbus._install._failures import raise_error
from tensorbus._install._patches import Patches

_pool_class: Any = Pool


def _wrap_close(stock_close: Callable[[Any], None]) -> object:
    def close(queue: Any) -> None:
        stock_close(queue)
        # The stock leaves this to the feeder thread, which a process that only reads does not have. A thread
        # that is in get() must not lose its message.
        if queue._thread is None and queue._rlock._semlock._count() == 0:
            queue._reader.close()

    return close


class _FailingTasks:
    """The queue of tasks, for a worker that could not be sent its initializer's tensors."""

    def __init__(self, tasks: Any, error: Error) -> None:
        self._tasks = tasks
        self._writer = tasks._writer
        self._error = error

    def get(self) -> tuple[Any, ...] | None:
        task = self._tasks.get()
        return task and (*task[:2], raise_error, (self._error,), {})


def _wrap_maintain(stock_maintain: Callable[..., None]) -> object:
    def maintain_pool(*arguments: Any) -> None:
        try:
            stock_maintain(*arguments)
        except Error as error:
            *workers, tasks, results, _initializer, _initargs, most_tasks, wraps_errors = arguments
            queues = _FailingTasks(tasks, error), results
            _pool_class._repopulate_pool_static(*workers, *queues, None, (), most_tasks, wraps_errors)

    return staticmethod(maintain_pool)


def _wrap_terminate(stock_terminate: Callable[[Any], None]) -> object:
    def terminate(pool: Any) -> None:
        # A second call returns at once, while another thread's first may still be reading.
        is_first = pool._terminate.still_active()
        stock_terminate(pool)
        # The stock leaves these open until the pool is collected, and so its unread messages would stay.
        if is_first and type(pool._outqueue) is SimpleQueue:
            queues: list[Any] = [pool._inqueue, pool._outqueue]
            for queue in queues:
                queue._reader.close()

    return terminate


def patch_queues(patches: Patches) -> None:
    patches.wrap(Queue, "close", _wrap_close)
    patches.wrap(Pool, "_maintain_pool", _wrap_maintain)
    patches.wrap(Pool, "terminate", _wrap_terminate)
