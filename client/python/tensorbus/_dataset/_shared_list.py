"""A dataset of which every process reads one copy."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from tensorbus import _arguments, _making, _native
from tensorbus._bus import Bus, another_handle, connect
from tensorbus._codec._decode import decode
from tensorbus._codec._encode import encode
from tensorbus._dataset import _packing, _records
from tensorbus._dataset._pickled_classes import PickledClasses
from tensorbus._errors import Error, NotFound

_ENDLESS_USES = 2**63 - 1


class SharedList(Sequence[Any]):
    """A read-only sequence of records, kept once on the bus under `name`. It serves as a map-style dataset.

    Of all callers in all processes, one runs `build` and packs the records that it yields. `build` may also
    be the iterable itself. It needs a `tag`, which must change whenever the records would: a list that was
    made under another is made anew, and whoever has the old one keeps it. With no `build`, this opens the
    list that is there. `timeout` bounds the wait for another process's build, and None waits for ever.

    When the quota is short, a list that no process has open may be evicted, and is then built again.

    Each read gives new objects, arrays too, which the caller may change. Pickling it copies no record, and
    carries the classes that are registered.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[], Iterable[object]] | Iterable[object] | None = None,
        *,
        tag: str | None = None,
        timeout: float | None = None,
        bus: Bus | None = None,
    ) -> None:
        if isinstance(build, (str, bytes, os.PathLike)):
            raise TypeError(
                f"build must be the records, or a function that gives them, not {type(build).__name__}"
            )
        if build is not None:
            _arguments.required_tag(tag, "a SharedList that is given records")
        # A handle of its own outlasts the caller's close().
        own = connect() if bus is None else Bus(another_handle(bus._native))

        def make() -> _making.Made:
            if build is None:
                under = "" if tag is None else f" with the tag {tag!r}"
                raise NotFound(f"there is no list named {name!r}{under}, and no function to build it")
            packed = _packing.pack(own._native, name, build() if callable(build) else build)
            return _making.Made(encode(own._native, packed), evictable=True)

        wanted = _arguments.text(name, "name"), make, _arguments.tag(tag), True, _arguments.seconds(timeout)
        _, value = _making.get_or_create(own._native, *wanted)
        self._open(own, name, decode(value, _native.Framework.NONE), PickledClasses())

    def _open(self, bus: Bus, name: str, value: object, classes: PickledClasses) -> None:
        self._bus, self._name, self._pickled_classes = bus, name, classes
        self._chunks = _packing.chunks_of(value, name)
        self._records = _native.Records(self._chunks, functools.partial(_records.assemble, classes.find))
        self._read = self._records.read
        self._tickets: dict[int, str] = {}

    def __len__(self) -> int:
        return self._records.count()

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if index.__class__ is slice:
            return [*map(self._read, range(len(self))[index])]
        return self._read(index)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<tensorbus.SharedList {self._name!r} of {len(self)} records>"

    def __reduce__(self) -> tuple[Any, ...]:
        own_state = {key: item for key, item in vars(self).items() if key not in _OPENED}
        where = self._bus, self._name, _identity(self._chunks), self._ticket()
        return _reopen, (type(self), *where, self._pickled_classes), own_state

    def _ticket(self) -> str:
        """For a receiver that finds the name replaced. It lasts as long as this object in this process."""
        pid = os.getpid()
        if pid not in self._tickets:
            self._tickets[pid] = self._bus.ticket(_packing.as_value(self._chunks), _ENDLESS_USES, linger=0)
            weakref.finalize(self, _cancel, self._bus, self._tickets[pid], pid).atexit = False
        return self._tickets[pid]


# What `_open` sets. Any other attribute is a subclass's.
_OPENED = frozenset(("_bus", "_name", "_pickled_classes", "_chunks", "_records", "_read", "_tickets"))


def _identity(chunks: _packing.Chunks) -> str:
    return chunks[0][0].storage.id


def _cancel(bus: Bus, ticket: str, issuer: int) -> None:
    if os.getpid() == issuer:
        with contextlib.suppress(Error):
            bus.cancel(ticket)


def _reopen(
    cls: type[SharedList], bus: Bus, name: str, identity: str, ticket: str, classes: PickledClasses
) -> SharedList:
    shared = object.__new__(cls)
    with contextlib.suppress(NotFound, ValueError):
        shared._open(bus, name, bus.get(name, framework="tensorbus"), classes)
        if _identity(shared._chunks) == identity:
            return shared
    try:
        shared._open(bus, name, bus.redeem(ticket, framework="tensorbus"), classes)
    except NotFound as error:
        raise NotFound(
            f"the list {name!r} that was pickled has been replaced or deleted. Open it by its name. ({error})"
        ) from None
    return shared
