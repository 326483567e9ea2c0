import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import tensorbus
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


def load_edited(bus, folder, edit):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load_file(file)), file, {"format": "pt"})
    bus.load("model", folder)


def test_old_keys_are_converted_as_from_pretrained_does_with_no_copy_or_cast(bus, tmp_path, capfd):
    def as_of_old(tensors):
        old = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): item for key, item in tensors.items()}
        old["embeddings.word_embeddings.weight"] = old["embeddings.word_embeddings.weight"].half()
        return old | {"embeddings.position_ids": torch.arange(512)[None]}

    config = AutoConfig.for_model("bert", **SMALL)
    AutoModel.from_config(config).save_pretrained(tmp_path)
    load_edited(bus, tmp_path, as_of_old)
    with torch.device("meta"):
        module = AutoModel.from_config(config).eval()
    capfd.readouterr()
    attach(module, "model")
    assert capfd.readouterr() == ("", "")
    assert all(map(on_bus, module.parameters()))
    assert module.embeddings.word_embeddings.weight.dtype == torch.half
    assert torch.equal(module.float()(**TOKENS)[0], AutoModel.from_pretrained(tmp_path)(**TOKENS)[0])


def test_experts_that_transformers_fuses_are_fused(bus, tmp_path):
    config = AutoConfig.for_model("mixtral", **SMALL, vocab_size=32, num_key_value_heads=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    bus.load("model", tmp_path)
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config).eval()
    attach(module, "model")
    assert torch.equal(module(**TOKENS)[0], AutoModelForCausalLM.from_pretrained(tmp_path)(**TOKENS)[0])


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda tensors: {k: v for k, v in tensors.items() if "ln_f.bias" not in k}, "missing: .*ln_f.bias"),
        (lambda tensors: tensors | {"transformer.ln_f.bias": torch.ones(3)}, r"ln_f.bias' is \(3,\)"),
        (lambda tensors: tensors | {"transformer.h.2.ln_1.bias": torch.ones(3)}, "unexpected: .*h.2.ln_1"),
    ],
)
def test_a_weight_that_transformers_would_make_up_or_drop_is_a_mismatch(edit, fault, bus, tmp_path):
    load_edited(bus, save_tiny_gpt2(tmp_path), edit)
    with pytest.raises(tensorbus.InvalidArgument, match=fault):
        attach(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)), "model")


def test_a_speech_checkpoint_may_lack_its_training_mask_and_no_random_number_is_used_up(bus, tmp_path):
    sizes = {"conv_dim": [8], "conv_kernel": [3], "conv_stride": [2], "num_conv_pos_embeddings": 4}
    original = AutoModel.from_config(AutoConfig.for_model("wav2vec2", **SMALL, **sizes)).eval()
    original.save_pretrained(tmp_path)
    load_edited(bus, tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "masked" not in k})
    module, sound = AutoModel.from_config(original.config).eval(), torch.linspace(0, 1, 64)[None]
    before = torch.get_rng_state()
    attach(module, "model")
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(module(sound)[0], original(sound)[0])
