"""Has contenders take turns at rows of work, each in a process of its own, and prints a Markdown table."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import multiprocessing
from collections.abc import Callable, Iterator

import tensorbus
import transports
from reports import at_least, medians_of, own_broker, print_head
from transports import ALL, CHANNEL, INSTALL, TORCH_DEFAULT, TORCH_FILES

Turn = Callable[[transports.Peer], list[float]]
Driver = Callable[[Turn], list[float]]


@dataclasses.dataclass
class Row:
    work: str
    turn: Turn
    rounds: int
    targets: dict[str, float]
    """How many times faster than the faster torch strategy."""
    contenders: tuple[str, ...] = ALL
    nbytes: int | None = None


peer_of = functools.cache(transports.start)


def take_turn(contender: str, turn: Turn) -> list[float]:
    """Raises if a turn of `install()` has not been on the bus, since its time would be torch's."""
    peer, before = peer_of(contender), tensorbus.report()
    seconds = turn(peer)
    if contender == INSTALL:
        after = tensorbus.report()
        reasons = [*after.fell_back, *peer.ask(transports.fallbacks, None)]
        if reasons or after == before:
            raise RuntimeError(f"install() fell back: {'; '.join(reasons) or 'nothing went on the bus'}")
    return seconds


def start_peer(contender: str) -> None:
    peer_of(contender)


def close_peer(contender: str) -> None:
    peer_of(contender).close()


@contextlib.contextmanager
def driver(contender: str) -> Iterator[Driver]:
    """A process that takes this contender's turns."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(start_peer, contender).result()
        try:
            yield lambda turn: pool.submit(take_turn, contender, turn).result()
        finally:
            pool.submit(close_peer, contender).result()


@contextlib.contextmanager
def drivers_of(contenders: tuple[str, ...]) -> Iterator[dict[str, Driver]]:
    with own_broker(), contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(driver(name)) for name in contenders}


def measure(row: Row, drivers: dict[str, Driver]) -> dict[str, float]:
    turns = {name: functools.partial(drivers[name], row.turn) for name in row.contenders if name in drivers}
    return medians_of(turns, row.rounds)


def cell(row: Row, medians: dict[str, float], name: str) -> str:
    if name not in medians:
        return ""
    seconds = medians[name]
    text = f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
    if name not in (CHANNEL, INSTALL):
        return text
    speedup = min(medians[peer] for peer in (TORCH_DEFAULT, TORCH_FILES) if peer in medians) / seconds
    if name not in row.targets:
        return f"{text}, **{speedup:.2f}**"
    return f"{text}, {at_least(speedup, row.targets[name])}"


def print_table(rows: list[Row], drivers: dict[str, Driver]) -> list[dict[str, float]]:
    """Returns each row's medians."""
    print_head("Work", *drivers)
    medians = []
    for row in rows:
        medians.append(measure(row, drivers))
        print(f"| {row.work} | {' | '.join(cell(row, medians[-1], name) for name in drivers)} |", flush=True)
    return medians
