"""`tensorbus save` and then `load` give a name back whole."""

import collections
import json
import random
import struct

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import tensorbus
from support import command_line
from tensorbus.torch import put_module, shared_module

NOTE = "tensorbus.value"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.safetensors"


def metadata_of(file):
    with safetensors.safe_open(file, "pt") as opened:
        return opened.metadata()


def reload(file, *options):
    assert command_line("save", "state", file) == ""
    assert command_line("load", "loaded", file, *options) == ""


def has_tag(bus, tag):
    def refuse():
        raise LookupError

    try:
        bus.get_or_create("loaded", refuse, tag=tag)
    except LookupError:
        return False
    return True


def described(value):
    """Equal only for values of the same types, order and bits."""
    if isinstance(value, dict):
        content = [described(item) for item in value.items()], described(getattr(value, "_metadata", None))
    elif isinstance(value, (list, tuple)):
        content = [described(item) for item in value]
    elif isinstance(value, torch.Tensor):
        content = value.dtype, value.layout, value.requires_grad, value.to_dense().tolist()
    elif isinstance(value, np.ndarray):
        content = value.dtype, value.tolist()
    else:
        content = struct.pack("d", value) if isinstance(value, float) else value
    return type(value), content


def nested(depth):
    return {"k": nested(depth - 1)} if depth else torch.ones(1)


ODD_NAN = struct.unpack("d", struct.pack("Q", 0xFFF8_0000_0000_0123))[0]
VALUES = {
    "a bare tensor": torch.arange(3),
    "no tensor": "text",
    "reals": [0.1, 1.0, -0.0, 5e-324, 1e308, float("inf"), float("-inf"), ODD_NAN],
    "other leaves": (None, True, 1, -(2**63), 2**63 - 1, "é\0\n", b"", bytes(range(256))),
    "empty containers": {"dict": {}, "list": [], "tuple": (), "tensor": torch.ones(0, 2)},
    "keys": {"z": [torch.ones(1, dtype=torch.int8)], 2: torch.ones(2), "": {"": np.ones(3)}, "-1": 0, -1: 1},
    "the note's own words": {"tensor": "tensor", "dict": [["a", "b"]], "pair": ["a", "b"]},
    "flags": [
        torch.nn.Parameter(torch.ones(1)),
        torch.nn.Parameter(torch.ones(1), False),
        torch.ones(1, requires_grad=True),
    ],
    "composites": [np.float16(2), torch.eye(2).to_sparse(), collections.OrderedDict(b=1, a=2)],
    "a state dict": torch.nn.BatchNorm1d(2).state_dict(),
    "the deepest": nested(128),
    "odd sizes": [torch.arange(7, dtype=torch.uint8), torch.tensor(True)],
}


@pytest.mark.parametrize("kind", VALUES)
def test_any_value_comes_back_and_the_reference_library_opens_its_file(bus, file, kind):
    bus.put("state", VALUES[kind])
    reload(file)
    assert described(bus.get("loaded")) == described(bus.get("state"))
    safetensors.torch.load_file(file)


def test_a_tensor_that_is_written_in_pieces_keeps_its_checksum(bus, file):
    bus.put("state", [np.random.default_rng(0).integers(0, 256, (17 << 20) + 3, np.uint8)])
    reload(file)


def test_one_tensor_in_two_places_stays_one_and_two_stay_two(bus, file):
    tensor = torch.arange(4.0)
    bus.put("state", [tensor, {"again": tensor}, tensor.detach()])
    reload(file)
    first, inner, twin = bus.get("loaded")
    assert first is inner["again"]
    assert first is not twin
    assert tensorbus.storage_id(first) == tensorbus.storage_id(twin)
    assert safetensors.torch.load_file(file).keys() == {"0", "1.again", "2"}


class Counting(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, 2), torch.nn.Dropout())
        self.scales, self.counts = [], {}

    def get_extra_state(self):
        return torch.tensor(self.scales), self.counts

    def set_extra_state(self, state):
        self.scales, self.counts = state[0].tolist(), state[1]


def test_a_module_comes_back_with_its_tag_modes_and_extra_state(file):
    original = Counting()
    original.set_extra_state((torch.rand(3), {"seed": 2**63 - 1, "best": float("nan"), "blob": b"\xff"}))
    original[1].eval()
    put_module("state", original, tag="v1")
    reload(file)
    module = shared_module("loaded", pytest.fail, skeleton=Counting, tag="v1")
    assert [part.training for part in module.modules()] == [True, True, False]
    assert described(module.get_extra_state()) == described(original.get_extra_state())
    assert torch.equal(module[0].weight, original[0].weight)


def test_the_option_overrides_the_files_tag(bus, file):
    bus.put("state", {"w": torch.ones(1)}, tag="old")
    reload(file)
    assert has_tag(bus, "old")
    reload(file, "--tag", "new")
    assert (has_tag(bus, "old"), has_tag(bus, "new")) == (False, True)


def test_a_flat_untagged_name_gains_no_metadata(bus, file):
    bus.put("state", {"b": torch.ones(2), "a": np.ones(3)})
    reload(file)
    assert metadata_of(file) is None


def rewrite(bus, file, edit):
    """Saves a tagged list, lets another program change the file, and loads that."""
    bus.put("state", [torch.arange(4.0), torch.ones(4)], tag="v1")
    command_line("save", "state", file)
    tensors, metadata = safetensors.torch.load(file.read_bytes()), metadata_of(file)
    edit(tensors, metadata)
    safetensors.torch.save_file(tensors, file, metadata)
    return command_line("load", "loaded", file)


def assert_is_plain(bus, file):
    assert not has_tag(bus, "v1")
    loaded, in_file = bus.get("loaded", framework="torch"), safetensors.torch.load_file(file)
    assert described(sorted(loaded.items())) == described(sorted(in_file.items()))


def test_a_file_that_is_written_again_with_the_same_tensors_keeps_its_note(bus, file):
    assert rewrite(bus, file, lambda _, metadata: metadata.update(author="me")) == ""
    assert has_tag(bus, "v1")
    command_line("save", "loaded", file)
    assert metadata_of(file)["author"] == "me"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors, _: tensors.pop("1"), 'no tensor "1"'),
        (lambda tensors, _: tensors.update(new=torch.ones(1)), 'does not list the tensor "new"'),
        (lambda tensors, _: tensors["0"][3].add_(1), "have changed"),
        (lambda tensors, _: tensors.update({"0": tensors["0"].flip(0)}), "have changed"),
        (lambda tensors, _: tensors.update({"0": tensors["1"], "1": tensors["0"]}), "have changed"),
        (lambda tensors, _: tensors.update({"0": tensors["0"].view(2, 2)}), "have changed"),
        (lambda tensors, _: tensors.update({"0": tensors["0"].view(torch.int32)}), "have changed"),
        (lambda _, metadata: metadata.pop("tensorbus.checksum"), "have changed"),
        (
            lambda _, metadata: metadata.update({NOTE: metadata[NOTE].replace("torch", "numpy")}),
            "have changed",
        ),
    ],
)
def test_a_changed_file_gives_its_plain_tensors_with_a_warning_and_no_tag(bus, file, edit, cause):
    assert cause in rewrite(bus, file, edit)
    assert_is_plain(bus, file)


BOTH = [{"tensor": "0"}, {"tensor": "1"}]


def note(value=BOTH, **fields):
    return json.dumps({"version": 1, "tag": "v1", "metadata": "", "value": value} | fields)


DEEP = "[" * 200_000 + "]" * 200_000
DAMAGED = {
    "cannot be read": ["{", "[]", '"' + "x" * 100_000, note({"tuple": {}}), note({"tensor": 0}), note(tag=1)],
    "later release": [note(version=2)],
    "nested more than 128": [note("?").replace('"?"', DEEP)],
    "must be boolean": [note({"tensor": "0", "parameter": "?"}).replace('"?"', DEEP)],
    "64-bit integer": [note(2**63), note({"dict": [[0.5, 1]]})],
    "twice": [note(BOTH * 2), note({"dict": [[1, 1], [1, 2]]})],
    "a key and its value": [note({"dict": [[1]]})],
    "hexadecimal": [note({"bytes": "abc"}), note({"bytes": "zz"})],
    "a real of 1 bytes": [note({"real": "00"})],
    "no known kind": [note({})],
    "no earlier tensor": [note({"tensor": "0", "same_as": "0"})],
    "unknown framework": [note({"tensor": "0", "framework": "?"})],
    "a tag takes at most": [note(tag="x" * 2000)],
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_note_gives_a_short_warning_and_loses_no_element(bus, file, cause):
    for text in DAMAGED[cause]:
        warning = rewrite(bus, file, lambda _, metadata, text=text: metadata.update({NOTE: text}))
        assert cause in warning
        assert len(warning) < 500
        assert_is_plain(bus, file)


def fletcher4(data):
    sums = [0] * 4
    for (carry,) in struct.iter_unpack("<I", data + bytes(-len(data) % 4)):
        for at in range(4):
            sums[at] = (sums[at] + (sums[at - 1] if at else carry)) % 2**64
    return "".join(f"{part:016x}" for part in sums)


@pytest.mark.parametrize("size", [5, (4 << 20) + 1021])
def test_a_note_of_version_1_is_followed(size, bus, file):
    text = note({"dict": [[7, {"tuple": [{"tensor": "w", "framework": "torch"}, {"bytes": "ff"}]}]]})
    data = random.Random(0).randbytes(size)
    checksum = fletcher4(f"{text}\nw uint8 [1,{size}] {fletcher4(data)}".encode())
    tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)[None]
    safetensors.torch.save_file({"w": tensor}, file, {NOTE: text, "tensorbus.checksum": checksum})
    assert command_line("load", "loaded", file) == ""
    assert described(bus.get("loaded")) == described({7: (tensor, b"\xff")})
    assert has_tag(bus, "v1")
