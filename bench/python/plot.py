"""Usage: plot.py SIZES.json PICTURE    Draws what `main.py --sizes` wrote."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TICKS = {
    4: "4 B",
    1 << 10: "1 KiB",
    32 << 10: "32 KiB",
    1 << 20: "1 MiB",
    32 << 20: "32 MiB",
    1 << 30: "1 GiB",
}


def main(source: str, picture: str) -> None:
    by_size = {int(nbytes): medians for nbytes, medians in json.loads(Path(source).read_text()).items()}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, marker in zip(next(iter(by_size.values())), "os^vx", strict=False):
        axes.loglog(
            list(by_size), [1e3 * medians[name] for medians in by_size.values()], marker=marker, label=name
        )
    axes.set_xticks(list(TICKS), list(TICKS.values()))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(title="A private tensor, sent and read", xlabel="Size", ylabel="Median time, ms")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
