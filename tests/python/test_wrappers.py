"""Modules inside `torch.compile` and DistributedDataParallel, and constructors that read their tensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tensorbus
from support import Child, on_bus
from tensorbus.torch import attach, put_module, shared_module


def layers(seed=0):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 2))
    module[0].requires_grad_(False)
    return module


def compiled(module):
    return torch.compile(module, backend="eager")


def with_compiled_head(module):
    module[1] = compiled(module[1])
    return module


WRAPPERS = [lambda module: module, compiled, with_compiled_head, nn.DataParallel]


@pytest.mark.parametrize("sender", WRAPPERS)
def test_any_wrapper_attaches_to_what_any_other_has_put_or_saved(sender, bus):
    put_module("put", sender(layers(1)))
    bus.put("saved", sender(layers(1)).state_dict(), readonly=True)
    for receiver in WRAPPERS:
        for name in "put", "saved":
            module = receiver(layers())
            module(torch.ones(1024))
            attach(module, name)
            assert torch.equal(module(torch.ones(1024)), layers(1)(torch.ones(1024)))
            assert all(map(on_bus, module.parameters()))


def test_a_part_that_is_called_module_keeps_its_name(bus):
    def named(seed):
        return nn.ModuleDict({"module": layers(seed)})

    bus.put("saved", named(1).state_dict(), readonly=True)
    attach(module := named(0), "saved")
    assert torch.equal(module["module"][1].weight, layers(1)[1].weight)


def test_under_ddp_a_frozen_base_stays_one_copy_and_an_attached_head_is_still_averaged(bus, tmp_path):
    def train(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        model = DistributedDataParallel(shared_module("model", layers, tag="1"), init_sync=False)
        attach(model, "other")
        model(torch.full((1024,), rank + 1.0)).sum().backward()
        torch.optim.SGD(model.module[1].parameters(), 0.1).step()
        # It raises if this process has written to the base.
        bus.share(model.module[0].weight, copy=False)
        put_module(f"trained {rank}", model)
        with pytest.raises(tensorbus.InvalidArgument, match="attach before you wrap"):
            attach(model, "half")
        dist.barrier()

    put_module("other", layers(1))
    put_module("half", layers(1).half())
    for child in [Child(lambda rank=rank: train(rank)) for rank in range(2)]:
        child.result()
    first, second = (bus.get(f"trained {rank}")["1.weight"] for rank in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first, layers(1)[1].weight)


class Vision(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Dropout(rate) for rate in read(torch.arange(3) / 4)))
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.first.bias = self.second.bias = nn.Parameter(torch.rand(4))
        self.was_on_meta = lambda on_meta=self.second.weight.is_meta: on_meta


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.tolist,
        lambda rates: [rate.item() for rate in rates],
        lambda rates: rates.numpy().tolist(),
    ],
)
def test_a_skeleton_may_read_small_tensors_and_still_allocates_no_weights(read):
    for build in lambda: Vision(read), pytest.fail:
        module = shared_module("vision", build, skeleton=lambda: Vision(read), tag="1")
        assert [block.p for block in module.blocks] == [0, 0.25, 0.5]
        assert module.was_on_meta()
        assert module.first.bias is module.second.bias
        assert all(map(on_bus, module.parameters()))


def test_such_a_skeleton_may_not_hide_a_tensor_that_each_worker_would_make_for_itself():
    def build():
        module, noise = Vision(torch.Tensor.tolist), torch.rand(4)
        module.add_noise = lambda tensor: tensor + noise
        return module

    with pytest.raises(tensorbus.InvalidArgument, match="would not be shared"):
        shared_module("vision", build, skeleton=build, tag="1")
