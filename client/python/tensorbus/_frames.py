"""Reads the variables of a running function."""

import inspect
import sys
from types import FrameType
from typing import Any


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    own = dict(variables)
    # Before Python 3.13 the frame keeps a copy for this, which would keep the values alive.
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.gettrace() is None:
        variables.clear()
    return own
