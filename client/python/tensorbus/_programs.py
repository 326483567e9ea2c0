"""Starts the programs that are installed inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(program: str) -> NoReturn:
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / program, [program, *sys.argv[1:]])


def tensorbus() -> NoReturn:
    _become("tensorbus")


def tensorbusd() -> NoReturn:
    _become("tensorbusd")
