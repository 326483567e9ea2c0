"""A value that is too large, or unreadable, costs little and takes no other with it."""

import contextlib
import os
import select
import socket
import threading

import pytest

import tensorbus
from support import PATIENCE, run_python

DOUBLED = "value = [0]\nfor _ in range(40): value = {}"
TOO_LARGE = {
    "lists": (DOUBLED.format("[value, value]"), "8388608 items"),
    "dicts": (DOUBLED.format("{0: value, 1: value}"), "8388608 items"),
    "namedtuples": (DOUBLED.format("Pair(value, value)"), "8388608 items"),
    "rows": ("value = [[0] * 9] * 2_000_000", "8388608 items"),
    "bytes": ("value = [bytes(1 << 20)] * 10_000", "256 MiB"),
    "text": ("value = ['\\U0001f600' * (1 << 18)] * 1000", "256 MiB"),
    "keys": ("value = [{'k' * (1 << 20): 0}] * 10_000", "256 MiB"),
    "shapes": ("value = [bus.zeros((1,) * 64, device='meta')] * 2_100_000", "256 MiB"),
    "depth": (
        "deep = [0] * 99\nfor _ in range(100): deep = [deep]\nvalue = deep\n"
        "for _ in range(100): value = [value]\nvalue = [deep, value]",
        "more than 128 deep",
    ),
}


def outcome_in_little_memory(make, call):
    lines = [
        "import collections, resource, tensorbus",
        "bus, Pair = tensorbus.connect(), collections.namedtuple('Pair', 'a b')",
        make,
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()",
        "resource.setrlimit(resource.RLIMIT_AS, (used + (3 << 29),) * 2)",
        f"try: print({call})",
        "except tensorbus.InvalidArgument as error: print(error)",
    ]
    return run_python("\n".join(lines))


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_value_past_a_limit_is_refused_while_it_is_walked(kind):
    make, cause = TOO_LARGE[kind]
    assert cause in outcome_in_little_memory(make, "bus.put('name', value)")


def test_a_record_past_the_limit_is_refused_too():
    call = "tensorbus.SharedList('list', [value], tag='1')"
    assert "8388608 items" in outcome_in_little_memory(TOO_LARGE["lists"][0], call)


def test_planning_visits_a_container_once():
    make = DOUBLED.format("[value, value, bus.zeros(1, device='meta')]")
    call = "tensorbus.footprint(bus.materialize(tensorbus.to_meta(value)))"
    assert outcome_in_little_memory(make, call) == "{'cpu': 160}\n"


def test_a_value_at_the_limit_of_depth_may_repeat_a_part(bus):
    part = list(range(99))
    value = part
    for _ in range(126):
        value = [value]
    assert bus.share([part, value]) == [part, value]
    with pytest.raises(tensorbus.InvalidArgument, match="128 deep"):
        bus.share([part, [value]])


@contextlib.contextmanager
def garbling(broker, good, bad):
    """A socket to the broker, on which the client has `bad` bytes where the broker has `good`."""

    def relay():
        with listener.accept()[0] as client, socket.socket(socket.AF_UNIX) as server:
            server.connect(broker.socket)
            while True:
                for source in select.select([client, server], [], [])[0]:
                    data, files, _, _ = socket.recv_fds(source, 1 << 20, 1)
                    if not data:
                        return
                    if source is client:
                        socket.send_fds(server, [data.replace(bad, good)], files)
                    else:
                        socket.send_fds(client, [data.replace(good, bad)], files)
                    for file in files:
                        os.close(file)

    with socket.create_server(f"{broker.socket}.relay", family=socket.AF_UNIX) as listener:
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield listener.getsockname()
        thread.join(PATIENCE)


def test_a_value_that_cannot_be_unpacked_takes_no_other_with_it(bus, broker):
    jobs = bus.channel("jobs")
    for value in "one", "two", "HARM", "three", "HARM", "four":
        jobs.send(value)
    source = """
        import sys, tensorbus
        jobs = tensorbus.connect(sys.argv[1]).channel("jobs")
        for _ in range(5):
            try:
                print(*jobs.recv_many(9, 0))
            except tensorbus.Unavailable:
                print("unreadable")
    """
    with garbling(broker, b"HARM", b"\xff" * 4) as path:
        assert run_python(source, path).splitlines() == [
            "one two",
            "unreadable",
            "three",
            "unreadable",
            "four",
        ]
