import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from support import PATIENCE, becomes_empty

SCRIPTS = Path(__file__).parents[2] / "examples"
PROGRAMS = Path(shutil.which("tensorbusd")).parents[1] / "examples"


def output_of(*command):
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=2 * PATIENCE)
    return finished.stdout.splitlines()


def test_python_receives_what_cpp_sends():
    output_of(PROGRAMS / "producer")
    expected = [f"frame {index}: first pixel {index}, red is a view" for index in range(10)]
    assert output_of(sys.executable, SCRIPTS / "consumer.py") == expected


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
    count, *devices, memory, workers = output_of(sys.executable, SCRIPTS / "planner.py")
    assert 70 < float(count.split()[0]) < 71
    assert [line.split()[-1] for line in devices] == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]
    assert abs(sum(float(line.split()[0]) for line in devices) - 2e9 * float(count.split()[0]) / 2**30) < 0.3
    assert int(memory.split()[-2]) < 1024
    assert float(workers.split()[5].rstrip(",")) != 0
    assert workers.endswith("True")
    assert becomes_empty(bus)


def test_the_classifier_learns_the_same_with_and_without_the_bus():
    *without, how_without = output_of(sys.executable, SCRIPTS / "train_classifier.py")
    *with_bus, how_with = output_of(sys.executable, SCRIPTS / "train_classifier.py", "--bus")
    assert with_bus == without
    assert (how_without.split()[0], how_with.split()[0]) == ("0", "96")
    first, *_, last = (float(line.split()[-1]) for line in with_bus)
    assert last < first / 2
