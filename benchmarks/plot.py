"""Draws docs/speed.svg from the output of `python -m benchmarks --json`. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt

from .race import OURS, fastest_sdpa

_WINS, _LOSES = "#2a7ab0", "#c8553d"


def _ratios(sections: list[dict[str, Any]]) -> dict[str, float]:
    """To the fastest SDPA, whatever the section's own peer, for the 16-bit rows that have one."""
    ratios = {}
    for section in sections:
        dtype = "bfloat16" if section["title"].startswith("Models") else "float16"
        rows = [row for row in section["rows"] if row["label"].startswith(dtype) and "SDPA" in row["microseconds"]]
        if rows:
            name = section["title"].partition(", against")[0] + ", as a mask" * rows[0]["label"].endswith("as a mask")
            ratios[name] = geometric_mean(fastest_sdpa(row["microseconds"]) / row["microseconds"][OURS] for row in rows)
    return dict(sorted(ratios.items(), key=lambda named: named[1]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_bytes())
    ratios = _ratios(results["sections"])
    if not ratios:
        parser.error(f"{options.results} has no float16 row that was timed beside SDPA, as a GPU's results do")

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    colours = [_WINS if ratio >= 1 else _LOSES for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.{2 if ratio < 5 else 1}f} x" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 50), xlabel="Our speed over that of stock SDPA's fastest back end")
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.set_title(f"{results['machine'].partition(',')[0]}, 16 bits", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
