"""What is timed. A turn returns the seconds of each repetition, and checks what it was answered."""

import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from transports import FLOATS_IN_A_PAGE, Peer, Reply, echo, last_size, read, read_each

BATCH = 64
SIDE = 224


def _timed(peer: Peer, reply: Reply, make: Callable[[float], Any], times: int) -> list[float]:
    """The first repetition of a turn is not counted, and neither is making the value."""
    seconds = []
    for number in range(times + 1):
        value = make(float(number))
        start = time.perf_counter()
        answer = peer.ask(reply, value)
        seconds.append(time.perf_counter() - start)
        assert answer == number if reply is not echo else answer.sum() == FLOATS_IN_A_PAGE
        del value, answer
    return seconds[1:]


def round_trip(peer: Peer) -> list[float]:
    shared = peer.share(torch.ones(FLOATS_IN_A_PAGE))
    return _timed(peer, echo, lambda _: shared, 100)


def private_tensor(peer: Peer, nbytes: int, reply: Reply = read) -> list[float]:
    times = min(max((128 << 20) // nbytes, 1), 50)
    return _timed(peer, reply, lambda number: torch.full((nbytes // 4,), number), times)


def private_dict(peer: Peer) -> list[float]:
    def make(number: float) -> dict[int, torch.Tensor]:
        return {key: torch.full((FLOATS_IN_A_PAGE,), number) for key in range(1000)}

    return _timed(peer, read_each, make, 2)


def meta_state_dict(peer: Peer, count: int) -> list[float]:
    """New tensors each time, so that every storage gets its identity on the way."""

    def make(number: float) -> dict[str, torch.Tensor]:
        return {
            f"layers.{key}.weight": torch.empty(int(number) + 1, 4096, device="meta") for key in range(count)
        }

    return _timed(peer, last_size, make, 2)


class InMemory(Dataset):
    batches = 200

    def __init__(self) -> None:
        self._images = torch.ones(4 * BATCH, 3, SIDE, SIDE)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._images[index % len(self._images)]


class Jpegs(Dataset):
    """Blurred noise, at the size of a typical ImageNet photograph."""

    batches = 20

    def __init__(self) -> None:
        noise = np.random.default_rng(0).integers(64, 256, (94, 125, 3), np.uint8)
        file = io.BytesIO()
        Image.fromarray(noise).resize((500, 375)).save(file, "JPEG", quality=90)
        self._jpeg = file.getvalue()

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(io.BytesIO(self._jpeg)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def epoch(_peer: Peer, dataset_class: type[InMemory | Jpegs]) -> list[float]:
    """The seconds for a batch, with the workers' start and end. The consumer touches each page."""
    count = dataset_class.batches
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset_class(), BATCH, sampler=range(count * BATCH), **options)
    start = time.perf_counter()
    filled = sum(bool(batch.view(-1)[::FLOATS_IN_A_PAGE].min() > 0) for batch in loader)
    seconds = time.perf_counter() - start
    assert filled == count
    return [seconds / count]
