"""Draws docs/speed.svg from the first table in docs/speed.md."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
SERIES = {"vs JAX": ("the faster of Flax and Equinox", "#1b6ca8", "o"), "vs PyTorch": ("PyTorch", "#d1701c", "x")}

lines = itertools.dropwhile(lambda line: not line.startswith("|"), (DOCS / "speed.md").read_text().splitlines())
table = itertools.takewhile(lambda line: line.startswith("|"), lines)
header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fnet", "font.size": 9})
figure, axes = plt.subplots(figsize=(7, 6.5), layout="constrained")
for column, (label, color, marker) in SERIES.items():
    ratios = [float(row[header.index(column)]) for row in rows]
    axes.scatter(ratios, [row[0] for row in rows], color=color, marker=marker, label=f"against {label}", zorder=2)
ticks = [0.5, 1, 2, 3, 5, 10]
axes.set(xscale="log", xlabel="fnet's speed-up in a training step; left of the line, it is slower")
axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
axes.minorticks_off()
axes.axvline(1, color="black", linewidth=1)
axes.grid(color="0.9")
axes.invert_yaxis()
figure.legend(loc="outside upper center", ncols=2, frameon=False)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
