"""Copies a name to the broker of each host."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

from tensorbus import _arguments, _link, _native
from tensorbus._bus import Bus
from tensorbus._errors import InvalidArgument, OwnerGone
from tensorbus._native import Storage, Tensor
from tensorbus.distributed import _manifest
from tensorbus.distributed._ranks import Ranks


@dataclasses.dataclass
class _Offer:
    """What the source tells the others."""

    version: int
    tag: str | None
    metadata: bytes
    tree: bytes
    storages: list[tuple[str, int, bool]]
    """The device and size of each, and whether it is readonly."""


def _has_bytes(storage: Storage) -> bool:
    return storage.device != "meta" and storage.nbytes > 0


def _buffer(whole: Tensor) -> torch.Tensor:
    """`torch()` tells cpu storages apart by their ids, and those that are being filled have none yet."""
    return whole.torch() if whole.device != "cpu" else from_dlpack(whole)


def _offer(bus: _native.Bus, name: str) -> tuple[_Offer, list[Storage]]:
    version, value, tag, metadata = bus.get(name, 0, 0)
    tree, storages = _manifest.describe(value)
    return _Offer(
        version, tag, metadata, tree, [(s.device, s.nbytes, s.readonly) for s in storages]
    ), storages


def _chain(reports: dict[int, Any], src: int) -> list[int]:
    """One rank for each broker, from the source on."""
    calls = {report["call"] for report in reports.values()}
    if len(calls) > 1:
        raise InvalidArgument(f"the ranks disagree on the name and the source: {sorted(calls)}")
    firsts: dict[str, int] = {}
    for rank in src, *reports:
        firsts.setdefault(reports[rank]["broker"], rank)
    return list(firsts.values())


def _send(storages: list[Storage], ranks: Ranks, chain: list[int]) -> None:
    buffers = [_buffer(_native.all_bytes(storage)) for storage in storages if _has_bytes(storage)]
    ranks.relay(buffers, chain)
    if not all(_native.is_valid(storage) for storage in storages):
        raise OwnerGone("the name borrows GPU memory from a process that has gone")


def _receive(bus: _native.Bus, offer: _Offer, ranks: Ranks, chain: list[int]) -> list[Storage]:
    """Readonly cpu storages are filled before they are sealed, so no byte is copied twice."""
    gpus = {device for device, _, _ in offer.storages if device.startswith("cuda")}
    sealed = {
        n: nbytes
        for n, (device, nbytes, readonly) in enumerate(offer.storages)
        if readonly and device == "cpu"
    }
    wholes = {
        n: bus.allocate([nbytes], "uint8", _arguments.device("cuda" if gpus == {device} else device), False)
        for n, (device, nbytes, _) in enumerate(offer.storages)
        if n not in sealed
    }

    def fill(unsealed: list[Tensor]) -> None:
        places = wholes | dict(zip(sealed, unsealed, strict=True))
        buffers = [_buffer(places[n]) for n in sorted(places) if _has_bytes(places[n].storage)]
        ranks.relay(buffers, chain)

    storages = dict(zip(sealed, bus.make_readonly(list(sealed.values()), fill), strict=True))
    return [storages[n] if n in sealed else wholes[n].storage for n in range(len(offer.storages))]


def _put(bus: _native.Bus, name: str, offer: _Offer, storages: list[Storage]) -> int:
    seals = {
        readonly
        for (_, _, readonly), storage in zip(offer.storages, storages, strict=True)
        if _has_bytes(storage)
    }
    value = _manifest.rebuild(bus, offer.tree, storages)
    return bus.put(name, value, seals == {True}, None, offer.tag, offer.metadata)


def broadcast(name: str, src: int, group: dist.ProcessGroup | None = None, *, bus: Bus | None = None) -> int:
    """Copies the name from the broker of rank `src` to that of every rank, and returns its version there.

    Every rank of the group calls it, and `src` is numbered as in `dist.broadcast`. Each storage reaches each
    broker once, straight into bus memory. Aliasing, the tag and being readonly are kept.

    If any rank fails, all raise, and each broker has the name whole or as it was. A rank that has died makes
    that Unavailable.
    """
    ranks = Ranks(group)
    with ranks.together():
        src = _arguments.count(src, "src", 0)
        if src not in ranks.all:
            raise InvalidArgument(f"src is {src}, which is no rank of the group")
        handle = _link.chosen_bus(bus)
        report: dict[str, object] = {
            "call": (_arguments.text(name, "name"), src),
            "broker": hex(handle.broker_id()),
        }
        if ranks.own == src:
            offer, storages = _offer(handle, name)
            report["offer"] = vars(offer)
        reports = ranks.gather(report)
        chain = _chain(reports, src)
        offer = _Offer(**reports[src]["offer"])
        if len(chain) == 1:
            return offer.version

        version = offer.version
        if ranks.own == src:
            _send(storages, ranks, chain)
        elif ranks.own in chain:
            storages = _receive(handle, offer, ranks, chain)
        else:
            ranks.gather()
        # No broker gets the name until every one has all its bytes.
        ranks.gather()
        if ranks.own in chain[1:]:
            version = _put(handle, name, offer, storages)
        versions = ranks.gather(version)
        return next(int(versions[rank]) for rank in chain if reports[rank]["broker"] == report["broker"])
