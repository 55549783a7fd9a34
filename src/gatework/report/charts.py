"""Draws a chart's axes as inline SVG.

Titles, legends and axis labels are left to the page, where the browser has a font for every script.
"""

import io
import re
import threading
from collections.abc import Sequence

import matplotlib.style
import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gatework.report.blocks import Band, Bars, Chart, Line

_FULL_WIDTH, _HALF_WIDTH = 960, 464
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 20, 16, 36
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 12,
    "font.family": "DejaVu Sans",  # Bundled with Matplotlib, for layout only. The page overrides it.
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.edgecolor": "#c4cad3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.formatter.limits": (-4, 7),
    "axes.xmargin": 0.01,
    "grid.color": "#e9ecf1",
    "xtick.color": "#c4cad3",
    "xtick.labelcolor": "#5b6574",
    "ytick.labelcolor": "#5b6574",
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
}
# rcParams are process-global, so they are set for one chart at a time and then restored.
_rc_params_lock = threading.Lock()


def draw_chart(chart: Chart, colors: Sequence[str], id_salt: str) -> str:
    """Return an <svg> element. `colors` has one for each layer, and `id_salt` makes its ids unique."""
    width, height = _HALF_WIDTH if chart.half_width else _FULL_WIDTH, chart.height
    with _rc_params_lock, matplotlib.style.context(["default", {**_STYLE, "svg.hashsalt": id_salt}]):
        figure = Figure((width / 72, height / 72))
        axes_size = (width - _LEFT - _RIGHT) / width, (height - _TOP - _BOTTOM) / height
        axes = figure.add_axes((_LEFT / width, _BOTTOM / height, *axes_size))
        for layer, color in zip(chart.layers, colors, strict=True):
            _draw_layer(axes, layer, color, width // 2)
        _configure_ticks(axes, chart)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    body = svg.getvalue().partition("<svg")[2].partition(">")[2]
    body = re.sub(r"(?<=\d\.\d)\d+(?=[^<>]*>)", "", re.sub(r' id="[a-z][\w.]*_\d+"|\n *', "", body))
    return f'<svg viewBox="0 0 {width} {height}" aria-hidden="true">{body}'


def _draw_layer(axes: Axes, layer: Line | Band | Bars, color: str, bucket_count: int) -> None:
    x = np.asarray(layer.x)
    if isinstance(layer, Band):
        low, high = np.asarray(layer.low, dtype=float), np.asarray(layer.high, dtype=float)
        indices = np.union1d(*(_downsample_min_max(bound, bucket_count // 2) for bound in (low, high)))
        if len(x) == 1:
            axes.vlines(x, low, high, color, linewidth=12, alpha=0.2)
        axes.fill_between(x[indices], low[indices], high[indices], color=color, alpha=0.2, linewidth=0)
        return
    y = np.asarray(layer.y, dtype=float)
    indices = _downsample_min_max(y, bucket_count)
    x, y = x[indices], y[indices]
    if isinstance(layer, Bars):
        axes.vlines(x, 0, y, color, linewidth=np.clip(bucket_count / max(len(x), 1), 1, 30))
        axes.set_xmargin(min(0.5 / max(len(x) - 1, 1), 0.03) + 0.01)  # room for the outer bars
        return
    line_width = 1.8 if len(x) < bucket_count / 2 else 1.1
    axes.plot(x, y, "--" if layer.dashed else "-", color=color, linewidth=line_width)
    is_gap = np.pad(np.isnan(y), 1, constant_values=True)
    is_isolated = ~is_gap[1:-1] & is_gap[:-2] & is_gap[2:]  # These need markers.
    if is_isolated.any():
        axes.plot(x[is_isolated], y[is_isolated], "o", color=color, markersize=3 * line_width)


def _downsample_min_max(y: np.ndarray, bucket_count: int) -> np.ndarray:
    """Return the indices of the minimum and maximum in each of `bucket_count` buckets, and of both ends."""
    if len(y) <= 2 * bucket_count:
        return np.arange(len(y))
    bucket_size = -(-len(y) // bucket_count)
    buckets = np.pad(y, (0, -len(y) % bucket_size), constant_values=np.nan).reshape(-1, bucket_size)
    starts = np.arange(0, len(y), bucket_size)
    minima = np.nan_to_num(buckets, nan=np.inf).argmin(axis=1)
    maxima = np.nan_to_num(buckets, nan=-np.inf).argmax(axis=1)
    return np.unique(np.concatenate((starts + minima, starts + maxima, [0, len(y) - 1])))


def _configure_ticks(axes: Axes, chart: Chart) -> None:
    dtype_kinds = {np.asarray(layer.x).dtype.kind for layer in chart.layers}
    if "M" in dtype_kinds:
        locator = dates.AutoDateLocator(minticks=3, maxticks=7 if chart.half_width else 12)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    else:
        is_integer = dtype_kinds <= {"i", "u"}
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator(6 if chart.half_width else 10, steps=[1, 2, 5, 10], integer=is_integer)
        )
    # Values that are close together, or not positive, would leave a logarithmic axis without ticks.
    if chart.log_y and 4 * axes.dataLim.minposy < axes.dataLim.ymax:
        axes.set_yscale("log", nonpositive="mask")
        low, high = axes.get_ylim()
        axes.yaxis.set(
            major_locator=ticker.LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5), numticks=9),
            minor_locator=ticker.NullLocator(),
            major_formatter=ticker.StrMethodFormatter("{x:g}"),
        )
    else:
        axes.locator_params("y", nbins=max(chart.height // 50, 3))
