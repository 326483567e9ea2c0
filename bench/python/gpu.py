"""Times cuda tensors beside torch.multiprocessing, and prints Markdown tables."""

import functools
import os
import time

import torch

import tensorbus
import tensorbus.torch
import transports
from transports import CHANNEL, INSTALL, TORCH_DEFAULT, Peer
from turns import Row, drivers_of, print_table

StateDict = dict[str, torch.Tensor]

CONTENDERS = (CHANNEL, INSTALL, TORCH_DEFAULT)
MIB = 1 << 20
FLOATS = 1 << 16
HAND_OVERS = 500
SETTLED_AFTER = 50

kept: list[StateDict] = []
own_bus = functools.cache(tensorbus.connect)


def new_tensors(count: int, sort: str) -> StateDict:
    def new() -> torch.Tensor:
        if sort == "owned":
            return own_bus().empty(FLOATS, device="cuda:0").torch()
        return torch.empty(FLOATS, device="cuda:0")

    return {f"layers.{index}.weight": new() for index in range(count)}


def sort_for(peer: Peer, sort: str) -> str:
    """A queue shares private tensors in place by itself."""
    return sort if peer.name == CHANNEL else "private"


def last_of(state: StateDict) -> torch.Tensor:
    return next(reversed(state.values()))


def stamp(state: StateDict, number: int) -> StateDict:
    last_of(state)[:1].copy_(torch.tensor([number]))
    return state


def read_and_drop(state: StateDict) -> float:
    kept.clear()
    return last_of(state)[0].item()


def read_and_keep(state: StateDict) -> float:
    """As an engine does, until the next arrives."""
    kept[:] = [state]
    return last_of(state)[0].item()


@functools.cache
def own_tensor(sort: str) -> torch.Tensor:
    tensor = last_of(stamp(new_tensors(1, sort), 7))
    return tensorbus.torch.share_(tensor, own_bus()) if sort == "borrowed" else tensor


def answer_in_kind(request: tuple[torch.Tensor, str]) -> torch.Tensor:
    """With another tensor, because torch refuses to send on a cuda tensor that it has received."""
    return own_tensor(request[1])


transports.REPLIES += [read_and_drop, read_and_keep, answer_in_kind]


def hand_over(peer: Peer, state: StateDict, number: int, reply: transports.Reply, *, lends: bool) -> float:
    stamp(state, number)
    start = time.perf_counter()
    answer = peer.ask(reply, tensorbus.torch.share_(state, own_bus()) if lends else state)
    seconds = time.perf_counter() - start
    assert answer == number
    return seconds


def state_dict(peer: Peer, sort: str, reply: transports.Reply, counted: slice) -> list[float]:
    sort = sort_for(peer, sort)
    # This starts CUDA on both sides, and clears what the last turn has left.
    hand_over(peer, new_tensors(1, sort), 0, read_and_drop, lends=False)
    state = new_tensors(1000, sort)
    lends = sort == "borrowed"
    return [hand_over(peer, state, n, reply, lends=lends and n == 0) for n in range(counted.stop)][counted]


def round_trip(peer: Peer, sort: str) -> list[float]:
    sort = sort_for(peer, sort)
    seconds = []
    for _ in range(101):
        start = time.perf_counter()
        answer = peer.ask(answer_in_kind, (own_tensor(sort), sort))
        seconds.append(time.perf_counter() - start)
        assert answer[0].item() == 7
        del answer
    return seconds[1:]


def memory_in_use(peer: Peer, sort: str) -> list[float]:
    """The whole GPU's, after each hand-over of new tensors."""
    sort = sort_for(peer, sort)
    used = []
    for number in range(HAND_OVERS):
        hand_over(peer, new_tensors(100, sort), number, read_and_keep, lends=sort == "borrowed")
        free, total = torch.cuda.mem_get_info()
        used.append(total - free)
    return used


def rows_of(sort: str) -> list[Row]:
    contenders = CONTENDERS if sort == "borrowed" else (CHANNEL, TORCH_DEFAULT)

    def row(work: str, reply: transports.Reply, counted: slice, target: float | None) -> Row:
        turn = functools.partial(state_dict, sort=sort, reply=reply, counted=counted)
        return Row(f"1,000 {sort} tensors, {work}", turn, 3, {CHANNEL: target} if target else {}, contenders)

    trip = functools.partial(round_trip, sort=sort)
    return [
        row("the first time", read_and_keep, slice(0, 1), None),
        row("again, to a receiver that keeps them", read_and_keep, slice(1, 5), 10),
        row("again, to a receiver that drops them", read_and_drop, slice(1, 5), 10),
        Row(f"Round trip of one {sort} tensor", trip, 5, {CHANNEL: 2}, contenders),
    ]


def print_memory() -> None:
    one_hand_over = 100 * FLOATS * 4
    print(
        f"\n| {HAND_OVERS} hand-overs of 100 new tensors | Peak in the first {SETTLED_AFTER} "
        "| Growth of the peak after that | Flat: under one hand-over | In the last half |"
        "\n|---|---:|---:|---|---:|"
    )
    for name, sort in (CHANNEL, "owned"), (CHANNEL, "borrowed"), (CHANNEL, "private"), (TORCH_DEFAULT, ""):
        # New processes, which have no idle memory to give back meanwhile.
        with drivers_of((name,)) as drivers:
            used = drivers[name](functools.partial(memory_in_use, sort=sort))
        early = max(used[:SETTLED_AFTER])
        growth = max(used[SETTLED_AFTER:]) - early
        verdict = "" if name != CHANNEL else "met" if growth < one_hand_over else "MISSED"
        late = max(used) - max(used[: HAND_OVERS // 2])
        cells = f"{early / MIB:.0f} MiB", f"{growth / MIB:+.0f} MiB", verdict, f"{late / MIB:+.0f} MiB"
        print(f"| {name} {sort} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}. Each tensor has {FLOATS >> 8} KiB.")
    with drivers_of(CONTENDERS) as drivers:
        print_table(rows_of("owned") + rows_of("borrowed"), drivers)
    print_memory()


if __name__ == "__main__":
    main()
