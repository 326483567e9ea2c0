"""examples/model_server.py, with a tiny model unless $TENSORBUS_TEST_MODEL names a real one."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from models import save_tiny_gpt2
from support import EXAMPLES, eventually
from web import WebServer


def chance_under(model, tokenizer):
    with torch.inference_mode():
        return model(**tokenizer("Hello", return_tensors="pt")).logits[0, -1].softmax(0).max().item()


def segments_of(pid):
    """The inodes of the bus's memory that it maps."""
    return {
        line.split()[4] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/memfd:" in line
    }


@pytest.mark.timeout(600)
def test_four_workers_share_one_copy_through_a_kill_and_a_swap_under_load(broker, bus, tmp_path, monkeypatch):
    source = os.environ.get("TENSORBUS_TEST_MODEL") or save_tiny_gpt2(tmp_path / "tiny")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    one_copy = sum(parameter.nbytes for parameter in model.parameters())
    tokenizer.save_pretrained(tmp_path / "1")
    chances = {}
    for version in 1, 2:
        for parameter in model.parameters():
            parameter.data = parameter.data * (1 if version == 1 else 1.01)
        model.save_pretrained(tmp_path / str(version))
        chances[version] = chance_under(model, tokenizer)
    assert chances[1] != chances[2]
    monkeypatch.setenv("MODEL", str(tmp_path / "1"))

    with contextlib.closing(WebServer("model_server", f"{broker.socket}.http", 4)) as server:
        workers = server.await_workers(4)
        assert server.ask("/next?text=Hello")["chance"] == chances[1]
        assert bus.stats()["live_bytes"] == one_copy

        # The tag stays as it is, and a reload would fail.
        weights = tmp_path / "1/model.safetensors"
        before = weights.stat()
        weights.write_bytes(bytes(before.st_size))
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        os.kill(workers.pop(), signal.SIGKILL)
        workers += server.await_workers(1)
        assert bus.stats()["live_bytes"] == one_copy
        assert segments_of(workers[-1]) & segments_of(workers[0])

        answers, enough = [], threading.Event()

        def load():
            while not enough.is_set():
                answers.append(server.ask("/next?text=Hello"))

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(load) for _ in range(8)]
            try:
                subprocess.run([sys.executable, EXAMPLES / "model_server.py", tmp_path / "2"], check=True)
                assert eventually(
                    lambda: {a["worker"] for a in answers[:] if a["version"] == 2} == {*workers}
                )
            finally:
                enough.set()
        assert [client.exception() for client in clients] == [None] * 8
        assert {(answer["version"], answer["chance"]) for answer in answers} == {*chances.items()}
        assert eventually(lambda: bus.stats()["live_bytes"] == one_copy)
        print(f"{len(answers)} requests under load")
