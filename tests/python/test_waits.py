import concurrent.futures
import contextlib
import signal
import threading

import numpy as np
import pytest

import tensorbus
from support import (
    PATIENCE,
    Child,
    await_sleep,
    becomes_empty,
    eventually,
    report_of,
    run_python,
    start_python,
)

WAITS = {
    "recv": "bus.channel('empty').recv()",
    "recv on a lane": "busy = bus.channel(str(threading.get_native_id())); "
    "[(busy.send(n), busy.recv()) for n in range(100)]; busy.recv()",
    "iteration": "list(bus.subscribe('quiet', overflow='block'))",
    "send": "full = bus.channel('full', 1); full.send(0); full.send(1)",
    "publish": "slow = bus.subscribe('slow', 1, 'block'); [bus.publish('slow', n) for n in range(3)]",
    "get": "bus.get('absent', timeout=None)",
    "get_or_create": "bus.get_or_create('in the making', list)",
    "lease": "bus.channel('empty').lease()",
    "call": "bus.service('unserved').call(0)",
    "call of a full service": "full = bus.service('full'); sent = [full.stream(n) for n in range(999)]",
    "serve": "list(bus.serve('idle'))",
    "asyncio": "asyncio.run(bus.aget('absent', timeout=None))",
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("beside_a_thread", [False, True])
def test_ctrl_c_ends_a_wait_and_the_bus_stays_usable(bus, wait, beside_a_thread):
    source = f"""
        import asyncio, signal, threading, tensorbus
        # A test run that a shell started in the background inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        bus = tensorbus.connect()
        if {beside_a_thread}:
            threading.Thread(target=bus.channel("other").recv, daemon=True).start()
        try:
            print("ready", flush=True)
            {WAITS[wait]}
        except KeyboardInterrupt:
            print("interrupted", bus.get("name"))
    """

    def interrupt_a_program():
        with start_python(source) as program:
            try:
                assert program.stdout.readline() == "ready\n"
                await_sleep(program.pid)
                program.send_signal(signal.SIGINT)
                return program.communicate(timeout=PATIENCE)
            finally:
                program.kill()

    bus.put("name", 7)
    assert bus.get_or_create("in the making", interrupt_a_program) == ("interrupted 7\n", "")


CALLS = {
    "put": "bus.put('name', 1)",
    "readonly put": "bus.put('name', np.ones(1 << 20), readonly=True)",
    "get": "bus.get('name')",
    "open": "bus.channel('other')",
    "service": "bus.service('other')",
    "recv": "jobs.recv(0)",
    "lease": "jobs.lease(0)",
    "finish": "ended.finish()",
    "depth": "jobs.depth()",
    "first memory": "bus.empty(1 << 31, 'uint8')",
    "more memory": "bus.empty(8 << 20, 'uint8')",
    "redeem": "bus.redeem(ticket)",
    "stats": "bus.stats()",
    "connect": "tensorbus.connect()",
}


class Alarm(Exception):
    pass


@pytest.mark.parametrize("call", CALLS)
def test_a_signal_ends_any_call_to_a_stopped_broker_and_leaves_nothing_behind(
    bus, broker, call, no_collector
):
    def ring(*_):
        raise Alarm

    def interrupt():
        jobs, ended, ticket = bus.channel("jobs"), bus.channel("ended"), bus.ticket(np.ones(2))
        jobs.send(np.ones(1))
        bus.put("name", np.ones(3))
        signal.signal(signal.SIGALRM, ring)
        with broker.stopped():
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(Alarm):
                eval(CALLS[call])
            ended.close()
        assert jobs.lease(PATIENCE).attempt == 1
        for name in "jobs", "ended":
            with contextlib.suppress(tensorbus.NotFound):
                bus.delete_channel(name)
        bus.delete("name"), bus.cancel(ticket)
        assert becomes_empty(bus)
        assert eventually(lambda: report_of("ls") == [] and bus.stats()["reserved_bytes"] <= 2 << 20)

    Child(interrupt).result()


def test_greenlets_of_one_thread_share_a_make():
    source = """
        from gevent import monkey
        monkey.patch_all()
        import threading, gevent, tensorbus
        bus, all_wait, makes = tensorbus.connect(), threading.Event(), []

        def make():
            makes.append(all_wait.wait())
            return 1 / (len(makes) - 1)

        def ask(name, make, timeout=None):
            try:
                return bus.get_or_create(name, make, timeout=timeout)
            except Exception as error:
                return type(error).__name__

        asked = [gevent.spawn(ask, "name", make) for _ in range(3)]
        print(gevent.spawn(ask, "name", make, 0.01).get(), gevent.spawn(ask, "other", int).get())
        all_wait.set()
        print([greenlet.get() for greenlet in asked], len(makes))
    """
    assert run_python(source) == "Timeout 0\n['ZeroDivisionError', 1.0, 1.0] 2\n"


def test_a_make_that_asks_for_its_own_name_is_refused(bus):
    with pytest.raises(tensorbus.InvalidArgument, match="would wait for itself"):
        bus.get_or_create("name", lambda: bus.get_or_create("name", int))
    assert bus.get_or_create("name", lambda: bus.get_or_create("other", int)) == 0


def test_a_signal_handler_that_returns_does_not_end_a_wait(bus):
    jobs = bus.channel("jobs")
    main = threading.main_thread()

    def signal_the_waiter():
        await_sleep(main.native_id)
        signal.pthread_kill(main.ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: jobs.send("from the handler"))
    threading.Thread(target=signal_the_waiter).start()
    assert jobs.recv(PATIENCE) == "from the handler"
    signal.signal(signal.SIGUSR1, previous)


def fail_once(monkeypatch, owner, name, error):
    """As a signal handler does that raises."""

    def interrupt(*_):
        setattr(owner, name, stock)
        raise error

    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, interrupt)


@pytest.mark.parametrize("error", [KeyboardInterrupt, Alarm])
def test_an_interrupt_while_values_are_converted_consumes_nothing(bus, monkeypatch, error):
    jobs = bus.channel("jobs")
    # No Python code converts an array alone, so only the one in a list can be interrupted.
    for value in (0, np.arange(1), [np.arange(2)], 2):
        jobs.send(value)
    fail_once(monkeypatch, tensorbus._codec._numpy, "to_array", error)
    with pytest.raises(error):
        jobs.recv_many(3)
    assert repr(jobs.recv_many(9)) == "[0, array([0]), [array([0, 1])], 2]"


def test_a_handlers_exception_comes_out_of_send_unchanged(bus, monkeypatch):
    fail_once(monkeypatch, tensorbus._codec._numpy, "to_leaf", Alarm)
    with pytest.raises(Alarm):
        bus.channel("jobs").send([np.arange(2)])


def test_other_threads_run_while_one_waits_and_close_ends_its_wait(bus):
    jobs = bus.channel("jobs")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_native_id).result()
        first, second = pool.submit(jobs.recv), pool.submit(jobs.recv)
        await_sleep(thread)
        jobs.send(1)
        assert first.result() == 1
        await_sleep(thread)
        bus.close()
        assert isinstance(second.exception(), tensorbus.Closed)
