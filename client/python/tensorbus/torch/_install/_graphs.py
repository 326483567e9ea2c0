"""Tells the library of each graph that torch captures, with or without `install`, so that it spoils none."""

from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

import torch

from tensorbus import _native

_END = "_tensorbus_end_scope"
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
    scopes = [_native.CaptureScope()]
    try:
        result = stock(graph, *arguments, **keywords)
    except BaseException:
        scopes.clear()
        raise
    # It also runs when the graph goes, and before an exit waits for the queues that wait for the capture.
    vars(graph)[_END] = Finalize(graph, scopes.clear, exitpriority=0)
    return result


def end(stock: Callable[..., Any], graph: object, *arguments: Any, **keywords: Any) -> Any:
    try:
        return stock(graph, *arguments, **keywords)
    finally:
        if end_scope := vars(graph).pop(_END, None):
            end_scope()
