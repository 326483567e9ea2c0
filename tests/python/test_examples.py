import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from hosts import can_make_networks, leave_the_network
from support import EXAMPLES, PATIENCE, Broker, becomes_empty

PROGRAMS = Path(shutil.which("replay_views")).parents[1] / "examples"


needs_a_network = pytest.mark.skipif(
    not can_make_networks(), reason="this user cannot make network namespaces"
)


def output_of(*command, **options):
    finished = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=2 * PATIENCE, **options
    )
    return finished.stdout.splitlines()


def test_python_receives_what_cpp_sends():
    output_of(PROGRAMS / "producer")
    expected = [f"frame {index}: first pixel {index}, red is a view" for index in range(10)]
    assert output_of(sys.executable, EXAMPLES / "consumer.py") == expected


def test_cpp_receives_what_python_sends(bus):
    frames = bus.channel("frames")
    for index, image in enumerate(
        [np.full((3, 4, 4), 7, np.uint8), torch.full((3, 4, 4), 9, dtype=torch.uint8)]
    ):
        frames.send({"image": image, "red": image[0], "index": index})
    frames.finish()
    expected = ["frame 0: first pixel 7, red is a view", "frame 1: first pixel 9, red is a view"]
    assert output_of(PROGRAMS / "consumer") == expected


def test_the_planner_needs_under_a_gibibyte_and_its_workers_agree(bus):
    count, *devices, memory, workers = output_of(sys.executable, EXAMPLES / "planner.py")
    assert 70 < float(count.split()[0]) < 71
    assert [line.split()[-1] for line in devices] == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]
    assert abs(sum(float(line.split()[0]) for line in devices) - 2e9 * float(count.split()[0]) / 2**30) < 0.3
    assert int(memory.split()[-2]) < 1024
    assert float(workers.split()[5].rstrip(",")) != 0
    assert workers.endswith("True")
    assert becomes_empty(bus)


def test_the_classifier_learns_the_same_with_and_without_the_bus():
    *without, how_without = output_of(sys.executable, EXAMPLES / "train_classifier.py")
    *with_bus, how_with = output_of(sys.executable, EXAMPLES / "train_classifier.py", "--bus")
    assert with_bus == without
    assert (how_without.split()[0], how_with.split()[0]) == ("0", "96")
    first, *_, last = (float(line.split()[-1]) for line in with_bus)
    assert last < first / 2


@needs_a_network
def test_one_rank_under_torchrun_builds_the_dataset_and_all_read_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"
    output = output_of(*torchrun, EXAMPLES / "shared_dataset.py", preexec_fn=leave_the_network)
    assert [line for line in output if line and "Gloo" not in line and "peer ranks" not in line] == [
        "building the list",
        f"records of each label: {[2000] * 10}",
    ]


WITH_A_PAINTER_ELSEWHERE = """
import runpy, sys, ray, tensorbus

example = runpy.run_path(sys.argv[1], run_name="__main__")
camera, elsewhere = example["Camera"].remote(), example["Painter"].remote(sys.argv[2])
try:
    ray.get(elsewhere.paint.remote(camera.capture.remote()))
except tensorbus.NotFound as error:
    print(error.cause)
"""


@needs_a_network
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no release for this Python")
def test_ray_actors_pass_a_ticket_which_another_broker_refuses(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        for variable, value in ("HOME", folder), ("RAY_TMPDIR", folder), ("RAY_USAGE_STATS_ENABLED", "0"):
            monkeypatch.setenv(variable, value)
        other = Broker(f"{folder}/other.sock", "8MiB")
        try:
            script = "-c", WITH_A_PAINTER_ELSEWHERE, EXAMPLES / "ray_actors.py", other.socket
            output = output_of(sys.executable, *script, preexec_fn=leave_the_network)
        finally:
            other.kill()
    assert "the camera's first pixel is now [255, 0, 0]" in output
    assert any(line.startswith("the ticket is from another broker") for line in output)
