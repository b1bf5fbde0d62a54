"""Draws docs/images/benchmarks.svg from the tables in docs/benchmarks.md.

uv run --no-project --with matplotlib tests/benchmarks/chart.py
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
PANELS = {
    "Scenario": "Mean time to first token ÷ the best peer's",
    "Case": "CPU per request ÷ the cheapest peer's",
}


def ratios(text, heading):
    """Each row's name and its bold figure, in the first table whose first column has this heading."""
    table = re.search(rf"^\| {heading} \|.*?\n\n", text, re.MULTILINE | re.DOTALL)[0]
    return {name: float(ratio) for name, ratio in re.findall(r"^\| `(\w+)`.*\*\*([\d.]+)\*\*", table, re.M)}


def main():
    text = (DOCS / "benchmarks.md").read_text()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "warmgate", "font.family": "sans-serif"})
    figure, panels = plt.subplots(1, 2, figsize=(9, 2.8), layout="constrained")
    for panel, (heading, title) in zip(panels, PANELS.items(), strict=True):
        rows = ratios(text, heading)
        bars = panel.barh(list(rows), list(rows.values()), color="#e8590c", height=0.6)
        panel.bar_label(bars, fmt="%.2f×", label_type="center", color="white", weight="bold")
        panel.axvline(1, color="#555", linestyle="--", linewidth=1)
        panel.set(xlim=(0, 1.05 * max(rows.values())), xticks=[0, 0.5, 1], xticklabels=["0", "half", "peer"])
        panel.set_title(title, loc="left", fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
        panel.invert_yaxis()
    figure.savefig(
        DOCS / "images/benchmarks.svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )


if __name__ == "__main__":
    main()
