import collections
import dataclasses
import math
import types

import numpy as np
import pytest
import torch

import tensorbus
from support import Child, becomes_empty, on_bus

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    label: int
    place: Point


def test_plain_values_keep_their_types_and_order(from_child):
    value = {
        "z": [None, True, -(2**63), 2**63 - 1, -0.0, math.inf],
        7: ("", "naïve \0 \U0001f600", b"\0\xff", (), [], {}),
        "7": {"a": [({},)]},
    }
    assert repr(from_child(lambda: value)) == repr(value)


@pytest.mark.parametrize(
    "scalar", [np.float32(0.1), np.float64(0.1), np.uint64(2**64 - 1), np.bool_(True), np.complex64(1 - 2j)]
)
def test_a_numpy_scalar_keeps_its_type(from_child, scalar):
    assert repr(from_child(lambda: scalar)) == repr(scalar)


def test_any_mapping_arrives_as_a_dict(from_child):
    received = from_child(lambda: [types.MappingProxyType({"a": 1}), collections.defaultdict(list, b=[2])])
    assert repr(received) == repr([{"a": 1}, {"b": [2]}])


def test_a_class_arrives_as_itself_only_where_it_is_registered(bus):
    sample = Sample(3, Point(1, 2))
    bus.put("sample", sample)

    def get_registered():
        tensorbus.register(Sample)
        tensorbus.register(Point)
        return repr(bus.get("sample"))

    assert Child(get_registered).result() == repr(sample)
    assert repr(bus.get("sample")) == repr({"label": 3, "place": Point(1, 2)})


def test_share_keeps_the_structure_and_leaves_the_original_alone(bus):
    original = Sample(3, Point(np.arange(4), torch.ones(2)))
    shared = bus.share(original)
    assert [on_bus(tensor) for tensor in (*shared.place, *original.place)] == [True, True, False, False]
    assert shared.place.x.tolist() == [0, 1, 2, 3]


def test_a_state_dict_keeps_its_metadata(from_child):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    received = from_child(model.state_dict)
    assert received._metadata == model.state_dict()._metadata
    assert list(received) == list(model.state_dict())


@pytest.mark.parametrize(
    ("bad", "error", "cause"),
    [
        (object(), TypeError, "does not take"),
        ({object()}, TypeError, "does not take"),
        (type("Number", (int,), {})(1), TypeError, "Number"),
        ({1.5: 0}, TypeError, "key must be"),
        ({True: 0}, TypeError, "key must be"),
        (2**63, tensorbus.InvalidArgument, "64-bit"),
        ("\ud800", tensorbus.InvalidArgument, "UTF-8"),
        (np.array(["a"]), TypeError, "dtype"),
        (np.array([None]), TypeError, "dtype"),
        (np.zeros(2, ">f4"), TypeError, "native-endian"),
        (np.ma.zeros(2), TypeError, "MaskedArray"),
        (np.datetime64("2000"), TypeError, "datetime64"),
    ],
)
def test_an_unsupported_value_is_refused_with_its_path_and_nothing_is_sent(bus, bad, error, cause):
    jobs = bus.channel("jobs")
    with pytest.raises(error, match=rf"\[.batch.\]\[1\].*{cause}"):
        jobs.send({"batch": [np.ones(3), bad]})
    jobs.send("next")
    assert jobs.recv(0) == "next"
    assert becomes_empty(bus)


def test_a_value_that_contains_itself_is_refused(bus):
    loop = []
    loop.append(loop)
    with pytest.raises(tensorbus.InvalidArgument, match="contains itself"):
        bus.put("loop", loop)


def test_a_value_can_be_nested_as_deep_as_the_limit(from_child):
    value = 0
    for _ in range(127):
        value = {"a": value}
    assert from_child(lambda: value) == value
