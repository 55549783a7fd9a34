"""A strip plot of every measured case, slowdowns included."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure


def draw_chart(ratios_by_suite: Mapping[str, Sequence[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 1 + 0.3 * len(ratios_by_suite)), dpi=110, layout="constrained")
    axes, rng = figure.subplots(), np.random.default_rng(0)
    for row, ratios in enumerate(ratios_by_suite.values()):
        colors = ["#2166ac" if ratio >= 1 else "#d6604d" for ratio in ratios]
        axes.scatter(ratios, row + rng.uniform(-0.2, 0.2, len(ratios)), 14, colors, alpha=0.6, linewidths=0)
        mean = geometric_mean(ratios)
        axes.vlines(mean, row - 0.35, row + 0.35, "black")
        axes.text(1.01, row, f"{mean:.1f}x", transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Gain in each case, over torch.nn unless stated; bar: geometric mean")
    axes.set_yticks(range(len(ratios_by_suite)), ratios_by_suite)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
