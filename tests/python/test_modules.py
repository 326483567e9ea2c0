import collections
import copy
import functools
import io
import logging
import multiprocessing
import os
import signal
import types

import pytest
import torch
from torch import nn

import tensorbus
from models import Knotty, assert_same_module, knotty_skeleton, tensors_of
from support import MIB, PATIENCE, Child, becomes_empty, eventually, memory_of, on_bus
from tensorbus.torch import attach, put_module, shared_module

TOKENS = torch.arange(16)


def on_meta(make):
    with torch.device("meta"):
        return make()


def test_tied_weights_and_views_reach_a_skeleton_as_they_were_and_count_once(bus):
    Child(lambda: put_module("model", Knotty().eval(), tag="1")).result()
    module = shared_module("model", pytest.fail, skeleton=knotty_skeleton, tag="1")
    original = Knotty().eval()
    assert_same_module(module, original)
    assert torch.equal(module(TOKENS), original(TOKENS))
    assert module.head.weight is module.embedding.weight
    assert module.query.untyped_storage() is module.key.untyped_storage() is module.value.untyped_storage()
    assert all(map(on_bus, [module.mask, module.scale, *module.tables["rotations"][0], *module.parameters()]))
    storages = {tensor.untyped_storage() for tensor in tensors_of(original).values()}
    assert bus.stats()["live_bytes"] == sum(storage.nbytes() for storage in storages)


def test_one_of_many_builds_and_it_too_ends_with_the_shared_copy(bus):
    builds = multiprocessing.Value("i")

    def build():
        with builds.get_lock():
            builds.value += 1
        return Knotty()

    def ask():
        module = shared_module("model", build, skeleton=knotty_skeleton, tag="1")
        return tuple(map(tensorbus.storage_id, tensors_of(module).values()))

    (identities,) = {child.result() for child in [Child(ask) for _ in range(4)]}
    assert (builds.value, None in identities) == (1, False)


def test_a_builder_that_dies_or_raises_leaves_the_name_to_the_next(bus):
    dying = Child(
        lambda: shared_module("model", lambda: os.kill(os.getpid(), signal.SIGKILL), skeleton=Knotty, tag="1")
    )
    dying.process.join()
    with pytest.raises(ZeroDivisionError):
        shared_module("model", lambda: 1 / 0, skeleton=Knotty, tag="1")
    assert_same_module(shared_module("model", Knotty, skeleton=Knotty, timeout=PATIENCE, tag="1"), Knotty())


def test_each_part_keeps_its_mode():
    original = Knotty().eval()
    original.dropout.train()
    put_module("model", original)
    module = on_meta(Knotty)
    attach(module, "model")
    assert (module.training, module.norm.training, module.dropout.training) == (False, False, True)


def test_another_tag_builds_anew_and_the_old_model_stays_whole():
    old = shared_module("model", lambda: Knotty(1), skeleton=Knotty, tag="1")
    new = shared_module("model", lambda: Knotty(2), skeleton=Knotty, tag="2")
    assert_same_module(old, Knotty(1))
    assert_same_module(new, Knotty(2))
    put_module("model", Knotty(3), tag="2")
    assert_same_module(shared_module("model", pytest.fail, skeleton=Knotty, tag="2"), Knotty(3))


def test_training_an_attached_module_changes_it_for_no_one_else():
    def train(module):
        torch.manual_seed(5)
        module(TOKENS).square().sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.01).step()
        return module

    def train_and_put():
        put_module("tuned", train(shared_module("model", pytest.fail, skeleton=Knotty, tag="1")))

    module = shared_module("model", Knotty, skeleton=Knotty, tag="1")
    Child(train_and_put).result()
    assert_same_module(module, Knotty())
    attach(module, "tuned")
    assert_same_module(module, train(Knotty()))


def test_a_mismatch_lists_every_key_and_changes_nothing():
    put_module("model", nn.ModuleDict({"same": nn.PReLU(), "wide": nn.PReLU(3), "extra": nn.PReLU()}).eval())
    module = nn.ModuleDict({"same": nn.PReLU(init=7), "wide": nn.PReLU(2), "lacking": nn.PReLU()})
    before = tensors_of(module)
    with pytest.raises(tensorbus.InvalidArgument) as raised:
        attach(module, "model")
    assert str(raised.value).splitlines()[1:] == [
        "  missing: 'lacking.weight'",
        "  unexpected: 'extra.weight'",
        "  wrongly shaped: 'wide.weight' is (3,) and the module's (2,)",
    ]
    assert all(tensor is before[key] for key, tensor in tensors_of(module).items())
    assert (module.training, module["same"].weight.item()) == (True, 7)


def test_a_state_dict_serves_only_if_nothing_would_stay_on_meta(bus):
    bus.put("state", Knotty().state_dict())
    with pytest.raises(tensorbus.InvalidArgument, match="in no state dict: 'mask', 'scale', 'tables"):
        attach(on_meta(Knotty), "state")
    module = Knotty(1)
    attach(module, "state")
    assert module.head.weight is module.embedding.weight
    assert (module.query.requires_grad, module.key.requires_grad) == (True, False)
    assert torch.equal(module.query, Knotty().query)
    assert torch.equal(module.scale, Knotty(1).scale)


def test_bad_arguments_are_named(bus):
    bus.put("number", 1, tag="1")
    with pytest.raises(tensorbus.InvalidArgument, match="not a dict from keys to tensors"):
        attach(Knotty(), "number")
    with pytest.raises(tensorbus.InvalidArgument, match="no train or eval mode"):
        shared_module("number", Knotty, skeleton=Knotty, tag="1")
    with pytest.raises(tensorbus.NotFound):
        attach(Knotty(), "absent")
    with pytest.raises(tensorbus.InvalidArgument, match="no data for 'weight'"):
        put_module("model", on_meta(nn.PReLU))
    with pytest.raises(TypeError, match="build must be a function"):
        shared_module("model", Knotty(), skeleton=Knotty, tag="1")
    with pytest.raises(TypeError, match=r"result of build\(\) must be a torch.nn.Module, not NoneType"):
        shared_module("model", lambda: None, skeleton=Knotty, tag="1")


def test_a_helper_object_gives_up_its_meta_tensors_too():
    def make():
        module = nn.Identity()
        module.schedule = types.SimpleNamespace(steps=torch.arange(3), owner=module, log=logging.getLogger())
        return module

    put_module("model", make(), tag="1")
    assert shared_module("model", pytest.fail, skeleton=make, tag="1").schedule.steps.tolist() == [0, 1, 2]


def closure_over(tensor):
    return lambda: tensor


@pytest.mark.parametrize(
    "hide",
    [
        lambda module: types.SimpleNamespace(tables=[torch.ones(3)]),
        lambda module: collections.deque([torch.ones(3)]),
        lambda module: functools.partial(torch.add, module.weight),
        lambda module: closure_over(module.weight),
    ],
)
def test_a_tensor_that_would_stay_on_meta_is_an_error(hide):
    def make():
        module = nn.PReLU(3)
        module.hidden = hide(module)
        return module

    put_module("model", make(), tag="1")
    with pytest.raises(tensorbus.InvalidArgument, match=r"shape \(3,\) would stay on meta"):
        shared_module("model", pytest.fail, skeleton=make, tag="1")


def test_nothing_that_was_computed_from_the_old_weights_outlasts_a_swap():
    def make():
        module = Stateful()
        module.fused, module.by_length = None, {}
        module.register_buffer("mean", None)
        return module

    module, original = make(), make()
    original.mean = torch.ones(1)
    put_module("model", original)
    module.cache = module.fused = module.by_length[3] = torch.zeros(1)
    with pytest.raises(tensorbus.InvalidArgument, match=r"in no state dict: 'by_length.3'$"):
        attach(module, "model")
    module.by_length.clear()
    attach(module, "model")
    assert (module.cache, module.fused, module.state_dict()["mean"].item()) == (None, None, 1)


class Stateful(nn.Module):
    cache = None
    steps = 0

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def test_extra_state_and_a_cache_that_was_filled_later_come_along():
    original, module = Stateful(), Stateful()
    original.steps, original.cache = 3, torch.arange(4)
    put_module("model", original)
    attach(module, "model")
    assert (module.steps, module.cache.tolist()) == (3, [0, 1, 2, 3])


def test_extra_state_that_a_state_dict_lacks_is_a_mismatch(bus):
    bus.put("model", {})
    with pytest.raises(tensorbus.InvalidArgument, match=r"missing extra state.*'_extra_state'"):
        attach(Stateful(), "model")


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 4, 2),
        lambda: nn.LazyLinear(4),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    ],
)
def test_torchs_own_odd_modules_give_the_same_output(make):
    inputs, original = torch.rand(2, 3, 4), make().eval()
    expected = original(inputs)
    put_module("model", original, tag="1")
    torch.testing.assert_close(
        shared_module("model", pytest.fail, skeleton=make, tag="1")(inputs), expected, rtol=0, atol=0
    )


def test_torch_save_and_deepcopy_work_on_the_result():
    put_module("model", Knotty(), tag="1")
    module, file = shared_module("model", pytest.fail, skeleton=Knotty, tag="1"), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    loaded, copied = torch.load(file, weights_only=False), copy.deepcopy(module)
    assert_same_module(loaded, Knotty())
    assert_same_module(copied, copy.deepcopy(Knotty()))
    assert not any(map(on_bus, [*tensors_of(loaded).values(), *tensors_of(copied).values()]))


def filled(number):
    module = nn.ParameterList(torch.full((1000,), float(number)) for _ in range(20))
    return module.requires_grad_(False)


def test_a_reader_never_sees_a_mixture_while_versions_change_and_the_broker_restarts(broker, bus):
    def follow():
        module, version, seen = on_meta(lambda: filled(0)), 0, []
        while seen[-1:] != [30]:
            version = attach(module, "model", newer_than=version, timeout=PATIENCE)
            seen.append(torch.cat([*module]).unique().item())
        return seen

    held = shared_module("model", lambda: filled(0), skeleton=lambda: filled(0), tag="1")
    follower = Child(follow)
    for number in range(1, 31):
        put_module("model", filled(number))
        if number % 10 == 5:
            broker.crash()
    seen = follower.result()
    assert seen == sorted(set(seen))
    assert torch.cat([*held]).unique().item() == 0
    broker.crash()
    restarted = Child(
        lambda: float(shared_module("model", pytest.fail, skeleton=lambda: filled(0), tag="1")[0][0])
    )
    assert restarted.result() == 30


@pytest.mark.usefixtures("no_collector")
def test_the_old_version_goes_with_a_swap_and_the_last_with_the_module(bus):
    module = shared_module("model", Knotty, skeleton=Knotty, tag="1")
    one_copy = bus.stats()["live_bytes"]
    put_module("model", Knotty(1))
    attach(module, "model")
    assert eventually(lambda: bus.stats()["live_bytes"] == one_copy)
    bus.delete("model")
    del module
    assert becomes_empty(bus)


def gibibyte():
    return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16))).eval()


def serve(pipe):
    before = memory_of("self", "Anonymous")
    has_built = []
    module = shared_module("model", lambda: has_built.append(True) or gibibyte(), skeleton=gibibyte, tag="1")
    with torch.inference_mode():
        output = module(torch.ones(4096)).tolist()
    pipe.send((bool(has_built), output, memory_of("self", "Anonymous") - before))
    pipe.recv()


def test_four_spawned_workers_hold_one_copy_of_a_gibibyte_and_a_new_one_does_not_reload():
    spawn = multiprocessing.get_context("spawn")

    def start():
        ours, theirs = spawn.Pipe()
        worker = spawn.Process(target=serve, args=(theirs,))
        worker.start()
        return worker, ours

    def report_of(pipe):
        assert pipe.poll(2 * PATIENCE)
        return pipe.recv()

    workers = [start() for _ in range(4)]
    reports = [report_of(pipe) for _, pipe in workers]
    builder, _ = workers.pop([has_built for has_built, _, _ in reports].index(True))
    builder.kill()
    builder.join()
    workers.append(start())
    have_built, outputs, growths = zip(*reports, report_of(workers[-1][1]), strict=True)
    assert sum(have_built) == 1
    assert all(output == outputs[0] for output in outputs)
    assert any(outputs[0])
    shared = sum(memory_of(worker.pid, "Pss_Shmem") for worker, _ in workers)
    assert 1023 * MIB < shared + sum(growths) < 1.05 * 1024 * MIB
