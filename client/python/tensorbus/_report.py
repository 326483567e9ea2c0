"""Counts what multiprocessing has put on the bus, and what it has not."""

import collections
import dataclasses
import os

# These two count "all", and the "arrays" among them.
sent: collections.Counter[str] = collections.Counter()
received: collections.Counter[str] = collections.Counter()
fell_back: collections.Counter[str] = collections.Counter()

for _counts in sent, received, fell_back:
    os.register_at_fork(after_in_child=_counts.clear)


@dataclasses.dataclass(frozen=True)
class Report:
    """What has passed through this process's pickles. Get one from `report`, and print it."""

    sent: dict[str, int]
    """How many "tensors" and "arrays" have gone by the bus."""
    received: dict[str, int]
    """The same, for those that have come."""
    fell_back: dict[str, int]
    """For each reason, how many have gone as they would without tensorbus."""

    def __str__(self) -> str:
        lines = [
            f"{verb} on the bus: {counts['tensors']} tensors, {counts['arrays']} arrays"
            for verb, counts in (("sent", self.sent), ("received", self.received))
        ]
        lines += [f"fell back, {count} in all: {reason}" for reason, count in self.fell_back.items()]
        return "\n".join(lines if self.fell_back else [*lines, "nothing fell back"])


def _by_kind(counts: collections.Counter[str]) -> dict[str, int]:
    return {"tensors": counts["all"] - counts["arrays"], "arrays": counts["arrays"]}


def report() -> Report:
    """What this process has sent and received through multiprocessing by the bus, and what fell back.

    An array that is too small for the bus is not counted.
    """
    return Report(_by_kind(sent), _by_kind(received), dict(fell_back))
