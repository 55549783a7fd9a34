"""The forecast's report.html."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gatework.classical.base import is_mostly_missing
from gatework.classical.decomposition import decompose
from gatework.report.blocks import Block, Bullets, Chart, Collapsible, Line, Page, Section, Table
from gatework.report.decomposition import build_component_charts
from gatework.report.html import BLUE, GREY, INK, format_value
from gatework.tasks.forecasting import report_summary
from gatework.tasks.forecasting.evaluation import ForecasterMetrics
from gatework.tasks.forecasting.models.registry import BASELINES, NAIVE
from gatework.tasks.forecasting.report_data import ReportData, SeriesView

_MAX_WINDOWS, _MAX_NOTES = 6, 30
_MIN_STL_STEPS = 500  # importing STL would take a large part of a shorter series' run
_SCORE_COLUMNS = {
    "WAPE": ("wape", ".1f"),
    "Bias": ("bias", "+.1f"),
    "Quantile loss": ("quantile_loss", ".1f"),
    "MAE": ("mae", ""),
    "RMSE": ("rmse", ""),
    "MASE": ("mase", ".3f"),
    "Skill": ("skill", "+.1%"),
    "In 80%": ("coverage80", ".0%"),
    "In 95%": ("coverage95", ".0%"),
    "Validation": ("validation", ".3f"),
    "Weight": ("weight", ".0%"),
    "Seconds": ("seconds", ".1f"),
}


def build_forecast_page(metrics: ForecasterMetrics, report: ReportData, show_arima: bool) -> Page:
    first, components = report.views[0], []
    # The decomposition of a mostly missing series would show only interpolation.
    if not is_mostly_missing(first.values):
        decomposition = decompose(
            first.values, metrics["seasons"], use_stl=len(first.values) >= _MIN_STL_STEPS
        )
        components = build_component_charts(first.name, first.times, decomposition)
    facts = report_summary.list_facts(metrics, report)
    arima = [block for item in metrics["arima"].items() for block in _build_arima_blocks(*item)]
    details = {
        "Error by horizon": _build_error_charts(metrics),
        "Networks": _build_network_charts(metrics),
        "ARIMA": [] if show_arima else arima,
        "Decomposition": components,
    }
    backtest, is_panel = _build_backtest_blocks(metrics, report.views), metrics["series"] > 1
    worst = [*report_summary.build_worst_series_blocks(report), *backtest]
    sections = [
        Section("Total" if report.total else "Forecast", report_summary.build_total_blocks(metrics, report)),
        Section("Worst series", worst) if is_panel else Section("Backtest", backtest),
        Section("Bias", report_summary.build_bias_blocks(metrics, report)),
        Section("Covariate effects", report_summary.build_effect_blocks(metrics)),
        Section("Series", [report_summary.build_series_browser(report)] if is_panel else []),
        Section("Comparison", _build_score_blocks(metrics)),
        Section("ARIMA", arima if show_arima else []),
        Section("Diagnostics", [Collapsible(title, blocks) for title, blocks in details.items() if blocks]),
        Section("How the file was read", _build_note_blocks(report.read_notes)),
    ]
    return Page(f"Forecast of {report.target}", sections, metrics["verdict"], facts)


def _build_score_blocks(metrics: ForecasterMetrics) -> list[Block]:
    scores = [score | {"weight": score["weight"] or None} for score in metrics["scores"]]
    keys = [key for key, _ in _SCORE_COLUMNS.values()]
    table = Table(
        ["Model", *_SCORE_COLUMNS],
        [[score["model"].replace("-", "\N{NON-BREAKING HYPHEN}"), *map(score.get, keys)] for score in scores],
        formats={heading: spec for heading, (_, spec) in _SCORE_COLUMNS.items()},
        highlight=[index for index, score in enumerate(scores) if score["model"] == metrics["chosen"]],
        caption="The marked row is the delivered forecast. WAPE, bias and quantile loss are in percent of "
        "the actual values. Skill is the fraction of naive's error that a model removes. In 80% and In 95% "
        "are interval coverages. Validation is the loss used for selection; the other errors come from "
        "later windows.",
    )
    notes = [f"{score['model']}: {score['note']}" for score in scores if score["note"]]
    return [metrics["protocol"], table, *_build_note_blocks([*notes, *metrics["notes"]])]


def _build_backtest_blocks(metrics: ForecasterMetrics, views: list[SeriesView]) -> list[Block]:
    views = [view for view in views if len(view.origins) and view.backtest]
    charts = [
        report_summary.build_series_chart(view, _build_window_lines(metrics, view), len(views) > 1)
        for view in views
    ]
    return ["The latest test windows, each forecast from the history before it.", *charts] if charts else []


def _build_window_lines(metrics: ForecasterMetrics, view: SeriesView) -> list[Line]:
    """Plot the actual values, and each model's forecasts in the last non-overlapping windows."""
    horizon, origins = metrics["horizon"], view.origins
    max_count = max(_MAX_WINDOWS, 60 // horizon) if metrics["series"] == 1 else max(2, 24 // horizon)
    rows: list[int] = []
    for row in np.argsort(origins)[::-1]:
        if len(rows) < max_count and (not rows or origins[row] + horizon <= origins[rows[0]]):
            rows.insert(0, row)
    span = slice(max(origins[rows[0]] - horizon, 0), origins[rows[-1]] + horizon)
    # A NaN after each window separates the windows' lines.
    steps = np.minimum(
        origins[rows, None] + np.minimum(np.arange(horizon + 1), horizon - 1), len(view.times) - 1
    )
    lines = [Line("Actual", view.times[span], view.values[span], color=INK)]
    for name in sorted(view.backtest, key=lambda name: name == metrics["chosen"]):
        forecasts = np.pad(view.backtest[name][rows], ((0, 0), (0, 1)), constant_values=np.nan)
        lines.append(_build_model_line(metrics, name, view.times[steps.ravel()], forecasts.ravel()))
    return lines


def _build_model_line(metrics: ForecasterMetrics, name: str, x: Any, y: Any) -> Line:
    color = {NAIVE: GREY, metrics["chosen"]: BLUE}.get(name)
    return Line(name, x, y, dashed=name in BASELINES and name != metrics["chosen"], color=color)


def _build_error_charts(metrics: ForecasterMetrics) -> list[Block]:
    errors = {name: error for name, error in metrics["error_by_horizon"].items() if np.isfinite(error).any()}
    if not errors:
        return []
    lines = [_build_model_line(metrics, name, np.arange(len(y)) + 1, y) for name, y in errors.items()]
    # On a linear axis, one poor model would compress all the others.
    means = [np.nanmean(error) for error in errors.values()]
    return [
        Chart("Scaled absolute error", lines, "Steps ahead", log_y=max(means) > 4 * min(means), height=320)
    ]


def _build_network_charts(metrics: ForecasterMetrics) -> list[Block]:
    def build_lines(curves: Mapping[str, Any], x_key: str, y_key: str) -> list[Line]:
        return [
            _build_model_line(metrics, name, curve[x_key], curve[y_key]) for name, curve in curves.items()
        ]

    training, validation = (
        build_lines(metrics["learning"], "steps", key) for key in ("training", "validation")
    )
    charts = [
        Chart("Training loss", training, "Training steps", half_width=True, height=240),
        Chart("Validation loss", validation, "Training steps", half_width=True, height=240),
        Chart(
            "How far back the gradient reaches",
            build_lines(metrics["reach"], "steps_back", "gradient"),
            "Steps before the forecast",
            caption="The gradient norm of the forecast at each part of the window, relative to the largest. "
            "Where a line falls, that network has stopped using the past.",
            log_y=True,
        ),
    ]
    return [chart for chart in charts if chart.layers]


def _build_arima_blocks(name: str, summary: dict[str, Any]) -> list[Block]:
    text = f"{name}: {summary['label']}. AICc {format_value(summary['aicc'], ',.1f')}."
    if (p_value := summary["ljung_box_p"]) is not None:
        result = "are still correlated" if p_value < 0.05 else "look like noise"
        text += (
            f" The residuals {result} (Ljung-Box p = {p_value:.3f} over {summary['ljung_box_lags']} lags)."
        )
    if not summary["coefficients"]:
        return [text]
    terms, values, errors = zip(*summary["coefficients"], strict=True)
    return [text, Table(["", *terms], [["Coefficient", *values], ["Standard error", *errors]])]


def _build_note_blocks(notes: list[str]) -> list[Block]:
    if len(notes) > _MAX_NOTES:
        notes = [*notes[:_MAX_NOTES], f"And {len(notes) - _MAX_NOTES:,} more."]
    return [Bullets(notes)] if notes else []
