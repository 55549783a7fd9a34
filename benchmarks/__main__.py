"""Times everything that a user waits for, beside the fastest peer in the same run.

    python -m venv PEERS && PEERS/bin/pip install -r benchmarks/peers/requirements.txt
    python -m benchmarks --data DIR --peers PEERS/bin/python [SUITE ...] [--results FILE] [--chart FILE]

Run it from the repository's root, with nothing else running. All of it takes over two hours on two cores.
To compare AVX2 code on a host with AVX-512, set NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma
ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import starmap
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

from benchmarks import commands, experiments, layers, models, resources, streaming
from benchmarks.chart import draw_chart
from benchmarks.timing import Case, measure_fma_peak


class Suite(NamedTuple):
    title: str
    cases: Callable[[argparse.Namespace], Iterator[Case]]
    by_cell: bool = False  # The chart has a row for each cell.


def make_case_generator(
    rows: Callable[[argparse.Namespace], Iterator[tuple]],
) -> Callable[..., Iterator[Case]]:
    def generate_cases(arguments: argparse.Namespace) -> Iterator[Case]:
        for name, cell, cost, peer_cost, *flops in rows(arguments):
            yield Case(f"{name} {cell}", cost, peer_cost, "s", *flops)

    return generate_cases


def make_layer_suite(name: str) -> Callable[..., Iterator[Case]]:
    return make_case_generator(layers.SUITES[name][1])


def make_single_sequence_suite(name: str) -> Callable[..., Iterator[Case]]:
    return torch.inference_mode()(make_case_generator(lambda _: streaming.SUITES[name]()))


SUITES = {
    "training": Suite("Training, equal lengths", make_layer_suite("random-training"), by_cell=True),
    "packed": Suite("Training, packed batches", make_layer_suite("random-packed"), by_cell=True),
    "inference": Suite("Inference, equal lengths", make_layer_suite("random-inference"), by_cell=True),
    "reference": Suite("Training the reference shapes", make_layer_suite("training")),
    "models": Suite("Training whole models", models.compare_models, by_cell=True),
    "large": Suite(
        "Training large layers",
        make_case_generator(lambda _: layers.compare_with_torch(resources.LARGE)),
    ),
    "memory": Suite("Memory in training", resources.compare_memory),
    "sequences": Suite("One sequence, layer against ONNX Runtime", make_single_sequence_suite("sequences")),
    "short-sequences": Suite(
        "10 steps, layer against ONNX Runtime", make_single_sequence_suite("short-sequences")
    ),
    "stream-runs": Suite(
        "One sequence, Stream against ONNX Runtime", make_single_sequence_suite("stream-runs")
    ),
    "steps": Suite("One streaming step, against ONNX Runtime", make_single_sequence_suite("steps")),
    "tutorials": Suite("reproduce, against the fastest framework", experiments.compare_tutorials),
    "ptb": Suite("Penn Treebank, against plain PyTorch", experiments.penn_treebank),
    "two-threads": Suite("Two threads, against one", resources.compare_two_threads),
    "spare-threads": Suite("Four threads a core, against one a core", resources.compare_oversubscribed),
    "start-up": Suite("Start-up, against its time limit", commands.compare_start_up),
}


def list_scripts(data: Path, peers: str, run_directory: Path) -> dict[str, list[list]]:
    """Return the command lines of the benchmarks that print their own tables, with accuracy."""
    test_files = {"sst2": "sst2/test.tsv", "english-ewt": "en_ewt-ud-test.conllu"}
    predictions = [
        ["text_prediction", run_directory / run / "run", *data.rglob(f)] for run, f in test_files.items()
    ]
    return {
        "layers": [["layers"]],
        "cells": [["cells"], ["precision"]],
        "reading": [["reading"]],
        "forecasting": [["forecasting", "--data", data]],
        "forecast-peers": [["forecast_peers", "--data", data, "--peers", peers]],
        "forecast-scale": [["forecast_scale", case] for case in ("single", "short", "retail")],
        "arima": [["arima", "--data", data], ["arima", "--data", data, "--peer", peers]],
        "text": [["text", "--data", data, "--keep", run_directory], *predictions],
        "text-peers": [["text_peers", "--data", data, "--peers", peers]],
        "transfer": [["few_shot", "--data", data], ["updating", "--data", data]],
        "classifiers": [["multi_label", "--data", data], ["sensors", "--data", data]],
        "tagging": [["tagging", "--data", data]],
        "exports": [["exports", "--data", data]],
        "language": [["language", "--data", data]],
        "seq2seq": [["seq2seq", "--data", data]],
        "scaling": [["scaling"]],
    }


def run_suite(suite: Suite, arguments: argparse.Namespace) -> list[Case]:
    print(f"\n{suite.title:48}{'Gatework':>14}{'other':>14}{'ratio':>9}", flush=True)
    cases = []
    for case in suite.cases(arguments):
        cases.append(case)
        # The peak of a shared processor changes by the minute.
        peak_fraction = (
            f"{case.flops / case.ours / 1e9 / measure_fma_peak(0.02):6.0%} of peak" if case.flops else ""
        )
        columns = "".join(f"{value:10.4g} {case.unit:3}" for value in (case.ours, case.theirs))
        print(f"{case.name:48}{columns}{case.gain:8.2f}x{peak_fraction}", flush=True)
    ratios = [case.gain for case in cases]
    print(f"geometric mean {geometric_mean(ratios):.2f}x; worst {min(ratios):.2f}x")
    for cell in layers.GATES:
        if cell_ratios := [case.gain for case in cases if case.name.endswith(cell)]:
            print(f"  {cell}: {geometric_mean(cell_ratios):.2f}x; worst {min(cell_ratios):.2f}x")
    return cases


def group_ratios(results: dict[str, list]) -> dict[str, list[float]]:
    """Return the speedups in each row of the chart."""
    rows: dict[str, list[float]] = {}
    for name, suite in SUITES.items():
        for case in starmap(Case, results.get(name, ())):
            title = f"{suite.title}: {case.name.split()[-1]}" if suite.by_cell else suite.title
            rows.setdefault(title, []).append(case.gain)
    return rows


def main(run_directory: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*SUITES, *list_scripts(run_directory, "", run_directory)]
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(names))
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help="searched for the data, subdirectories included"
    )
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
    parser.add_argument("--shapes", type=int, default=40, help="the number of random shapes")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random shapes")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each suite's latest results")
    parser.add_argument("--chart", type=Path, help="an image for a chart of them")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(names):
        parser.error(f"no suite named {', '.join(unknown)}")

    results = (
        json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    )
    torch.manual_seed(arguments.seed)
    print(f"{torch.get_num_threads()} threads; float32 FMA peak {measure_fma_peak():.0f} GFLOP/s", flush=True)
    for name in arguments.suites or names:
        if name in SUITES:
            results[name] = run_suite(SUITES[name], arguments)
            if arguments.results:
                arguments.results.write_text(json.dumps(results))
            continue
        for script, *script_arguments in list_scripts(
            arguments.data.resolve(), arguments.peers, run_directory
        )[name]:
            subprocess.run([sys.executable, "-m", f"benchmarks.{script}", *script_arguments], check=True)
    if arguments.chart:
        draw_chart(group_ratios(results), arguments.chart)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
