import os
import tempfile
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorbus
from gpu_support import Worker, download
from support import Broker, report_of
from tensorbus.distributed import broadcast
from tensorbus.torch import shared_module

# More than two of a broadcast's chunks.
WEIGHT = torch.arange(10 << 20, dtype=torch.float32).view(-1, 1024)


def tied(weight):
    module = nn.ParameterDict({"weight": nn.Parameter(weight), "row": nn.Parameter(weight[3])})
    module["again"] = module["weight"]
    return module


def attach_and_check(bus, build):
    module = shared_module("model", build, skeleton=lambda: tied(torch.empty(WEIGHT.shape)), tag="1")
    assert module["weight"].is_cuda
    assert module["again"] is module["weight"]
    assert torch.equal(download(module["weight"].detach()), WEIGHT)
    assert torch.equal(download(module["row"].detach()), WEIGHT[3])
    yield tensorbus.storage_id(module["row"])


def build_on_the_gpu():
    return tied(WEIGHT.cuda())


def never():
    raise AssertionError("it was built twice")


def test_four_workers_hold_one_copy_on_the_gpu_which_outlives_its_builder(bus):
    builder = Worker(attach_and_check, build_on_the_gpu)
    identity = next(builder)
    builder.kill()
    workers = [Worker(attach_and_check, never) for _ in range(4)]
    assert [next(worker) for worker in workers] == [identity] * 4
    assert [device["live_bytes"] for device in bus.stats()["devices"]] == [WEIGHT.nbytes]


def use_cache(bus, build, folder):
    module = shared_module("model", build, tag="1", cache=folder)
    assert (module["again"] is module["weight"], module["weight"].is_cuda, module["host"].is_cuda) == (
        True,
        True,
        False,
    )
    assert torch.equal(download(module["row"].detach()), WEIGHT[3])
    yield tensorbus.storage_id(module["row"]) == tensorbus.storage_id(module["weight"])


def build_on_both():
    module = build_on_the_gpu()
    module["host"] = nn.Parameter(torch.ones(4))
    return module


def test_a_model_comes_back_from_its_cache_on_the_devices_that_it_was_built_on(bus, tmp_path):
    for build in build_on_both, never:
        worker = Worker(use_cache, build, tmp_path)
        assert next(worker)
        worker.kill()
        assert [(name["bytes"], name["device_bytes"]) for name in report_of("ls")] == [(16, WEIGHT.nbytes)]
        bus.delete("model")


def take_part(_, rank, socket, file):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TENSORBUS_SOCKET": socket}
    if rank == 0:
        shared_module("model", build_on_the_gpu, skeleton=lambda: tied(torch.empty(WEIGHT.shape)), tag="1")
    yield
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    failing_copies = mock.patch.object(torch.Tensor, "copy_", side_effect=RuntimeError("worn out"))
    with failing_copies if rank else nullcontext(), pytest.raises(tensorbus.Unavailable, match="worn out"):
        broadcast("model", 0)
    assert tensorbus.connect().names() == ([] if rank else ["model"])
    broadcast("model", 0)
    yield from attach_and_check(None, never)


def test_a_broadcast_over_gloo_carries_a_gpus_storages_to_another_broker_or_fails_in_all(broker):
    with tempfile.TemporaryDirectory() as folder:
        other = Broker(f"{folder}/other.sock", "64MiB")
        try:
            source = Worker(take_part, 0, broker.socket, f"{folder}/store")
            receiver = Worker(take_part, 1, other.socket, f"{folder}/store")
            next(source), next(receiver)
            source.resume()
            assert next(receiver) is not None
            assert tensorbus.connect(other.socket).stats()["devices"][0]["live_bytes"] == WEIGHT.nbytes
        finally:
            other.kill()
