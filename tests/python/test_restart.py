"""What the package adds to tests/process/restart_test.cpp and upgrade_test.cpp."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensorbus
from support import PATIENCE, becomes_empty


def test_a_torch_tensor_is_still_one_storage_after_a_crash(bus, broker):
    weight = bus.share(torch.arange(1024))
    bus.put("model", {"weight": weight, "tied": weight[2:]})
    broker.crash()
    model = bus.get("model")
    model["tied"][0] = -1
    assert weight[2] == -1
    assert model["weight"].untyped_storage() is weight.untyped_storage()
    bus.put("again", weight, copy=False)


def test_each_asyncio_wait_raises_once_and_a_wait_for_a_name_goes_on(bus, broker):
    empty, full = bus.channel("empty"), bus.channel("full", 1)
    full.send(0)

    async def main():
        waits = [asyncio.create_task(wait) for wait in (empty.arecv(), full.asend(1), bus.aget("name", None))]
        while sum(route.endswith(" 2") for route in await asyncio.to_thread(top_lines, "full")) == 0:
            pass
        await asyncio.to_thread(broker.crash)
        for wait in waits[:2]:
            with pytest.raises(tensorbus.BrokerLost, match="crashed"):
                await wait
        await full.asend(2, PATIENCE)
        await empty.asend(3, PATIENCE)
        bus.put("name", 4)
        return await full.arecv(PATIENCE), await empty.arecv(PATIENCE), await waits[2]

    def top_lines(start):
        view = subprocess.check_output(["tensorbus", "top", "--interval=0.01"], text=True)
        return [line for line in view.splitlines() if line.startswith(start)]

    assert asyncio.run(main()) == (2, 3, 4)


@pytest.mark.usefixtures("installed")
def test_a_loader_goes_on_through_upgrades_and_starts_again_after_a_crash(bus, broker):
    data = torch.arange(64 * 1024).view(64, 1024)
    loader = torch.utils.data.DataLoader(data, batch_size=8, num_workers=2)
    for _ in range(2):
        batches = []
        for batch in loader:
            broker.upgrade()
            batches.append(batch)
        broker.crash()
        assert torch.equal(torch.cat(batches), data)
    del batch, batches
    assert becomes_empty(bus)


def test_a_short_soak_with_python_clients():
    client = Path(__file__).parents[1] / "soak/client.py"
    report = subprocess.check_output(["soak", "300", "6", "1", sys.executable, client], text=True)
    assert "300 client kills" in report
    assert "6 broker kills and 6 upgrades" in report
