"""Makes a task of a `Pool` fail when its tensors cannot travel, and frees what a terminated pool leaves.

The stock worker would die of such an error, or the stock thread for results would, and the pool would wait
for that task for ever.
"""

import pickle
from collections.abc import Callable
from multiprocessing.pool import Pool
from multiprocessing.queues import SimpleQueue
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from tensorbus import _pickling
from tensorbus._errors import Error
from tensorbus.torch._install._patches import Patches

_pool_class: Any = Pool

# The first two items name the task.
Message = tuple[Any, ...]


def _raise(error: Error) -> NoReturn:
    raise error


def _load_task(job: int, index: int, pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Error as error:
        return job, index, _raise, (error,), {}


def _load_result(job: int, index: int, pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Error as error:
        return job, index, (False, error)


class _Call:
    """Unpickles as the function's result."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def _dumps(writer: Any, message: Message | None, load: Callable[[int, int, bytes], Any]) -> Any:
    with _pickling.Destination(writer, message) as destination:
        pickled = ForkingPickler.dumps(message)
    if message is None or not destination.has_tickets:
        return pickled
    return pickle.dumps(_Call(load, *message[:2], bytes(pickled)))


class _ResultQueue(SimpleQueue):  # type: ignore[type-arg]
    _writer: Any
    _wlock: Any

    def put(self, obj: Message | None) -> None:
        try:
            pickled = _dumps(self._writer, obj, _load_result)
        except Error as error:
            # The stock worker would hide the error's class in a MaybeEncodingError.
            pickled = pickle.dumps(obj and (*obj[:2], (False, error)))
        with self._wlock:
            self._writer.send_bytes(pickled)


def _wrap_setup(stock_setup: Callable[[Any], None]) -> object:
    def setup_queues(pool: Any) -> None:
        stock_setup(pool)
        if type(pool._outqueue) is not SimpleQueue:
            return
        pool._outqueue.__class__ = _ResultQueue
        writer = pool._inqueue._writer
        pool._quick_put = lambda task: writer.send_bytes(_dumps(writer, task, _load_task))

    return setup_queues


class _FailingTasks:
    """The queue of tasks, for a worker that could not be sent its initializer's tensors."""

    def __init__(self, tasks: Any, error: Error) -> None:
        self._tasks = tasks
        self._writer = tasks._writer
        self._error = error

    def get(self) -> Message | None:
        task = self._tasks.get()
        return task and (*task[:2], _raise, (self._error,), {})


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
        if is_first and isinstance(pool._outqueue, _ResultQueue):
            queues: list[Any] = [pool._inqueue, pool._outqueue]
            for queue in queues:
                queue._reader.close()

    return terminate


def patch_pools(patches: Patches) -> None:
    patches.wrap(Pool, "_setup_queues", _wrap_setup)
    patches.wrap(Pool, "_maintain_pool", _wrap_maintain)
    patches.wrap(Pool, "terminate", _wrap_terminate)
