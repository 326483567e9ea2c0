"""Lets go of a request that only the variable of a waiting `for` loop still has.

Python binds that variable anew only when the next request has come. Until then, a request that the loop has
passed over would keep its caller waiting, and an answered one its caller's memory.
"""

import opcode
import sys
import weakref
from types import FrameType
from typing import Any

from tensorbus._frames import variables_of
from tensorbus._request import Request

# How long a loop waits before it looks.
IDLE_SECONDS = 0.05

_LOOP_HEADS = opcode.opmap["FOR_ITER"], opcode.opmap["GET_ANEXT"]


def _references_to(weak: "weakref.ref[Any]") -> int:
    return sys.getrefcount(weak())


# What the counting itself adds differs between releases of Python.
_sample: set[None] = set()
_WITH_ONE_HOLDER = _references_to(weakref.ref(_sample))


def is_at_loop_head(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] in _LOOP_HEADS


def let_go_if_only_in(loop: FrameType, last: "weakref.ref[Request]") -> None:
    """For a frame that waits at the head of a loop."""
    if (
        _references_to(last) != _WITH_ONE_HOLDER
        or (request := last()) is None
        or _names_for(request, loop) == 0
    ):
        return
    del request._native, request.value


def _names_for(request: Request, frame: FrameType) -> int:
    """A variable that a closure shares does not count."""
    shared = frame.f_code.co_cellvars + frame.f_code.co_freevars
    return sum(value is request and name not in shared for name, value in variables_of(frame).items())
