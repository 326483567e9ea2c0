"""One call, as its worker has it."""

import math
from typing import Any, NoReturn

from tensorbus import _native
from tensorbus._codec._encode import checked_copy, encode_quickly
from tensorbus._errors import InvalidArgument
from tensorbus._waits import Patience, poller_for

_NO_VALUE: Any = object()


class Request:
    """It comes from a `Server`. If it is dropped unanswered, its caller gets RemoteError. Thread-safe.

    No answer waits for the caller. Each returns False, and does nothing, if the request is cancelled.
    """

    __slots__ = ("__weakref__", "_bus", "_native", "value")

    def __init__(self, bus: _native.Bus, request: _native.Request, value: Any) -> None:
        self._bus = bus
        self._native: _native.Request | None = request
        self.value = value

    @property
    def cancelled(self) -> bool:
        """Whether its caller has stopped waiting."""
        request = self._native
        return request is not None and request.cancelled()

    def reply(self, value: object = _NO_VALUE, *, copy: bool | None = None) -> bool:
        """The answer. With no value it ends a stream, and is None to `call`."""
        if value is not _NO_VALUE:
            return self._reply(value, math.inf, checked_copy(copy))
        was_wanted = self._unanswered().end()
        self._native = None
        return was_wanted

    def send(self, part: object, *, copy: bool | None = None) -> bool:
        """One part of a streamed answer."""
        return self._send(part, math.inf, checked_copy(copy))

    async def areply(self, value: object = _NO_VALUE, *, copy: bool | None = None) -> bool:
        """`reply` for asyncio."""
        if value is _NO_VALUE:
            return self.reply()
        return await poller_for(self._bus).send(self._bus, self._reply, value, checked_copy(copy), math.inf)

    async def asend(self, part: object, *, copy: bool | None = None) -> bool:
        """`send` for asyncio."""
        poller = poller_for(self._bus)
        await poller.flush(math.inf)
        return await poller.send(self._bus, self._send, part, checked_copy(copy), math.inf)

    def fail(self, why: object) -> bool:
        """The caller gets RemoteError with this text. An exception gives its type and its message."""
        was_wanted = self._unanswered().fail(failure_text(why))
        self._native = None
        return was_wanted

    def __getattr__(self, name: str) -> NoReturn:
        if name in self.__slots__:
            raise InvalidArgument(
                "the loop over the server has let go of this request, since only its variable had it. To "
                "use a request later, pass it as an argument or keep it in a list."
            )
        raise AttributeError(f"a Request has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a request belongs to its process. Pass its value.")

    def _unanswered(self) -> _native.Request:
        if (request := self._native) is None:
            raise InvalidArgument("the request has been answered")
        return request

    def _reply(self, value: object, patience: Patience, copy: bool | None) -> bool:
        was_wanted = self._unanswered().answer(encode_quickly(self._bus, value, copy), True, patience, copy)
        self._native = None
        return was_wanted

    def _send(self, part: object, patience: Patience, copy: bool | None) -> bool:
        return self._unanswered().answer(encode_quickly(self._bus, part, copy), False, patience, copy)


def failure_text(why: object) -> str:
    text = f"{type(why).__name__}: {why}" if isinstance(why, BaseException) else str(why)
    return text.encode(errors="backslashreplace").decode()
