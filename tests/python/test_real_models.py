"""Small models of the libraries that users bring, built in one process and run in a fresh one."""

import importlib.util
import sys
import warnings

import pytest
import torch

from models import save_tiny_gpt2, tensors_of
from support import on_bus, run_python
from tensorbus.torch import attach, put_module, shared_module

TOKENS = torch.arange(12)[None]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def gpt2(folder):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def gpt2_that_has_run(folder):
    model = gpt2(folder)
    model(TOKENS, output_hidden_states=True)
    return model


def lora(folder):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(gpt2(folder), config).eval()


def merged_lora(folder):
    return lora(folder).merge_and_unload()


def sentences(folder):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    model.tokenizer.pad_token, model.max_seq_length = model.tokenizer.eos_token, 5
    return model


def wav2vec2(_folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"conv_dim": [8], "conv_kernel": [3], "conv_stride": [2], "num_conv_pos_embeddings": 4}
    return transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SMALL, **sizes)).eval()


def resnet(_folder):
    return pytest.importorskip("timm").create_model("test_resnet").eval()


def int8(_folder):
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def hidden_states(model):
    return torch.cat(model(TOKENS, output_hidden_states=True).hidden_states)


RUNS = {
    gpt2: hidden_states,
    gpt2_that_has_run: hidden_states,
    lora: lambda model: model.generate(input_ids=TOKENS, max_new_tokens=4, pad_token_id=0),
    merged_lora: lambda model: model(TOKENS).logits,
    sentences: lambda model: model.encode(["a longer text than it takes", "b"], convert_to_tensor=True),
    wav2vec2: lambda model: model(torch.linspace(0, 1, 64)[None])[0],
    resnet: lambda model: model(torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)),
    int8: lambda model: model(torch.linspace(0, 1, 32)[None]),
}


def check_all(file):
    """In the fresh process, where no constructor has run."""
    warnings.simplefilter("ignore")
    for name, wanted in torch.load(file).items():
        model = shared_module(name, sys.exit, tag="1")
        assert all(map(on_bus, tensors_of(model).values())), name
        assert torch.equal(RUNS[globals()[name]](model), wanted), name


def test_a_second_process_gives_bit_equal_outputs_with_no_skeleton(tmp_path, monkeypatch):
    outputs = {}
    for build, run in RUNS.items():
        if build is int8 and not importlib.util.find_spec("torchao"):
            continue
        built = build(save_tiny_gpt2(tmp_path))
        shared_module(build.__name__, lambda built=built: built, tag="1")
        outputs[build.__name__] = run(built).detach()
    torch.save(outputs, tmp_path / "outputs.pt")
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    program = "import logging, sys, test_real_models as t; logging.disable(); t.check_all(sys.argv[1])"
    run_python(program, tmp_path / "outputs.pt")


def test_a_quantized_model_follows_an_update():
    model, update = shared_module("model", lambda: int8(None), tag="1"), int8(None)
    assert not torch.equal(RUNS[int8](model), RUNS[int8](update))
    put_module("model", update)
    attach(model, "model")
    assert torch.equal(RUNS[int8](model), RUNS[int8](update))
    assert all(map(on_bus, tensors_of(model).values()))
