"""Times tensorbus beside torch.multiprocessing and Ray, and prints a Markdown table."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import transports
import workloads
from transports import CHANNEL, INSTALL, RAY, TORCH_DEFAULT, TORCH_FILES

ALL = (CHANNEL, INSTALL, TORCH_DEFAULT, TORCH_FILES, RAY)
LOADERS = (INSTALL, TORCH_DEFAULT, TORCH_FILES)
SIZES = {"A scalar": 4, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
SIZES |= {"64 MiB": 64 << 20, "256 MiB": 256 << 20, "1 GiB": 1 << 30}

Turn = Callable[[transports.Peer], list[float]]


@dataclasses.dataclass
class Row:
    work: str
    turn: Turn
    rounds: int
    targets: dict[str, float]
    """How many times faster than the faster torch strategy."""
    contenders: tuple[str, ...] = ALL
    nbytes: int | None = None


def size_row(label: str, nbytes: int) -> Row:
    targets = dict.fromkeys((CHANNEL, INSTALL), 5 if nbytes == 64 << 20 else 1)
    turn = functools.partial(workloads.private_tensor, nbytes=nbytes)
    return Row(f"{label}, private, sent and read", turn, 3 if nbytes > 64 << 20 else 7, targets, ALL, nbytes)


def loader_row(work: str, dataset: type, targets: dict[str, float]) -> Row:
    return Row(work, functools.partial(workloads.epoch, dataset_class=dataset), 5, targets, LOADERS)


ROWS = [
    Row("Round trip of a shared 4 KiB tensor", workloads.round_trip, 20, {CHANNEL: 2.5, INSTALL: 1.3}),
    Row("A dict of 1,000 private 4 KiB tensors", workloads.private_dict, 7, {CHANNEL: 10, INSTALL: 3}),
    loader_row("DataLoader from memory, a batch", workloads.InMemory, {INSTALL: 4}),
    loader_row("DataLoader that decodes JPEGs, a batch", workloads.Jpegs, {}),
    *(size_row(label, nbytes) for label, nbytes in SIZES.items()),
    Row(
        "64 MiB, private, sent and each page touched",
        functools.partial(workloads.private_tensor, nbytes=64 << 20, reply=transports.touch),
        7,
        {},
    ),
]

peer_of = functools.cache(transports.start)


def take_turn(contender: str, turn: Turn) -> list[float]:
    return turn(peer_of(contender))


def start_peer(contender: str) -> None:
    peer_of(contender)


def close_peer(contender: str) -> None:
    peer_of(contender).close()


@contextlib.contextmanager
def driver(contender: str) -> Iterator[Callable[[Turn], list[float]]]:
    """A process that takes this contender's turns."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(start_peer, contender).result()
        try:
            yield lambda turn: pool.submit(take_turn, contender, turn).result()
        finally:
            pool.submit(close_peer, contender).result()


@contextlib.contextmanager
def own_broker() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSORBUS_SOCKET"] = f"{folder}/bus.sock"
        with subprocess.Popen(["tensorbusd", "--quota", "8GiB"], stderr=subprocess.PIPE) as broker:
            try:
                broker.stderr.readline()
                yield
            finally:
                broker.terminate()


def measure(row: Row, drivers: dict[str, Callable[[Turn], list[float]]]) -> dict[str, float]:
    """Median seconds. Contenders take turns in a shuffled order."""
    samples: dict[str, list[float]] = {name: [] for name in row.contenders if name in drivers}
    order = random.Random(0)
    for _ in range(row.rounds):
        for name in order.sample(list(samples), len(samples)):
            samples[name] += drivers[name](row.turn)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def cell(row: Row, medians: dict[str, float], name: str) -> str:
    if name not in medians:
        return ""
    seconds = medians[name]
    text = f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
    if name not in (CHANNEL, INSTALL):
        return text
    speedup = min(medians[TORCH_DEFAULT], medians[TORCH_FILES]) / seconds
    if name not in row.targets:
        return f"{text}, **{speedup:.2f}**"
    target = row.targets[name]
    return f"{text}, **{speedup:.2f}** (≥ {target}: {'met' if speedup >= target else 'MISSED'})"


def leave_the_network() -> bool:
    """Restarts this program in a network namespace that has only loopback. False if it may not make one."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return True
    unshare = ["unshare", "--net"] + ["--map-root-user"] * (os.getuid() != 0)
    if subprocess.run([*unshare, "true"], check=False).returncode == 0:
        os.execvp("unshare", [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv])
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="?", default="", help="run only the rows that have this text")
    parser.add_argument("--sizes", type=Path, help="write time against size here, for plot.py")
    arguments = parser.parse_args()

    contenders = ALL
    if not leave_the_network():
        print("Ray is left out, because this user cannot make a network namespace.\n")
        contenders = ALL[:-1]
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    # torch's default takes a descriptor for each tensor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    by_size = {}
    with own_broker(), contextlib.ExitStack() as stack:
        drivers = {name: stack.enter_context(driver(name)) for name in contenders}
        print(f"\n| Work | {' | '.join(contenders)} |\n|---|{'---:|' * len(contenders)}")
        for row in (row for row in ROWS if arguments.work in row.work):
            medians = measure(row, drivers)
            print(
                f"| {row.work} | {' | '.join(cell(row, medians, name) for name in contenders)} |", flush=True
            )
            if row.nbytes:
                by_size[row.nbytes] = medians
    if arguments.sizes:
        arguments.sizes.write_text(json.dumps(by_size))


if __name__ == "__main__":
    main()
