"""The ranks of a group, for one call in which all succeed or all raise.

Only point-to-point calls are used. In a collective, a rank that has died or raised leaves some of the others
waiting until the group's timeout. All but the bytes of cuda storages goes over Gloo, since a failure under
NCCL ends the process and raises nothing.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from tensorbus import _errors
from tensorbus._codec import _frameworks
from tensorbus._dataset import _records
from tensorbus._errors import Error, InvalidArgument, Unavailable
from tensorbus.torch import _private

# Gloo then keeps these messages apart from the program's own.
_MESSAGE_TAG = 0x7B05
_CHUNK_TAG = 0x7B06
# A host passes one chunk on while it receives the next.
_CHUNK_BYTES = 16 << 20


def _try_to_copy(target: torch.Tensor, source: torch.Tensor) -> str | None:
    """The fault, if there is one."""
    try:
        target.copy_(source)
    except RuntimeError as error:
        return str(error)
    return None


_gloo_twins: "weakref.WeakKeyDictionary[dist.ProcessGroup, Any]" = weakref.WeakKeyDictionary()


def _gloo_twin_of(group: dist.ProcessGroup, device: str) -> Any:
    """`dist.new_group` would need the ranks outside the group too, or upset the program's later groups."""
    if group not in _gloo_twins:
        store, timeout = _private.store_and_timeout_of(group, torch.device(device))
        own_store = dist.PrefixStore("tensorbus", store)  # type: ignore[attr-defined]
        try:
            _gloo_twins[group] = dist.ProcessGroupGloo(own_store, group.rank(), group.size(), timeout)
        except RuntimeError as error:
            raise Unavailable(f"the ranks cannot connect over Gloo: {error}") from error
    return _gloo_twins[group]


class Ranks:
    """Ranks are numbered as in the default group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise InvalidArgument("call torch.distributed.init_process_group() first")
        if dist.get_rank(group) < 0:
            raise InvalidArgument(f"rank {dist.get_rank()} is not in the group")
        self.own: int = dist.get_rank()
        whole: Any = group or dist.group.WORLD
        self.all: list[int] = dist.get_process_group_ranks(whole)
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        gloo = whole if backends.get("cpu") == "gloo" else _gloo_twin_of(whole, next(iter(backends)))
        self._groups = {"cpu": gloo, "cuda": whole}
        self._places = {rank: place for place, rank in enumerate(self.all)}
        self._has_gpu_backend = backends.get("cuda", "gloo") != "gloo"
        self._lost: dict[int, str] = {}
        self._has_agreed_to_fail = False

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error inside becomes every other rank's, in its next `gather`. So the last step must be one."""
        try:
            yield
        except Exception as error:
            if not self._has_agreed_to_fail:
                kind = type(error).__name__ if isinstance(error, (Error, TypeError)) else "Unavailable"
                self._exchange(None, (kind, f"rank {self.own}: {error}"))
            raise

    def gather(self, report: object = None) -> dict[int, Any]:
        """Every rank's report, which is of built-in types. Raises in all if any has failed or is lost."""
        reports, fault = self._exchange(report, None)
        if fault is not None:
            self._has_agreed_to_fail = True
            kind, message = fault
            raise getattr(_errors, kind, InvalidArgument)(message)
        return dict(zip(self.all, reports, strict=True))

    def relay(self, buffers: list[torch.Tensor], chain: list[int]) -> None:
        """Fills each rank's uint8 buffers from those of the one before it. The next `gather` says if it did.

        It begins with a `gather`, in which the ranks outside the chain take part. After that a rank goes on
        to the end, whether it loses a neighbour or a copy fails, since the others would wait.
        """
        # Two stages, for one chunk that is being received and one that is being sent.
        stages = {
            device: itertools.cycle(
                torch.empty(2, _CHUNK_BYTES, dtype=torch.uint8, device=self._carrier(device))
            )
            for device in {buffer.device for buffer in buffers}
            if self._carrier(device) != device
        }
        self.gather()
        place = chain.index(self.own)
        is_first, is_last = place == 0, place == len(chain) - 1
        sending: list[Any] = []
        fault: str | None = None
        for chunk in (chunk for buffer in buffers for chunk in buffer.split(_CHUNK_BYTES)):
            carried = next(stages[chunk.device])[: len(chunk)] if chunk.device in stages else chunk
            if not is_first:
                self._finish(self._start("recv", carried, chain[place - 1], _CHUNK_TAG), chain[place - 1])
            if carried is not chunk:
                fault = fault or (_try_to_copy(carried, chunk) if is_first else _try_to_copy(chunk, carried))
            if not is_last:
                self._finish(sending, chain[place + 1])
                sending = self._start("send", carried, chain[place + 1], _CHUNK_TAG)
        if not is_last:
            self._finish(sending, chain[place + 1])
        if fault:
            raise Unavailable(f"cannot copy between the host and the GPU: {fault}")
        # Under NCCL, a wait only queues on the stream.
        for device in {d for buffer in buffers for d in (buffer.device, self._carrier(buffer.device))}:
            if device.type == "cuda":
                _frameworks.wait_for_torch(device.index)

    def _carrier(self, device: torch.device) -> torch.device:
        """Where the group can send from. Gloo does so only from the host, and NCCL from the current GPU."""
        if self._has_gpu_backend and device.type == "cuda":
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def _exchange(self, report: object, fault: tuple[str, str] | None) -> Any:
        """The first rank hears from each and answers each. The result is the reports and the first fault."""
        hub, *others = self.all
        if self.own != hub:
            self._send_message((report, fault or self._loss()), hub)
            return self._receive_message(hub) or (None, self._loss())
        messages = [(report, fault), *(self._receive_message(rank) or (None, None) for rank in others)]
        faults = (self._loss(), *(fault for _, fault in messages))
        answer = [report for report, _ in messages], next(filter(None, faults), None)
        for rank in others:
            self._send_message(answer, rank)
        return answer

    def _loss(self) -> tuple[str, str] | None:
        if not self._lost:
            return None
        ranks = ", ".join(map(str, sorted(self._lost)))
        return (
            Unavailable.__name__,
            f"rank {self.own} has lost rank {ranks}: {next(iter(self._lost.values()))}",
        )

    def _send_message(self, message: object, rank: int) -> None:
        data = bytearray(_records.write(message, 0))
        for part in torch.tensor([len(data)], device="cpu"), torch.frombuffer(data, dtype=torch.uint8):
            self._finish(self._start("send", part, rank), rank)

    def _receive_message(self, rank: int) -> Any:
        """None if the rank is lost."""
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._receive(size, rank)
        data = torch.empty(0 if rank in self._lost else int(size), dtype=torch.uint8, device="cpu")
        self._receive(data, rank)
        return None if rank in self._lost else _records.read(data.numpy().tobytes())

    def _receive(self, tensor: torch.Tensor, rank: int) -> None:
        self._finish(self._start("recv", tensor, rank), rank)

    def _start(self, call: str, tensor: torch.Tensor, rank: int, tag: int = _MESSAGE_TAG) -> list[Any]:
        """The transfers to wait for, which are none if the rank is lost.

        Gloo reports a closed connection only to receives that have not begun. So one more byte follows the
        tensor, and is waited for first.
        """
        if rank in self._lost:
            return []
        start, place = getattr(self._groups[tensor.device.type], call), self._places[rank]
        try:
            whole = start([tensor], place, tag)
            return [start([tensor.new_zeros(1, dtype=torch.uint8)], place, tag), whole]
        except RuntimeError as error:
            self._lost[rank] = str(error)
            return []

    def _finish(self, transfers: list[Any], rank: int) -> None:
        try:
            for transfer in transfers:
                transfer.wait()
        except RuntimeError as error:
            self._lost[rank] = str(error)
