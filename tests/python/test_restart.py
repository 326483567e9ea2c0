"""What the package adds to tests/process/restart_test.cpp and upgrade_test.cpp."""

import asyncio
import multiprocessing
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensorbus
from support import PATIENCE, Broker, becomes_empty, members_of, run_python


def test_a_torch_tensor_is_still_one_storage_after_a_crash(bus, broker):
    weight = bus.share(torch.arange(1024))
    bus.put("model", {"weight": weight, "tied": weight[2:]})
    broker.crash()
    model = bus.get("model")
    model["tied"][0] = -1
    assert weight[2] == -1
    assert model["weight"].untyped_storage() is weight.untyped_storage()
    bus.put("again", weight, copy=False)


def test_asyncio_waits_go_on(bus, broker):
    empty, full = bus.channel("empty"), bus.channel("full", 1)
    full.send(0)

    async def main():
        waits = [asyncio.create_task(wait) for wait in (empty.arecv(), full.asend(1), bus.aget("name", None))]
        while not any(member["waits_for_room"] for member in await asyncio.to_thread(members_of, "full")):
            pass
        await asyncio.to_thread(broker.crash)
        await empty.asend(3, PATIENCE)
        bus.put("name", 4)
        return [await full.arecv(PATIENCE) for _ in range(2)], await asyncio.gather(*waits)

    assert asyncio.run(main()) == ([0, 1], [3, None, 4])


@pytest.mark.usefixtures("installed")
def test_a_loader_goes_on_through_upgrades_and_crashes(bus, broker):
    data = torch.arange(64 * 1024).view(64, 1024)
    loader = torch.utils.data.DataLoader(data, batch_size=8, num_workers=2)
    for restart in (broker.upgrade, broker.crash):
        batches = []
        for batch in loader:
            restart()
            batches.append(batch)
        assert torch.equal(torch.cat(batches), data)
    # Unless its workers are forked, a loader shares its dataset with them.
    del batch, batches, loader, data
    assert becomes_empty(bus)


@pytest.mark.usefixtures("installed")
def test_a_pool_finishes_through_crashes(bus, broker):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for number, result in enumerate(pool.imap(torch.neg, (torch.full((1024,), n) for n in range(200)))):
            if number % 40 == 0:
                broker.crash()
            assert result[-1] == -number
    del result
    assert becomes_empty(bus)


def test_a_bus_stays_with_its_broker_when_another_takes_its_socket(bus, broker):
    bus.put("name", "first")
    pickled = pickle.dumps(bus)
    for path in Path(broker.socket).parent.iterdir():
        path.unlink()
    other = Broker(broker.socket, "64MiB")
    try:
        tensorbus.connect().put("name", "other")
        assert asyncio.run(bus.aget("name")) == pickle.loads(pickled).get("name") == "first"
        load = "import pickle, sys, tensorbus\ntry: pickle.loads(bytes.fromhex(sys.argv[1])).get('name')\n"
        assert "another listens" in run_python(
            load + "except tensorbus.BrokerLost as error: print(error)", pickled.hex()
        )
    finally:
        other.kill()


def test_a_short_soak_with_python_clients():
    client = Path(__file__).parents[1] / "soak/client.py"
    report = subprocess.check_output(["soak", "300", "6", "1", sys.executable, client], text=True)
    assert "300 client kills" in report
    assert "6 broker kills and 6 upgrades" in report
