"""Times round trips of small arrays beside iceoryx2, ZeroMQ and a pipe, and prints a Markdown table.

Each message is a new private array of 4 KiB, and its receiver gets an array and checks it.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import iceoryx2
import numpy as np
import zmq

import tensorbus
from reports import at_most, own_broker, print_head

ITEMS = 512
ROUNDS = 30
LAST = -1


class Port(NamedTuple):
    send: Callable[[np.ndarray], object]
    receive: Callable[[], np.ndarray]


def channel_port(_folder: str, out: str, back: str, _pipe: Connection) -> Port:
    bus = tensorbus.connect()
    return Port(bus.channel(out).send, bus.channel(back).recv)


def pipe_port(_folder: str, _out: str, _back: str, pipe: Connection) -> Port:
    return Port(pipe.send_bytes, lambda: np.frombuffer(pipe.recv_bytes(), np.int64))


def zeromq_port(folder: str, out: str, back: str, _pipe: Connection) -> Port:
    socket = zmq.Context().socket(zmq.PAIR)
    (socket.bind if out < back else socket.connect)(f"ipc://{folder}/zeromq")
    return Port(socket.send, lambda: np.frombuffer(socket.recv(), np.int64))


def iceoryx2_node(folder: str) -> Any:
    """Its files lie in the folder, or are named after it."""
    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    config = iceoryx2.config.default()
    config.global_cfg.root_path = iceoryx2.Path.new(folder)
    config.global_cfg.prefix = iceoryx2.FileName.new(os.path.basename(folder))
    return iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)


class Iceoryx2Port:
    """A subscriber cannot sleep, so each service has an event beside it."""

    def __init__(self, folder: str, out: str, back: str, _pipe: Connection) -> None:
        self._node = iceoryx2_node(folder)
        payload = iceoryx2.Slice[ctypes.c_int64]
        publishing = self._service(out).publish_subscribe(payload).open_or_create().publisher_builder()
        self._publisher = publishing.initial_max_slice_len(ITEMS).create()
        subscribing = self._service(back).publish_subscribe(payload).open_or_create().subscriber_builder()
        self._subscriber = subscribing.create()
        self._notifier = self._service(out).event().open_or_create().notifier_builder().create()
        self._listener = self._service(back).event().open_or_create().listener_builder().create()
        self._sample: Any = None

    def _service(self, name: str) -> Any:
        return self._node.service_builder(iceoryx2.ServiceName.new(name))

    @staticmethod
    def _array_of(sample: Any) -> np.ndarray:
        return np.frombuffer((ctypes.c_int64 * ITEMS).from_address(sample.payload_ptr), np.int64)

    def send(self, array: np.ndarray) -> None:
        sample = self._publisher.loan_slice_uninit(ITEMS)
        self._array_of(sample)[:] = array
        sample.assume_init().send()
        self._notifier.notify()

    def receive(self) -> np.ndarray:
        self._sample = None
        while self._sample is None:
            self._listener.blocking_wait()
            self._sample = self._subscriber.receive()
        return self._array_of(self._sample)


CHANNEL = "channel"
PORTS = {CHANNEL: channel_port, "iceoryx2": Iceoryx2Port, "ZeroMQ": zeromq_port, "Pipe": pipe_port}


def answer_all(name: str, folder: str, pipe: Connection) -> None:
    port = PORTS[name](folder, "back", "there", pipe)
    pipe.send("ready")
    while (number := port.receive()[-1]) != LAST:
        port.send(np.full(ITEMS, number))


class Contender:
    def __init__(self, port: Port, others: list[int]) -> None:
        self._port = port
        self._processes = [os.getpid(), *others]

    def _cpu_seconds(self) -> float:
        # The id of a process's CPU clock, as clock_getcpuclockid(3) makes it.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._processes)

    def _round_trip(self, number: int, pause: float) -> float:
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        self._port.send(np.full(ITEMS, number))
        assert self._port.receive()[-1] == number
        return time.perf_counter() - start

    def take_turn(self, count: int, pause: float) -> tuple[list[float], float]:
        """The seconds of each round trip, and the CPU time for one."""
        # A channel that has been idle starts on the socket.
        for number in range(100):
            self._round_trip(number, 0)
        cpu_before = self._cpu_seconds()
        seconds = [self._round_trip(number, pause) for number in range(count)]
        return seconds, (self._cpu_seconds() - cpu_before) / count


@contextlib.contextmanager
def contender(name: str, broker: int) -> Iterator[Contender]:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        partner = context.Process(target=answer_all, args=(name, folder, far), daemon=True)
        partner.start()
        near.recv()
        port = PORTS[name](folder, "there", "back", near)
        yield Contender(port, [partner.pid, broker] if name == CHANNEL else [partner.pid])
        port.send(np.full(ITEMS, LAST))
        partner.join()
        del port


def print_row(work: str, turns: dict[str, Callable[[], tuple[list[float], float]]], target: float) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in turns}
    cpu: dict[str, list[float]] = {name: [] for name in turns}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(list(turns), len(turns)):
            times, cpu_time = turns[name]()
            seconds[name] += times
            cpu[name].append(cpu_time)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    cells = [f"{medians[name] * 1e6:.0f} µs ({statistics.median(cpu[name]) * 1e6:.0f})" for name in turns]
    best_peer = min(median for name, median in medians.items() if name != CHANNEL)
    print(f"| {work} | {' | '.join(cells)} | {at_most(medians[CHANNEL] / best_peer, target)} |", flush=True)


def main() -> None:
    with own_broker() as broker, contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(contender(name, broker)) for name in PORTS}
        print_head("Work (CPU time)", *contenders, "Over the best peer")
        for work, count, pause, target in (("Round trip", 500, 0, 0.33), ("Paced", 50, 0.001, 1)):
            turns = {
                name: functools.partial(each.take_turn, count, pause) for name, each in contenders.items()
            }
            print_row(work, turns, target)


if __name__ == "__main__":
    main()
