"""Ways to have another process run a function on a value. A process uses one: they have global state."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.multiprocessing as mp

import tensorbus
import tensorbus.torch
from ray_cluster import start_ray

CHANNEL = "channel"
INSTALL = "install()"
TORCH_DEFAULT = "torch file_descriptor"
TORCH_FILES = "torch file_system"
RAY = "Ray"
ALL = (CHANNEL, INSTALL, TORCH_DEFAULT, TORCH_FILES, RAY)

FLOATS_IN_A_PAGE = 1024

Reply = Callable[[Any], Any]


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def read(tensor: torch.Tensor) -> float:
    """Reads every byte."""
    return tensor.max().item()


def touch(tensor: torch.Tensor) -> float:
    """Reads one element of each page."""
    return read(tensor[::FLOATS_IN_A_PAGE])


def read_each(tensors: dict[int, torch.Tensor]) -> float:
    return min(read(tensor) for tensor in tensors.values())


def last_size(tensors: dict[str, torch.Tensor]) -> float:
    return next(reversed(tensors.values())).shape[0] - 1


def fallbacks(_: None) -> dict[str, int]:
    return tensorbus.report().fell_back


REPLIES: list[Reply] = [echo, read, touch, read_each, last_size, fallbacks]


class Peer:
    """A forked process at the end of two queues."""

    def __init__(self, name: str, there: tuple[Callable, Callable], back: tuple[Callable, Callable]) -> None:
        self.name = name
        (self._send, receive), (answer, self._receive) = there, back

        def serve() -> None:
            while request := receive():
                reply = REPLIES[request[0]](request[1])
                del request
                answer(reply)

        self._process = mp.get_context("fork").Process(target=serve, daemon=True)
        self._process.start()

    def ask(self, reply: Reply, value: object) -> Any:
        self._send((REPLIES.index(reply), value))
        return self._receive()

    def share(self, tensor: torch.Tensor) -> object:
        return self.ask(echo, tensor)

    def close(self) -> None:
        self._send(None)
        self._process.join()


class RayPeer:
    """An actor."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._ray = start_ray(self._folder.name)

        class Actor:
            def run(self, reply: int, value: object) -> Any:
                return REPLIES[reply](value)

        self._actor = self._ray.remote(Actor).remote()

    def ask(self, reply: Reply, value: object) -> Any:
        return self._ray.get(self._actor.run.remote(REPLIES.index(reply), value))

    def share(self, tensor: torch.Tensor) -> object:
        return self._ray.put(tensor)

    def close(self) -> None:
        self._ray.shutdown()
        self._folder.cleanup()


def start(name: str) -> Peer | RayPeer:
    if name == RAY:
        return RayPeer()
    if name == CHANNEL:
        bus = tensorbus.connect()
        there, back = bus.channel("there"), bus.channel("back")
        return Peer(name, (there.send, there.recv), (back.send, back.recv))
    if name == INSTALL:
        tensorbus.torch.install()
    else:
        mp.set_sharing_strategy(name.removeprefix("torch "))
    there, back = mp.get_context("fork").Queue(), mp.get_context("fork").Queue()
    return Peer(name, (there.put, there.get), (back.put, back.get))
