"""Streams records into a few readonly storages. docs/reference/files.md gives the format."""

import array
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tensorbus import _native
from tensorbus._dataset import _records
from tensorbus._errors import InvalidArgument
from tensorbus._native import Tensor

Chunks = list[tuple[Tensor, Tensor]]

# A chunk is built in private memory and then copied. Its size follows the list's, so that chunks stay few.
_LEAST_CHUNK_BYTES = 16 << 20
_MOST_CHUNK_BYTES = 1 << 30
_GROWTH = 0.25


def _keys_of(chunk: int) -> tuple[str, str]:
    return f"records.v1.{chunk}.data", f"records.v1.{chunk}.ends"


def _with_progress(records: Iterable[object], name: str) -> Iterable[object]:
    if not (sys.stderr and sys.stderr.isatty()):
        return records
    from tqdm import tqdm  # noqa: PLC0415

    # tqdm's own thread would make a later fork unsafe, and its own lock would fix the start method.
    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    shown: Iterable[object] = bar(records, desc=f"building {name!r}", unit=" records", leave=False)
    return shown


def _seal(bus: _native.Bus, data: bytearray, ends: "array.array[int]") -> tuple[Tensor, Tensor]:
    def fill(places: list[Tensor]) -> None:
        memoryview(places[0])[:] = data
        memoryview(places[1])[:] = memoryview(ends).cast("B")

    data_storage, ends_storage = bus.make_readonly([len(data), len(ends) * ends.itemsize], fill)
    sealed_ends = _native.tensor_of(ends_storage, "int64", [len(ends)], [1], 0, _native.Flags())
    return _native.all_bytes(data_storage), sealed_ends


def pack(bus: _native.Bus, name: str, records: Iterable[object]) -> dict[str, Tensor]:
    """The value of a list's name. It has at least one chunk."""
    chunks: Chunks = []
    data, ends = bytearray(), array.array("q")
    packed_bytes, chunk_bytes = 0, _LEAST_CHUNK_BYTES
    for index, record in enumerate(_with_progress(records, name)):
        if len(data) >= chunk_bytes:
            chunks.append(_seal(bus, data, ends))
            packed_bytes += len(data)
            chunk_bytes = min(max(int(packed_bytes * _GROWTH), _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES)
            data, ends = bytearray(), array.array("q")
        data += _records.write(record, index)
        ends.append(len(data))
    chunks.append(_seal(bus, data, ends))
    return as_value(chunks)


def as_value(chunks: Chunks) -> dict[str, Tensor]:
    return {key: part for n, chunk in enumerate(chunks) for key, part in zip(_keys_of(n), chunk, strict=True)}


def chunks_of(value: object, name: str) -> Chunks:
    parts = value if isinstance(value, dict) else {}
    keys = [_keys_of(chunk) for chunk in range(len(parts) // 2)]
    if not keys or not all(isinstance(parts.get(key), Tensor) for pair in keys for key in pair):
        raise InvalidArgument(
            f"the value named {name!r} is not a SharedList. Delete it, or use another name."
        )
    return [(parts[data], parts[ends]) for data, ends in keys]
