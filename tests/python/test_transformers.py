import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from models import save_tiny_gpt2, tensors_of
from support import command_line, on_bus
from tensorbus.torch import attach, put_module, shared_module

TOKENS = {"input_ids": torch.arange(12)[None]}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
KINDS = {
    "gpt2": ("AutoModelForCausalLM", {"n_embd": 16, "n_layer": 1, "n_head": 2}, TOKENS),
    "llama": ("AutoModelForCausalLM", SMALL | {"vocab_size": 32}, TOKENS),
    "bert": ("AutoModelForMaskedLM", SMALL, TOKENS),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 16, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0},
        TOKENS | {"decoder_input_ids": TOKENS["input_ids"]},
    ),
    "resnet": (
        "AutoModelForImageClassification",
        {"depths": [1], "hidden_sizes": [8], "embedding_size": 4},
        {"pixel_values": torch.linspace(0, 1, 3 * 16 * 16).view(1, 3, 16, 16)},
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_skeleton_gives_what_from_pretrained_does_and_can_be_saved(kind, dtype, tmp_path):
    auto_name, sizes, inputs = KINDS[kind]
    auto, config = getattr(transformers, auto_name), AutoConfig.for_model(kind, **sizes)
    inputs = {key: item.to(dtype) if item.is_floating_point() else item for key, item in inputs.items()}
    auto.from_config(config).save_pretrained(tmp_path / "first")
    original = auto.from_pretrained(tmp_path / "first", dtype=dtype)
    put_module("model", original, tag="1")
    module = shared_module("model", pytest.fail, skeleton=lambda: auto.from_config(config), tag="1")
    assert all(map(on_bus, tensors_of(module).values()))
    assert len([*module.parameters()]) == len([*original.parameters()])
    module.save_pretrained(tmp_path / "second")
    for other in module, auto.from_pretrained(tmp_path / "second"):
        assert torch.equal(other(**inputs).logits, original(**inputs).logits)


@pytest.mark.parametrize("saved_as", [AutoModel, AutoModelForCausalLM])
@pytest.mark.parametrize("wanted_as", [AutoModel, AutoModelForCausalLM])
def test_a_name_from_tensorbus_load_attaches_with_or_without_the_models_head(saved_as, wanted_as, tmp_path):
    saved_as.from_pretrained(save_tiny_gpt2(tmp_path / "whole")).save_pretrained(tmp_path / "saved")
    command_line("load", "gpt2", tmp_path / "saved")
    with torch.device("meta"):
        module = wanted_as.from_config(AutoConfig.from_pretrained(tmp_path / "saved")).eval()
    attach(module, "gpt2")
    original = wanted_as.from_pretrained(tmp_path / "saved")
    assert len([*module.parameters()]) == len([*original.parameters()])
    assert torch.equal(module(**TOKENS)[0], original(**TOKENS)[0])


@pytest.mark.parametrize("wanted_as", [AutoModel, AutoModelForCausalLM])
def test_a_base_models_eval_mode_reaches_every_part_with_or_without_a_head(wanted_as, tmp_path):
    original = AutoModel.from_pretrained(save_tiny_gpt2(tmp_path))
    put_module("gpt2", original, tag="1")
    module = shared_module(
        "gpt2", pytest.fail, skeleton=lambda: wanted_as.from_config(original.config), tag="1"
    )
    assert not any(part.training for part in module.modules())


def test_every_worker_generates_as_the_repository_says(tmp_path):
    transformers.GenerationConfig(repetition_penalty=9.0, max_new_tokens=5).save_pretrained(
        save_tiny_gpt2(tmp_path)
    )
    original = AutoModelForCausalLM.from_pretrained(tmp_path)
    put_module("gpt2", original, tag="1")
    config = AutoConfig.from_pretrained(tmp_path)
    module = shared_module(
        "gpt2", pytest.fail, skeleton=lambda: AutoModelForCausalLM.from_config(config), tag="1"
    )
    assert module.generation_config.repetition_penalty == 9
    assert torch.equal(module.generate(**TOKENS), original.generate(**TOKENS))


def test_from_pretrained_opens_what_tensorbus_save_wrote(tmp_path):
    original = AutoModelForCausalLM.from_pretrained(save_tiny_gpt2(tmp_path / "first"))
    put_module("gpt2", original)
    original.config.save_pretrained(tmp_path / "second")
    command_line("save", "gpt2", tmp_path / "second/model.safetensors")
    reopened = AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    assert torch.equal(reopened(**TOKENS).logits, original(**TOKENS).logits)
