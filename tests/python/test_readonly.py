"""What torch writes to a readonly tensor stays in its process, unless a call asks for a copy."""

import pytest
import torch

import tensorbus.torch
from support import PATIENCE, Child
from tensorbus import storage_id


@pytest.fixture
def tuned(bus):
    bus.put("model", torch.zeros(3), readonly=True)
    return bus.get("model").add_(1)


def through_a_channel(bus, value):
    jobs = bus.channel("jobs")
    jobs.send(value, copy=True)
    return jobs.recv(PATIENCE)


def through_a_topic(bus, value):
    news = bus.subscribe("news")
    bus.publish("news", value, copy=True)
    return news.recv(PATIENCE)


SNAPSHOTS = {
    "share": lambda bus, value: bus.share(value, copy=True),
    "put": lambda bus, value: bus.put("name", value, copy=True) and bus.get("name"),
    "readonly": lambda bus, value: bus.put("name", value, readonly=True, copy=True) and bus.get("name"),
    "ticket": lambda bus, value: bus.redeem(bus.ticket(value, copy=True)),
    "channel": through_a_channel,
    "topic": through_a_topic,
}


@pytest.mark.parametrize("route", SNAPSHOTS)
def test_a_snapshot_has_what_each_view_sees(bus, tuned, route):
    sealed = bus.get("model", framework="numpy")
    whole, tail, array, original = SNAPSHOTS[route](bus, [tuned, tuned[1:], tuned.numpy(), sealed])
    assert [view.tolist() for view in (whole, tail, array, original)] == [[1] * 3, [1] * 2, [1] * 3, [0] * 3]
    assert storage_id(whole) == storage_id(tail) == storage_id(array) != storage_id(tuned)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("share", [tensorbus.torch.share_, torch.Tensor.share_memory_])
def test_sharing_in_place_keeps_the_writes_and_shares_later_ones(bus, tuned, share):
    assert not tuned.is_shared()
    share(tuned)
    assert tuned.is_shared()
    Child(lambda: tuned.add_(1).tolist()).result()
    assert tuned.tolist() == [2] * 3
    assert bus.get("model").tolist() == [0] * 3
