"""Gives planned storages their identity before a fork, so that parent and children have one plan.

torch's meta storages get an id only when they are first sent. After a fork each process would give them
another, and each would materialize memory of its own.
"""

import contextlib
import os
import weakref

import torch
from torch import UntypedStorage

from tensorbus import _bus, _link, _native
from tensorbus._codec import _trees
from tensorbus._codec._encode import encode
from tensorbus._errors import Error, InvalidArgument
from tensorbus.torch import _private

# On a storage that has been through a fork: the process that forked, and the brokers that know the storage.
_FORKED = "_tensorbus_forked"

_planned: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()
# The parts of a sparse tensor cannot be asked for while an operator runs.
_planned_sparse: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def note_storage(storage: UntypedStorage) -> None:
    _native.hide_from_the_collector(storage)
    _planned[id(storage)] = storage


def note_results(results: object) -> None:
    """For what an operator has returned."""
    for result in results if isinstance(results, (list, tuple)) else (results,):
        if not isinstance(result, _private.FakeTensor):
            continue
        if result.layout is torch.strided:
            note_storage(result.untyped_storage())
        else:
            _planned_sparse[id(result)] = result


def _brokers() -> dict[int, _native.Bus]:
    """Those that this process uses, or else the one that `connect()` would give a child."""
    handles = [bus._native for bus in _bus.open_buses()]
    if _link.installed or not handles:
        with contextlib.suppress(Error):
            handles.append(_link.chosen_bus(None))
    return {handle.broker_id(): handle for handle in handles}


def _identify_before_fork() -> None:
    for tensor in list(_planned_sparse.values()):
        note_results(_private.sparse_parts(_private.revived(tensor)))
    alive = (reference() for reference in _planned.valuerefs())
    # A symbolic size means nothing to a broker.
    storages = [
        _private.revived(storage)
        for storage in alive
        if storage is not None and isinstance(storage.nbytes(), int)
    ]
    if not storages:
        return
    reached = set()
    for broker, bus in _brokers().items():
        with contextlib.suppress(Error):
            bus.share(encode(bus, [_native.identify_meta(s, s.nbytes(), bus) for s in storages]), None)
            reached.add(broker)
    for storage in storages:
        forker, brokers = _private.notes_of(storage).setdefault(_FORKED, (os.getpid(), set()))
        if forker == os.getpid():
            brokers.update(reached)


def check_is_not_split(metas: list[object], bus: _native.Bus) -> None:
    """Raises if an inherited plan has no identity at this broker."""
    for leaf in _trees.leaves_of(metas):
        if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
            view = leaf if leaf.layout is torch.strided else _private.sparse_parts(leaf)[-1]
            forker, brokers = getattr(view.untyped_storage(), _FORKED, (os.getpid(), ()))
            if forker != os.getpid() and bus.broker_id() not in brokers:
                raise InvalidArgument(
                    "this plan is from before a fork, when its process had no Bus at "
                    f"{str(bus.socket())!r}. So each process would get memory of its own. Connect there "
                    "before you fork."
                )


os.register_at_fork(before=_identify_before_fork)
