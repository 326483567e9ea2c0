"""Where a pickle is going, as told by the code that asked for it. A pickle with no tensor never asks."""

import dataclasses
import enum
import threading
from types import CodeType, FrameType
from typing import Any

from tensorbus import _native
from tensorbus._codec import _torch_adapter
from tensorbus._errors import BrokerLost, Error
from tensorbus._frames import variables_of


class Kind(enum.Enum):
    PIPE = enum.auto()  # Its sender hears of an error.
    QUEUE = enum.auto()  # A feeder thread prints an error, and drops the item.
    BATCH = enum.auto()  # The same, for what a loader's worker gives its loader.
    TASK = enum.auto()  # Of a pool.
    RESULT = enum.auto()  # Of a pool's task.


@dataclasses.dataclass
class Destination:
    """The pickle is written to this connection, and nowhere else."""

    kind: Kind
    writer: Any

    def pipe_at(self, bus: _native.Bus) -> int:
        """0 if the broker cannot watch it, as for the socket of a Listener, a Client or a manager."""
        numbers: dict[int, int] = vars(self.writer).setdefault("_tensorbus_pipes", {})
        if bus.broker_id() not in numbers:
            try:
                numbers[bus.broker_id()] = bus.watch_pipe(self.writer.fileno())
            except BrokerLost:
                raise
            except (Error, OSError):
                numbers[bus.broker_id()] = 0
        return numbers[bus.broker_id()]


class _ThreadState(threading.local):
    # A feeder thread serves one queue. This is the code of its loop, and where that writes.
    feeder: tuple[CodeType | None, Destination | None] = None, None


_thread = _ThreadState()


def _function_of(frame: FrameType | None) -> str:
    return "" if frame is None else f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def _of_feeder(variables: dict[str, Any]) -> Destination | None:
    writer = getattr(variables["send_bytes"], "__self__", None)
    if writer is None:
        return None
    if _torch_adapter.registered and _torch_adapter.registered.leads_to_a_loader(writer):
        return Destination(Kind.BATCH, writer)
    # A queue with a handler of its own, as ProcessPoolExecutor's has, reports errors already.
    is_stock = getattr(variables["onerror"], "__module__", None) == "multiprocessing.queues"
    return Destination(Kind.QUEUE if is_stock else Kind.PIPE, writer)


def destination_of(dumps: FrameType | None) -> Destination | None:
    """For the frame that called the pickler."""
    if dumps is None or (sender := dumps.f_back) is None:
        return None
    loop, destination = _thread.feeder
    if sender.f_code is loop:
        return destination
    if _function_of(dumps) != "multiprocessing.reduction.dumps":
        return None
    its_caller = _function_of(sender.f_back)
    match _function_of(sender):
        case "multiprocessing.queues._feed":
            _thread.feeder = sender.f_code, _of_feeder(variables_of(sender))
            return _thread.feeder[1]
        case "multiprocessing.queues.put":
            kind = Kind.RESULT if its_caller == "multiprocessing.pool.worker" else Kind.PIPE
            return Destination(kind, variables_of(sender)["self"]._writer)
        case "multiprocessing.connection.send":
            kind = Kind.TASK if its_caller == "multiprocessing.pool._handle_tasks" else Kind.PIPE
            return Destination(kind, variables_of(sender)["self"])
    return None
