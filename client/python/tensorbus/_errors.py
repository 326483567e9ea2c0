"""Each error is also the built-in exception that a caller would catch."""

from typing import Any


class Error(Exception):
    """The base of all errors from tensorbus."""

    value: Any = None
    """If a value arrived and could not be converted: that value, with `tensorbus.Tensor` leaves."""

    def __str__(self) -> str:
        # KeyError would quote it.
        return Exception.__str__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


class NotFound(Error, KeyError):
    """There is no such name, channel or ticket."""


class Timeout(Error, TimeoutError):
    """A wait ended. Nothing was sent or consumed."""


class OutOfMemory(Error, MemoryError):
    """The broker's quota, or the system's memory, is used up."""


class BrokerLost(Error, ConnectionError):
    """No broker answers. Tensors stay valid."""


class PermissionDenied(Error, PermissionError):
    """This user may not connect to the broker."""


class InvalidArgument(Error, ValueError):
    """An argument is wrong, a value is past a limit, or a framework cannot represent a tensor."""


class MissingArgument(InvalidArgument, TypeError):
    """An argument was left out that has no safe default."""


class Closed(Error):
    """The handle is closed, or its channel has ended."""


class LateRefusal(Closed):
    """An earlier send was refused. Iteration does not take this for the end of the stream."""


class OwnerGone(Error):
    """The process whose memory a storage borrows has gone, or the owner of a channel has, unfinished."""


class WorkerLost(Error, ConnectionError):
    """The worker that had the request has gone. It may have carried the request out."""


class RemoteError(Error):
    """The worker failed the request, or dropped it unanswered. The message has its text."""


class WouldBlock(Error):
    """A call for asyncio has to wait. It never leaves the package."""


class Unavailable(Error):
    """There is no such device, library or hook, or the system refused a resource."""
