import asyncio
import gc
import random
import threading

import numpy as np
import pytest

import tensorbus
from support import MIB, PATIENCE, Broker, Child, becomes_empty, eventually, report_of, run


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
    return [
        bus.channel("empty").arecv(timeout),
        bus.channel("empty").alease(timeout),
        bus.serve("idle").arecv(timeout),
        bus.service("unserved").acall(0, timeout),
        full.asend(1, timeout),
        bus.aget("absent", timeout),
    ]


def errors_of(coroutines, then):
    async def main():
        asyncio.get_running_loop().call_later(0.05, then)
        return await asyncio.gather(*coroutines, return_exceptions=True)

    return [type(error) for error in run(main())]


def test_waits_time_out(bus):
    assert errors_of(waits(bus, 0.01), list) == [tensorbus.Timeout] * 5 + [tensorbus.NotFound]


@pytest.mark.parametrize("error", [tensorbus.Closed, tensorbus.BrokerLost])
def test_waits_end_with_the_bus_or_the_broker(bus, broker, error):
    assert errors_of(waits(bus, None), bus.close if error is tensorbus.Closed else broker.kill) == [error] * 6


def test_waiters_are_served_in_order_with_no_threads(bus):
    jobs, threads = bus.channel("jobs", capacity=1), threading.active_count()

    async def main():
        receivers = [asyncio.ensure_future(jobs.arecv()) for _ in range(2000)]
        getters = [asyncio.ensure_future(bus.aget_versioned("name", timeout=None)) for _ in range(5000)]
        await asyncio.sleep(0)
        for receiver in receivers[::2]:
            receiver.cancel()
        senders = [asyncio.ensure_future(jobs.asend(number)) for number in range(1000)]
        await senders[10]
        assert threading.active_count() <= threads
        bus.put("name", "value")
        return await asyncio.gather(*receivers[1::2]), set(await asyncio.gather(*getters))

    assert run(main()) == ([*range(1000)], {(1, "value")})


def test_calls_that_do_not_wait_find_what_is_there(bus):
    jobs = bus.channel("jobs", framework="tensorbus")

    async def main():
        await asyncio.gather(*(jobs.asend(np.arange(number), 0) for number in range(5)))
        return await asyncio.gather(jobs.arecv(0), jobs.arecv(0, framework="numpy"), jobs.arecv_many(9, 0))

    first, second, rest = run(main())
    assert (type(first), type(second), len(rest), jobs.depth()) == (tensorbus.Tensor, np.ndarray, 3, 0)


def test_a_stopped_broker_holds_up_no_loop_and_loses_nothing(bus, broker):
    jobs, service, inbox = bus.channel("jobs"), bus.service("s"), bus.channel("inbox")
    inbox.send("first"), inbox.send("second")
    large = np.ones(4 * MIB, np.uint8)
    coroutines = [*waits(bus, 0.05), inbox.arecv(0.05), jobs.asend(large, 0.05), service.acall(large, 0.05)]

    async def main():
        with broker.stopped():
            tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
            # A call that blocked would be over before the next had begun.
            for _ in range(20):
                await asyncio.sleep(0)
            assert not any(task.done() for task in [*tasks[:3], *tasks[4:]])
            errors = await asyncio.gather(*tasks, return_exceptions=True)
            after = asyncio.ensure_future(inbox.arecv_many(9))
            await asyncio.sleep(0)
        return {type(error) for error in errors}, await after

    assert run(main()) == ({tensorbus.Timeout}, ["first", "second"])
    assert (jobs.depth(), service.depth()) == (0, 0)
    assert becomes_empty(bus)


def test_each_waiter_of_a_handle_times_out_as_soon_as_the_first_at_a_stopped_broker(bus, broker, monkeypatch):
    monkeypatch.setattr(tensorbus._waits, "_SILENCE_WITHOUT_A_WAIT", 2 * PATIENCE)
    jobs = bus.channel("jobs")

    async def main():
        return await asyncio.gather(*(jobs.arecv(0.05) for _ in range(3)), return_exceptions=True)

    with broker.stopped():
        assert [type(error) for error in run(main())] == [tensorbus.Timeout] * 3


def test_large_values_keep_their_turn_and_their_views(bus):
    jobs = bus.channel("jobs")
    large = np.arange(3 * MIB)
    values = ["x" * MIB, {"all": large, "end": large[-2:]}, "y" * MIB, 3]

    async def main():
        await asyncio.gather(*map(jobs.asend, values))

    Child(lambda: run(main())).result()
    first, views, text, last = (jobs.recv(PATIENCE) for _ in values)
    assert (first, text, last) == (values[0], values[2], 3)
    assert np.array_equal(views["all"], large)
    assert np.shares_memory(views["all"], views["end"])


def test_a_loop_that_has_ended_keeps_no_connection(bus):
    def wait_and_leave():
        with pytest.raises(tensorbus.NotFound):
            run(tensorbus.connect(other.socket).aget("absent", 0.01))

    other = Broker(f"{bus.socket}.other", "8MiB")
    try:
        wait_and_leave()
        gc.collect()
        assert eventually(lambda: report_of("--socket", other.socket, "stats")["clients"] == 1)
    finally:
        other.kill()
