import enum
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch as _torch

VERSION: str
MAX_DEPTH: int
DTYPES: tuple[str, ...]

class Storage:
    """Bytes with an identity. Two objects are equal if their ids are."""

    @property
    def id(self) -> str:
        """32 hexadecimal digits, the same in every process."""
    @property
    def device(self) -> str:
        """'cpu', 'meta', or 'cuda:N' with this process's index."""
    @property
    def borrowed(self) -> bool:
        """Whether it lasts only as long as the process that lent it."""
    @property
    def nbytes(self) -> int: ...
    @property
    def readonly(self) -> bool: ...

class Tensor:
    """A view of a storage on the bus, which belongs to no framework."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
    @property
    def offset(self) -> int:
        """In elements."""
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def storage(self) -> Storage: ...
    def numpy(self) -> np.ndarray[Any, np.dtype[Any]]:
        """A NumPy array over the same memory."""
    def torch(self) -> _torch.Tensor:
        """A torch tensor over the same memory."""
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, np.dtype[Any]]: ...
    def __jax_array__(self) -> Any: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

class Device:
    @staticmethod
    def cuda(index: int, /) -> Device: ...
    @staticmethod
    def other(type: str, index: int, /) -> Device:
        """For a meta view to stand for. The index is -1 if there is none."""

CPU: Device
META: Device

class Framework(enum.Enum):
    NONE = 0
    NUMPY = 1
    TORCH = 2

class Flags:
    def __init__(
        self,
        conjugate: bool = False,
        negative: bool = False,
        requires_grad: bool = False,
        parameter: bool = False,
        framework: Framework = ...,
        private_pages: int = 0,
    ) -> None: ...
    @property
    def conjugate(self) -> bool: ...
    @property
    def negative(self) -> bool: ...
    @property
    def requires_grad(self) -> bool: ...
    @property
    def parameter(self) -> bool: ...
    @property
    def framework(self) -> Framework: ...
    @property
    def private_pages(self) -> int: ...

def flags_of(tensor: Tensor, /) -> Flags | None:
    """None if no flag is set."""

def all_flags_of(tensor: Tensor, /) -> Flags: ...
def is_valid(storage: Storage, /) -> bool: ...
def all_bytes(of: Storage | Tensor, /) -> Tensor:
    """Of a tensor's readonly storage, torch sees them in that tensor's private pages."""

def capsule(tensor: Tensor, /) -> Any:
    """An unversioned DLPack capsule that leaves the flags out."""

def array_arguments(tensor: Tensor, /) -> tuple[str, Storage, tuple[int, ...], int, tuple[int, ...]] | None:
    """Its dtype, storage and shape, and its offset and strides in bytes. None if NumPy cannot view it."""

def storage_at(address: int, nbytes: int, /) -> Storage | None:
    """The storage around bytes that a buffer or a capsule gave out."""

def tensor_of(
    storage: Storage, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int, flags: Flags, /
) -> Tensor: ...
def grow(meta: Storage, nbytes: int, /) -> None: ...
def meta_of(storage: _torch.UntypedStorage, nbytes: int, /) -> Storage | None:
    """The bus's side of torch's meta storage, grown to the `nbytes` that this has."""

def identify_meta(storage: _torch.UntypedStorage, nbytes: int, bus: Bus, /) -> Storage:
    """The same, which is made on `bus` if there is none."""

def meta_leaf(
    storage: _torch.UntypedStorage,
    nbytes: int,
    bus: Bus,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    flags: Flags,
    /,
) -> Tensor:
    """A view of that."""

def standing_for(meta: Tensor, device: Device, /) -> Tensor: ...
def stands_for_a_device(tensor: Tensor, /) -> bool: ...
def set_dry_run(is_on: bool) -> bool: ...
def new_token() -> Storage:
    """A private storage of no bytes, to have a twin on behalf of memory that the bus does not know."""

def twin_of(storage: Storage, /) -> Storage:
    """From the one MetaConverter of this process."""

def twin_count() -> int: ...

class PrivateView: ...

def leaf_at(
    owner: object,
    base: int,
    base_bytes: int,
    first: int,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    flags: Flags,
    device: Device,
    /,
) -> Tensor | PrivateView:
    """The view whose first element is at `first`, in the allocation at `base`, which `owner` keeps alive."""

def leaf_of_array(
    array: object, root: object, dtype: str, shape: Sequence[int], byte_strides: Sequence[int], /
) -> Tensor | PrivateView | None:
    """For a NumPy array that is a view of `root`. None if its strides are not whole elements."""

def leaf_from_capsule(capsule: object, /) -> Tensor | PrivateView: ...
def torch_storage_of(view: Tensor, /) -> _torch.UntypedStorage | None: ...
def adopt_torch_storage(view: Tensor, candidate: _torch.UntypedStorage, /) -> _torch.UntypedStorage:
    """Makes `candidate` the torch storage under the view, unless another was first. Returns the one."""

def first_torch_view(
    tensor: Tensor, from_capsule: Callable[[Any], _torch.Tensor], new_meta: Callable[..., _torch.Tensor], /
) -> _torch.Tensor | None:
    """None unless the tensor is the whole of a storage that torch has not seen. Flags are left out."""

class Composite:
    def __init__(self, tag: str, fields: dict[Any, Any], /) -> None: ...

class CaptureScope: ...

def wait_for_stream(gpu: int, stream: int, /) -> None: ...
def wait_for_all_streams(gpu: int, /) -> None: ...
def swap_torch_bytes(first: object, second: object, release: tuple[int, int], /) -> None: ...
def hide_from_the_collector(torch_storage: object, /) -> None: ...
def copy_in(tensor: Tensor, address: int, /) -> None: ...
def copy_out(tensor: Tensor, address: int, /) -> None: ...

class Value:
    @property
    def gpus(self) -> list[int]:
        """Of an encoded value: the indexes of those that it lies on."""
    def lone_array(self) -> Any:
        """What `decode` would give, if the value is just a plain NumPy array. Otherwise None."""
    def pin_items(self, device: Device, /) -> None:
        """For a list of tensors."""
    def decode(
        self,
        framework: Framework | None,
        to_numpy: Callable[[Tensor], object],
        to_torch: Callable[[Tensor], object],
        assemble: Callable[[str, dict[Any, Any]], object],
        keys: list[object],
        /,
    ) -> Any:
        """After an exception, `keys` lead to the fault."""

def encode(
    value: object,
    bus: Bus,
    converter_for: Callable[[type], Callable[[Any, Bus], object]],
    convert_key: Callable[[object], object],
    copy: bool | None,
    keys: list[object],
    /,
) -> Value:
    """After an exception, `keys` lead to the fault."""

def encode_lone_array(array: object, /) -> Value | None:
    """For a `numpy.ndarray`. None if it has to be encoded."""

def write_record(
    record: object, take_apart: Callable[[Any], tuple[str | None, object]], keys: list[object], /
) -> bytes:
    """For any type but the built-in ones, `take_apart` gives a tag and its fields, or None and a built-in.

    After an exception, `keys` lead to the fault.
    """

def read_record(record: bytes, assemble: Callable[[str, dict[Any, Any]], object], /) -> Any: ...

class Records:
    def __init__(
        self, chunks: Sequence[tuple[Tensor, Tensor]], assemble: Callable[[str, dict[Any, Any]], object], /
    ) -> None:
        """A chunk is records that lie end to end, and the end of each."""
    def count(self) -> int: ...
    def read(self, index: SupportsIndex, /) -> Any: ...

class ReservedTicket:
    @property
    def text(self) -> str: ...

class Poller:
    def __init__(self, bus: Bus, /) -> None: ...
    def serves(self, bus: Bus, /) -> bool: ...
    def fileno(self) -> int: ...
    def has_output(self) -> bool: ...
    def take(self) -> list[int] | None:
        """The tokens of the calls that are worth another try, or None if all are."""

class Pending:
    """A call that takes this in place of seconds raises WouldBlock in place of waiting."""

    def __init__(self, poller: Poller, token: int, waits: bool, /) -> None: ...
    def is_parked(self) -> bool: ...
    def end_wait(self) -> None: ...
    def cancel(self) -> None: ...
    def ping(self) -> None: ...

class Request:
    def value(self) -> Value: ...
    def cancelled(self) -> bool: ...
    def answer(self, value: Value, is_last: bool, patience: float | Pending, copy: bool | None) -> bool: ...
    def end(self) -> bool: ...
    def fail(self, why: str, /) -> bool: ...

class Server:
    def recv_into(self, arrived: list[Request], most: int, patience: float | Pending, /) -> None: ...
    def put_back(self, requests: list[Request], patience: float | Pending, /) -> None: ...
    def depth(self) -> int: ...
    def close(self, why: str, /) -> None: ...
    def abort(self) -> None: ...

class Call:
    def send(self, value: Value, patience: float | Pending, copy: bool | None) -> None: ...
    def next(self, patience: float | Pending, /) -> tuple[Value | None, bool] | None:
        """A part, and whether it is the last. None if there is none yet."""
    def cancel(self) -> None: ...

class Service:
    def has_room(self) -> bool: ...
    def prepare(self, patience: float | Pending, /) -> Call: ...
    def depth(self) -> int: ...
    def close(self) -> None: ...

class Lease:
    def value(self) -> Value: ...
    def attempt(self) -> int: ...
    def done(self) -> None: ...
    def fail(self) -> None: ...
    def put_back(self) -> None: ...

class Receiver:
    def depth(self) -> int: ...
    def recv_into(self, arrived: list[Value], most: int, patience: float | Pending, /) -> None: ...
    def put_back(self, values: list[Value], patience: float | Pending, /) -> None: ...
    def fileno(self) -> int: ...
    def capacity(self) -> int: ...
    def close(self) -> None: ...

class Channel(Receiver):
    def serial(self) -> int: ...
    def lease(self, patience: float | Pending, attempts: int, /) -> Lease: ...
    def abort(self) -> None: ...
    def send(self, value: Value, patience: float | Pending, copy: bool | None) -> None: ...
    def send_if_plain(self, array: object, seconds: float, /) -> bool:
        """For a `numpy.ndarray`. False if it has to be encoded."""
    def wait_for_room(self, patience: float | Pending, /) -> None: ...
    def flush(self) -> None: ...
    def finish(self) -> None: ...

class Subscription(Receiver):
    def dropped(self) -> int: ...

class WeightsFile:
    """It raises InvalidArgument if the file is damaged."""

    def __init__(self, source: str | os.PathLike[str], /) -> None: ...
    def metadata(self, key: str, /) -> str | None: ...
    def read(self, bus: Bus, /) -> tuple[Value, str | None]:
        """The sealed value, and the tag."""

class NameInfo:
    @property
    def version(self) -> int:
        """0 for a name that has been evicted."""
    @property
    def tag(self) -> str | None: ...
    @property
    def evictable(self) -> bool: ...
    @property
    def cache(self) -> bytes: ...

class Bus:
    def socket(self) -> Path: ...
    def allocate(
        self, shape: Sequence[int], dtype: str, device: Device, zeroed: bool, /, may_plan: bool = False
    ) -> Tensor: ...
    def broker_id(self) -> int: ...
    def make_readonly(self, sizes: Sequence[int], fill: Callable[[list[Tensor]], object], /) -> list[Storage]:
        """`fill` gets the bytes of each, which are cut off from it afterwards."""
    def copy_bytes(self, address: int, nbytes: int, /) -> Tensor: ...
    def borrow(self, address: int, nbytes: int, pipe: int, number: int, /) -> Tensor:
        """Writes `number` to the pipe, as 8 bytes, when the loan ends or fails."""
    def share(self, value: Value, copy: bool | None) -> Value: ...
    def seal(self, value: Value, previous: Value | None = None, upload_to: Device = ...) -> Value:
        """The snapshot that a readonly put takes. It shares what has not changed since `previous`."""
    def materialize(self, value: Value, device: Device | None) -> Value: ...
    def describe(self, name: str, /) -> NameInfo | None: ...
    def inspect(self, name: str, /) -> Value:
        """As `get`, but it opens no GPU and counts as no use."""
    def save(self, name: str, file: str | os.PathLike[str], /) -> int: ...
    def load(
        self, name: str, source: str | os.PathLike[str], device: Device, tag: str | None
    ) -> tuple[int, list[str]]:
        """The version, and warnings."""
    def put(
        self,
        name: str,
        value: Value,
        readonly: bool,
        copy: bool | None,
        tag: str | None = None,
        metadata: bytes = b"",
        cache: bytes = b"",
    ) -> int: ...
    def get(
        self, name: str, newer_than: int, patience: float | Pending, /
    ) -> tuple[int, Value, str | None, bytes]:
        """The version, the value, the tag and the metadata."""
    def get_or_create(
        self,
        name: str,
        make: Callable[[], tuple[Value, bool, bytes]],
        tag: str | None,
        readonly: bool,
        newer_than: int,
        patience: float | Pending,
    ) -> tuple[int, Value]: ...
    def delete(self, name: str, /) -> None: ...
    def names(self) -> list[str]: ...
    def channel(self, name: str, capacity: int | None, owned: bool) -> Channel: ...
    def serve(self, name: str, capacity: int | None) -> Server: ...
    def service(self, name: str, /) -> Service: ...
    def set_label(self, label: str, /) -> None: ...
    def rejoin(self, name: str, capacity: int, serial: int, /) -> Channel: ...
    def delete_channel(self, name: str, /) -> None: ...
    def subscribe(self, topic: str, capacity: int, blocks: bool, /) -> Subscription: ...
    def publish(self, topic: str, value: Value, patience: float | Pending, copy: bool | None) -> None: ...
    def ticket(self, value: Value, uses: int, ttl: float, linger: float, copy: bool | None) -> str: ...
    def reserve_ticket(self) -> ReservedTicket: ...
    def issue(
        self, ticket: ReservedTicket, value: Value, linger: float, pipe: int, lasts_while_held: bool, /
    ) -> None:
        """For a list of tensors. It copies those in private memory, and refuses those of another broker."""
    def redeem(self, ticket: str, /) -> Value: ...
    def watch_pipe(self, descriptor: int, /) -> int: ...
    def cancel(self, ticket: str, /) -> bool: ...
    def stats(self) -> dict[str, Any]: ...
    def close(self) -> None: ...

def connect(socket: str | os.PathLike[str] | None) -> Bus: ...
def connect_again(socket: str | os.PathLike[str], broker_id: int, /) -> Bus: ...
def write_file(file: str | os.PathLike[str], value: Value, tag: str | None, metadata: str) -> None: ...
def set_default_label(label: str, /) -> None: ...
def bus_of(storage: Storage, /) -> Bus | None:
    """The broker at which the storage has its id."""
