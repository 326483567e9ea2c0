"""`shared_module` with no skeleton."""

import os
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import tensorbus
from models import Knotty, assert_same_module, tensors_of
from support import PATIENCE, Child, eventually, on_bus
from tensorbus.torch import attach, put_module, shared_module
from tensorbus.torch._models import _key, _structures

INPUT = torch.linspace(-1, 1, 8)[None]


class Scaled(nn.Parameter):
    """Has bytes of its own, and a setting and a tensor beside them."""


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return tripped, (self.path,)


def tripped(path):
    Path(path).touch()
    return Tripwire(path)


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(8, 8)


def with_tripwire(path):
    module = linear()
    module.wire = Tripwire(str(path))
    return module


def from_another_process(build, tag="1", **options):
    Child(lambda: shared_module("model", build, tag=tag, **options) is None).result()
    return shared_module("model", pytest.fail, tag=tag, **options)


def test_a_worker_gets_what_the_builder_had_with_its_weights_on_the_bus():
    module = from_another_process(lambda: Knotty(1).eval())
    assert_same_module(module, Knotty(1).eval())
    assert all(map(on_bus, tensors_of(module).values()))
    assert module.head.weight is module.embedding.weight


def test_hooks_come_along_with_their_tensors_and_a_new_hook_replaces_none():
    def build():
        module, shift = linear(), torch.arange(8.0)
        for _ in range(50):
            module.register_forward_hook(lambda _module, _inputs, output: output + shift)
        module.weight.register_hook(lambda gradient: gradient * 0)
        module.weight.decays = False
        return module

    module = from_another_process(build)
    module.register_forward_hook(lambda _module, _inputs, output: output * 2)
    assert torch.equal(module(INPUT), build()(INPUT) * 2)
    module(INPUT).sum().backward()
    assert not module.weight.grad.any()
    assert module.weight.decays is False


@pytest.mark.parametrize(
    "wrap", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.orthogonal]
)
def test_a_parametrized_module_is_carried(wrap):
    module = from_another_process(lambda: wrap(linear()))
    assert nn.utils.parametrize.is_parametrized(module, "weight")
    assert torch.equal(module(INPUT), wrap(linear())(INPUT))


def scaled(seed=0, bits=4):
    module = linear(seed)
    module.weight = Scaled(module.weight.detach())
    module.weight.bits, module.weight.scale = bits, torch.rand(8)
    return module


def test_a_subclass_of_parameter_keeps_its_class_and_follows_an_update():
    module = from_another_process(scaled)
    for seed in 0, 1:
        assert (type(module.weight), module.weight.bits) == (Scaled, 4)
        assert on_bus(module.weight)
        assert torch.equal(module.weight, scaled(seed).weight)
        assert torch.equal(module.weight.scale, scaled(seed).weight.scale)
        put_module("model", scaled(1))
        attach(module, "model")
    put_module("model", scaled(bits=8))
    with pytest.raises(tensorbus.InvalidArgument, match=r"'weight' is a Scaled \[\('bits', 8\)\]"):
        attach(module, "model")


def test_an_edited_script_is_followed_and_a_lost_class_is_named(tmp_path):
    def run(name, factor):
        (tmp_path / "script.py").write_text(
            textwrap.dedent(f"""
            import torch, tensorbus.torch
            def act(x): return x + {factor}
            class {name}(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.act, self.weight = act, torch.nn.Parameter(torch.ones(()))
                    print("built")
                def forward(self): return self.act(self.weight * {factor})
            print(int(tensorbus.torch.shared_module("model", {name}, tag="1")().detach()))
            """)
        )
        command = [sys.executable, tmp_path / "script.py"]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)

    assert run("Net", 1).stdout == "built\n2\n"
    assert run("Net", 5).stdout == "10\n"
    assert "Its classes must be where the builder had them" in run("Renamed", 5).stderr


def test_what_cannot_be_pickled_gets_advice_and_puts_nothing(bus):
    class Local(nn.Linear):
        pass

    def with_generator():
        module = linear()
        module.steps = (step for step in range(3))
        return module

    for build, cause in (lambda: Local(8, 8), "Local is not at the top level"), (with_generator, "generator"):
        with pytest.raises(tensorbus.InvalidArgument, match=f"{cause}.*Pass skeleton="):
            shared_module("model", build, tag="1")
    assert bus.names() == []


def another_key(bus, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBUS_KEY_FILE", str(tmp_path / "another"))
    _key.read_or_make()
    return "model", "1"


def no_key(bus, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBUS_KEY_FILE", str(tmp_path / "absent"))
    return "model", "1"


def another_name(bus, monkeypatch, tmp_path):
    bus.put("other", bus.get("model"), readonly=True, tag="1")
    return "other", "1"


def another_tag(bus, monkeypatch, tmp_path):
    bus.put("model", bus.get("model"), readonly=True, tag="2")
    return "model", "2"


def another_byte(bus, monkeypatch, tmp_path):
    state = bus.get("model")
    state._metadata[""]["structure"] += b"."
    bus.put("model", state, readonly=True, tag="1")
    return "model", "1"


@pytest.mark.parametrize("change", [another_key, no_key, another_name, another_tag, another_byte])
def test_a_structure_with_a_wrong_signature_runs_nothing(change, bus, monkeypatch, tmp_path):
    wire = tmp_path / "tripped"
    shared_module("model", lambda: with_tripwire(wire), tag="1")
    wire.unlink()
    name, tag = change(bus, monkeypatch, tmp_path)
    with pytest.raises(tensorbus.PermissionDenied, match="Pass skeleton="):
        shared_module(name, pytest.fail, tag=tag)
    assert torch.equal(shared_module(name, pytest.fail, skeleton=linear, tag=tag).weight, linear().weight)
    attach(linear(1), name)
    bus.get(name)
    assert not wire.exists()


def test_only_a_tensor_can_stand_in_a_tensors_place(bus):
    shared_module("model", linear, tag="1")
    state = bus.get("model")
    state["weight"] = "text"
    bus.put("model", state, readonly=True, tag="1")
    with pytest.raises(tensorbus.InvalidArgument, match="a str in place of the tensor"):
        _structures.load(_structures.usable_pickle(state, "model", "1"), state, "model")
    with pytest.raises(tensorbus.InvalidArgument, match="not a dict from keys to tensors"):
        shared_module("model", linear, tag="1")


def test_racing_processes_get_one_key_that_only_its_user_can_read(monkeypatch, tmp_path):
    monkeypatch.delenv("TENSORBUS_KEY_FILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert len({child.result() for child in [Child(_key.read_or_make) for _ in range(4)]}) == 1
    (key,) = (tmp_path / "tensorbus").iterdir()
    assert (key.name, stat.S_IMODE(key.stat().st_mode)) == ("key", 0o600)


def test_a_key_that_others_can_read_or_that_is_short_is_refused():
    shared_module("model", linear, tag="1")
    key = Path(os.environ["TENSORBUS_KEY_FILE"])
    key.write_bytes(b"\xef\xbb\xbf" + key.read_bytes().strip() + b"\r\n")
    shared_module("model", pytest.fail, tag="1")
    key.chmod(0o640)
    with pytest.raises(tensorbus.PermissionDenied, match="mode 0600"):
        shared_module("model", pytest.fail, tag="1")
    key.chmod(0o600)
    key.write_text("")
    with pytest.raises(tensorbus.InvalidArgument, match="has 0 bytes"):
        shared_module("other", linear, tag="1")


@pytest.fixture
def upgrade_torch(monkeypatch):
    def upgrade():
        monkeypatch.setattr(torch, "__version__", f"{torch.__version__}1")
        _structures._version_of.cache_clear()

    yield upgrade
    _structures._version_of.cache_clear()


def test_a_structure_from_other_versions_is_built_anew_once(upgrade_torch, tmp_path):
    shared_module("model", linear, tag="1", cache=tmp_path)
    upgrade_torch()
    for build in lambda: linear(1), pytest.fail:
        assert torch.equal(shared_module("model", build, tag="1", cache=tmp_path).weight, linear(1).weight)


def test_an_update_reaches_new_workers_and_no_other_version_undoes_it(upgrade_torch):
    shared_module("model", linear, tag="1")
    put_module("model", linear(1))
    assert torch.equal(shared_module("model", pytest.fail, tag="1").weight, linear(1).weight)
    upgrade_torch()
    module = shared_module("model", linear, tag="1")
    assert torch.equal(module.weight, linear(1).weight)
    assert on_bus(module.weight)


def test_a_name_that_was_built_with_a_skeleton_needs_no_key_and_gets_a_structure_when_asked():
    shared_module("model", linear, skeleton=linear, tag="1")
    put_module("other", linear())
    assert not Path(os.environ["TENSORBUS_KEY_FILE"]).exists()
    for build in linear, pytest.fail:
        assert torch.equal(shared_module("model", build, tag="1").weight, linear().weight)


def with_hidden_tensors(seed):
    module = linear(seed)
    weight, shift = module.weight, torch.rand(8)
    module.bias.scale = torch.rand(8)
    module.register_forward_hook(lambda part, _, output: output * part.bias.scale + weight[0] + shift)
    return module


def test_attach_reaches_the_tensors_in_closures_and_lets_the_old_version_go(bus, upgrade_torch):
    module = shared_module("model", lambda: with_hidden_tensors(0), tag="1")
    before = bus.stats()["live_bytes"]
    put_module("model", with_hidden_tensors(1))
    attach(module, "model")
    assert torch.equal(module(INPUT), with_hidden_tensors(1)(INPUT))
    assert eventually(lambda: bus.stats()["live_bytes"] == before)
    upgrade_torch()
    assert torch.equal(shared_module("model", lambda: with_hidden_tensors(0), tag="1")(INPUT), module(INPUT))
    put_module("model", linear())
    with pytest.raises(tensorbus.InvalidArgument, match="keep different tensors"):
        attach(module, "model")


def test_attach_unties_what_the_update_has_untied():
    def pair(is_tied):
        module = nn.Sequential(linear(0), linear(1))
        module[1].weight = module[0 if is_tied else 1].weight
        return module

    module = shared_module("model", lambda: pair(True), tag="1")
    put_module("model", pair(False))
    attach(module, "model")
    assert torch.equal(module(INPUT), pair(False)(INPUT))


def test_a_value_that_somebody_edited_and_put_is_never_built_over(bus):
    shared_module("model", linear, skeleton=linear, tag="1")
    state = bus.get("model")
    state["weight"] = linear(1).weight
    bus.put("model", state, readonly=True, tag="1")
    assert torch.equal(shared_module("model", linear, tag="1").weight, linear(1).weight)


def test_an_update_from_a_trainer_with_another_key_or_other_code_stops_no_worker(bus, monkeypatch, tmp_path):
    shared_module("model", linear, tag="1")
    put_module("model", with_tripwire(tmp_path / "absent/folder"))
    with pytest.warns(RuntimeWarning, match="in place of the update's structure"):
        assert torch.equal(shared_module("model", lambda: linear(5), tag="1").weight, linear().weight)
    with monkeypatch.context() as trainer:
        no_key(bus, trainer, tmp_path)
        with pytest.warns(RuntimeWarning, match="will now run build"):
            put_module("model", linear(1))
    assert torch.equal(shared_module("model", linear, tag="1").weight, linear(1).weight)
