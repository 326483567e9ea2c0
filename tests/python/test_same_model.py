"""Every caller of shared_module gets the model that was built, and one that is its own to train."""

import argparse
import collections
import copy
import dataclasses
import decimal
import enum
import fractions
import functools
import os
import pathlib
import types

import numpy as np
import peft
import pytest
import torch
import torch.multiprocessing as mp
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import tensorbus
from models import Knotty, assert_same_module, save_tiny_gpt2
from support import PATIENCE, Child, command_line
from tensorbus import storage_id
from tensorbus.torch import attach, put_module, shared_module

TOKENS = torch.arange(12)
Window = collections.namedtuple("Window", "left right")


class Pooling(enum.Enum):
    MEAN = 1
    MAX = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 1.0
    activation: object = torch.relu


DEFAULT_SETTINGS = Settings()


class Helper:
    def __init__(self, origin):
        self.origin = origin


class Truncating(nn.PReLU):
    def __init__(self, length=256):
        super().__init__()
        self.tokenizer = Helper(length)

    @property
    def length(self):
        return self.tokenizer.origin

    @length.setter
    def length(self, length):
        self.tokenizer.origin = length


def with_attributes(**attributes):
    module = nn.Sequential(nn.PReLU())
    for name, value in attributes.items():
        setattr(module[0], name, value)
    return module


def builder_and_worker(build, skeleton):
    return [shared_module("model", function, skeleton=skeleton, tag="1") for function in (build, pytest.fail)]


def train(module):
    """With no backward pass, which torch may refuse in a forked child."""
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(module.parameters(), lr=0.01).step()
    return module


def test_training_one_module_changes_no_other_and_attaching_undoes_it():
    policy, reference = builder_and_worker(Knotty, Knotty)
    assert storage_id(policy.query) == storage_id(reference.query)
    assert_same_module(train(policy), train(Knotty()))
    assert_same_module(reference, Knotty())
    attach(policy, "model")
    assert_same_module(policy, Knotty())


def train_the_first(policy, reference):
    return [module.query.tolist() for module in (train(policy), reference)]


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_pool_gets_trained_weights_and_keeps_a_policy_apart_from_its_reference(request, is_installed):
    if is_installed:
        request.getfixturevalue("installed")
    policy, reference = builder_and_worker(Knotty, Knotty)
    with mp.get_context("fork").Pool(1) as pool:
        assert pool.apply(train_the_first, (policy, reference)) == train_the_first(Knotty(), Knotty())
        train(policy).zero_grad()
        assert pool.apply(getattr, (policy, "query")).tolist() == train(Knotty()).query.tolist()


@pytest.mark.parametrize(
    "value",
    [
        0.5,
        float("nan"),
        True,
        None,
        "caf\udce9",
        {(1, 2): [b"", {3, 11, 19}]},
        collections.OrderedDict(b=1, a=2),
        Window(1, 2),
        Pooling.MAX,
        pathlib.Path("a"),
        torch.Size([2, 3]),
        torch.float16,
        np.float32(0.5),
        np.arange(3),
        2**64 - 1,
        [1j, range(3), slice(None, 2), fractions.Fraction(1, 3), decimal.Decimal("0.1")],
        collections.deque([1, 2], maxlen=3),
    ],
)
@pytest.mark.parametrize("in_the_skeleton", [{}, {"setting": 1}])
def test_plain_attributes_come_along(value, in_the_skeleton):
    for module in builder_and_worker(
        lambda: with_attributes(setting=value), lambda: with_attributes(**in_the_skeleton)
    ):
        got = module[0].setting
        assert type(got) is type(value)
        assert repr(got) == repr(value) or got == value


def test_plain_data_beside_tensors_and_objects_comes_along_and_changes_no_shared_default():
    def make(scale, settings):
        module = with_attributes(
            table={"scale": scale, "rows": (torch.ones(2) * scale, scale)}, settings=settings
        )
        module.settings = settings
        return module

    for module in builder_and_worker(
        lambda: make(2, Settings(3.0, torch.tanh)), lambda: make(1, DEFAULT_SETTINGS)
    ):
        table = module[0].table
        assert (table["scale"], table["rows"][0].tolist(), table["rows"][1]) == (2, [2, 2], 2)
        assert module.settings is module[0].settings
        assert module.settings == Settings(3.0, torch.relu)
    assert DEFAULT_SETTINGS.scale == 1


@pytest.mark.parametrize("cls", [argparse.Namespace, types.SimpleNamespace])
def test_plain_data_in_a_namespace_comes_along(cls):
    for module in builder_and_worker(
        lambda: with_attributes(args=cls(scale=2)), lambda: with_attributes(args=cls(scale=1))
    ):
        assert module[0].args.scale == 2


def test_a_property_with_a_setter_comes_along_though_another_object_has_its_value():
    assert [module.length for module in builder_and_worker(lambda: Truncating(16), Truncating)] == [16, 16]


def test_a_flag_of_transformers_does_not_come_without_the_hooks_that_it_stands_for(tmp_path):
    config = AutoConfig.from_pretrained(save_tiny_gpt2(tmp_path))
    original = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = original(TOKENS[None], output_hidden_states=True).hidden_states
    original.gradient_checkpointing_enable()
    original.generation_config.sequence_bias = {(5,): 50.0}
    for module in builder_and_worker(lambda: original, lambda: AutoModelForCausalLM.from_config(config)):
        torch.testing.assert_close(module(TOKENS[None], output_hidden_states=True).hidden_states, expected)
        assert module.train()(TOKENS[None]).logits.requires_grad
        assert module.generation_config.sequence_bias == {(5,): 50.0}


def test_a_function_or_hook_that_encloses_an_attribute_sees_what_build_set_in_it():
    def make(scale):
        settings = {"scale": 1}
        module = with_attributes(settings=settings, read=lambda: settings["scale"])
        module.register_forward_hook(lambda *_: settings["scale"])
        settings["scale"] = scale
        return module

    for module in builder_and_worker(lambda: make(2), lambda: make(1)):
        assert (module[0].read(), module(torch.ones(1))) == (2, 2)


def test_hooks_and_other_objects_come_from_the_skeleton_and_refuse_nothing():
    def make(origin, **attributes):
        loop = [print]
        loop.append(loop)
        module = with_attributes(helper=Helper(origin), loop=loop, huge=2**70, **attributes)
        module.register_forward_hook(lambda *_: origin)
        return module

    build = functools.partial(make, "build", log=None, tokenizer=object(), callbacks=[print])
    for module in builder_and_worker(build, lambda: make("skeleton", log=print, callbacks=[])):
        part = module[0]
        assert (module(torch.ones(1)), part.helper.origin, part.log, part.callbacks) == (
            "skeleton",
            "skeleton",
            print,
            [],
        )


@pytest.mark.parametrize(
    ("build", "skeleton", "cause"),
    [
        (
            lambda: nn.Sequential(nn.GELU()),
            lambda: nn.Sequential(nn.ReLU()),
            r"'0' is a .*GELU from build\(\) and a .*ReLU",
        ),
        (
            lambda: nn.Sequential(nn.ReLU(), nn.Tanh()),
            lambda: nn.Sequential(nn.ReLU()),
            r"'1' is a .*Tanh .* absent",
        ),
        (nn.Tanh, nn.ReLU, "the module is a .*Tanh"),
        (
            lambda: nn.Sequential(collections.OrderedDict(a=nn.ReLU(), b=nn.Tanh())),
            lambda: nn.Sequential(collections.OrderedDict(b=nn.Tanh(), a=nn.ReLU())),
            "another order",
        ),
        (with_attributes, lambda: with_attributes(clip=3), r"'0.clip' is absent from build\(\) and 3"),
        (lambda: with_attributes(act=0.5), lambda: with_attributes(act=print), "'0.act' is 0.5"),
        (
            lambda: with_attributes(steps=[print, 2]),
            lambda: with_attributes(steps=[print]),
            "'0.steps.1' is 2",
        ),
        (
            lambda: with_attributes(map=np.ones(3 << 20)),
            lambda: with_attributes(map=np.zeros(3 << 20)),
            "'0.map'",
        ),
        (with_attributes, lambda: nn.Sequential(nn.PReLU(2)), "wrongly shaped"),
    ],
)
def test_a_difference_that_remains_is_named_before_anything_is_put(bus, build, skeleton, cause):
    with pytest.raises(tensorbus.InvalidArgument, match=cause):
        shared_module("model", build, skeleton=skeleton, tag="1")
    assert bus.names() == []


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyLinear(4),
        lambda: nn.LSTM(4, 4),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    ],
)
def test_a_module_whose_class_changes_as_it_is_built_is_not_refused(make):
    inputs, original = torch.rand(3, 4), make().eval()
    expected = original(inputs)
    for module in builder_and_worker(lambda: original, make):
        torch.testing.assert_close(module(inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "finish",
    [
        lambda model: model.set_adapter("second"),
        lambda model: model.merge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
    ],
    ids=["chosen", "merged", "disabled"],
)
def test_what_build_did_to_a_lora_adapter_reaches_every_worker(finish, tmp_path):
    def with_adapters(base):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
        model = peft.get_peft_model(base, config)
        model.add_adapter("second", copy.deepcopy(config))
        return model

    def build():
        model = with_adapters(AutoModelForCausalLM.from_pretrained(folder))
        finish(model)
        return model.eval()

    folder = save_tiny_gpt2(tmp_path)
    config = AutoConfig.from_pretrained(folder)
    for module in builder_and_worker(build, lambda: with_adapters(AutoModelForCausalLM.from_config(config))):
        assert torch.equal(module(TOKENS[None]).logits, build()(TOKENS[None]).logits)


def test_what_build_set_in_the_config_of_transformers_reaches_every_worker(tmp_path):
    config = AutoConfig.from_pretrained(save_tiny_gpt2(tmp_path))
    original = AutoModelForSequenceClassification.from_pretrained(
        tmp_path, dtype=torch.bfloat16, pad_token_id=11
    )
    for module in builder_and_worker(
        lambda: original, lambda: AutoModelForSequenceClassification.from_config(config)
    ):
        assert (module.config.dtype, module.config is module.transformer.config) == (torch.bfloat16, True)
        assert torch.equal(module(TOKENS[None]).logits, original(TOKENS[None]).logits)
    assert config.pad_token_id is None


def test_a_tag_is_needed_and_the_error_says_what_it_is_for(bus):
    with pytest.raises(tensorbus.InvalidArgument, match="needs a tag: text that changes whenever"):
        shared_module("model", Knotty, skeleton=Knotty)
    assert bus.names() == []


def test_an_update_keeps_the_tag_unless_it_is_given_one():
    shared_module("model", Knotty, skeleton=Knotty, tag="1")
    Child(lambda: put_module("model", Knotty(2))).result()
    assert_same_module(shared_module("model", pytest.fail, skeleton=Knotty, tag="1"), Knotty(2))
    put_module("model", Knotty(3), tag="2")
    assert_same_module(shared_module("model", pytest.fail, skeleton=Knotty, tag="2"), Knotty(3))


def test_a_builder_keeps_its_turn_through_a_crash(broker):
    waiters = []

    def wait():
        assert_same_module(shared_module("model", pytest.fail, skeleton=Knotty, tag="1"), Knotty(1))

    def build():
        broker.crash()
        waiters.append(Child(wait))
        return Knotty(1)

    assert_same_module(shared_module("model", build, skeleton=Knotty, tag="1"), Knotty(1))
    waiters[0].result()


def test_a_builders_forked_child_that_finishes_second_takes_the_first_ones_model(bus):
    def build():
        if os.fork() != 0:
            return Knotty(1)
        bus.get("model", PATIENCE)
        return Knotty(2)

    def run():
        parent = os.getpid()
        model = shared_module("model", build, skeleton=Knotty, tag="1")
        is_first = torch.equal(model.query, Knotty(1).query)
        if os.getpid() != parent:
            os._exit(0 if is_first else 1)
        return is_first, os.wait()[1]

    assert Child(run).result() == (True, 0)


def test_plain_attributes_pass_through_a_file(bus, tmp_path):
    put_module("model", with_attributes(pooling=Pooling.MAX), tag="1")
    command_line("save", "model", tmp_path / "model.safetensors")
    bus.delete("model")
    command_line("load", "model", tmp_path / "model.safetensors")
    assert shared_module("model", pytest.fail, skeleton=with_attributes, tag="1")[0].pooling is Pooling.MAX
