"""Start-up times."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.forecasting import (
    find_file,
)
from benchmarks.processes import run_gatework, run_process
from benchmarks.timing import Case

SAVED = Path(__file__).parents[1] / "tests" / "tasks"


def compare_start_up(arguments) -> Iterator[Case]:
    """Against each command's time limit, on the tests' saved runs."""

    def measure_median(launch, *command) -> float:
        return median(launch(*command).seconds for _ in range(5))

    yield Case("--help", measure_median(run_gatework, "--help"), 0.3)
    yield Case(
        "inspect",
        measure_median(run_gatework, "inspect", find_file(arguments.data, "airline-passengers.csv")),
        1.5,
    )
    time_limit = measure_median(run_process, sys.executable, "-c", "import torch") + 1.5
    with tempfile.TemporaryDirectory() as directory:
        text = Path(directory, "lines.txt")
        text.write_text("text\nred cats are always so very red\n")
        runs = {
            "forecast": (
                SAVED / "forecasting" / "saved_run",
                SAVED / "forecasting" / "saved_run" / "newer.csv",
            ),
            "classify": (SAVED / "saved_labellers" / "text", text),
            "tag": (SAVED / "saved_labellers" / "tagger", text),
            "lm": (SAVED / "language_modeling" / "saved_run", text),
            "seq2seq": (SAVED / "seq2seq" / "saved_run", text),
        }
        for task, paths in runs.items():
            yield Case(f"predict, {task}", measure_median(run_gatework, "predict", *paths), time_limit)
