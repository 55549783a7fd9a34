"""Time and peak memory of the whole `forecast` command on generated data, with default settings.

    python -m benchmarks.forecast_scale short|retail [--series N] [--steps N] [--max-time SECONDS]
    python -m benchmarks.forecast_scale single

`single` forecasts one series of 100 points twice, first with empty kernel caches, beside PyTorch's import.
"""

import argparse
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.processes import run_process

SERIES_PER_CHUNK = 500


def make_frame(times, **columns):
    series_count = len(columns["sales"])
    keys = {"series": np.repeat(np.arange(series_count), len(times)), "date": np.tile(times, series_count)}
    return pd.DataFrame(keys | {name: values.ravel() for name, values in columns.items()})


def make_short_panel(rng, series_count, step_count, horizon):
    walk, noise = 0.1 * rng.normal(size=(2, series_count, step_count))
    sales = rng.lognormal(3, 1, (series_count, 1)) * np.exp(walk.cumsum(1) + noise)
    return make_frame(pd.date_range("2020-01-01", periods=step_count, freq="MS"), sales=sales.round(2))


def make_retail_panel(rng, series_count, step_count, horizon):
    """Poisson sales with a weekly season, a price elasticity of -2, and a promotion lift of 50%."""
    length = step_count + horizon
    promo = rng.random((series_count, length)) < 0.1
    price_ratio = 1 - 0.2 * (rng.random((series_count, length // 7 + 1)) < 0.15).repeat(7, 1)[:, :length]
    rate = rng.lognormal(-0.5, 1.3, (series_count, 1)) * (1 + 0.3 * np.sin(2 * np.pi * np.arange(length) / 7))
    sales = rng.poisson(rate * 1.5**promo / price_ratio**2).astype(float)
    sales[:, step_count:] = np.nan
    price = (rng.lognormal(1, 0.7, (series_count, 1)) * price_ratio).round(2)
    return make_frame(pd.date_range("2015-01-01", periods=length), sales=sales, price=price, promo=1 * promo)


def make_seasonal_series(rng, series_count, step_count, horizon):
    steps = np.arange(step_count)
    sales = 100 + steps + 15 * np.sin(2 * np.pi * steps / 12) + rng.normal(0, 4, (series_count, step_count))
    return make_frame(pd.date_range("2015-01-01", periods=step_count, freq="MS"), sales=sales.round(1))


# The generator, and the series count, step count and horizon. The retail panel has the size of M5.
CASES = {
    "short": (make_short_panel, 50_000, 10, 3),
    "retail": (make_retail_panel, 30_490, 1941, 28),
    "single": (make_seasonal_series, 1, 100, 12),
}


def write_panel(path, make_panel, series_count, step_count, horizon):
    """Write a Parquet file in chunks, and return the names of its covariates."""
    rng, writer = np.random.default_rng(0), None
    for start in range(0, series_count, SERIES_PER_CHUNK):
        count = min(SERIES_PER_CHUNK, series_count - start)
        frame = make_panel(rng, count, step_count, horizon)
        ids = pd.Index([f"s{start + index:05}" for index in range(count)])
        table = pa.Table.from_pandas(frame.assign(series=ids[frame["series"]]), preserve_index=False)
        writer = writer or pq.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()
    return list(frame.columns[3:])


def measure_command(label, *arguments):
    start_seconds = sum(os.times()[2:4])
    seconds = run_process(sys.executable, *arguments).seconds
    cpu_seconds = sum(os.times()[2:4]) - start_seconds
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} CPU s, peak memory {gigabytes:.1f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--series", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--max-time", metavar="SECONDS")
    arguments = parser.parse_args()
    make_panel, series_count, step_count, horizon = CASES[arguments.case]
    sizes = arguments.series or series_count, arguments.steps or step_count
    with tempfile.TemporaryDirectory() as directory:
        future = write_panel(path := Path(directory, "panel.parquet"), make_panel, *sizes, horizon)
        command = ["-m", "gatework", "forecast", path, "--horizon", horizon, "--id", "series"]
        command += ["--target", "sales", *["--future", ",".join(future)] * bool(future)]
        command += ["--max-time", arguments.max_time] * bool(arguments.max_time)
        if arguments.case == "single":
            measure_command("import torch", "-c", "import torch")
            os.environ |= dict.fromkeys(("NUMBA_CACHE_DIR", "GATEWORK_CACHE_DIR", "MPLCONFIGDIR"), directory)
            measure_command("first run", *command, "--out", Path(directory, "first"))
        measure_command(arguments.case, *command, "--out", Path(directory, "run"))


if __name__ == "__main__":
    main()
