"""Keeps the library from spoiling the capture of a CUDA graph."""

import contextlib
from collections.abc import Iterator

from tensorbus import _native


@contextlib.contextmanager
def capture_scope() -> Iterator[None]:
    """Put it around a capture that is not made through torch, such as one of CuPy's.

    Meanwhile the library puts off its waits for the whole GPU, and so the release of dropped cuda tensors.
    """
    scope = _native.CaptureScope()
    try:
        yield
    finally:
        del scope
