"""Accuracy and whole-run time of `gatework forecast` with default settings.

    python -m benchmarks.forecasting --data DIR [CASE ...] [--validation] [--season N]

The competitions are scored on their official test parts, from the forecast.csv that the command writes.
With --validation the end of each training part replaces the test part: tune with that.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.processes import run_json_command

# The dataset, its MASE period, and Naive2's sMAPE and MASE as the organisers give them.
COMPETITIONS = {
    "m4-hourly": ("Hourly", 24, (18.383, 2.395)),
    "m4-weekly": ("Weekly", 1, (9.161, 2.777)),
    "m3-monthly": ("MONTHLY", 12, None),
}
SINGLE_SERIES = {
    "melbourne": ("daily-min-temperatures.csv", ["--horizon", "14"]),
    "airline": ("airline-passengers.csv", ["--horizon", "12"]),
    "etth1": ("ETTh1.csv", ["--horizon", "24", "--target", "OT"]),
    "pollution": ("pollution.csv", ["--horizon", "24", "--target", "pm2.5"]),
    "aapl": ("AAPL.csv", ["--horizon", "30", "--target", "Close"]),
}


def find_file(data_directory, pattern):
    return next(data_directory.rglob(pattern), None) or sys.exit(f"{data_directory} holds no {pattern}.")


def load_competition_series(data_directory, name):
    """Return each series' training part and test part, by id."""
    if name.isupper():
        records = json.loads(find_file(data_directory, "m3_data.json").read_text())
        return {
            key: (np.array(series["x"], float), np.array(series["xx"], float))
            for key, series in records.items()
            if series["period"] == [name]
        }
    train, test = (
        pd.read_csv(find_file(data_directory, f"{name}-{part}.csv*"), index_col=0)
        for part in ("train", "test")
    )
    return {key: (row.dropna().to_numpy(), test.loc[key].to_numpy()) for key, row in train.iterrows()}


def run_forecast_command(file, options, work_directory):
    """Run the command as a whole process. Returns its metrics, its forecast and the seconds taken."""
    metrics, seconds = run_json_command("forecast", file, "--out", work_directory / "run", *options)
    return metrics, pd.read_csv(work_directory / "run" / "forecast.csv"), seconds


def write_series(series, work_directory):
    rows = [(key, step, value) for key, (train, _) in series.items() for step, value in enumerate(train, 1)]
    pd.DataFrame(rows, columns=["series", "time", "value"]).to_csv(work_directory / "series.csv", index=False)
    return work_directory / "series.csv"


def compute_mase(series, table, period):
    forecasts = table.set_index("series")["forecast"]
    return np.mean(
        [
            np.abs(test - forecasts[key].to_numpy()).mean() / np.abs(train[period:] - train[:-period]).mean()
            for key, (train, test) in series.items()
        ]
    )


def run_competition(data_directory, case, validation, season, work_directory):
    name, period, naive2 = COMPETITIONS[case]
    series = load_competition_series(data_directory, name)
    if validation:
        series = {key: np.split(train, [-len(test)]) for key, (train, test) in series.items()}
    actual = np.array([test for _, test in series.values()])
    options = ["--horizon", str(actual.shape[1]), "--id", "series"] + ["--season", season] * bool(season)
    metrics, table, seconds = run_forecast_command(
        write_series(series, work_directory), options, work_directory
    )
    mase = compute_mase(series, table, period)
    table = table.set_index("series").loc[list(series)]
    bands = {band: table[band].to_numpy().reshape(actual.shape) for band in table.columns[1:]}
    error = np.abs(actual - bands["forecast"])
    smape = np.mean(200 * error / (np.abs(actual) + np.abs(bands["forecast"])))

    summary_parts = [f"sMAPE {smape:.3f}", f"MASE {mase:.3f}"]
    if naive2 and not validation:
        summary_parts.append(f"OWA {(smape / naive2[0] + mase / naive2[1]) / 2:.3f}")
    for level in (80, 95):
        is_covered = (bands[f"lo{level}"] <= actual) & (actual <= bands[f"hi{level}"])
        summary_parts.append(f"{level}% covers {is_covered.mean():.1%}")
    return summary_parts, metrics, seconds


def run_single_series(data_directory, case, work_directory):
    """Scored by the command's own test windows, which affect no selection."""
    name, options = SINGLE_SERIES[case]
    metrics, _, seconds = run_forecast_command(find_file(data_directory, name), options, work_directory)
    scores = {score["model"]: score for score in metrics["scores"]}
    network = min(("rnn", "lstm", "gru", "mlp"), key=lambda model: scores[model]["validation"])
    models = dict.fromkeys([metrics["chosen"], network, "naive", "seasonal-naive"])
    summary_parts = [f"{model} MAE {scores[model]['mae']:.4g}" for model in models]
    return [*summary_parts, f"80% covers {scores[metrics['chosen']]['coverage80']:.1%}"], metrics, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data", type=Path, required=True, help="searched for the data files, subdirectories included"
    )
    parser.add_argument("cases", nargs="*", help=", ".join([*SINGLE_SERIES, *COMPETITIONS]))
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--season", help="passed to the command for a competition")
    arguments = parser.parse_args()
    for case in arguments.cases or [*SINGLE_SERIES, *COMPETITIONS]:
        with tempfile.TemporaryDirectory() as work_directory:
            if case in COMPETITIONS:
                result = run_competition(
                    arguments.data, case, arguments.validation, arguments.season, Path(work_directory)
                )
            else:
                result = run_single_series(arguments.data, case, Path(work_directory))
        summary_parts, metrics, seconds = result
        print(f"{case}: {', '.join(summary_parts)}; {seconds:.0f} s\n  {metrics['verdict']}", flush=True)


if __name__ == "__main__":
    main()
