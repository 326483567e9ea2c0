import gc
import multiprocessing
import os
import tempfile

import pytest
import torch

import tensorbus
import tensorbus.torch
from support import PATIENCE, Broker, Child

# OpenMP's threads do not survive a fork.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# This rebuilds torch's pool in the child. Otherwise autograd's threads race to do so, and one may abort.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@pytest.fixture(autouse=True)
def broker(request, monkeypatch):
    """Every test has its own, and connect() reaches that one. `@pytest.mark.quota("8MiB")` limits it."""
    marker = request.node.get_closest_marker("quota")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        broker = Broker(f"{folder}/bus.sock", marker.args[0] if marker else "4GiB")
        monkeypatch.setenv("TENSORBUS_SOCKET", broker.socket)
        monkeypatch.setenv("TENSORBUS_KEY_FILE", f"{folder}/key")
        yield broker
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
        broker.kill()


@pytest.fixture
def bus(broker):
    with tensorbus.connect(broker.socket) as bus:
        yield bus


@pytest.fixture
def from_child(bus):
    """Receives the value that another process made and sent before it exited."""

    def receive(make, **options):
        with bus.channel("from child") as channel:
            Child(lambda: channel.send(make())).result()
            return channel.recv(PATIENCE, **options)

    return receive


@pytest.fixture
def installed(bus):
    tensorbus.torch.install(bus)
    yield
    tensorbus.torch.uninstall()


@pytest.fixture
def no_collector():
    """Memory must come back when its last view goes, with no help from the cycle collector."""
    gc.disable()
    yield
    gc.enable()
