"""Accuracy and time of the whole `forecast` command, beside mlforecast and neuralforecast.

    python -m benchmarks.forecast_peers --data DIR --peers PYTHON [CASE ...] [--tools gatework,NHITS]

PYTHON has the packages of benchmarks/peers/requirements.txt. Every tool reads the same CSV files, with the
same future covariates. The peers are told the season. The planning data is scored by WAPE on its published
holdouts, and M4 Hourly by MASE on its official test part.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.forecasting import load_competition_series
from benchmarks.planning import Holdout, load_planning_holdout
from benchmarks.processes import PEERS, run_process

SEASONS = {"rossmann60": 7, "walmart": 52, "stallion": 12, "m5": 7, "m4-hourly": 24}


def load_hourly_holdout(data_directory):
    series = dict(sorted(load_competition_series(data_directory, "Hourly").items()))
    parts = ([], [])
    for key, (train, test) in series.items():
        values = np.r_[train, test]
        rows = pd.DataFrame({"series": key, "time": np.arange(len(values)), "value": values})
        parts[0].append(rows[: len(train)])
        parts[1].append(rows[len(train) :])
    scale = np.array([[np.abs(train[24:] - train[:-24]).mean()] for train, _ in series.values()])
    return Holdout("m4-hourly", *map(pd.concat, parts), scale)


def run_tool(tool, holdout, season, peer_python, directory):
    """Return the (series, horizon) point forecast, and the wall and CPU seconds of the process."""
    history, future, output = (directory / name for name in ("history.csv", "future.csv", "forecast.csv"))
    holdout.history.to_csv(history, index=False)
    holdout.truth.drop(columns="value").to_csv(future, index=False)
    command = [peer_python, PEERS / "nixtla.py", tool, history, future, season, output]
    if tool == "gatework":
        output = directory / "run" / "forecast.csv"
        command = [sys.executable, "-m", "gatework", "forecast", history, "--out", output.parent]
        command += ["--horizon", holdout.actual.shape[1], "--id", "series", "--target", "value"]
        command += ["--point", "median"]
        if holdout.future is not None:
            command += ["--future", ",".join(holdout.truth.columns[3:]), "--future-file", future]
    start_seconds = sum(os.times()[2:4])
    seconds = run_process(*command).seconds
    cpu_seconds = sum(os.times()[2:4]) - start_seconds
    table = pd.read_csv(output, dtype={"series": str}).sort_values(["series", "time"])
    return table["forecast"].to_numpy().reshape(holdout.actual.shape), seconds, cpu_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(SEASONS))
    parser.add_argument("--data", type=Path, required=True, help="searched, subdirectories included")
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--tools", default="gatework,AutoLightGBM,NHITS", help="LSTM is available too")
    arguments = parser.parse_args()
    for case in arguments.cases or SEASONS:
        is_hourly = case == "m4-hourly"
        data = arguments.data
        holdout = load_hourly_holdout(data) if is_hourly else load_planning_holdout(data, case, 0)
        scale = holdout.scale if is_hourly else np.abs(holdout.actual).mean() / 100
        for tool in arguments.tools.split(","):
            with tempfile.TemporaryDirectory() as directory:
                forecast, *times = run_tool(tool, holdout, SEASONS[case], arguments.peers, Path(directory))
            score = np.mean(np.abs(forecast - holdout.actual) / scale)
            metric = "MASE" if is_hourly else "WAPE"
            duration = "{:7.1f} s{:7.1f} CPU s".format(*times)
            print(f"{case:12}{tool:14}{metric} {score:7.3f}{duration}", flush=True)


if __name__ == "__main__":
    main()
