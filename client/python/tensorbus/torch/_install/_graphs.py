"""Tells the library of each graph that torch captures, with or without `install`, so that it spoils none."""

from collections.abc import Callable
from typing import Any

import torch

from tensorbus import _native

_SCOPE = "_tensorbus_capture"
ENDINGS = "capture_end_pre", "capture_end", "reset"


def classes() -> list[type]:
    return [
        torch.cuda.CUDAGraph,
        *filter(None, [getattr(getattr(torch, "accelerator", None), "Graph", None)]),
    ]


def begin(stock: Callable[..., Any], graph: object, *arguments: Any, **keywords: Any) -> Any:
    # A tensor that is pickled during the capture cannot wait for its stream. torch.cuda.graph has waited too.
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()
    scope = _native.CaptureScope()
    try:
        result = stock(graph, *arguments, **keywords)
        vars(graph)[_SCOPE] = scope
        return result
    finally:
        del scope  # A traceback is not to keep it.


def end(stock: Callable[..., Any], graph: object, *arguments: Any, **keywords: Any) -> Any:
    try:
        return stock(graph, *arguments, **keywords)
    finally:
        vars(graph).pop(_SCOPE, None)
