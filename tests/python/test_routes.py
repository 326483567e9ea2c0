import json
import pickle
import select
import subprocess

import numpy as np
import pytest

import tensorbus
from support import MIB, PATIENCE, Child, becomes_empty


def test_names_have_versions(bus):
    first = bus.put("model", 1)
    second = Child(lambda: bus.put("model", 2)).result()
    assert bus.get_versioned("model", newer_than=first) == (second, 2)
    with pytest.raises(TimeoutError):
        bus.get_versioned("model", newer_than=second, timeout=0.1)
    assert bus.names() == ["model"]
    bus.delete("model")
    with pytest.raises(KeyError, match="model"):
        bus.get("model", timeout=0.1)


def test_get_or_create_makes_once_and_again_after_a_failure_or_for_another_tag(bus):
    with pytest.raises(ZeroDivisionError):
        bus.get_or_create("table", lambda: 1 / 0)
    assert Child(lambda: bus.get_or_create("table", lambda: np.arange(3)).tolist()).result() == [0, 1, 2]
    assert bus.get_or_create("table", lambda: "unused").tolist() == [0, 1, 2]
    assert bus.get_or_create("table", lambda: "new", tag="v2") == "new"


def test_an_error_of_make_is_not_taken_for_a_timeout(bus):
    calls = []
    with pytest.raises(tensorbus.NotFound, match="absent"):
        bus.get_or_create("table", lambda: calls.append(1) or bus.get("absent"))
    assert calls == [1]


def test_a_channel_is_drained_after_it_has_finished(bus):
    jobs = bus.channel("jobs", capacity=8)
    Child(lambda: [*map(jobs.send, range(5)), jobs.finish()]).result()
    assert jobs.recv_many(2) == [0, 1]
    assert list(jobs) == [2, 3, 4]
    with pytest.raises(tensorbus.Closed):
        jobs.recv()


def test_a_full_channel_refuses_in_time_and_sends_nothing(bus):
    jobs = bus.channel("jobs", capacity=1)
    jobs.send(1)
    with pytest.raises(tensorbus.Timeout):
        jobs.send(np.ones(3), timeout=0.1)
    assert jobs.recv_many(9) == [1]
    assert becomes_empty(bus)


def test_a_channel_can_be_selected(bus):
    jobs = bus.channel("jobs")
    Child(lambda: jobs.send(1))
    assert select.select([jobs], [], [], PATIENCE)[0] == [jobs]
    assert jobs.recv(0) == 1


def test_a_slow_subscriber_gets_the_newest(bus):
    with bus.subscribe("camera", capacity=2, overflow="drop_oldest") as camera:
        Child(lambda: [bus.publish("camera", np.full(2, index)) for index in range(5)]).result()
        bus.stats()
        assert [frame[0] for frame in camera.recv_many(9, timeout=0)] == [3, 4]
        assert camera.dropped == 3


def test_a_ticket_lasts_until_it_is_used_up_or_cancelled(bus):
    ticket = Child(lambda: bus.ticket(np.arange(3), uses=2)).result()
    assert np.shares_memory(bus.redeem(ticket), bus.redeem(ticket))
    with pytest.raises(tensorbus.NotFound):
        bus.redeem(ticket)
    ticket = bus.ticket(1)
    assert [bus.cancel(ticket), bus.cancel(ticket)] == [True, False]


@pytest.mark.parametrize(("copy", "is_shared"), [(None, True), (False, True), (True, False)])
def test_copy_says_whether_a_bus_tensor_is_shared(bus, copy, is_shared):
    array = bus.zeros(3).numpy()
    jobs, camera = bus.channel("jobs"), bus.subscribe("camera", overflow="drop_oldest")
    jobs.send(array, copy=copy)
    bus.publish("camera", array, copy=copy)
    bus.put("name", array, copy=copy)
    ticket = bus.ticket(array, copy=copy)
    arrived = [jobs.recv(), camera.recv(), bus.get("name"), bus.redeem(ticket), bus.share(array, copy=copy)]
    assert [np.shares_memory(array, other) for other in arrived] == [is_shared] * 5


def test_stats_are_what_the_command_prints(bus):
    bus.put("name", np.zeros(MIB, np.uint8))
    printed = json.loads(subprocess.check_output(["tensorbus", "stats", "--json"]))
    assert printed.keys() == bus.stats().keys()
    assert printed["live_bytes"] == bus.stats()["live_bytes"] == MIB


def test_closing_ends_the_handle_and_no_tensor(bus):
    with tensorbus.connect() as other:
        jobs, array = other.channel("jobs"), other.share(np.arange(3))
    for call in (other.names, jobs.recv):
        with pytest.raises(tensorbus.Closed):
            call()
    bus.put("name", array, copy=False)
    assert bus.get("name").tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda bus: bus.empty((-1,)), ValueError, "shape"),
        (lambda bus: bus.empty((1.5,)), TypeError, "shape"),
        (lambda bus: bus.empty((2**40, 2**40)), ValueError, "shape"),
        (lambda bus: bus.empty(1, "float33"), ValueError, "float33"),
        (lambda bus: bus.empty(1, device="tpu"), ValueError, "tpu"),
        (lambda bus: bus.empty(1, device="cuda:99"), tensorbus.Unavailable, "cuda:99"),
        (lambda bus: bus.put(b"name", 1), TypeError, "name must be"),
        (lambda bus: bus.put("", 1), ValueError, "name"),
        (lambda bus: bus.put("name", np.ones(1), copy=False), ValueError, "cop"),
        (lambda bus: bus.publish("topic", np.ones(1), copy=False), ValueError, "cop"),
        (lambda bus: bus.get("name", timeout="1"), TypeError, "timeout"),
        (lambda bus: bus.get("name", timeout=float("nan")), ValueError, "timeout"),
        (lambda bus: bus.get("name", framework="jax"), ValueError, "jax"),
        (lambda bus: bus.channel("jobs", 0), ValueError, "capacity"),
        (lambda bus: [bus.channel("jobs", 1), bus.channel("jobs", 2)], ValueError, "capacity"),
        (lambda bus: bus.subscribe("topic", overflow="drop"), ValueError, "overflow"),
        (lambda bus: bus.subscribe("topic"), TypeError, "needs overflow='drop_oldest', which loses"),
        (lambda bus: bus.redeem("nonsense"), tensorbus.Error, "ticket"),
        (lambda bus: tensorbus.connect(f"{bus.socket}.absent"), ConnectionError, "absent"),
        (lambda bus: tensorbus.register(int), TypeError, "int"),
        (lambda bus: tensorbus.storage_id([]), TypeError, "list"),
        (
            lambda bus: pickle.dumps(bus.subscribe("topic", overflow="drop_oldest")),
            TypeError,
            "subscribe there",
        ),
    ],
)
def test_a_wrong_argument_is_named_and_the_bus_stays_usable(bus, call, error, cause):
    with pytest.raises(error, match=cause):
        call(bus)
    assert bus.names() == []


@pytest.mark.quota("8MiB")
def test_a_full_quota_is_a_memory_error_and_the_bus_stays_usable(bus):
    jobs = bus.channel("jobs")
    with pytest.raises(MemoryError, match=r"16 MiB.*8 MiB"):
        jobs.send(np.zeros(16 * MIB, np.uint8))
    jobs.send(np.ones(2))
    assert jobs.recv().tolist() == [1, 1]


def test_a_lost_broker_is_a_connection_error_and_tensors_stay_valid(bus, broker):
    jobs, array = bus.channel("jobs"), bus.share(np.arange(3))
    broker.kill()
    with pytest.raises(ConnectionError) as caught:
        jobs.recv()
    assert repr(pickle.loads(pickle.dumps(caught.value))) == repr(caught.value)
    assert array.tolist() == [0, 1, 2]
