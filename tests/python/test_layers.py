"""The check that `make lint` runs finds each kind of fault."""

import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("client/src/link/calls.h", '#include "client/src/memory/arena.h"', "calls.h uses client/src/memory"),
        ("daemon/core/names.cpp", '#include "daemon/store/signals.h"', "names.cpp uses daemon/store"),
        ("daemon/core/names.cpp", '#include "proto/bundle.h"', "comes to include proto/tensorbus.pb.h"),
        ("daemon/core/names.cpp", '#include "base/passing.h"', "comes to include sys/socket.h"),
        ("daemon/core/names.cpp", "#include <tensorbus/bus.h>", "names.cpp uses client/include"),
        ("client/python/native/bus.cpp", '#include "base/fd.h"', "bus.cpp uses base"),
        ("client/src/stray.cpp", "", "client/src is in no list"),
        (
            "client/python/tensorbus/_codec/_paths.py",
            "def f():\n from tensorbus import _labels",
            "_paths imports _labels",
        ),
        ("client/python/tensorbus/_waits.py", "from tensorbus._bus import Bus", "import each other"),
    ],
)
def test_a_use_of_what_is_above_is_found(tmp_path, file, line, fault):
    for top in "base", "proto", "client", "daemon":
        shutil.copytree(ROOT / top, tmp_path / top)
    with (tmp_path / file).open("a") as source:
        print(line, file=source)
    (found,) = runpy.run_path(ROOT / "tests/lint/check_layers.py")["faults"](tmp_path)
    assert fault in found
