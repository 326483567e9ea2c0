"""A web server whose workers hold one copy of GPT-2, and take new weights between requests.

cd examples
pip install fastapi uvicorn transformers
uvicorn model_server:app --workers 4
curl 'localhost:8000/next?text=The+capital+of+France'
python model_server.py FOLDER     # Swaps to the weights that save_pretrained wrote there.
tensorbus rm 'server of openai-community/gpt2'     # The weights outlast the server.
"""

import argparse
import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import torch
from fastapi import FastAPI, Query
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensorbus
from tensorbus.torch import attach, put_module, shared_module

MODEL = os.environ.get("MODEL", "openai-community/gpt2")
NAME = f"server of {MODEL}"
FILES = ["*.json", "*.txt", "model*.safetensors"]
FOLDER = Path(MODEL if os.path.isdir(MODEL) else snapshot_download(MODEL, allow_patterns=FILES))


def tag() -> str:
    """It changes with the files, so a server that starts after they have changed loads them anew."""
    files = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(FOLDER.iterdir())]
    return hashlib.sha256(repr(files).encode()).hexdigest()


def skeleton() -> torch.nn.Module:
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(FOLDER))


class Engine:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(FOLDER, truncation_side="left")
        self.model = shared_module(
            NAME,
            lambda: AutoModelForCausalLM.from_pretrained(FOLDER),
            skeleton=skeleton,
            tag=tag(),
        )
        self.version = attach(self.model, NAME)
        self.in_use = threading.Lock()

    def follow_updates(self) -> None:
        bus, seen = tensorbus.connect(), self.version
        while True:
            seen = bus.get_versioned(NAME, newer_than=seen, timeout=None)[0]
            try:
                with self.in_use:
                    self.version = attach(self.model, NAME)
            except tensorbus.Error:
                logging.exception("staying with version %d", self.version)

    def next_word(self, text: str) -> dict[str, object]:
        with self.in_use, torch.inference_mode():
            tokens = self.tokenizer(text, truncation=True, return_tensors="pt")
            chance, token = self.model(**tokens).logits[0, -1].softmax(0).max(0)
            return {"word": self.tokenizer.decode(token), "chance": chance.item(), "version": self.version}


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.engine = Engine()
    threading.Thread(target=app.state.engine.follow_updates, daemon=True).start()
    yield


app = FastAPI(lifespan=lifespan)


@app.get("/next")
def next_word(text: Annotated[str, Query(min_length=1)]) -> dict[str, object]:
    return app.state.engine.next_word(text) | {"worker": os.getpid()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Gives the running server new weights.")
    parser.add_argument("folder")
    model = AutoModelForCausalLM.from_pretrained(parser.parse_args().folder)
    # Weights that do not fit would keep any new worker from starting.
    with torch.device("meta"):
        skeleton().load_state_dict(model.state_dict(), assign=True)
    print(f"version {put_module(NAME, model)}")
