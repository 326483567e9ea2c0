"""An object arrives with its state, or somebody gets an error."""

import collections
import dataclasses
import decimal
import enum
import fractions
import multiprocessing
import os
import pathlib
import pickle
import typing

import numpy as np
import pytest
import tensordict
import torch
import transformers
from torch.utils.data import DataLoader

import tensorbus
from support import PATIENCE, START_METHODS, on_bus, run_python
from tensorbus import SharedList, _native, register
from tensorbus._codec import _classes

Row = collections.namedtuple("Row", "index count class", rename=True)
Item = typing.TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Batch(typing.Generic[Item]):
    items: list
    scale = 1.0

    def __post_init__(self):
        object.__setattr__(self, "scale", 1 / len(self.items))


@dataclasses.dataclass
class Slotted:
    __slots__ = "first", "later"
    first: int


class Epoch(dict):
    number = None


class Mode(enum.Enum):
    FAST = object()
    SLOW = (1, 2)


class Level(enum.IntEnum):
    HIGH = 3


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Graph:
    def __init__(self, edges):
        self.edges = edges


@pytest.fixture(autouse=True)
def no_registrations():
    """A test leaves none behind."""
    before = _classes.registered.copy()
    yield
    _classes.registered.clear()
    _classes.registered.update(before)
    for forget in _classes.on_change:
        forget()


@pytest.fixture(params=["channel", "record"])
def carry(request, bus):
    def through_a_channel(value):
        with bus.channel("jobs") as jobs:
            jobs.send(value)
            return jobs.recv(PATIENCE)

    def through_a_list(value):
        return SharedList("list", [value], tag=os.urandom(8).hex())[0]

    return through_a_channel if request.param == "channel" else through_a_list


def test_a_dataclass_keeps_what_was_set_beside_its_fields(carry):
    batch, slotted = Batch[int]([1, 2, 3, 4]), Slotted(1)
    slotted.later = torch.ones(2)
    assert carry(batch) == {"items": [1, 2, 3, 4], "scale": 0.25}
    register(Batch)
    register(Slotted)
    assert (carry(batch), carry(batch).scale) == (batch, 0.25)
    assert carry(slotted).later.tolist() == [1, 1]
    assert not hasattr(carry(Slotted(1)), "later")


def test_state_that_cannot_travel_is_the_senders_error(carry):
    slotted, epoch, labelled = Slotted(1), register(Epoch)(), type("Labelled", (list,), {})()
    slotted.later = epoch.number = labelled.label = object()
    for value, name in (slotted, "later"), (epoch, "number"), (labelled, "label"):
        with pytest.raises(TypeError, match=name):
            carry(value)


def test_a_mapping_that_its_items_do_not_make_is_the_senders_error(carry):
    for value in collections.defaultdict(list), tensordict.lazy_stack([tensordict.TensorDict(a=1)]):
        register(type(value))
        with pytest.raises(TypeError, match="cannot be made from its items"):
            carry(value)


def test_a_mapping_keeps_its_attributes(bus, carry):
    epoch = Epoch(loss=0.5)
    epoch.number = 3
    bus.put("scalar", epoch)
    epoch.number = [3]
    bus.put("nested", epoch)
    assert (type(carry(epoch)), carry(epoch)) == (dict, {"loss": 0.5})
    register(Epoch)
    assert (carry(epoch), carry(epoch).number, bus.get("scalar").number) == (epoch, [3], 3)
    with pytest.raises(tensorbus.InvalidArgument, match=r"without its attributes \['number'\]. Register"):
        bus.get("nested")


def test_the_mappings_of_transformers_arrive(carry):
    output = transformers.modeling_outputs.CausalLMOutput(logits=torch.ones(2))
    encoding = transformers.BatchEncoding({"input_ids": [1, 2]})
    assert (list(carry(output)), carry(encoding)) == (["logits"], {"input_ids": [1, 2]})
    register(type(output))
    register(type(encoding))
    assert (carry(output).logits.tolist(), carry(output).loss, carry(encoding).input_ids) == (
        [1, 1],
        None,
        [1, 2],
    )


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_tensordict_arrives_whole(carry, device):
    inner = tensordict.TensorDict({"grid": torch.ones(2, 3, 4)}, batch_size=[2, 3])
    items = {"reward": torch.arange(2), "next": inner}
    sent = tensordict.TensorDict(items, batch_size=[2], device=device, names=["env"])
    sent.set_non_tensor("sizes", [1, 2]).lock_()
    assert carry(sent).keys() == {"reward", "next", "sizes"}
    register(tensordict.TensorDict)
    got = carry(sent)
    assert (got.batch_size, got["next"].batch_size, got.names) == ((2,), (2, 3), ["env"])
    assert (got.device, got.is_locked, got["sizes"], got[1]["reward"]) == (sent.device, True, [1, 2], 1)


def test_a_registered_tensordict_is_not_copied_on_arrival(bus):
    register(tensordict.TensorDict)
    got = bus.share(tensordict.TensorDict({"a": torch.ones(2)}, batch_size=[2], device="cpu"))
    assert on_bus(got["a"])


def test_an_unregistered_namedtuple_keeps_its_field_names_wherever_it_goes_next(bus, carry):
    got = carry(Row(3, 1, "cat"))
    assert (got.index, got.count, got._2, repr(got)) == (3, 1, "cat", repr(Row(3, 1, "cat")))
    assert pickle.loads(pickle.dumps(got)).index == 3
    assert carry(torch.eye(2).max(0)).indices.tolist() == [0, 1]
    register(Row)
    assert type(carry(got)) is Row


@pytest.mark.parametrize(
    "value",
    [
        {1, "a", (2, 3)},
        frozenset(),
        pathlib.Path("a/b"),
        pathlib.Path(os.fsdecode(b"/\xff")),
        pathlib.PureWindowsPath("C:/a"),
        torch.bfloat16,
        torch.device("cuda:1"),
        Mode.FAST,
        Level.HIGH,
        Access.READ | Access.WRITE,
        Access(0),
    ],
)
def test_enums_sets_paths_and_dtypes_arrive_as_they_are(carry, value):
    got = carry([value])[0]
    assert (type(got), got) == (type(value), value)


def test_an_enum_whose_module_is_not_imported_arrives_as_a_stand_in_that_equals_it(
    bus, tmp_path, monkeypatch
):
    (tmp_path / "colours.py").write_text(
        "import enum\nColour = enum.Enum('Colour', 'RED BLUE')\nSize = enum.IntEnum('Size', 'SMALL')"
    )
    monkeypatch.chdir(tmp_path)
    run_python("import colours, tensorbus; tensorbus.connect().put('name', [*colours.Colour, *colours.Size])")
    source = """
        import pickle, sys, tensorbus
        bus = tensorbus.connect()
        red, blue, small = pickle.loads(pickle.dumps(bus.get("name")))
        print(red.name, blue.value, small + 1, small == 1, red == blue, "colours" in sys.modules)
        from colours import Colour
        print(Colour.RED == red, Colour.RED != blue, red in {Colour.RED})
        bus.put("again", red)
        print(bus.get("again") is Colour.RED)
    """
    assert run_python(source) == ("RED 2 2 True False False\nTrue True True\nTrue\n")


def test_any_class_travels_with_functions_of_its_own(bus, carry):
    with pytest.raises(TypeError, match=r"Graph"):
        carry(Graph(None))
    register(Graph, encode=lambda graph: graph.edges, decode=Graph)
    register(decimal.Decimal, encode=str, decode=decimal.Decimal)
    register(
        np.ma.MaskedArray,
        encode=lambda a: (a.data, a.mask),
        decode=lambda parts: np.ma.array(parts[0], mask=parts[1]),
    )
    got = carry(Graph([torch.arange(2), decimal.Decimal("0.1"), np.ma.array([1, 2], mask=[0, 1])]))
    assert (got.edges[0].tolist(), got.edges[1], got.edges[2].tolist()) == (
        [0, 1],
        decimal.Decimal("0.1"),
        [1, None],
    )
    assert on_bus(bus.materialize(Graph(torch.empty(2, device="meta"))).edges)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((Graph,), "needs encode="),
        ((Graph, str), "both be functions"),
        ((dict, str, str), "built in"),
        ((3,), "a class"),
    ],
)
def test_a_wrong_registration_is_named(arguments, cause):
    with pytest.raises(TypeError, match=cause):
        register(*arguments)


def test_a_receiver_that_cannot_make_a_value_gets_its_parts_and_loses_no_other(bus):
    jobs = bus.channel("jobs")
    sender = """
        import fractions, tensorbus
        tensorbus.register(fractions.Fraction, encode=str, decode=fractions.Fraction)
        for value in 1, [fractions.Fraction(1, 3)], 2, fractions.Fraction(1, 4), 3:
            tensorbus.connect().channel("jobs").send(value)
    """
    run_python(sender)
    assert jobs.recv_many(9) == [1]
    with pytest.raises(tensorbus.InvalidArgument, match=r"value\[0\].*not registered.*Fraction") as raised:
        jobs.recv_many(9)
    assert (raised.value.value, jobs.recv_many(9)) == ([{"value": "1/3"}], [2])
    register(fractions.Fraction, encode=str, decode=lambda text: 1 / 0)
    with pytest.raises(tensorbus.InvalidArgument, match="division by zero"):
        jobs.recv_many(9)
    assert jobs.recv_many(9) == [3]


def test_two_composites_over_the_same_tensors_stay_two(bus):
    """As C++ may send them."""
    edges, places, values = bus.share(
        [torch.tensor([0, 2, 2]), torch.tensor([0, 1]), torch.tensor([1.0, 2.0])]
    )
    parts = {"compressed_indices": edges, "plain_indices": places, "values": values}
    kinds = [("torch.sparse_csr", (2, 2)), ("torch.sparse_csc", (2, 2)), ("torch.sparse_csr", (2, 3))]
    composites = [_native.Composite(tag, parts | {"shape": shape}) for tag, shape in kinds]

    def converter_for(cls):
        return (
            (lambda same, _: same)
            if cls is _native.Composite
            else tensorbus._codec._encode.converter_for(cls)
        )

    bus._native.put(
        "name", tensorbus._codec._encode.encode(bus._native, composites, None, converter_for), False, None
    )
    dense = [tensor.to_dense().tolist() for tensor in bus.get("name")]
    assert dense == [[[1, 2], [0, 0]], [[1, 0], [2, 0]], [[1, 2, 0], [0, 0, 0]]]


def describe(batch):
    return [type(record).__name__ for record in batch]


@pytest.mark.parametrize("method", START_METHODS)
def test_registration_reaches_a_lists_readers(method):
    register(Batch)
    register(fractions.Fraction, encode=str, decode=fractions.Fraction)
    register(Graph, encode=lambda graph: 0, decode=lambda _: Graph(0))
    records = SharedList("list", [Batch([1]), fractions.Fraction(1, 3)], tag="1")
    loader = DataLoader(records, 2, num_workers=1, collate_fn=describe, multiprocessing_context=method)
    assert list(loader) == [["Batch", "Fraction"]]


def test_a_registration_that_cannot_reach_a_reader_is_an_error_there():
    local = register(dataclasses.make_dataclass("Local", ["x"]))
    records = SharedList("list", [local(1)], tag="1")
    refused = pytest.raises(tensorbus.InvalidArgument, match=r"Local.* cannot be pickled for this process")
    with multiprocessing.get_context("spawn").Pool(1) as pool, refused:
        pool.apply(list, (records,))
