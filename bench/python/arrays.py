"""Times NumPy arrays through multiprocessing, with tensorbus.install() and without the package."""

import concurrent.futures
import contextlib
import functools
import importlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from reports import at_least, medians_of, own_broker, print_head

FORK = multiprocessing.get_context("fork")
SIZES = {"8 bytes": 8, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "256 KiB": 256 << 10, "1 MiB": 1 << 20}
SIZES |= {"16 MiB": 16 << 20, "64 MiB": 64 << 20, "512 MiB": 512 << 20}
IMAGES = {"84×84×3": (84, 84, 3), "480×640×3": (480, 640, 3), "1080×1920×3": (1080, 1920, 3)}  # noqa: RUF001
Turn = Callable[[], list[float]]


def answer_each(receive: Callable[[], np.ndarray], send: Callable[[int], None]) -> None:
    while True:
        send(int(receive()[-1]))


@functools.cache
def ends_of(kind: str) -> tuple[Callable[[np.ndarray], None], Callable[[], int]]:
    if kind == "Queue":
        there, back = FORK.Queue(), FORK.Queue()
        ours, theirs = (there.put, back.get), (there.get, back.put)
    else:
        near, far = FORK.Pipe()
        ours, theirs = (near.send, near.recv), (far.recv, far.send)
    FORK.Process(target=answer_each, args=theirs, daemon=True).start()
    return ours


def crossings(kind: str, nbytes: int) -> list[float]:
    """Each is from the send until the receiver has answered with the array's last element."""
    (send, receive), array, seconds = ends_of(kind), np.ones(nbytes // 8), []
    for number in range(max(2, min(100, (64 << 20) // nbytes))):
        array[-1] = number
        start = time.perf_counter()
        send(array)
        assert receive() == number
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


class Camera(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(256)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, **_options: Any) -> tuple[np.ndarray, dict]:
        return self.step(0)[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return np.full(self.observation_space.shape, action, np.uint8), 0.0, False, False, {}


def steps(shape: tuple[int, ...], shared_memory: bool) -> list[float]:
    cameras, seconds = 4 * [functools.partial(Camera, shape)], []
    with contextlib.closing(gymnasium.vector.AsyncVectorEnv(cameras, shared_memory, context="fork")) as four:
        four.reset()
        for action in range(30):
            start = time.perf_counter()
            images = four.step(np.full(4, action))[0]
            seconds.append(time.perf_counter() - start)
            assert (images[:, -1, -1, -1] == action).all()
    return seconds[5:]


def install() -> None:
    importlib.import_module("tensorbus").install()


@contextlib.contextmanager
def driver(set_up: Callable[[], None] | None) -> Iterator[Callable[..., list[float]]]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up) as pool:
        yield lambda *call: pool.submit(*call).result()


def as_time(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def main() -> None:
    with own_broker(), driver(None) as stock, driver(install) as installed:

        def both(*call: Any) -> dict[str, Turn]:
            return {"with": lambda: installed(*call), "without": lambda: stock(*call)}

        print_head(
            "An array of",
            *(
                f"{kind}, {what}"
                for kind in ("Queue", "Pipe")
                for what in ("with", "without", "times faster")
            ),
        )
        for label, nbytes in SIZES.items():
            cells = []
            for kind in "Queue", "Pipe":
                ours, theirs = medians_of(
                    both(crossings, kind, nbytes), 3 if nbytes > 64 << 20 else 9 if nbytes > 1 << 20 else 60
                ).values()
                target = 8 if (kind, nbytes) == ("Queue", 64 << 20) else 0.91
                cells += [as_time(ours), as_time(theirs), at_least(theirs / ours, target)]
            print(f"| {label} | {' | '.join(cells)} |", flush=True)

        print_head(
            "A step of four environments", "With", "Without", "Times faster", "gymnasium's shared memory"
        )
        for label, shape in IMAGES.items():
            turns = both(steps, shape, False) | {"its own": functools.partial(stock, steps, shape, True)}
            ours, theirs, its_own = medians_of(turns, 5).values()
            cells = [as_time(ours), as_time(theirs), f"**{theirs / ours:.2f}**", as_time(its_own)]
            print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
