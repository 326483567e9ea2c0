"""A scope in which tensors take no memory."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from tensorbus import _native
from tensorbus._codec import _trees
from tensorbus.torch import _fake, _plans, _private

_BARRIERS = "barrier", "monitored_barrier"
_COLLECTIVES = [
    *_BARRIERS,
    "all_to_all",
    "broadcast",
    "gather",
    "irecv",
    "isend",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]


class _DryRunMode(TorchFunctionMode):
    """Notes what is planned, in the program's own fake mode too, and makes collectives do nothing.

    It sees a collective before torch looks for a process group, so there need not be one.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if getattr(function, "__module__", None) != _private.COLLECTIVES_MODULE:
            results = function(*arguments, **keywords)
            _plans.note_results(results)
            return results
        leaves = _trees.leaves_of([arguments, keywords])
        if function.__name__ not in _BARRIERS and not any(
            isinstance(leaf, _private.FakeTensor) for leaf in leaves
        ):
            with _private.without_fake_mode():
                return function(*arguments, **keywords)
        if keywords.get("async_op") or function in (torch.distributed.isend, torch.distributed.irecv):
            return _private.finished_work()
        return keywords.get("src") or 0 if function is torch.distributed.recv else None


def _shown_to_modes(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def shown(*arguments: Any, **keywords: Any) -> Any:
        if not _private.has_function_mode(_DryRunMode):
            return collective(*arguments, **keywords)
        # The mode gets all by name, as it does from torch.
        named = inspect.signature(collective).bind(*arguments, **keywords).arguments
        return handle_torch_function(shown, (), **named)

    return shown


@functools.cache
def _show_all_collectives() -> None:
    """torch shows a mode no barrier, and up to 2.11 only some of the others."""
    for name in _COLLECTIVES:
        collective = getattr(torch.distributed, name, None)
        if collective and "handle_torch_function" not in inspect.unwrap(collective).__code__.co_names:
            setattr(torch.distributed, name, _shown_to_modes(collective))


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """In this thread, torch's factories make fake tensors, and `Bus.empty` and `zeros` make meta ones.

    Each stands for the device that was asked for, which need not exist. Collectives of `torch.distributed`
    on fake tensors do nothing, nor does `barrier`. It uses the active `FakeTensorMode`, or else the one that
    fake tensors arrive in. Workers that are forked afterwards have the same plan, and materialize the same
    memory.
    """
    _private.prepare_for_meta_operators()
    _show_all_collectives()
    with _fake.current_mode(), _DryRunMode():
        was_in_a_dry_run = _native.set_dry_run(True)
        try:
            yield
        finally:
            _native.set_dry_run(was_in_a_dry_run)
