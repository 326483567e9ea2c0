"""A million records: the memory of eight readers, and the time of a read."""

import functools
import multiprocessing
import pickle
import random
import time
from collections.abc import Callable, Sequence

import numpy as np

import tensorbus
from reports import at_most, medians_of, print_head
from support import MIB, Child, memory_of

COUNT = 1_000_000
WORKERS = 8
Make = Callable[[int], object]


def annotation(number: int) -> dict[str, object]:
    boxes = [[number * 0.5, 1.5, 20.0, float(box)] for box in range(number % 4)]
    return {
        "id": number,
        "file": f"train/{number:09}.jpg",
        "caption": "a cat " * (number % 9),
        "boxes": boxes,
    }


KINDS: dict[str, Make] = {
    "A path": lambda number: f"/datasets/images/train/class_{number % 1000}/{number:09}.jpg",
    "Bytes, up to 400": lambda number: b"x" * (number % 401),
    "A nested annotation": annotation,
    "Tokens in an array": lambda number: {"id": number, "tokens": np.arange(number % 64, dtype=np.int32)},
}


def copies_held(name: str) -> float:
    """What the readers' summed PSS grows by, over the list's size."""
    together = multiprocessing.Barrier(WORKERS)

    def read() -> int:
        # A forked interpreter comes to own the pages that its code writes, whatever it reads.
        for _ in tensorbus.SharedList("warm-up"):
            pass
        together.wait()
        before = memory_of("self", "Pss")
        together.wait()
        records = tensorbus.SharedList(name)
        assert sum(1 for _ in records) == COUNT
        together.wait()
        after = memory_of("self", "Pss")
        together.wait()
        return after - before

    return sum(child.result() for child in [Child(read) for _ in range(WORKERS)]) / size_of(name)


def size_of(name: str) -> int:
    return sum(part.nbytes for part in tensorbus.connect().get(name, framework="numpy").values())


def read_times(name: str, make: Make) -> dict[str, float]:
    """The pickles are in the processor's cache. Of the list's records, only those read in order are."""
    records, chance = tensorbus.SharedList(name), random.Random(0)

    def from_list(order: Callable[[], Sequence[int]]) -> list[float]:
        indexes = order()
        start = time.perf_counter()
        for index in indexes:
            records[index]
        return [(time.perf_counter() - start) / len(indexes)]

    def from_pickles() -> list[float]:
        pickles = [
            pickle.dumps(make(index), pickle.HIGHEST_PROTOCOL)
            for index in chance.sample(range(COUNT), 10_000)
        ]
        start = time.perf_counter()
        for pickled in pickles:
            pickle.loads(pickled)
        return [(time.perf_counter() - start) / len(pickles)]

    assert repr(records[12345]) == repr(make(12345))
    turns = {
        "random": lambda: from_list(lambda: chance.sample(range(COUNT), 10_000)),
        "in order": lambda: from_list(lambda: range(chance.randrange(COUNT - 10_000), COUNT)[:10_000]),
    }
    return medians_of(turns | {"pickle": from_pickles}, 21)


def build(name: str, make: Make, count: int) -> float:
    start = time.perf_counter()
    tensorbus.SharedList(name, map(make, range(count)), tag=str(make))
    return time.perf_counter() - start


def print_table() -> None:
    print_head(
        "A million records",
        "Size",
        "Build",
        "Copies in 8 readers",
        "pickle.loads",
        "A read, in order",
        "At random",
    )
    for name, make in KINDS.items():
        Child(functools.partial(build, "warm-up", make, 1000)).result()
        seconds = Child(functools.partial(build, name, make, COUNT)).result()
        copies, times = copies_held(name), read_times(name, make)
        print(
            f"| {name} | {size_of(name) / MIB:.0f} MiB | {seconds:.1f} s | {at_most(copies, 1.1)} "
            f"| {times['pickle'] * 1e6:.2f} µs | {at_most(times['in order'] / times['pickle'], 2)} "
            f"| {at_most(times['random'] / times['pickle'], 2)} |",
            flush=True,
        )
