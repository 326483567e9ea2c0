"""Every rank and every DataLoader worker reads one copy of a dataset.

torchrun --nproc-per-node 2 shared_dataset.py
"""

import os
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import tensorbus


def annotations() -> Iterator[dict[str, object]]:
    print("building the list", flush=True)
    for number in range(20_000):
        yield {"file": f"images/{number:06}.jpg", "label": number % 10, "box": np.full(4, number, np.float32)}


def main() -> None:
    dist.init_process_group("gloo")
    # One process on each host builds it. The tag must change when the records do, and these come from this
    # file.
    source = os.stat(__file__)
    dataset = tensorbus.SharedList("annotations", annotations, tag=f"{source.st_size} {source.st_mtime_ns}")
    loader = DataLoader(dataset, batch_size=256, sampler=DistributedSampler(dataset), num_workers=2)

    counts = sum(torch.bincount(batch["label"], minlength=10) for batch in loader)
    dist.all_reduce(counts)
    if dist.get_rank() == 0:
        print(f"records of each label: {counts.tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
