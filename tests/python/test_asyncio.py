import asyncio
import random
import threading

import numpy as np
import pytest

import tensorbus
from support import PATIENCE, Child, becomes_empty, eventually


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def cancel_after_turns(coroutine, turns):
    """The result, or None if the cancellation came first."""
    task = asyncio.ensure_future(coroutine)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else (task.result(),)


def test_a_stream_passes_between_tasks_through_a_small_channel(bus):
    jobs = bus.channel("jobs", capacity=2)

    async def produce():
        for index in range(50):
            await jobs.asend(np.full(2, index))
        jobs.finish()

    async def consume():
        return [int(job[0]) async for job in jobs]

    async def main():
        return await asyncio.gather(produce(), consume(), consume())

    _, first, second = run(main())
    assert sorted(first + second) == list(range(50))


def test_cancelled_receives_lose_nothing(bus):
    jobs = bus.channel("jobs", capacity=1)
    Child(lambda: [jobs.send(index) for index in range(300)])
    turns = random.Random(1)

    async def main():
        received = []
        while len(received) < 300:
            received += await cancel_after_turns(jobs.arecv(), turns.randrange(6)) or ()
        return received

    assert run(main()) == list(range(300))


def test_a_cancelled_send_was_not_sent(bus):
    jobs = bus.channel("jobs", capacity=1)
    receiver = Child(lambda: list(jobs))
    turns = random.Random(2)

    async def main():
        return [
            index for index in range(300) if await cancel_after_turns(jobs.asend(index), turns.randrange(6))
        ]

    sent = run(main())
    jobs.finish()
    assert 0 < len(sent) < 300
    assert receiver.result() == sent


def test_aget_waits_and_leaves_nothing_behind_when_cancelled(bus):
    threads = threading.active_count()

    async def main():
        assert await cancel_after_turns(bus.aget("name", timeout=None), 3) is None
        waiting = asyncio.ensure_future(bus.aget("name", timeout=None))
        await asyncio.sleep(0)
        Child(lambda: bus.put("name", np.arange(2))).result()
        return (await waiting).tolist()

    assert run(main()) == [0, 1]
    bus.delete("name")
    assert eventually(lambda: threading.active_count() <= threads)
    assert becomes_empty(bus)


def waits(bus, timeout):
    full = bus.channel("full", capacity=1)
    full.send(0)
    return [bus.channel("empty").arecv(timeout), full.asend(1, timeout), bus.aget("absent", timeout)]


def errors_of(coroutines, then):
    async def main():
        asyncio.get_running_loop().call_later(0.05, then)
        return await asyncio.gather(*coroutines, return_exceptions=True)

    return [type(error) for error in run(main())]


def test_waits_time_out(bus):
    assert errors_of(waits(bus, 0.01), list) == [tensorbus.Timeout, tensorbus.Timeout, tensorbus.NotFound]


@pytest.mark.parametrize("error", [tensorbus.Closed, tensorbus.BrokerLost])
def test_waits_end_with_the_bus_or_the_broker(bus, broker, error):
    assert errors_of(waits(bus, None), bus.close if error is tensorbus.Closed else broker.kill) == [error] * 3
