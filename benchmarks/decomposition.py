"""The whole `decompose` command, beside a script that writes the same tables with statsmodels' MSTL.

    python -m benchmarks.decomposition --data DIR

Both are told the seasons. The script draws no report.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.forecasting import find_file, load_competition_series, write_series
from benchmarks.processes import PEERS, run_gatework, run_process

SEASONS = "24,168"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="searched, subdirectories included")
    parser.add_argument("--stride", type=int, default=4, help="every n-th series of M4 Hourly is used")
    arguments = parser.parse_args()
    panel = dict(list(load_competition_series(arguments.data, "Hourly").items())[:: arguments.stride])
    temperatures = pd.read_csv(find_file(arguments.data, "ETTh1.csv"))["OT"].to_numpy()
    for name, series in {"M4 Hourly": panel, "ETTh1": {"OT": (temperatures, None)}}.items():
        with tempfile.TemporaryDirectory() as directory:
            path, output = write_series(series, Path(directory)), Path(directory, "run")
            ours = run_gatework("decompose", path, "--id", "series", "--season", SEASONS, "--out", output)
            theirs = run_process(sys.executable, PEERS / "mstl.py", path, SEASONS, directory)
        print(f"{name}, {len(series)} series: Gatework {ours.seconds:.1f} s, MSTL {theirs.seconds:.1f} s")


if __name__ == "__main__":
    main()
