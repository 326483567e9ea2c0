import collections
import copy
import dataclasses
import fcntl
import multiprocessing
import os
import pickle
import pty
import struct
import sys
import termios

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tensorbus
from support import MIB, PATIENCE, START_METHODS, Child, becomes_empty, command_line, memory_of
from tensorbus import SharedList

Point = collections.namedtuple("Point", "x y")
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.binary()
SCALARS |= st.text(st.characters())
RECORDS = st.recursive(
    SCALARS | st.binary().map(bytearray),
    lambda parts: st.lists(parts) | st.lists(parts).map(tuple) | st.dictionaries(SCALARS, parts),
    max_leaves=10,
)


@tensorbus.register
@dataclasses.dataclass
class Box:
    label: str
    corner: Point


def test_built_in_values_come_back_exactly(bus):
    @settings(derandomize=True, database=None, deadline=None, max_examples=100)
    @given(st.lists(RECORDS, max_size=5))
    def check(records):
        shared = SharedList("list", records, tag="1")
        bus.delete("list")
        assert repr(list(shared)) == repr(records)

    check()


def test_arrays_tensors_and_classes_come_back():
    grid = np.arange(6, dtype=np.float16).reshape(2, 3)
    records = [
        grid.T,
        np.array(True),
        np.empty((0, 2), np.int8),
        np.uint8(3),
        np.str_("a"),
        Box("b", Point(1, 2)),
    ]
    assert repr(list(SharedList("arrays", records, tag="1"))) == repr([*records[:4], "a", records[5]])
    tensors = [torch.arange(6).view(2, 3).t(), torch.tensor(1.5, dtype=torch.bfloat16), torch.empty(0, 2)]
    tensors.append(torch.tensor([1j]).conj())
    for read, tensor in zip(SharedList("tensors", tensors, tag="1"), tensors, strict=True):
        torch.testing.assert_close(read, tensor, rtol=0, atol=0)


def test_a_reader_may_change_what_it_read_but_not_the_list():
    shared = SharedList("list", [{"array": np.zeros(2), "tensor": torch.zeros(2), "tags": []}], tag="1")
    record = shared[0]
    record["array"] += 1
    record["tensor"] += 1
    record["tags"].append("seen")
    assert [list(part) for part in shared[0].values()] == [[0, 0], [0, 0], []]
    with pytest.raises(TypeError):
        shared[0] = None


def test_it_is_indexed_as_a_list_is_across_chunks(bus):
    records = [bytes([number]) * (5 * MIB) for number in range(11)]
    shared = SharedList("list", iter(records), tag="1")
    assert bus.stats()["storages"] == 6
    for index in *range(-11, 11), np.int64(3), torch.tensor(4), slice(2, 9, 3), slice(None, None, -1):
        assert shared[index] == records[index]
    assert (len(shared), shared.index(records[7]), next(reversed(shared))) == (11, 7, records[-1])
    for index, error in (
        (11, IndexError),
        (-12, IndexError),
        (2**70, IndexError),
        ("0", TypeError),
        (None, TypeError),
    ):
        with pytest.raises(error):
            shared[index]
    assert list(SharedList("empty", [], tag="1")) == []


def test_the_stored_form_is_that_of_version_1(bus, tmp_path):
    record = [None, False, True, -65, 2.0, "é", b"a", bytearray(b"b"), (), {1: np.int8(5)}]
    stored = b"\x08\x0a\0\1\2\3\x81\1\4\0\0\0\0\0\0\0\x40\5\2\xc3\xa9\6\1a\7\1b\x09\0\x0a\1\3\2"
    stored += b"\x0b\5\x0cnumpy.scalar\x0a\2\5\5dtype\5\4int8\5\5bytes\6\1\5"
    SharedList("list", [record], tag="1")
    parts = {key: part.tobytes() for key, part in bus.get("list", framework="numpy").items()}
    assert parts == {"records.v1.0.data": stored, "records.v1.0.ends": np.int64(len(stored)).tobytes()}
    command_line("save", "list", tmp_path / "list.safetensors")
    command_line("load", "loaded", tmp_path / "list.safetensors")
    assert list(SharedList("loaded")) == [record]


@pytest.mark.parametrize(
    ("data", "end"), [(b"\5\x7fa", 3), (b"\0", 2), (b"\0\0", 2), (b"\xff", 1), (b"\x08\1" * 999, 1998)]
)
def test_damage_is_an_error(bus, data, end):
    bus.put(
        "list", {"records.v1.0.data": np.frombuffer(data, np.uint8), "records.v1.0.ends": np.array([end])}
    )
    with pytest.raises(tensorbus.InvalidArgument, match="damaged"):
        SharedList("list")[0]


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (object(), "the type object"),
        (type("Number", (int,), {})(1), "the type Number"),
        (2**63, "64-bit"),
        (np.array(["text"]), "dtype"),
        (np.ma.masked_array([1]), "MaskedArray"),
        (torch.ones(1, requires_grad=True), "require grad"),
        (containing_itself(), "contains itself"),
    ],
)
def test_a_bad_record_is_named_and_nothing_is_left(bus, item, cause):
    with pytest.raises((TypeError, ValueError), match=rf"records\[2\]\['key'\].*{cause}"):
        SharedList("list", [bytes(17 * MIB), 1, {"key": item}], tag="1")
    assert bus.stats()["names"] == 0
    assert becomes_empty(bus)


@pytest.mark.parametrize("build", [[1], lambda: [1]])
def test_records_need_a_tag_and_the_error_says_what_it_is_for(bus, build):
    with pytest.raises(tensorbus.InvalidArgument, match="needs a tag: text that changes whenever"):
        SharedList("list", build)
    assert bus.names() == []


def test_it_is_made_once_for_each_tag(bus):
    with pytest.raises(tensorbus.NotFound, match="no function to build it"):
        SharedList("list")
    old = SharedList("list", lambda: [1], tag="old")
    assert Child(lambda: list(SharedList("list", pytest.fail, tag="old"))).result() == [1]
    assert (list(SharedList("list", [2], tag="new")), list(old)) == ([2], [1])
    assert list(SharedList("list")) == [2]
    bus.put("other", {"a": 1}, tag="1")
    with pytest.raises(tensorbus.InvalidArgument, match="is not a SharedList"):
        SharedList("other", [1], tag="1")


def test_a_list_that_is_loaded_with_its_tag_is_not_built_again(tmp_path):
    SharedList("list", ["saved"], tag="v1")
    command_line("save", "list", tmp_path / "list.safetensors")
    command_line("rm", "list")
    command_line("load", "list", tmp_path / "list.safetensors", "--tag", "v1")
    assert [*SharedList("list", ["built again"], tag="v1")] == ["saved"]


def test_a_files_name_is_not_taken_for_records(bus, tmp_path):
    for path in "train.jsonl", b"train.jsonl", tmp_path:
        with pytest.raises(TypeError, match="build must be the records"):
            SharedList("list", path, tag="1")
    assert bus.names() == []


def test_a_build_outlasts_a_crash_of_the_broker(broker):
    def records():
        yield from (bytes(9 * MIB), bytes(9 * MIB), "before")
        broker.crash()
        yield "after"

    assert SharedList("list", records, tag="1")[2:] == ["before", "after"]


@pytest.mark.usefixtures("no_collector")
def test_a_pickle_stands_for_the_same_records_after_the_name_is_replaced(bus):
    old = SharedList("list", ["old"] * 1000, tag="old")
    pickled = pickle.dumps(old)
    assert len(pickled) < 1000
    SharedList("list", ["new"], tag="new")
    assert Child(lambda: pickle.loads(pickled)[0]).result() == copy.deepcopy(old)[0] == "old"
    del old
    with pytest.raises(tensorbus.NotFound, match="replaced or deleted"):
        pickle.loads(pickled)
    bus.delete("list")
    assert becomes_empty(bus)


class Scaled(SharedList):
    def __init__(self, factor):
        super().__init__("numbers", range(10), tag="1")
        self.factor = factor

    def __getitem__(self, index):
        return super().__getitem__(index) * self.factor


@pytest.mark.parametrize("method", START_METHODS)
def test_a_subclass_serves_a_data_loader(method):
    loader = DataLoader(
        Scaled(3), batch_size=4, num_workers=2, multiprocessing_context=method, timeout=PATIENCE
    )
    assert torch.cat(list(loader)).tolist() == list(range(0, 30, 3))


def test_a_subclass_is_iterated_through_its_own_indexing():
    assert list(Scaled(2)) == list(range(0, 20, 2))


def test_building_streams():
    def build():
        before, peak = memory_of("self", "Anonymous"), 0

        def records():
            nonlocal peak
            for number in range(256):
                peak = max(peak, memory_of("self", "Anonymous") - before)
                yield bytes([number]) * MIB

        SharedList("list", records, tag="1")
        return peak

    assert Child(build).result() < 128 * MIB


def test_only_a_terminal_shows_progress(capfd):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))

    def build():
        with open(terminal, "w") as sys.stderr:
            SharedList("a\x1b[2J", range(5), tag="1")

    Child(build).result()
    assert "building 'a\\x1b[2J':   0%" in os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    SharedList("quiet", range(5), tag="1")
    assert capfd.readouterr() == ("", "")


def test_eight_workers_read_a_million_records_from_one_copy(bus):
    count = 1_000_000
    Child(
        lambda: len(SharedList("list", (b"x" * (number % 200) for number in range(count)), tag="1"))
    ).result()
    all_have_read = multiprocessing.Barrier(8, timeout=PATIENCE)

    def read():
        records = SharedList("list")
        before = memory_of("self", "Anonymous")
        assert sum(map(len, records)) == 99.5 * count
        all_have_read.wait()
        used = memory_of("self", "Pss_Shmem") + max(memory_of("self", "Anonymous") - before, 0)
        all_have_read.wait()
        return used

    used = sum(child.result() for child in [Child(read) for _ in range(8)])
    assert 0.99 < used / bus.stats()["live_bytes"] < 1.1
