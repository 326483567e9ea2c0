"""Serves six models from a quota that holds three.

    tensorbusd --socket /tmp/models.sock --quota 800MiB &
    TENSORBUS_SOCKET=/tmp/models.sock python examples/model_cache.py ~/.cache/tensorbus-example

A worker keeps no model between requests, so the broker evicts the one that has been unused the longest. An
evicted model comes back from the cache folder, as all do after a reboot. The default models are a download of
about 3 GB, and take 1.3 GiB in that folder.
"""

import argparse
import gc
import multiprocessing
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoTokenizer, logging

import tensorbus
from tensorbus.torch import shared_module

MODELS = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "dslim/bert-base-NER",
    "sentence-transformers/all-mpnet-base-v2",
]


class Embedder(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModel.from_pretrained(folder, dtype=torch.bfloat16)

    def forward(self, text: str) -> torch.Tensor:
        return self.model(**self.tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)


def embed(model: str, folder: Path, text: str, cache: Path) -> torch.Tensor:
    weights = (folder / "model.safetensors").stat()
    tag = f"{weights.st_size} {weights.st_mtime_ns}"
    return shared_module(model, lambda: Embedder(folder), tag=tag, cache=cache)(text)


def work(cache: Path) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with tensorbus.connect().serve("embed") as server, torch.no_grad():
        for request in server:
            request.reply(embed(*request.value, cache))
            # Many models are reference cycles, which keep their weights until Python collects them.
            gc.collect()


def folder_of(model: str) -> Path:
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache", type=Path, help="the folder in which built models are saved")
    parser.add_argument("models", nargs="*", default=MODELS, help="folders, or names on the Hugging Face hub")
    arguments = parser.parse_args()
    folders = {model: folder_of(model) for model in arguments.models}
    for _ in range(2):
        multiprocessing.Process(target=work, args=(arguments.cache,), daemon=True).start()

    bus = tensorbus.connect()
    service = bus.service("embed")
    for model in [*folders, *reversed(folders)]:
        start = time.perf_counter()
        embedding = service.call((model, folders[model], "One copy for all."), timeout=120)
        seconds = time.perf_counter() - start
        print(f"{model}: {embedding[0]:.3f} in {seconds:.2f} s, with {len(bus.names())} models on the bus")


if __name__ == "__main__":
    main()
