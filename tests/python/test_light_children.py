"""A child that is not forked imports only what it uses, and is on the bus once it does."""

import subprocess
import sys

import pytest

from support import PATIENCE

PROGRAM = """
import multiprocessing, os, sys

def heavy():
    return sorted({"numpy", "tensorbus", "torch"} & sys.modules.keys())

def start(target, *arguments):
    child = multiprocessing.get_context(sys.argv[1]).Process(target=target, args=arguments)
    child.start()
    return child

def grandchild(answers):
    answers.put(heavy())
    os.environ["OMP_NUM_THREADS"] = "1"
    __import__(sys.argv[2])
    import numpy
    answers.put(numpy.ones(1 << 20))
    answers.put(heavy())
    import torch
    answers.put(torch.tensor(torch.get_num_threads()))

def child(answers):
    answers.put(heavy())
    start(grandchild, answers).join()

if __name__ == "__main__":
    del os.environ["OMP_NUM_THREADS"]
    import tensorbus.torch
    tensorbus.torch.install()
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(1) as pool:
        print(pool.apply(heavy))
    answers = context.Queue()
    start(child, answers)
    first, second, _, third, threads = (answers.get(timeout=120) for _ in range(5))
    print(first, second, "torch" in third, int(threads), tensorbus.report().received)
"""


@pytest.mark.parametrize(
    ("method", "first_import"), [("spawn", "numpy"), ("spawn", "torch"), ("forkserver", "tensorbus")]
)
def test_children_stay_light_until_they_import(tmp_path, method, first_import):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "program.py", method, first_import]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE, check=False)
    assert finished.stderr == ""
    assert finished.stdout == f"[]\n[] [] {first_import == 'torch'} 1 {{'tensors': 1, 'arrays': 1}}\n"
