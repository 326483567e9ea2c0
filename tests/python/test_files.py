"""`tensorbus save` and `load`, beside the reference library."""

import json
import random

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import tensorbus
from models import Knotty, assert_same_module
from support import command_line
from tensorbus.torch import attach, put_module, share_


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.safetensors"


def random_view(base, chance):
    dtype = chance.choice([torch.uint8, torch.int16, torch.int64])
    shape = [chance.choice([0, 1, 1, 2, 2, 3, 3, 4]) for _ in range(chance.randrange(4))]
    return base.view(dtype).as_strided(shape, [chance.randrange(7) for _ in shape], chance.randrange(9))


def groups(state):
    return {
        frozenset(k for k, v in state.items() if v.untyped_storage() is view.untyped_storage())
        for view in state.values()
    }


@pytest.mark.parametrize("seed", range(5))
def test_any_views_come_back_and_the_reference_library_reads_their_elements(bus, file, seed):
    chance = random.Random(seed)
    # Of a private storage, a put would copy only the part that the views reach.
    bases = share_([torch.tensor([*chance.randbytes(512)], dtype=torch.uint8) for _ in range(12)])
    state = {f"view {number}": random_view(chance.choice(bases), chance) for number in range(40)}
    bus.put("state", state)
    command_line("save", "state", file)
    assert command_line("load", "loaded", file) == ""
    loaded, reference = bus.get("loaded", framework="torch"), safetensors.torch.load_file(file)
    for key, view in state.items():
        assert torch.equal(loaded[key], view)
        assert torch.equal(reference[key], view)
        assert (loaded[key].stride(), loaded[key].storage_offset()) == (view.stride(), view.storage_offset())
    assert groups(loaded) == groups(state)

    command_line("save", "loaded", file.with_name("again"))
    command_line("load", "again", file.with_name("again"))
    assert groups(bus.get("again", framework="torch")) == groups(state)


def test_a_reversed_array_keeps_its_strides(bus, file):
    grid = np.arange(12, dtype=np.int32).reshape(3, 4)
    bus.put("state", {"grid": grid, "reversed": grid[::-1, ::-2]})
    command_line("save", "state", file)
    command_line("load", "loaded", file)
    loaded = bus.get("loaded", framework="numpy")
    assert (loaded["reversed"].strides, loaded["reversed"].tolist()) == ((-16, -8), [[11, 9], [7, 5], [3, 1]])
    assert np.shares_memory(loaded["grid"], loaded["reversed"])


def test_a_module_goes_through_a_file_whole(file):
    put_module("model", Knotty())
    command_line("save", "model", file)
    command_line("load", "loaded", file)
    with torch.device("meta"):
        module = Knotty(1)
    attach(module, "loaded")
    assert_same_module(module, Knotty())
    assert module.head.weight is module.embedding.weight


def note(**view):
    views = {"whole": {"offset": 0, "strides": [1]}, "tail": {"offset": 2, "strides": [1]} | view}
    return {"version": 1, "storages": [{"bytes": 32, "views": views}]}


def load_with_note(bus, file, text, **tensors):
    state = {"whole": torch.arange(4), "tail": torch.arange(2, 4)} | tensors
    safetensors.torch.save_file(state, file, {"tensorbus.views": text})
    warning = command_line("load", "loaded", file)
    loaded = bus.get("loaded", framework="torch")
    assert all(torch.equal(loaded[key], tensor) for key, tensor in state.items())
    return warning, len({*map(tensorbus.storage_id, loaded.values())})


def test_a_note_of_version_1_is_followed(bus, file):
    assert load_with_note(bus, file, json.dumps(note())) == ("", 1)


@pytest.mark.parametrize(
    ("text", "tensors", "cause"),
    [
        (json.dumps(note()), {"tail": torch.tensor([7, 8])}, "differs from a view"),
        (json.dumps(note()), {"tail": torch.arange(2, 9)}, "storage"),
        (json.dumps(note(offset=-1)), {}, "offset"),
        (json.dumps(note(strides=[1, 1])), {}, "strides"),
        (json.dumps(note(offset=2.5)), {}, "in place of an integer"),
        (json.dumps(note() | {"version": 2}), {}, "later release"),
        (json.dumps(note()).replace("tail", "gone"), {}, 'no tensor "gone"'),
        (json.dumps(note()).replace("32", str(2**40)), {}, "quota"),
        ("{", {}, "cannot be read"),
    ],
)
def test_a_note_that_does_not_fit_loses_no_element(bus, file, text, tensors, cause):
    warning, storages = load_with_note(bus, file, text, **tensors)
    assert (cause in warning, storages) == (True, 2), warning
