import subprocess
import sys
from pathlib import Path

from gpu_support import IS_STAND_IN
from support import PATIENCE, becomes_empty

HERE = Path(__file__).parent
PYTHON = [sys.executable, HERE / "host_kernels.py"] if IS_STAND_IN else [sys.executable]
EXAMPLE = HERE.parents[2] / "examples/weight_sync.py"


def test_the_engine_has_each_rounds_loss_and_no_memory_is_left(bus):
    with subprocess.Popen([*PYTHON, EXAMPLE, "engine"], stdout=subprocess.PIPE, text=True) as engine:
        try:
            trained = subprocess.check_output([*PYTHON, EXAMPLE, "trainer"], text=True, timeout=2 * PATIENCE)
            served, _ = engine.communicate(timeout=PATIENCE)
        finally:
            engine.kill()
    assert (engine.returncode, served) == (0, trained)
    losses = [float(line.split()[-1]) for line in served.splitlines()]
    assert len(set(losses)) == 10
    assert losses[-1] < losses[0] / 2
    assert becomes_empty(bus)
