"""Draws the README's chart from the tables in docs/performance.md: python benchmarks/chart.py

It needs matplotlib.
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
_ROW = re.compile(r"(?m)^\| ([^|]+) \| (prefill|decode) \|.* (\S+) \((\S+)-(\S+)\) \|$")


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    rows = _ROW.findall(page.partition("### At a depth")[0])
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(8, 2.9), layout="constrained")
    for panel, phase in zip(panels, ("prefill", "decode"), strict=True):
        for model, _, *figures in (row for row in rows if row[1] == phase):
            middle, low, high = map(float, figures)
            bar = panel.barh(model, middle, xerr=[[middle - low], [high - middle]], color="#2f6f9f")
            panel.text(0.04, bar[0].get_center()[1], f"{middle:.2f}x", color="white", va="center")
        panel.axvline(1, color="#c2410c")
        panel.set_title(f"{phase.capitalize()}, over the faster peer's speed")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
