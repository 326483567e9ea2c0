"""Services. tests/process/services_test.cpp has what does not depend on the language."""

import asyncio
import concurrent.futures
import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
import torch

import tensorbus
from support import (
    MIB,
    PATIENCE,
    START_METHODS,
    Child,
    becomes_empty,
    eventually,
    members_of,
    run,
    run_python,
)


def start_worker(bus, handle, name="s", **options):
    def work():
        with bus.serve(name, **options) as server:
            for request in server:
                handle(request)

    return Child(work)


def doubler(bus):
    return start_worker(bus, lambda request: request.reply(2 * request.value))


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.mark.parametrize(
    "value", [3, np.arange(4), torch.arange(4), [np.ones(2)]], ids=lambda v: type(v).__name__
)
def test_a_call_gets_its_answer_on_the_socket_and_on_lanes(bus, value):
    doubler(bus)
    service = bus.service("s")
    assert {repr(service.call(value, PATIENCE)) for _ in range(100)} == {repr(2 * value)}


def test_a_waiting_loop_keeps_neither_memory_nor_a_request_that_it_passed_over(bus, no_collector):
    start_worker(bus, lambda request: len(request.value) == 1 or request.reply(request.value))
    service = bus.service("s")
    with pytest.raises(tensorbus.RemoteError, match="dropped the request unanswered"):
        service.call(np.ones(1), PATIENCE)
    assert service.call(np.ones(2), PATIENCE).tolist() == [1, 1]
    assert becomes_empty(bus)


def test_the_same_for_async_for(bus):
    async def pass_over():
        async for _request in bus.serve("s"):
            pass

    async def main():
        worker = asyncio.ensure_future(pass_over())
        with pytest.raises(tensorbus.RemoteError, match="dropped"):
            await bus.service("s").acall(0)
        worker.cancel()

    run(main())


@pytest.mark.parametrize("keeper", ["list", "list alone", "next"])
def test_a_request_that_is_kept_outlasts_the_loops_wait(bus, pool, keeper):
    def work():
        requests, kept = iter(bus.serve("s")), []
        if keeper == "next":
            first = next(requests)
            kept = [next(requests), first]
        while len(kept) < 2:
            for request in requests:
                kept.append(request)
                if keeper == "list alone":
                    del request
                if len(kept) == 2:
                    break
        return [request.reply(request.value) for request in kept]

    worker, service = Child(work), bus.service("s")
    first = pool.submit(service.call, 1, PATIENCE)
    assert eventually(lambda: any(member["in_hand"] for member in members_of("s")))
    with pytest.raises(concurrent.futures.TimeoutError):
        first.result(0.3)
    assert (service.call(2, PATIENCE), first.result(), worker.result()) == (2, 1, [True, True])


def test_a_closure_keeps_the_request_of_a_waiting_loop(bus):
    def work():
        for request in bus.serve("s"):
            threading.Timer(0.3, lambda: request.reply(request.value + 1)).start()  # noqa: B023

    Child(work)
    assert bus.service("s").call(1, PATIENCE) == 2


def test_a_request_that_was_let_go_says_so(bus):
    source = """
        import os, threading, time, tensorbus
        def answer_late():
            try:
                tensorbus.connect().service("s").call(1)
            except tensorbus.RemoteError:
                for use in (lambda: request.value), (lambda: request.reply(1)):
                    try:
                        use()
                    except tensorbus.InvalidArgument as error:
                        print(error, flush=True)
            os._exit(0)
        threading.Thread(target=answer_late).start()
        for request in tensorbus.connect().serve("s"):
            pass
    """
    assert run_python(source).count("has let go of this request") == 2


def test_a_workers_exception_reaches_the_caller_as_text(bus):
    start_worker(bus, lambda request: request.fail("no\x1b \udc80") if request.value else 1 / 0)
    service = bus.service("s")
    with pytest.raises(tensorbus.RemoteError, match="no\x1b"):
        service.call(1, PATIENCE)
    with pytest.raises(tensorbus.RemoteError, match="ZeroDivisionError: division by zero"):
        service.call(0, PATIENCE, retries=1)


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGINT])
def test_a_retry_gets_the_value_as_it_was_before_the_lost_worker_wrote_to_it(bus, pool, end):
    def spoil(request):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        request.value[:] = -1
        os.kill(os.getpid(), end)
        signal.pause()

    service = bus.service("s")
    start_worker(bus, spoil)
    with pytest.raises(ConnectionError, match="had the request") as lost:
        service.call(np.ones(3), PATIENCE)
    assert lost.type is tensorbus.WorkerLost
    answer = pool.submit(service.call, np.ones(3), PATIENCE, retries=1)
    start_worker(bus, spoil).process.join()
    doubler(bus)
    assert answer.result().tolist() == [2, 2, 2]


def test_a_request_that_cannot_be_converted_fails_alone(bus):
    start_worker(bus, lambda request: request.reply(type(request.value).__name__), framework="numpy")
    service = bus.service("s")
    with pytest.raises(tensorbus.RemoteError, match="conjugate"):
        service.call(torch.ones(1, dtype=torch.complex64).conj(), PATIENCE)
    with pytest.raises(TypeError, match="does not take the type object"):
        service.call(object())
    assert service.call(torch.ones(1), PATIENCE) == "ndarray"


def count_up(request):
    for number in range(request.value):
        if not request.send(np.full(2, number)):
            break
    request.reply()


async def collect(parts):
    return [part async for part in parts]


def test_streams_give_their_parts_in_order(bus):
    start_worker(bus, count_up)
    service = bus.service("s")
    first, second = service.stream(300, PATIENCE), service.stream(3, PATIENCE)
    assert [part[0] for part in second] == [0, 1, 2]
    assert (
        [part[0] for part in first]
        == [part[0] for part in run(collect(service.astream(300)))]
        == [*range(300)]
    )
    assert (list(service.stream(0)), service.call(0)) == ([], None)
    with pytest.raises(tensorbus.RemoteError, match="only stream"):
        service.call(1)


def test_a_plain_answer_is_a_stream_of_one_part(bus):
    start_worker(bus, lambda request: request.reply(None))
    assert list(bus.service("s").stream(0)) == run(collect(bus.service("s").astream(0))) == [None]


def test_leaving_a_stream_cancels_it_and_frees_its_parts(bus, no_collector):
    start_worker(bus, count_up)
    service = bus.service("s")
    for _ in service.stream(2**62, PATIENCE):
        break
    del _
    assert service.call(0, PATIENCE) is None
    assert becomes_empty(bus)


def test_a_stream_is_retried_only_before_its_first_part(bus):
    def die(request):
        request.value and request.send("part")
        os.kill(os.getpid(), signal.SIGKILL)

    service = bus.service("s")
    parts = service.stream(True, PATIENCE, retries=5)
    start_worker(bus, die)
    assert next(parts) == "part"
    with pytest.raises(tensorbus.WorkerLost):
        next(parts)
    parts = service.stream(0, PATIENCE, retries=1)
    start_worker(bus, die).process.join()
    doubler(bus)
    assert list(parts) == [0]


@pytest.mark.quota("64MiB")
def test_a_stream_that_nobody_reads_is_cut_off_though_other_calls_go_on(bus):
    def flood(request):
        while request.value and request.send(np.zeros(MIB, np.uint8)):
            pass
        request.reply("done")

    start_worker(bus, flood)
    service = bus.service("s")
    unread = service.stream(True, PATIENCE)
    assert service.call(False, PATIENCE) == "done"
    assert bus.stats()["live_bytes"] <= 17 * MIB
    with pytest.raises(tensorbus.RemoteError, match="cut off, because its caller had left 8 MiB"):
        list(unread)


@pytest.mark.parametrize(
    "receive",
    [lambda s, *terms: s.recv_many(*terms), lambda s, *terms: run(s.arecv_many(*terms))],
    ids=["thread", "task"],
)
def test_a_batch_waits_for_more_and_leaves_out_what_was_cancelled_meanwhile(bus, pool, receive):
    server, service = bus.serve("s"), bus.service("s")
    streams = [service.stream(0), service.stream(1)]
    batch = pool.submit(receive, server, 3, PATIENCE, PATIENCE)
    assert eventually(lambda: any(member["in_hand"] == 2 for member in members_of("s")))
    del streams[0]
    streams.append(service.stream(2))
    assert [request.value for request in batch.result()] == [1, 2]
    streams.append(service.stream(3))
    assert [request.value for request in receive(server, 3, PATIENCE, 0.01)] == [3]
    with pytest.raises(tensorbus.Timeout):
        receive(server, 3, 0.01, PATIENCE)


def test_a_batch_that_is_cancelled_in_its_window_goes_back(bus):
    server, service = bus.serve("s"), bus.service("s")
    streams = [service.stream(number) for number in range(3)]
    with pytest.raises(asyncio.TimeoutError):
        run(asyncio.wait_for(server.arecv_many(9, None, PATIENCE), 0.2))
    for request in (batch := server.recv_many(9, 0)):
        request.reply(request.value)
    assert [request.value for request in batch] == [next(parts) for parts in streams] == [0, 1, 2]


def test_a_cancelled_task_withdraws_its_request(bus):
    server, service = bus.serve("s", capacity=4), bus.service("s")

    async def main():
        calls = [asyncio.ensure_future(service.acall(number)) for number in range(100)]
        taken = await server.arecv()
        for call in calls[:-1]:
            call.cancel()
        await asyncio.wait(calls[:-1])
        last = await server.arecv()
        assert (taken.value, taken.cancelled, taken.reply(0), last.value, last.cancelled) == (
            0,
            True,
            False,
            99,
            False,
        )
        assert await last.areply(np.ones(2))
        return await calls[-1]

    assert run(main()).tolist() == [1, 1]
    assert service.depth() == 0


def test_thousands_of_tasks_are_served_in_order_and_within_the_capacity(bus):
    server, service = bus.serve("s", capacity=8), bus.service("s")
    threads, seen = threading.active_count(), []

    async def work():
        while True:
            for request in await server.arecv_many(100):
                assert len(seen) % 500 or (service.depth() <= 8 and threading.active_count() <= threads)
                seen.append(request.value)
                request.reply(-request.value)

    async def main():
        worker = asyncio.ensure_future(work())
        calls = asyncio.gather(*map(service.acall, range(5000)))
        await asyncio.wait([worker, calls], return_when=asyncio.FIRST_COMPLETED)
        worker.done() and worker.result()
        return calls.result()

    assert run(main()) == [-number for number in range(5000)]
    assert seen == [*range(5000)]


def test_threads_and_tasks_share_a_handle(bus, pool):
    doubler(bus), doubler(bus)
    service = bus.service("s")

    async def in_tasks():
        tasks = [asyncio.ensure_future(service.acall(number)) for number in range(300)]
        await asyncio.sleep(0)
        assert service.call(7, PATIENCE) == 14
        return await asyncio.gather(*tasks)

    in_threads = pool.map(service.call, range(300))
    assert run(in_tasks()) == list(in_threads) == [*range(0, 600, 2)]


def test_a_signal_handler_can_call_while_its_thread_waits_for_room(bus):
    server, service, parts = bus.serve("s", capacity=1), bus.service("s"), []

    def make_room_and_call(*_):
        server.recv().reply()
        parts.append(service.stream("handler"))
        assert server.recv(0).value == "handler"

    def work():
        parts.append(service.stream("first"))
        signal.signal(signal.SIGALRM, make_room_and_call)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        parts.append(service.stream("interrupted"))
        return server.recv(0).value

    assert Child(work).result() == "interrupted"


def call_once(service, results):
    results.put(service.call(21, PATIENCE))


@pytest.mark.parametrize("method", START_METHODS)
def test_a_child_calls_through_its_parents_handle(bus, method):
    doubler(bus)
    context, service = multiprocessing.get_context(method), bus.service("s")
    own, results = service.stream(1), context.SimpleQueue()
    context.Process(target=call_once, args=(service, results)).start()
    assert (results.get(), list(own)) == (42, [2])


def test_misuse_is_named(bus):
    server, service = bus.serve("s"), bus.service("s")
    parts = service.stream(0)
    request = server.recv(0)
    assert request.reply(1)
    for answer in (request.reply, request.send, request.fail):
        with pytest.raises(tensorbus.InvalidArgument, match="has been answered"):
            answer(2)
    assert list(parts) == [1]
    with pytest.raises(tensorbus.InvalidArgument, match="retries"):
        service.call(0, retries=-1)
    with pytest.raises(tensorbus.InvalidArgument, match="framework"):
        bus.serve("s", framework="jax")
    with pytest.raises(tensorbus.Timeout, match="'s' gave no answer"):
        service.call(0, timeout=0.01)
    with pytest.raises(tensorbus.Timeout):
        run(service.acall(0, timeout=0.01))
    assert service.depth() == 0
