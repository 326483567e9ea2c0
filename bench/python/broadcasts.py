"""A gibibyte goes from one host to two others. The hosts are network namespaces, with two ranks each."""

import functools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import tensorbus
from hosts import can_make_networks, on_hosts
from reports import at_most, medians_of, print_head
from tensorbus.distributed import broadcast

BYTES = 1 << 30
TENSORS = 256
WARM = "dist.broadcast of one flat tensor"
FRESH = "The same, into a new tensor"
NAMES = {f"A readonly name of {TENSORS} tensors": True, "A writable one": False}


def measure(rank: int) -> dict[str, float]:
    dist.init_process_group("gloo")
    bus, one_for_each_host = tensorbus.connect(), dist.new_group([0, 2, 4])
    takes_part = rank % 2 == 0
    flat = torch.ones(BYTES if takes_part else 0, dtype=torch.uint8)
    if rank == 0:
        for name, readonly in NAMES.items():
            bus.put(name, [part.clone() for part in flat.chunk(TENSORS)], readonly)

    def timed(work: Callable[[], object]) -> list[float]:
        dist.barrier()
        start = time.perf_counter()
        kept = work()
        dist.barrier()
        seconds = time.perf_counter() - start
        del kept
        return [seconds]

    def bare(*, fresh: bool) -> torch.Tensor:
        tensor = torch.empty_like(flat) if fresh and rank > 0 else flat
        if takes_part:
            dist.broadcast(tensor, 0, one_for_each_host)
        return tensor

    def of_name(name: str) -> list[float]:
        seconds = timed(functools.partial(broadcast, name, 0))
        if rank in (2, 4):
            assert sum(part.numel() * int(part.min()) for part in bus.get(name)) == BYTES
            bus.delete(name)
        return seconds

    turns = {
        work: functools.partial(timed, functools.partial(bare, fresh=work == FRESH)) for work in (WARM, FRESH)
    }
    return medians_of(turns | {name: functools.partial(of_name, name) for name in NAMES}, 7)


def print_table() -> None:
    if not can_make_networks():
        print("\nThe broadcast is left out, because this user cannot make network namespaces.")
        return
    times = on_hosts(measure, patience=600)[0]
    print_head("1 GiB to two other hosts", "Median", "Ratio")
    for work, seconds in times.items():
        ratio = seconds / times[WARM]
        verdict = at_most(ratio, 1.15) if work in NAMES else f"{ratio:.2f}"
        print(f"| {work} | {seconds * 1e3:.0f} ms | {verdict} |")
