"""The report's leading sections: the total, the worst series, bias, covariate effects and the series."""

from typing import Any

import numpy as np
import pandas as pd

from gatework.report.blocks import Band, Bars, Block, Chart, Collapsible, Line, SeriesBrowser, Table
from gatework.report.html import BLUE, INK, format_value
from gatework.tasks.forecasting.evaluation import ForecasterMetrics
from gatework.tasks.forecasting.report_data import ReportData, SeriesView, get_context_length

_MAX_STEPS, _WORST_COUNT, _MAX_BROWSER_ROWS = 60, 5, 100_000
_BAND_HEADINGS = {
    "forecast": "Forecast",
    "lo80": "80% from",
    "hi80": "80% to",
    "lo95": "95% from",
    "hi95": "95% to",
}
_SERIES_FORMATS = {"Share of error": ".2%", "WAPE": ".1%", "Bias": "+.1%", "In 80%": ".0%"}


def list_facts(metrics: ForecasterMetrics, report: ReportData) -> dict[str, Any]:
    score, facts = _get_chosen_score(metrics), {}
    if view := report.total:
        facts["Total forecast"] = format_value(view.bands["forecast"].sum())
    if np.isfinite(score["wape"]):
        facts |= {"WAPE": f"{score['wape']:.1f}%", "Bias": format_value(score["bias"] / 100, "+.1%")}
    point = metrics.get("point", "median").replace("mixed", "median or mean")
    return facts | {
        "Forecast": f"{point}, by {metrics['chosen']}",
        "Horizon": metrics["horizon"],
        "Step": report.step,
        "Series": metrics["series"],
        "Seasons": ", ".join(map(str, metrics["seasons"])) or "none",
    }


def build_total_blocks(metrics: ForecasterMetrics, report: ReportData) -> list[Block]:
    """Plot the total, or the only series. Series that end at different times have no total."""
    if not (view := report.views[0] if metrics["series"] == 1 else report.total):
        return []
    times, bands, horizon = view.future_times, view.bands, metrics["horizon"]
    start = max(len(view.values) - 1 - get_context_length(horizon, metrics["seasons"]), 0)
    layers: list[Any] = [
        Line("History", view.times[start:], view.values[start:], color=INK),
        Line("Forecast", times, bands["forecast"], color=BLUE),
    ]
    if "lo80" in bands:
        layers += [Band(f"{n}%", times, bands[f"lo{n}"], bands[f"hi{n}"], color=BLUE) for n in (95, 80)]
    blocks: list[Block] = [
        build_series_chart(view, layers, False),
        Collapsible("The forecast in numbers", [_tabulate(view)]),
    ]
    if not report.total:
        return blocks
    total, previous = bands["forecast"].sum(), view.values[-horizon:].sum()
    text = f"The next {horizon:,} steps add up to {format_value(total)}"
    if len(view.values) >= horizon and previous > 0:
        change = format_value(total / previous - 1, "+.1%")
        text += f", against {format_value(previous)} in the last {horizon:,} ({change})"
    statuses = report.series["status"].value_counts().drop("ok", errors="ignore")
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    return [f"{text}." + f" Series to check: {counts}." * bool(counts), *blocks]


def build_series_chart(view: SeriesView, layers: list[Any], is_half_width: bool) -> Chart:
    return Chart(view.name, layers, half_width=is_half_width, height=230 if is_half_width else 320)


def build_worst_series_blocks(report: ReportData) -> list[Block]:
    if (worst := report.series.dropna(subset="error_share")[:_WORST_COUNT]).empty:
        return []
    return [
        _build_series_table(
            worst, report.group_names, "The series with the largest absolute errors in the backtest."
        )
    ]


def build_bias_blocks(metrics: ForecasterMetrics, report: ReportData) -> list[Block]:
    if not np.isfinite(bias := _get_chosen_score(metrics)["bias"]):
        return []
    direction = "above" if bias > 0 else "below"
    text = f"In the backtest, forecasts were {abs(bias):.1f}% {direction} the actual total."
    if metrics["series"] > 1:
        high_count, low_count = ((sign * report.series["bias"] > 10).sum() for sign in (1, -1))
        text += f" {high_count:,} series were over 10% too high, and {low_count:,} over 10% too low."
    bars = Bars("", np.arange(len(report.bias_by_step)) + 1, report.bias_by_step, color=BLUE)
    return [text, Chart("Forecast minus actual", [bars], "Steps ahead", "Percent of actual", height=200)]


def build_effect_blocks(metrics: ForecasterMetrics) -> list[Block]:
    rows = [
        [effect["covariate"], effect["reference"], effect["alternative"], effect["change"] / 100]
        for effect in metrics.get("covariate_effects", [])
    ]
    caption = (
        "The change in the forecast when one future covariate takes the To value at every step instead of "
        "the From value, on a sample of the series. It shows what the model learned, not a causal effect."
    )
    table = Table(["Covariate", "From", "To", "Change"], rows, {"Change": "+.1%"}, caption=caption)
    return [table] if rows else []


def build_series_browser(report: ReportData) -> SeriesBrowser:
    caption = "Select a row to plot it, or a heading to sort. series.csv has all series and more scores."
    table = _build_series_table(report.series[:_MAX_BROWSER_ROWS], report.group_names, caption)
    curves = report.curves
    return SeriesBrowser(table, curves.history, curves.bands, curves.time_labels, "80%")


def _get_chosen_score(metrics: ForecasterMetrics) -> Any:
    return next(score for score in metrics["scores"] if score["model"] == metrics["chosen"])


def _build_series_table(series: pd.DataFrame, group_names: list[str], caption: str) -> Table:
    groups = series[group_names].to_numpy().tolist()
    columns = {
        "Series": series["series"],
        **({"Group": pd.Series(list(map(" / ".join, groups)))} if group_names else {}),
        "Status": series["status"],
        "Total forecast": series["total"],
        "Share of error": series["error_share"] / 100,
        "WAPE": series["wape"] / 100,
        "Bias": series["bias"] / 100,
        "In 80%": series["coverage80"],
    }
    rows = list(zip(*(column.tolist() for column in columns.values()), strict=True))
    return Table(list(columns), rows, _SERIES_FORMATS, caption=caption)


def _tabulate(view: SeriesView) -> Table:
    times = view.future_times
    if times.dtype.kind == "M":
        unit = next((unit for unit in "Dms" if (times.astype(f"M8[{unit}]") == times).all()), "us")
        times = np.char.replace(times.astype(f"M8[{unit}]").astype(str), "T", " ")
    rows = list(zip(map(str, times), *view.bands.values(), strict=True))[:_MAX_STEPS]
    caption = f"The first {_MAX_STEPS} steps." * (len(times) > _MAX_STEPS)
    return Table(["Time", *(_BAND_HEADINGS[name] for name in view.bands)], rows, caption=caption)
