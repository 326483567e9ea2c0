"""examples/classifier_*.py, with a tiny model unless $TENSORBUS_TEST_CLASSIFIER names a real one."""

import concurrent.futures
import contextlib
import io
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageClassification, ResNetConfig, ResNetForImageClassification

from support import EXAMPLES, becomes_empty, eventually, members_of
from web import WebServer

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)]


def file_of(colour):
    file = io.BytesIO()
    Image.new("RGB", (224, 224), colour).save(file, "PNG")
    return file.getvalue()


def chance_of(model, colour):
    pixel = (np.array(colour) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.inference_mode():
        return (
            model(torch.tensor(pixel).float().view(1, 3, 1, 1).expand(1, 3, 224, 224))
            .logits.softmax(1)
            .max()
            .item()
        )


@pytest.fixture
def model(tmp_path, monkeypatch):
    torch.manual_seed(0)
    tiny = ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=3
    )
    ResNetForImageClassification(tiny).save_pretrained(tmp_path)
    monkeypatch.setenv("MODEL", os.environ.get("TENSORBUS_TEST_CLASSIFIER", str(tmp_path)))
    return AutoModelForImageClassification.from_pretrained(os.environ["MODEL"])


@pytest.fixture
def workers(model):
    started = [subprocess.Popen([sys.executable, EXAMPLES / "classifier_worker.py"]) for _ in range(2)]
    yield started
    for worker in started:
        worker.kill()
        worker.wait()


def stop_with_a_request(worker):
    """Returns once it is stopped with one in hand."""

    def is_caught():
        worker.send_signal(signal.SIGCONT)
        worker.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOWAIT)
        return any(member["pid"] == worker.pid and member["in_hand"] for member in members_of("classify"))

    assert eventually(is_caught)


@contextlib.contextmanager
def load(server, answers):
    enough = threading.Event()

    def ask_on(colour):
        file = file_of(colour)
        while not enough.is_set():
            answers.append((colour, server.ask("/classify", file)))

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        try:
            yield [pool.submit(ask_on, colour) for colour in 3 * COLOURS]
        finally:
            enough.set()


def await_more(answers):
    enough = len(answers) + 50
    assert eventually(lambda: len(answers) > enough)


@pytest.mark.timeout(600)
def test_no_request_fails_through_kills_and_a_dead_front_end_holds_nothing(broker, bus, model, workers):
    answers = []
    with contextlib.closing(WebServer("classifier_app", f"{broker.socket}.http")) as server:
        server.await_workers(1, "running on")
        server.ask("/classify", b"no image", status=400)
        with load(server, answers) as clients:
            assert eventually(lambda: len({answer["worker"] for _, answer in answers[:]}) == 2)
            stop_with_a_request(workers[0])
            workers[0].kill()
            await_more(answers)
            broker.crash()
            await_more(answers)
        assert [client.exception() for client in clients] == [None] * 12

        with load(server, answers):
            stop_with_a_request(workers[1])
            server.process.kill()
        workers[1].send_signal(signal.SIGCONT)
    with contextlib.closing(WebServer("classifier_app", f"{broker.socket}.http2")) as server:
        server.await_workers(1, "running on")
        answers.append((COLOURS[0], server.ask("/classify", file_of(COLOURS[0]))))
        assert becomes_empty(bus)

    chances = {colour: chance_of(model, colour) for colour in COLOURS}
    assert min(np.diff(sorted(chances.values()))) > 1e-4
    assert max(abs(answer["chance"] - chances[colour]) for colour, answer in answers) < 2e-5
    assert max(answer["batch"] for _, answer in answers) > 1
    print(f"{len(answers)} requests under load")
