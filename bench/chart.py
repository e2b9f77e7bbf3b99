"""Draws the step times that `run.py --json` wrote.

python bench/chart.py docs/performance.svg one.json two.json
"""

import argparse
import json
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure
from run import STEP, Table
from sides import LLM_C, OURS


def label_of(side: str) -> str:
    if side in (OURS, LLM_C):
        return side
    return "PyTorch eager" if side == "eager" else f"torch.compile, {side}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    options = parser.parse_args()
    tables: dict[str, Table] = {}
    for path in options.results:
        tables |= json.loads(path.read_text())

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwright"})
    figure = Figure(figsize=(7, 1.3 * len(tables)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, sharex=True)[:, 0]
    for panel, (title, table) in zip(panels, tables.items(), strict=True):
        speeds = {side: 1 / figures[STEP] for side, figures in table.items()}
        best = max(speed for side, speed in speeds.items() if side != OURS)
        bars = panel.barh(
            list(map(label_of, speeds)),
            [speed / best for speed in speeds.values()],
            color=["#1f6feb" if side == OURS else "#afb8c1" for side in speeds],
        )
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.invert_yaxis()
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Steps a second, over those of the fastest peer")
    figure.savefig(options.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
