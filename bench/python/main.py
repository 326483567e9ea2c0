"""Times tensorbus beside torch.multiprocessing and Ray, and prints a Markdown table."""

import argparse
import functools
import itertools
import json
import os
import resource
from pathlib import Path

import transports
import workloads
from ray_cluster import leave_the_network
from transports import ALL, CHANNEL, INSTALL, TORCH_DEFAULT, TORCH_FILES
from turns import Row, drivers_of, print_table

LOADERS = (INSTALL, TORCH_DEFAULT, TORCH_FILES)
SIZES = {"A scalar": 4, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
SIZES |= {"64 MiB": 64 << 20, "256 MiB": 256 << 20, "1 GiB": 1 << 30}


def size_row(label: str, nbytes: int) -> Row:
    targets = dict.fromkeys((CHANNEL, INSTALL), 5 if nbytes == 64 << 20 else 1)
    turn = functools.partial(workloads.private_tensor, nbytes=nbytes)
    return Row(f"{label}, private, sent and read", turn, 3 if nbytes > 64 << 20 else 7, targets, ALL, nbytes)


def loader_row(work: str, dataset: type, targets: dict[str, float]) -> Row:
    return Row(work, functools.partial(workloads.epoch, dataset_class=dataset), 5, targets, LOADERS)


def meta_row(count: int, targets: dict[str, float]) -> Row:
    turn = functools.partial(workloads.meta_state_dict, count=count)
    return Row(f"A meta state dict of {count:,} tensors", turn, 5, targets, (CHANNEL, INSTALL, TORCH_DEFAULT))


META_ROWS = [meta_row(1000, {}), meta_row(10_000, {CHANNEL: 3})]
ROWS = [
    Row("Round trip of a shared 4 KiB tensor", workloads.round_trip, 20, {CHANNEL: 2.5, INSTALL: 1.3}),
    Row("A dict of 1,000 private 4 KiB tensors", workloads.private_dict, 7, {CHANNEL: 10, INSTALL: 3}),
    *META_ROWS,
    loader_row("DataLoader from memory, a batch", workloads.InMemory, {INSTALL: 4}),
    loader_row("DataLoader that decodes JPEGs, a batch", workloads.Jpegs, {}),
    *(size_row(label, nbytes) for label, nbytes in SIZES.items()),
    Row(
        "64 MiB, private, sent and each page touched",
        functools.partial(workloads.private_tensor, nbytes=64 << 20, reply=transports.touch),
        7,
        {},
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="?", default="", help="run only the rows that have this text")
    parser.add_argument("--sizes", type=Path, help="write time against size here, for plot.py")
    arguments = parser.parse_args()

    contenders = ALL
    if not leave_the_network():
        print("Ray is left out, because this user cannot make a network namespace.\n")
        contenders = ALL[:-1]
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    # torch's default takes a descriptor for each tensor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    rows = [row for row in ROWS if arguments.work in row.work]
    with drivers_of(contenders) as drivers:
        medians = print_table(rows, drivers)
    metas = [times[CHANNEL] for row, times in zip(rows, medians, strict=True) if row in META_ROWS]
    if len(metas) == len(META_ROWS):
        steps = [larger / smaller for smaller, larger in itertools.pairwise(metas)]
        verdicts = (f"{step:.1f} times as long (≤ 12: {'met' if step <= 12 else 'MISSED'})" for step in steps)
        print(f"\nOn a channel, ten times the meta tensors take {', and then '.join(verdicts)}.")
    if arguments.sizes:
        by_size = {row.nbytes: times for row, times in zip(rows, medians, strict=True) if row.nbytes}
        arguments.sizes.write_text(json.dumps(by_size))


if __name__ == "__main__":
    main()
