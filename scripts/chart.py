"""Draw the README's chart from a benchmark's JSON: ``chart.py RESULTS.json CHART.svg``."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

OURS, OTHERS, TEXT = "#1f6feb", "#afb8c1", "#24292f"


def draw(report: dict, out: Path) -> None:
    results = [r for r in report["results"] if r["suite"] == "peers" and r["floor"]]
    batch = max(result["case"]["batch"] for result in results)
    results = [result for result in results if result["case"]["batch"] == batch]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "text.color": TEXT})
    figure, panels = plt.subplots(
        1, len(results), figsize=(9, 2.3), layout="constrained", squeeze=False
    )
    for panel, result in zip(panels[0], results, strict=True):
        rates = {name: row["rows/s"] / 1e3 for name, row in result["contenders"].items()}
        del rates[result["floor"]]
        rates["scipy"] = max([rates.pop(name) for name in result["baselines"]])
        names = sorted(rates, key=rates.get)
        colours = [OURS if name == "sparseloader" else OTHERS for name in names]
        bars = panel.barh(names, [rates[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(result["case"]["workload"], loc="left", fontweight="bold", fontsize=10)
        panel.set(xticks=[], xlim=(0, 1.3 * max(rates.values())))
        panel.tick_params(left=False)
        panel.spines[:].set_visible(False)
    hardware = report["hardware"]
    where = hardware["gpu"] or f"a CPU, {hardware['threads']} threads"
    title = f"Thousands of rows a second: shuffled dense batches of {batch:,}, on {where}"
    figure.suptitle(title, x=0.005, ha="left", fontsize=11)
    figure.savefig(out, metadata={"Date": None, "Creator": None} if out.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
