"""Which files `tensorbus load` takes from a folder."""

import json
import pickle
import subprocess

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModel, GPT2Config

MODEL, UNET = "model.safetensors", "diffusion_pytorch_model.safetensors"
INDEX = ".index.json"
ADAPTER = {"adapter_config.json": {}, "adapter_model.safetensors": None}
PIPELINE = {
    "_class_name": "P",
    "unet": ["diffusers", "U"],
    "vae": ["diffusers", "V"],
    "checker": [None, None],
}
MODULES = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def fill(folder, files):
    """None stands for weights, whose one key is the file's name."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif content is not None:
            path.write_text(json.dumps(content))
        elif name.endswith(".bin"):
            torch.save({name: torch.zeros(1)}, path)
        else:
            save_file({name: np.zeros(1)}, path)


def index_of(*shards):
    return {"weight_map": {shard: shard for shard in shards}}


def sharded(index, pattern):
    shards = [pattern.replace("*", f"-0000{number}-of-00002") for number in (1, 2)]
    return {index: index_of(*shards), **dict.fromkeys(shards)}


def weights_of(files):
    return [name for name, content in files.items() if content is None]


def load(source):
    return subprocess.run(["tensorbus", "load", "m", source], capture_output=True, text=True, check=False)


def loaded(bus, source):
    outcome = load(source)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    return bus.get("m", framework="numpy")


def refusal(source):
    outcome = load(source)
    assert (outcome.returncode, outcome.stdout) == (1, "")
    return outcome.stderr


SHARDS = sharded(MODEL + INDEX, "model*.safetensors")
UNET_SHARDS = sharded(UNET + INDEX, "diffusion_pytorch_model*.safetensors")
HALF = {"model.fp16.safetensors": None}
HALF_SHARDS = sharded("model.safetensors.index.fp16.json", "model.fp16*.safetensors")
TORCHS = {"pytorch_model.bin": None}
SIDE = {"value_head.safetensors": None}


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ({MODEL: None}, SHARDS),
        ({MODEL: None}, {MODEL + INDEX: b"damaged"}),
        ({MODEL: None}, HALF | HALF_SHARDS | TORCHS | SIDE | ADAPTER),
        ({MODEL: None}, {"config.json": b'{"limit": Infinity}', "._model.safetensors": b"junk"}),
        (SHARDS, HALF | SIDE | {"consolidated.safetensors": None, "model-00003-of-00003.safetensors": None}),
        (UNET_SHARDS, {UNET: None}),
        ({UNET: None}, {UNET + INDEX: index_of("gone.safetensors")}),
        (HALF, SIDE | TORCHS),
        (HALF, HALF_SHARDS | {MODEL + INDEX: index_of("not_downloaded.safetensors")}),
        (HALF_SHARDS, SIDE),
        (sharded(UNET + ".index.fp16.json", "diffusion_pytorch_model*.fp16.safetensors"), SIDE),
        (sharded(UNET + ".fp16.index.json", "diffusion_pytorch_model*.fp16.safetensors"), SIDE),
        (sharded(MODEL + INDEX, "model.safetensors*.safetensors"), SIDE),
        (
            {"mine.safetensors": None},
            {"config.json": {"transformers_weights": "mine.safetensors"}, MODEL: None},
        ),
        (ADAPTER, SIDE | {"training_args.bin": None}),
        ({"v1.5-pruned.safetensors": None}, {"optimizer.bin": None}),
        ({"part-00001-of-00001.safetensors": None}, {}),
        (
            {
                "w.safetensors" + INDEX: index_of("a.safetensors", "b.safetensors"),
                "a.safetensors": None,
                "b.safetensors": None,
            },
            {},
        ),
        (
            {f"unet/{UNET}": None},
            {"model_index.json": PIPELINE, "lora.safetensors": None, f"checker/{MODEL}": None},
        ),
        ({UNET: None}, {"model_index.json": PIPELINE}),
        ({MODEL: None}, {"modules.json": MODULES[:2], "1_Pooling/config.json": {}, f"old/{MODEL}": None}),
        ({f"0_Static/{MODEL}": None}, {"modules.json": [{"path": "0_Static"}]}),
    ],
)
def test_the_model_is_loaded_and_its_files_are_named(bus, folder, wanted, others):
    fill(folder, wanted | others)
    assert [*loaded(bus, folder)] == weights_of(wanted)
    read = {line.split()[1] for line in load(folder).stdout.splitlines() if line.startswith("  from ")}
    assert read == {str(folder / name) for name in wanted if name != "adapter_config.json"}


@pytest.mark.parametrize(
    ("choices", "others"),
    [
        (HALF | {"model.bf16.safetensors": None}, SIDE),
        (SIDE | {"a.safetensors": None, "b.safetensors": None}, {}),
        ({f"unet/{UNET}": None, f"vae/{UNET}": None}, {"model_index.json": PIPELINE} | SIDE),
        ({MODEL: None, f"2_Dense/{MODEL}": None}, {"modules.json": MODULES}),
        (
            {f"query/{MODEL}": None, f"document/{MODEL}": None},
            {"modules.json": MODULES[:1], "router_config.json": {}},
        ),
        (SIDE, {"model_index.json": PIPELINE}),
    ],
)
def test_the_choices_are_listed_and_each_loads(bus, folder, choices, others):
    fill(folder, choices | others)
    assert {json.loads(line) for line in refusal(folder).splitlines()[1:]} == {
        str(folder / name) for name in choices
    }
    for name in choices:
        assert [*loaded(bus, folder / name)] == [name]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (TORCHS | SIDE | ADAPTER, 'pytorch_model.bin" is a PyTorch checkpoint'),
        (sharded("pytorch_model.bin" + INDEX, "pytorch_model*.bin") | SIDE, "is a PyTorch checkpoint"),
        (TORCHS | {"model-00001-of-00002.safetensors": None}, "only in another format"),
        ({"adapter_config.json": {}, "adapter_model.bin": None} | SIDE, "adapter_model.bin"),
        (
            {"modules.json": MODULES, MODEL: None, "2_Dense/pytorch_model.bin": None},
            "2_Dense/pytorch_model.bin",
        ),
        ({"model-00001-of-00002.safetensors": None} | SIDE, "no .safetensors.index.json"),
        ({MODEL + INDEX: index_of("gone.safetensors")} | SIDE, 'gone.safetensors": No such file'),
        ({MODEL + INDEX: b"version https://git-lfs.github.com/spec/v1"} | SIDE, "Git LFS pointer"),
        ({"model_index.json": b"{"} | SIDE, "is not JSON"),
        ({"modules.json": [{"path": ".."}]}, "points outside its folder"),
        ({"config.json": {"transformers_weights": "../" + MODEL}}, "not a file in its folder"),
    ],
)
def test_nothing_stands_in_for_a_model_that_cannot_be_read(folder, files, cause):
    fill(folder, files)
    assert cause in refusal(folder)


def test_an_adapter_that_is_left_out_is_mentioned(folder):
    fill(folder, ADAPTER)
    assert "without the adapter" not in load(folder).stdout
    fill(folder, {MODEL: None})
    assert "without the adapter" in load(folder).stdout


def test_the_index_settles_which_shard_counts_and_may_omit_tensors(bus, folder):
    def shard(name, **numbers):
        save_file({key: np.array(number) for key, number in numbers.items()}, folder / name)

    fill(folder, {MODEL + INDEX: {"weight_map": {"early": "1", "late": "2"}}})
    shard("1", early=1, late=1, omitted=1, twice=0)
    shard("2", early=2, late=2, twice=0)
    assert loaded(bus, folder) == {"early": 1, "late": 2, "omitted": 1, "twice": 0}
    shard("2", late=2, twice=2)
    assert "does not say which counts" in refusal(folder)


def test_a_caches_folder_gives_the_snapshot_of_main(bus, tmp_path):
    cached = tmp_path / "models--org--name"

    def add_snapshot(revision):
        fill(cached / "blobs", {revision: None})
        (cached / "snapshots" / revision).mkdir(parents=True)
        (cached / "snapshots" / revision / MODEL).symlink_to(f"../../blobs/{revision}")

    add_snapshot("aa")
    assert [*loaded(bus, f"{cached}/")] == ["aa"]
    add_snapshot("bb")
    add_snapshot("cc")
    assert refusal(cached).count("/snapshots/") == 3
    fill(cached, {"refs/main": b"bb\n"})
    assert [*loaded(bus, cached)] == ["bb"]
    fill(cached, {"refs/main": b"../blobs"})
    assert "not among the snapshots" in refusal(cached)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda file: torch.save(torch.zeros(9), file), "a pickle in a zip archive"),
        (
            lambda file: torch.save(torch.zeros(9), file, _use_new_zipfile_serialization=False),
            "legacy pickle",
        ),
        (lambda file: pickle.dump([1.5, 2.5], file), "a Python pickle"),
        (lambda file: np.savez_compressed(file, w=np.zeros(9)), "NumPy .npz"),
        (lambda file: np.save(file, np.zeros(9)), "NumPy .npy"),
        (lambda file: file.write(b"GGUF\3\0\0\0{" + bytes(99)), "GGUF"),
        (lambda file: file.write(b"\n<!doctype HTML><title>404</title>"), "HTML page"),
    ],
)
@pytest.mark.parametrize("file_name", ["weights", MODEL])
def test_another_format_is_named_by_its_content(folder, write, name, file_name):
    with (folder / file_name).open("wb") as file:
        write(file)
    assert name in refusal(folder / file_name)
    assert name in refusal(folder)


def test_a_header_whose_length_spells_a_pickle_is_read(bus, folder):
    fill(folder, {MODEL: (0x280).to_bytes(8, "little") + b"{}".ljust(0x280)})
    assert loaded(bus, folder) == {}


def test_a_files_name_stays_text(folder):
    fill(folder, {"\033[2J.safetensors": None})
    assert r"\x1b[2J" in load(folder).stdout
    fill(folder, SIDE)
    assert r"\x1b[2J" in refusal(folder)


def new_model():
    return AutoModel.from_config(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8))


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("shard_sizes", [["1KB"], ["1KB", "1GB"], ["1GB", "1KB"], ["1KB", "2KB"]])
def test_after_any_saves_the_weights_are_those_of_from_pretrained(bus, folder, variant, shard_sizes):
    for size in shard_sizes:
        new_model().save_pretrained(folder, max_shard_size=size, variant=variant)
    expected = AutoModel.from_pretrained(folder, variant=variant).state_dict()
    tensors = loaded(bus, folder)
    assert tensors.keys() == expected.keys()
    assert all(np.array_equal(tensors[key], tensor) for key, tensor in expected.items())


def test_an_adapter_from_peft_loads(bus, folder):
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    peft.get_peft_model(new_model(), config).save_pretrained(folder)
    assert loaded(bus, folder).keys() == peft.load_peft_weights(str(folder)).keys()
