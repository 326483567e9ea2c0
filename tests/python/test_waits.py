import concurrent.futures
import signal
import threading

import numpy as np
import pytest

import tensorbus
from support import PATIENCE, await_sleep, start_python

WAITS = {
    "recv": "bus.channel('empty').recv()",
    "recv on a lane": "busy = bus.channel(str(threading.get_native_id())); "
    "[(busy.send(n), busy.recv()) for n in range(100)]; busy.recv()",
    "iteration": "list(bus.subscribe('quiet', overflow='block'))",
    "send": "full = bus.channel('full', 1); full.send(0); full.send(1)",
    "publish": "slow = bus.subscribe('slow', 1, 'block'); [bus.publish('slow', n) for n in range(3)]",
    "get": "bus.get('absent', timeout=None)",
    "get_or_create": "bus.get_or_create('in the making', list)",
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


class Alarm(Exception):
    pass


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
