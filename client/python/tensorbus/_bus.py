"""The handle to a broker."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from tensorbus import _arguments, _making, _meta, _native
from tensorbus._arguments import FrameworkName, Shape, seconds, text
from tensorbus._channel import Channel, Subscription
from tensorbus._codec import _classes
from tensorbus._codec._decode import decode
from tensorbus._codec._encode import checked_copy, encode, encode_with_classes
from tensorbus._errors import InvalidArgument, MissingArgument
from tensorbus._native import Tensor
from tensorbus._server import Server
from tensorbus._service import Service
from tensorbus._waits import Patience, poller_for

_open_buses: "weakref.WeakValueDictionary[int, Bus]" = weakref.WeakValueDictionary()


class Bus:
    """A handle to a broker. Get one from `connect`. It is thread-safe, and can be passed to a child process.

    A timeout is in seconds, and None waits for ever. Waits release the GIL and end on Ctrl-C.

    Sending calls share the tensors that are on the bus, and copy private ones once, as they do a readonly
    one that this process has written. With `copy=True` they copy all, and with `copy=False` they raise
    instead of copying. For cuda tensors they first wait for torch's current stream.

    Receiving calls give each tensor as the kind that was sent, unless `framework` names one.
    """

    def __init__(self, handle: _native.Bus) -> None:
        if not isinstance(handle, _native.Bus):
            raise TypeError("a Bus comes from tensorbus.connect()")
        self._native = handle
        self._owners: weakref.WeakSet[Channel] = weakref.WeakSet()
        _open_buses[id(self)] = self

    @property
    def socket(self) -> Path:
        """Where the broker listens."""
        return self._native.socket()

    def empty(self, shape: Shape, dtype: Any = "float32", device: object = "cpu") -> Tensor:
        """A row-major tensor in a new storage, whose bytes may be anything.

        `dtype` is a name, or a dtype of NumPy or torch. `device` is "cpu", "meta" or a GPU such as
        "cuda:0", or in a dry run any of torch's. Raises OutOfMemory, and Unavailable if there is no such GPU.
        """
        return self._allocate(shape, dtype, device, zeroed=False)

    def zeros(self, shape: Shape, dtype: Any = "float32", device: object = "cpu") -> Tensor:
        """As `empty`, with every byte zero."""
        return self._allocate(shape, dtype, device, zeroed=True)

    def share(self, value: Any, *, copy: bool | None = None, framework: FrameworkName | None = None) -> Any:
        """A new value of the same structure, with every tensor on the bus. The caller's is left alone."""
        chosen = _arguments.framework(framework)
        encoded, classes = encode_with_classes(self._native, value, copy)
        shared = self._native.share(encoded, checked_copy(copy))
        return decode(shared, chosen, _classes.with_classes(classes))

    def materialize(self, value: Any, device: object = None) -> Any:
        """The same structure and aliasing, with real memory for each meta storage. The rest is left as it is.

        A storage is bound once, to zeros on `device`, or else on the device that it stands for, or else on
        the cpu. Every process gets that same memory for as long as the meta storage lives.

        It binds all or none. Raises OutOfMemory, and InvalidArgument if a storage is bound on another device
        or has outgrown its binding.
        """
        return _meta.materialize(self._native, value, None if device is None else _arguments.device(device))

    def put(
        self,
        name: str,
        value: object,
        readonly: bool = False,
        *,
        copy: bool | None = None,
        tag: str | None = None,
    ) -> int:
        """Keeps the value under `name`, replacing any other at one stroke, and returns its version.

        Readers of the old version keep it. `readonly` takes a snapshot that nobody can change.
        `get_or_create` with the same `tag` takes this value, and does not make it anew.
        """
        return self._native.put(
            text(name, "name"),
            encode(self._native, value, copy),
            bool(readonly),
            checked_copy(copy),
            _arguments.tag(tag),
        )

    def get(self, name: str, timeout: float | None = 0, *, framework: FrameworkName | None = None) -> Any:
        """Waits up to `timeout` for the name to appear, and then raises NotFound."""
        return self.get_versioned(name, 0, timeout, framework=framework)[1]

    def get_versioned(
        self,
        name: str,
        newer_than: int = 0,
        timeout: float | None = 0,
        *,
        framework: FrameworkName | None = None,
    ) -> tuple[int, Any]:
        """The version and the value, once there is a version above `newer_than`.

        Raises NotFound, or Timeout if there is only an older one.
        """
        return self._get(name, newer_than, seconds(timeout), framework)

    async def aget(
        self, name: str, timeout: float | None = 0, *, framework: FrameworkName | None = None
    ) -> Any:
        """`get` for asyncio."""
        return (await self.aget_versioned(name, 0, timeout, framework=framework))[1]

    async def aget_versioned(
        self,
        name: str,
        newer_than: int = 0,
        timeout: float | None = 0,
        *,
        framework: FrameworkName | None = None,
    ) -> tuple[int, Any]:
        """`get_versioned` for asyncio."""
        poller, deadline = poller_for(self._native), _arguments.deadline(timeout)
        get = functools.partial(self._get, name, newer_than, framework=framework)
        line = self, text(name, "name"), _arguments.count(newer_than, "newer_than", 0)
        return await poller.in_turn(line, deadline, lambda: poller.run(get, deadline))

    def get_or_create(
        self,
        name: str,
        make: Callable[[], object],
        tag: str | None = None,
        readonly: bool = False,
        timeout: float | None = None,
        *,
        framework: FrameworkName | None = None,
    ) -> Any:
        """Of all callers in all processes, one runs `make` and puts its result, and all return that value.

        If `make` raises, or its process dies, a waiter takes over. A value that was made under another tag is
        made anew. `timeout` bounds the wait for another caller's `make`.
        """
        chosen = _arguments.framework(framework)
        if not callable(make):
            raise TypeError(f"make must be a function that returns the value, not {type(make).__name__}")
        _, value = _making.get_or_create(
            self._native,
            text(name, "name"),
            lambda: _making.Made(encode(self._native, make())),
            _arguments.tag(tag),
            bool(readonly),
            seconds(timeout),
        )
        return decode(value, chosen)

    def delete(self, name: str) -> None:
        """Deletes the name. Whoever has its tensors keeps them. Raises NotFound."""
        self._native.delete(text(name, "name"))

    def names(self) -> list[str]:
        """All names, sorted."""
        return self._native.names()

    def save(self, name: str, path: str | os.PathLike[str]) -> int:
        """Writes the name to a safetensors file, as `tensorbus save` does, and returns the version written.

        The file is replaced at one stroke. Raises NotFound.
        """
        return self._native.save(text(name, "name"), _arguments.path(path, "path"))

    def load(
        self, name: str, path: str | os.PathLike[str], *, device: object = "cpu", tag: str | None = None
    ) -> int:
        """As `tensorbus load`: puts a file or a model's folder under a readonly name. Returns the version."""
        version, complaints = self._native.load(
            text(name, "name"), _arguments.path(path, "path"), _arguments.device(device), _arguments.tag(tag)
        )
        for complaint in complaints:
            warnings.warn(complaint, RuntimeWarning, stacklevel=2)
        return version

    def channel(
        self,
        name: str,
        capacity: int | None = None,
        *,
        owned: bool = False,
        framework: FrameworkName | None = None,
    ) -> Channel:
        """Opens the channel, and makes it if it is new, with a capacity of 64 unless one is given.

        Raises InvalidArgument if it exists with another capacity than the one given.

        An `owned` channel starts empty, takes the capacity that is given, and ends with this handle. Closing
        that finishes it. If the handle goes in any other way, receivers drain it and get OwnerGone. Raises
        Unavailable while it has another owner.
        """
        _arguments.framework(framework)
        handle = self._native.channel(text(name, "name"), _arguments.capacity(capacity), bool(owned))
        channel = Channel(self, name, handle, framework)
        if owned:
            self._owners.add(channel)
        return channel

    def serve(
        self, name: str, capacity: int | None = None, *, framework: FrameworkName | None = None
    ) -> Server:
        """Makes this process a worker of the service. `capacity` requests may wait there, at first 64."""
        return Server(self._native, text(name, "name"), _arguments.capacity(capacity), framework)

    def service(self, name: str, *, framework: FrameworkName | None = None) -> Service:
        """A handle to call the service with. That need have no worker yet."""
        return Service(self, text(name, "name"), framework)

    def delete_channel(self, name: str) -> None:
        """Drops the channel's values, and its handles get Closed. Raises NotFound."""
        self._native.delete_channel(text(name, "name"))

    def subscribe(
        self,
        topic: str,
        capacity: int = 4,
        overflow: Literal["drop_oldest", "block"] | None = None,
        *,
        framework: FrameworkName | None = None,
    ) -> Subscription:
        """A queue of what is published from now on.

        `overflow` must be given. While the queue is full, "drop_oldest" loses its oldest value to each new
        one, and with "block" the publishers wait.
        """
        if overflow is None:
            raise MissingArgument(
                "subscribe needs overflow='drop_oldest', which loses values while this subscriber is "
                "behind, or overflow='block', which makes publishers wait for it"
            )
        if overflow not in ("drop_oldest", "block"):
            raise InvalidArgument(f"overflow must be 'drop_oldest' or 'block', not {overflow!r}")
        capacity = _arguments.count(capacity, "capacity", 1)
        _arguments.framework(framework)
        handle = self._native.subscribe(text(topic, "topic"), capacity, overflow == "block")
        return Subscription(self, topic, handle, framework)

    def publish(
        self, topic: str, value: object, timeout: float | None = None, *, copy: bool | None = None
    ) -> None:
        """Gives the value to every subscriber. It waits only for a full one that asked to block."""
        self._native.publish(
            text(topic, "topic"), encode(self._native, value, copy), seconds(timeout), checked_copy(copy)
        )

    def ticket(
        self,
        value: object,
        uses: int = 1,
        ttl: float | None = None,
        linger: float | None = 300,
        *,
        copy: bool | None = None,
    ) -> str:
        """A URL-safe, unguessable string that stands for the value at this broker.

        It lasts until it is used up or cancelled, for `ttl` seconds, or `linger` seconds after this process
        has gone.
        """
        terms = _arguments.count(uses, "uses", 1), seconds(ttl, "ttl"), seconds(linger, "linger")
        return self._native.ticket(encode(self._native, value, copy), *terms, checked_copy(copy))

    def redeem(self, ticket: str, *, framework: FrameworkName | None = None) -> Any:
        """The ticket's value. Raises NotFound if it is used up, cancelled, expired or another broker's."""
        chosen = _arguments.framework(framework)
        return decode(self._native.redeem(text(ticket, "ticket")), chosen)

    def cancel(self, ticket: str) -> bool:
        """Ends the ticket. False if it had ended already."""
        return self._native.cancel(text(ticket, "ticket"))

    def stats(self) -> dict[str, Any]:
        """What `tensorbus stats --json` prints."""
        return self._native.stats()

    def close(self) -> None:
        """Ends this handle, its waits, and the handles that it opened. It ends no tensor."""
        _open_buses.pop(id(self), None)
        self._native.close()

    def __enter__(self) -> "Bus":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        for channel in list(self._owners):
            channel.__exit__(kind)
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _connect_again, (str(self.socket), self._native.broker_id())

    def __repr__(self) -> str:
        return f"<tensorbus.Bus {str(self.socket)!r}>"

    def _get(
        self, name: str, newer_than: int, patience: Patience, framework: FrameworkName | None
    ) -> tuple[int, Any]:
        chosen = _arguments.framework(framework)
        version, value, _, _ = self._native.get(
            text(name, "name"), _arguments.count(newer_than, "newer_than", 0), patience
        )
        return version, decode(value, chosen)

    def _allocate(self, shape: Shape, dtype: Any, device: object, *, zeroed: bool) -> Tensor:
        return self._native.allocate(
            _arguments.shape(shape), _arguments.dtype(dtype), _arguments.device(device), zeroed, may_plan=True
        )


def another_handle(bus: _native.Bus) -> _native.Bus:
    """To the same broker, whatever listens at its path by now. It is closed apart from the first."""
    return _native.connect_again(bus.socket(), bus.broker_id())


def _connect_again(socket: str, broker_id: int) -> Bus:
    return Bus(_native.connect_again(socket, broker_id))


def open_buses() -> list[Bus]:
    return [bus for reference in _open_buses.valuerefs() if (bus := reference()) is not None]


def connect(socket: str | os.PathLike[str] | None = None, *, label: str | None = None) -> Bus:
    """Connects to the broker at `socket`, or at $TENSORBUS_SOCKET, or else to this user's default broker.

    Only the default broker is started on demand. Raises BrokerLost or PermissionDenied.
    `label` is what listings and errors call this process from now on, in place of its script's name.
    """
    if socket is not None and "\0" in os.fsdecode(socket):
        raise InvalidArgument(f"a socket's path cannot have a zero byte: {socket!r}")
    label = None if label is None else text(label, "label")
    handle = _native.connect(socket)
    if label is not None:
        handle.set_label(label)
    return Bus(handle)
