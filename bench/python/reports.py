"""What every benchmark needs: a broker of its own, turns, and the parts of a Markdown table."""

import contextlib
import os
import random
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def own_broker() -> Iterator[int]:
    """Gives its pid."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TENSORBUS_SOCKET": f"{folder}/bus.sock", "TENSORBUS_KEY_FILE": f"{folder}/key"}
        with subprocess.Popen(["tensorbusd", "--quota", "8GiB"], stderr=subprocess.PIPE) as broker:
            try:
                yield int(re.search(rb" as pid (\d+)", broker.stderr.readline())[1])
            finally:
                broker.terminate()


def medians_of(turns: dict[str, Callable[[], list[float]]], rounds: int) -> dict[str, float]:
    """Median seconds. Contenders take turns in a shuffled order."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(samples), len(samples)):
            samples[name] += turns[name]()
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def at_least(ratio: float, target: float) -> str:
    return f"**{ratio:.2f}** (≥ {target}: {'met' if ratio >= target else 'MISSED'})"


def at_most(ratio: float, target: float) -> str:
    return f"**{ratio:.2f}** (≤ {target}: {'met' if ratio <= target else 'MISSED'})"


def print_head(first: str, *others: str) -> None:
    print(f"\n| {first} | {' | '.join(others)} |\n|---|{'---:|' * len(others)}")
