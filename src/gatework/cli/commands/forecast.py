"""`gatework forecast` and `gatework demo`."""

import sys
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from gatework.cli.options import (
    Bidirectional,
    Device,
    Dropout,
    Hidden,
    Json,
    Layers,
    MaxTime,
    Out,
    Overwrite,
    Resume,
    Seed,
)
from gatework.cli.output import format_score_table, print_scores
from gatework.cli.read_options import File, add_series_options
from gatework.cli.request import Request
from gatework.cli.run_directory import open_run
from gatework.data.options import ReadOptions


def _make_option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text, show_default=False)


FutureFile = Annotated[str | None, _make_option("FILE", "The future covariates' values over the horizon.")]


@add_series_options
def forecast(
    file: File,
    read_options: ReadOptions,
    horizon: Annotated[int, typer.Option(metavar="N", help="Steps to forecast.")],
    models: Annotated[
        str,
        _make_option(
            "A,B",
            "From rnn, lstm, gru, mlp, boosting, naive, seasonal-naive, theta, ets, arima, croston, tsb, "
            "peer-profile, and others in the manual.",
        ),
    ] = "",
    window: Annotated[int | None, _make_option("N", "The networks' input length in steps.")] = None,
    season: Annotated[str, _make_option("N[,N]", "Season lengths in steps; 1 for none.")] = "",
    order: Annotated[str, _make_option("p,d,q[,P,D,Q]", "ARIMA's order.")] = "",
    past: Annotated[str, _make_option("C,...", "Covariates that are known up to the present.")] = "",
    future: Annotated[str, _make_option("C,...", "Covariates that are known over the horizon too.")] = "",
    future_file: FutureFile = None,
    categorical: Annotated[str, _make_option("C,...", "Covariates whose numbers are category codes.")] = "",
    static: Annotated[str, _make_option("C,...", "Attributes that are constant within a series.")] = "",
    holidays: Annotated[
        str | None, _make_option("COUNTRY[-SUBDIVISION]", "Public holidays, such as DE-BY.")
    ] = None,
    availability: Annotated[str | None, _make_option("C", "A column that is 0 during a stock-out.")] = None,
    hierarchy: Annotated[str, _make_option("C,...", "Groups, top level first, whose totals add up.")] = "",
    reconciliation: Annotated[str, typer.Option(metavar="mint|bottom-up", help="For --hierarchy.")] = "mint",
    quantiles: Annotated[str, _make_option("Q,...", "Quantiles to add, such as 0.1,0.9.")] = "",
    total_steps: Annotated[
        int | None, _make_option("N", "Write totals.csv: sums of the first N steps.")
    ] = None,
    point: Annotated[str | None, _make_option("median|mean", "What the forecast column holds.")] = None,
    metric: Annotated[str | None, _make_option("mase|wape|rmse|pinball", "The selection metric.")] = None,
    lower_bound: Annotated[float | None, _make_option("X", "The lowest possible value.")] = None,
    upper_bound: Annotated[float | None, _make_option("X", "The highest possible value.")] = None,
    backtest_windows: Annotated[int | None, _make_option("N", "Test windows per series.")] = None,
    hidden: Hidden = None,
    layers: Layers = 1,
    bidirectional: Bidirectional = False,
    dropout: Dropout = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = "auto",
    max_time: MaxTime = None,
    json: Json = False,
) -> None:
    """Compare networks with classical models on FILE, and forecast with the best."""
    start_time = perf_counter()
    with open_run("forecast", file, out, resume, overwrite) as run:
        from gatework.classical import start_arima_compilation

        if not models:  # `fit` does this too, but only after PyTorch's import
            start_arima_compilation()
        from gatework import Forecaster

        forecaster = Forecaster(
            horizon,
            models=models,
            season=season,
            order=order,
            seed=seed,
            device=device,
            max_time=max_time,
            window=window,
            hidden=hidden,
            layers=layers,
            bidirectional=bidirectional,
            dropout=dropout,
            quantiles=quantiles,
            total_steps=total_steps,
            point=point,
            metric=metric,
            lower_bound=lower_bound,
            upper_bound=upper_bound,
            backtest_windows=backtest_windows,
            holidays=holidays,
            reconciliation=reconciliation,
        )
        options: dict[str, Any] = {"past": past, "future": future, "categorical": categorical}
        options |= {"static": static, "availability": availability, "hierarchy": hierarchy}
        forecaster.fit(
            file, future_data=future_file, start_time=start_time, **options, **read_options.to_dict(), **run
        )
    _print_run(forecaster, run["out"], json)


def demo(
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = "auto",
    max_time: MaxTime = None,
    json: Json = False,
) -> None:
    """Forecast a year of weekly carbon dioxide at Mauna Loa. Needs no file and no network."""
    with open_run("demo", "-", out, resume, overwrite) as run:
        from statsmodels.datasets import co2

        from gatework import Forecaster

        forecaster = Forecaster(52, seed=seed, device=device, max_time=max_time)
        forecaster.fit(co2.load_pandas().data, **run)
    _print_run(forecaster, run["out"], json)


def _print_run(forecaster: Any, directory: Path, json: bool) -> None:
    metrics = forecaster.metrics
    if json:
        return print_scores({"run": str(directory)} | metrics, json)
    scores = [score | {"model": score["model"] + " *" * bool(score["weight"])} for score in metrics["scores"]]
    notes = [f"{score['model']}: {score['note']}" for score in metrics["scores"] if score["note"]]
    notes = [f"* is delivered. {metrics['protocol']}", *notes, *metrics["notes"]]
    notes += [_POINT_NOTES[metrics["point"]]] if "point" in metrics else []
    summaries = metrics["arima"] if forecaster.is_arima_relevant else {}
    details = [_format_arima_summary(name, summary) for name, summary in summaries.items()]
    print_scores(metrics | {"scores": scores, "notes": notes}, json, _COLUMNS, details)
    print(f"\nForecast: {directory / 'forecast.csv'}")
    if forecaster.config.total_steps:
        print(f"Totals:   {directory / 'totals.csv'}")
    print(f"Report:   {directory / 'report.html'}")


_POINT_NOTES = {
    "median": "Forecasts are medians. To add them up, use the mean column.",
    "mean": "Forecasts are means.",
    "mixed": "Forecasts are means for intermittent series, and medians for the others: see series.csv.",
}
_COLUMNS = {
    "model": "{model}",
    "WAPE": "{wape:.1f}%",
    "bias": "{bias:+.1f}%",
    "quantile loss": "{quantile_loss:.1f}%",
    "MAE": "{mae:.4g}",
    "RMSE": "{rmse:.4g}",
    "MASE": "{mase:.3f}",
    "skill": "{skill:+.1%}",
    "95% interval": "{skill_low:+.0%} to {skill_high:+.0%}",
    "in 80%": "{coverage80:.0%}",
    "seconds": "{seconds:.1f}",
}


def _format_arima_summary(name: str, summary: dict[str, Any]) -> str:
    aicc = "-" if summary["aicc"] is None else f"{summary['aicc']:.1f}"
    p_value = "-" if summary["ljung_box_p"] is None else f"{summary['ljung_box_p']:.2g}"
    heading = f"{summary['label']} for {name}: AICc {aicc}, "
    heading += f"Ljung-Box p {p_value} at {summary['ljung_box_lags']} lags"
    rows = [{"term": term, "value": value, "error": error} for term, value, error in summary["coefficients"]]
    columns = {"  term": "  {term}", "estimate": "{value:.4g}", "standard error": "{error:.2g}"}
    return f"{heading}\n{format_score_table(rows, columns)}" if rows else heading


def print_predictions(forecaster: Any, request: Request) -> None:
    future_file = request.get_task_options("future_file").get("future_file")
    prediction = forecaster.compute_prediction(request.file, future_file, request.read_options)
    prediction.write_csv(sys.stdout, forecaster.config.quantiles)


def print_evaluation(forecaster: Any, request: Request) -> None:
    scores = forecaster.evaluate(request.file, **request.get_task_options(), **request.read_options.to_dict())
    scores = scores.reset_index().to_dict("records")
    print_scores(scores[0] | {"scores": scores}, request.json, _COLUMNS)


COMMANDS = (demo, forecast)
