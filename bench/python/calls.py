"""Times calls of a service beside two channels, a Ray actor, and ZeroMQ's and iceoryx2's request and reply.

Each request and each answer is a new private array, and its receiver gets an array and checks it.
"""

import asyncio
import contextlib
import ctypes
import functools
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import iceoryx2
import numpy as np
import zmq
import zmq.asyncio

import tensorbus
from ray_cluster import leave_the_network, start_ray
from reports import at_least, at_most, medians_of, own_broker, print_head
from small_messages import iceoryx2_node

SIZES = {"4 KiB tensor": 4 << 10, "150 KiB image": 224 * 224 * 3}
TASKS = 1000
Ask = Callable[[np.ndarray], np.ndarray]
AskLater = Callable[[np.ndarray], Awaitable[np.ndarray]]


def answer_to(request: np.ndarray) -> np.ndarray:
    return np.full(len(request), request[-1])


def serve_calls(_folder: str, name: str = "calls") -> None:
    for request in tensorbus.connect().serve(name):
        request.reply(answer_to(request.value))


def serve_channels(_folder: str) -> None:
    bus = tensorbus.connect()
    there, back = bus.channel("there"), bus.channel("back")
    while True:
        back.send(answer_to(there.recv()))


def ask_channels(_folder: str) -> Ask:
    bus = tensorbus.connect()
    there, back = bus.channel("there"), bus.channel("back")
    return lambda request: there.send(request) or back.recv()


def serve_zeromq(folder: str) -> None:
    socket = zmq.Context().socket(zmq.REP)
    socket.connect(f"ipc://{folder}/zeromq")
    while True:
        socket.send(answer_to(np.frombuffer(socket.recv(), np.uint8)))


def ask_zeromq(folder: str) -> Ask:
    socket = zmq.Context().socket(zmq.REQ)
    socket.bind(f"ipc://{folder}/zeromq")
    return lambda request: socket.send(request) or np.frombuffer(socket.recv(), np.uint8)


class Iceoryx2End:
    """Neither end can sleep, so each way has an event beside it."""

    def __init__(self, folder: str, out: str, back: str) -> None:
        self._node = iceoryx2_node(folder)
        payload = iceoryx2.Slice[ctypes.c_uint8]
        self._service = self._named("calls").request_response(payload, payload).open_or_create()
        self._notifier = self._named(out).event().open_or_create().notifier_builder().create()
        self._listener = self._named(back).event().open_or_create().listener_builder().create()
        self._held: Any = None

    def _named(self, name: str) -> Any:
        return self._node.service_builder(iceoryx2.ServiceName.new(name))

    @staticmethod
    def _array_of(message: Any) -> np.ndarray:
        payload = message.payload()
        return np.frombuffer((ctypes.c_uint8 * payload.len()).from_address(payload.as_ptr()), np.uint8)

    def _send(self, port: Any, array: np.ndarray) -> Any:
        message = port.loan_slice_uninit(len(array))
        self._array_of(message)[:] = array
        sent = message.assume_init().send()
        self._notifier.notify()
        return sent

    def _receive(self, port: Any) -> Any:
        while (message := port.receive()) is None:
            self._listener.blocking_wait()
        return message

    def serve(self, ready: Any) -> None:
        server = self._service.server_builder().initial_max_slice_len(max(SIZES.values())).create()
        ready.set()
        while True:
            request = self._receive(server)
            self._send(request, answer_to(self._array_of(request)))
            request.delete()

    def asker(self) -> Ask:
        client = self._service.client_builder().initial_max_slice_len(max(SIZES.values())).create()

        def ask(request: np.ndarray) -> np.ndarray:
            self._held = None
            pending = self._send(client, request)
            self._held = self._receive(pending), pending
            return self._array_of(self._held[0])

        return ask


def serve_iceoryx2(folder: str, ready: Any) -> None:
    Iceoryx2End(folder, "back", "there").serve(ready)


@contextlib.contextmanager
def process_of(work: Callable[..., None], *arguments: object) -> Iterator[None]:
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def ray_actor(folder: str) -> Iterator[Ask]:
    class Actor:
        def run(self, request: np.ndarray) -> np.ndarray:
            return np.full(len(request), request[-1])

    ray = start_ray(folder)
    try:
        actor = ray.remote(Actor).remote()
        yield lambda request: ray.get(actor.run.remote(request))
    finally:
        ray.shutdown()


def take_turn(ask: Ask, nbytes: int, count: int, pause: float) -> list[float]:
    seconds = []
    # A queue that has been idle starts on the socket.
    for number in range(-50, count):
        if pause and number >= 0:
            time.sleep(pause)
        start = time.perf_counter()
        assert ask(np.full(nbytes, number % 256, np.uint8))[-1] == number % 256
        seconds.append(time.perf_counter() - start)
    return seconds[50:]


def one_caller(folder: str, with_ray: bool) -> None:
    with contextlib.ExitStack() as stack:
        ready = multiprocessing.get_context("spawn").Event()
        for work, *more in (serve_calls,), (serve_channels,), (serve_zeromq,), (serve_iceoryx2, ready):
            stack.enter_context(process_of(work, folder, *more))
        ready.wait()
        askers = {
            "`call`": tensorbus.connect().service("calls").call,
            "Two channels": ask_channels(folder),
            "iceoryx2": Iceoryx2End(folder, "there", "back").asker(),
            "ZeroMQ": ask_zeromq(folder),
        }
        if with_ray:
            askers["Ray actor"] = stack.enter_context(ray_actor(folder))
        print_head("Each way", *askers, "Over two channels", "Over the best peer")
        for (work, nbytes), (pace, count, pause) in itertools.product(
            SIZES.items(), [("", 200, 0), (", paced", 40, 0.001)]
        ):
            turns = {
                name: functools.partial(take_turn, ask, nbytes, count, pause) for name, ask in askers.items()
            }
            own, channels, *peers = medians = list(medians_of(turns, 20).values())
            cells = [
                *(f"{seconds * 1e6:.0f} µs" for seconds in medians),
                at_most(own / channels, 1.5),
                at_most(own / min(peers), 1),
            ]
            print(f"| {work}{pace} | {' | '.join(cells)} |", flush=True)


class ZeromqCaller:
    """A DEALER socket spreads the requests over the workers, and one task hands out the answers."""

    def __init__(self, folder: str) -> None:
        self._socket = zmq.asyncio.Context().socket(zmq.DEALER)
        self._socket.bind(f"ipc://{folder}/zeromq")
        self._numbers = itertools.count()
        self._waiting: dict[bytes, asyncio.Future[np.ndarray]] = {}
        self._reader = asyncio.ensure_future(self._read())

    async def _read(self) -> None:
        while True:
            number, _, answer = await self._socket.recv_multipart()
            self._waiting.pop(number).set_result(np.frombuffer(answer, np.uint8))

    async def ask(self, request: np.ndarray) -> np.ndarray:
        number = b"%d" % next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        await self._socket.send_multipart([number, b"", request])
        return await answer


async def under_load(ask: AskLater, nbytes: int) -> tuple[float, float]:
    """Calls a second, and the seconds of the slowest in a hundred."""
    seconds = []

    async def ask_on(number: int) -> None:
        for _ in range(10):
            start = time.perf_counter()
            assert (await ask(np.full(nbytes, number % 256, np.uint8)))[-1] == number % 256
            seconds.append(time.perf_counter() - start)

    began = time.perf_counter()
    await asyncio.gather(*map(ask_on, range(TASKS)))
    return len(seconds) / (time.perf_counter() - began), statistics.quantiles(seconds, n=100)[-1]


async def many_callers(folder: str) -> None:
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(process_of(serve_calls, folder, "many"))
            stack.enter_context(process_of(serve_zeromq, folder))
        askers = {"`acall`": tensorbus.connect().service("many").acall, "ZeroMQ": ZeromqCaller(folder).ask}
        print_head(
            f"{TASKS:,} tasks, 2 workers: rate (p99)", *askers, "Rate over ZeroMQ's", "p99 over ZeroMQ's"
        )
        for work, nbytes in SIZES.items():
            # The first two rounds let all workers start.
            rounds = [[await under_load(ask, nbytes) for ask in askers.values()] for _ in range(9)]
            own, peer = np.median(rounds[2:], axis=0)
            cells = [f"{rate:,.0f}/s ({p99 * 1e3:.0f} ms)" for rate, p99 in (own, peer)]
            cells += [at_least(own[0] / peer[0], 1), at_most(own[1] / peer[1], 1)]
            print(f"| {work} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    if not (with_ray := leave_the_network()):
        print("Ray is left out, because this user cannot make a network namespace.")
    with own_broker(), tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        one_caller(first, with_ray)
        asyncio.run(many_callers(second))


if __name__ == "__main__":
    main()
