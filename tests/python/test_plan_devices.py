"""Plans for devices that the bus has no memory on, and twins that keep their devices."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import tensorbus
from support import report_of
from tensorbus.torch import dry_run


@pytest.mark.parametrize("device", ["vulkan", "xpu:1", "mps:0", "xla:2", "hpu:0"])
def test_a_plan_may_stand_for_any_of_torchs_devices(device, bus, from_child):
    def plan():
        with dry_run():
            made = bus.empty((2, 3), "int16", device)
        return made, FakeTensor(FakeTensorMode(), torch.empty(5, device="meta"), torch.device(device))

    made, fake = from_child(plan)
    assert (made.device, made.torch().device, fake.device) == (device, *[torch.device(device)] * 2)
    assert tensorbus.footprint([made, fake]) == {device: 32}
    bus.put("plan", fake)
    assert report_of("show", "plan")["storages"][0]["views"][0]["stands_for"] == device
    for allocate in lambda: bus.materialize(fake), lambda: bus.empty(1, device=device):
        with pytest.raises(tensorbus.InvalidArgument, match=f"no memory on {device}"):
            allocate()
    assert bus.materialize(fake, "cpu").tolist() == [0] * 5


def test_twins_may_stand_for_their_originals_devices(bus):
    weight = torch.nn.Parameter(torch.ones(4, 4))
    value = [weight, weight.detach()[1], np.ones(2), bus.empty(3, "int8"), torch.eye(2).to_sparse()]
    twins = tensorbus.to_meta(value, keep_device=True)
    assert [str(twin.device) for twin in twins] == ["cpu"] * 5
    assert tensorbus.footprint(twins) == tensorbus.footprint(value)
    assert isinstance(twins[0], FakeTensor)
    assert isinstance(twins[0], torch.nn.Parameter)
    assert twins[0].requires_grad
    assert twins[1].untyped_storage() is twins[0].untyped_storage()
    assert twins[1].untyped_storage() is tensorbus.to_meta(weight).untyped_storage()
    module = tensorbus.to_meta(torch.nn.Linear(2, 2), keep_device=True)
    assert tensorbus.footprint(module) == {"cpu": 24}


def test_a_barrier_does_nothing_in_a_dry_run_and_needs_a_group_outside():
    with dry_run():
        assert dist.barrier() is None
        dist.barrier(async_op=True).wait()
        dist.monitored_barrier()
    with pytest.raises(ValueError, match="process group"):
        dist.barrier()
