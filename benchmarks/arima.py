"""The automatic ARIMA on M4 Hourly, scored on the official test parts.

    python -m benchmarks.arima --data DIR

runs `gatework forecast --models arima` on all 414 series, as a whole process.

    python -m venv PEER && PEER/bin/pip install statsforecast
    python -m benchmarks.arima --data DIR --peer PEER/bin/python [--sample N] [--model arima|ets|theta]

compares one model with statsforecast's on evenly spaced series. Each side runs in a process of its own on one
thread, is warmed up on a short series, and is timed by the CPU that choosing, fitting and forecasting take.
The peer takes one season, so Gatework runs with that one alone as well as with the two that it finds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.forecasting import find_file, load_competition_series, run_forecast_command

HOURS_PER_DAY, HORIZON = 24, 48
TIMER_PROGRAM = """
import json, sys, time
import numpy as np
{setup}
series, horizon = json.load(sys.stdin)
forecast(np.array(series[0][:100]))
results = []
for values in series:
    started = time.process_time()
    results.append((forecast(np.array(values)).tolist(), time.process_time() - started))
json.dump(results, sys.stdout)
"""
GATEWORK_SETUP = """
from gatework.classical import fit
forecast = lambda values: fit("{model}", values, {seasons}).predict(values, horizon)
"""
PEER_SETUP = """
from statsforecast import models
forecast = lambda values: models.{name}(season_length={season}).forecast(values, horizon)["mean"]
"""
PEER_MODELS = {"arima": "AutoARIMA", "ets": "AutoETS", "theta": "Theta"}


def compute_mase(series, forecasts):
    errors = [
        np.abs(test - predicted).mean() / np.abs(train[HOURS_PER_DAY:] - train[:-HOURS_PER_DAY]).mean()
        for (train, test), predicted in zip(series, forecasts, strict=True)
    ]
    return f"MASE {np.mean(errors):.3f}"


def benchmark_command(file, series):
    with tempfile.TemporaryDirectory() as work_directory:
        _, table, seconds = run_forecast_command(
            file, ["--horizon", str(HORIZON), "--models", "arima"], Path(work_directory)
        )
    forecasts = table.set_index("series").loc[list(series), "forecast"].to_numpy().reshape(-1, HORIZON)
    print(f"{len(series)} series: {compute_mase(series.values(), forecasts)}, {seconds:.0f} s")


def measure_fits(python, setup, sample):
    """Return the accuracy, and the mean CPU seconds for a series."""
    one_thread = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
    stdout = subprocess.check_output(
        [python, "-c", TIMER_PROGRAM.format(setup=setup)],
        input=json.dumps([[train.tolist() for train, _ in sample], HORIZON]).encode(),
        env=os.environ | one_thread,
    )
    forecasts, seconds = zip(*json.loads(stdout), strict=True)
    return compute_mase(sample, forecasts), np.mean(seconds)


def compare_with_peer(peer, model, series, count):
    sample = [series[index] for index in np.linspace(0, len(series) - 1, count).astype(int)]
    setup = PEER_SETUP.format(name=PEER_MODELS[model], season=HOURS_PER_DAY)
    accuracy, peer_seconds = measure_fits(peer, setup, sample)
    print(f"statsforecast, season {HOURS_PER_DAY}: {accuracy}, {peer_seconds:.3g} s a series", flush=True)
    for seasons in ([HOURS_PER_DAY], [HOURS_PER_DAY, 7 * HOURS_PER_DAY]):
        setup = GATEWORK_SETUP.format(model=model, seasons=seasons)
        accuracy, seconds = measure_fits(sys.executable, setup, sample)
        speed = f"{seconds:.3g} s a series, {peer_seconds / seconds:.0f}x"
        print(f"gatework, season {' and '.join(map(str, seasons))}: {accuracy}, {speed}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data", type=Path, required=True, help="searched for Hourly-train.csv and -test.csv"
    )
    parser.add_argument("--peer", help="a Python that has statsforecast")
    parser.add_argument("--sample", type=int, default=8, help="how many series the peer gets")
    parser.add_argument("--model", choices=PEER_MODELS, default="arima", help="compared with the peer")
    arguments = parser.parse_args()
    series = load_competition_series(arguments.data, "Hourly")
    if arguments.peer:
        compare_with_peer(arguments.peer, arguments.model, list(series.values()), arguments.sample)
    else:
        benchmark_command(find_file(arguments.data, "Hourly-train.csv*"), series)


if __name__ == "__main__":
    main()
