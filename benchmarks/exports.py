"""Agreement of exported models with `predict` on real test sets, and the latency of each.

    python -m benchmarks.exports --data DIR [CASE ...]

The models are trained briefly, because only agreement and speed are measured. Times are CPU time on one
thread: the median for one request, and the whole test set as one call. It fails if any row differs.
"""

import argparse
import statistics
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import gatework as gw
from benchmarks.few_shot import read_sst2
from benchmarks.forecasting import find_file
from gatework.serving import Served

LATENCY_REQUESTS = 15


class Case(NamedTuple):
    """`predict` and `parse_response` give one comparable value per request."""

    model: Any
    requests: list
    predict: Callable | None = None
    parse_response: Callable = lambda response: response["prediction"]


def train_sentiment(data, _, encoder=None, training_rows=2000, test_rows=None):
    test = pd.read_csv(find_file(data, "sst2/test.tsv"), sep="\t", quoting=3, header=None)[0][:test_rows]
    return Case(gw.Classifier(epochs=2, encoder=encoder).fit(read_sst2(data)[:training_rows]), list(test))


def train_multi_label(data, _):
    frame = pd.read_json(find_file(data, "nlupp-banking.jsonl"), lines=True).sample(frac=1, random_state=0)
    texts, labels = (frame[name].tolist() for name in ("text", "labels"))
    valid = texts[800:1000], labels[800:1000]
    return Case(gw.Classifier(epochs=2).fit(texts[:800], labels[:800], valid=valid), texts[1000:])


def train_sensors(data, _):
    lines = find_file(data, "JapaneseVowels_TEST.ts").read_text().partition("@data")[2].split()
    test = [np.array([c.split(",") for c in line.split(":")[:-1]], float).T for line in lines]
    return Case(gw.Classifier(epochs=3).fit(find_file(data, "JapaneseVowels_TRAIN.ts")), test)


def train_causal(data, _):
    """Whether it rains in each hour, from the weather so far. Each request is a week."""
    frame = pd.read_csv(find_file(data, "pollution.csv"))[: 100 * 168]
    weeks = list(frame[["DEWP", "TEMP", "PRES", "Iws"]].to_numpy().reshape(100, 168, 4))
    labels = list((frame["Ir"] > 0).to_numpy().reshape(100, 168))
    return Case(gw.Classifier(epochs=3, bidirectional=False).fit(weeks[:50], labels[:50]), weeks[50:])


def train_tagger(data, _, encoder=None, training_rows=1000, test_rows=None):
    blocks = find_file(data, "wikigold.conll.txt").read_text(encoding="utf-8").strip().split("\n\n")
    sentences = [[tuple(line.split()) for line in b.splitlines()] for b in blocks if "-DOCSTART-" not in b]
    valid, test = sentences[1000:1030], [[word for word, _ in s] for s in sentences[1030:]][:test_rows]
    tagger = gw.Tagger(epochs=3, encoder=encoder).fit(sentences[:training_rows], valid=valid)
    return Case(tagger, test, parse_response=list)


def train_pronunciation(data, _):
    lines = find_file(data, "cmudict.dict").read_text(encoding="utf-8").splitlines()[::40]
    pairs = [tuple(line.partition(" #")[0].split(" ", 1)) for line in lines]
    training = [pair for index, pair in enumerate(pairs) if index % 4]
    return Case(gw.Seq2Seq(epochs=3).fit(training), [word for word, _ in pairs[::4]])


def train_captions(data, directory, encoder=None, row_count=300):
    frame = pd.read_csv(find_file(data, "twemoji/captions.csv")).sample(2 * row_count, random_state=0)
    with zipfile.ZipFile(find_file(data, "twemoji/images.zip")) as archive:
        members = {Path(name).name: name for name in archive.namelist()}
        paths = [archive.extract(members[name], directory) for name in frame["image"]]
    model = gw.Seq2Seq(epochs=5, encoder=encoder).fit(paths[:row_count], list(frame["caption"][:row_count]))
    return Case(model, paths[row_count:])


def train_language_model(data, _):
    lines = find_file(data, "ptb.valid.txt").read_text().splitlines()
    model, test = gw.LanguageModel(epochs=1, hidden=64).fit(lines[:1500]), lines[1500:1700]
    return Case(model, test, lambda rows: model.predict(rows)["prediction"], lambda r: r["log_probability"])


def train_forecaster(data, _):
    rows = pd.read_csv(find_file(data, "Weekly-train.csv*"), nrows=40, index_col=0)
    series = [row.dropna().to_numpy()[-200:] for _, row in rows.iterrows()]

    def build_frame(panel):
        frames = (
            pd.DataFrame({"id": f"s{i:03}", "step": range(len(y)), "y": y}) for i, y in enumerate(panel)
        )
        return pd.concat(frames)

    model = gw.Forecaster(13, models="gru", hidden=16).fit(build_frame(series[:20]), id="id", time="step")

    def predict(requests):
        forecasts = model.predict(build_frame(request["values"] for request in requests))
        return forecasts["forecast"].to_numpy().reshape(len(requests), -1)

    return Case(model, [{"values": values} for values in series[20:]], predict, lambda r: r["forecast"])


CASES = {
    "sst2": train_sentiment,
    "nlu++": train_multi_label,
    "vowels": train_sensors,
    "rain": train_causal,
    "wikigold": train_tagger,
    "cmudict": train_pronunciation,
    "twemoji": train_captions,
    "ptb": train_language_model,
    "m4": train_forecaster,
    "sst2-minilm": partial(
        train_sentiment, encoder="sentence-transformers/all-MiniLM-L6-v2", training_rows=200, test_rows=300
    ),
    "wikigold-distilbert": partial(
        train_tagger, encoder="distilbert/distilbert-base-uncased", training_rows=100, test_rows=100
    ),
    "twemoji-dinov2": partial(train_captions, encoder="facebook/dinov2-small", row_count=20),
}


def is_equal(actual, expected):
    """Labels must be identical, and numbers within a relative 1e-4."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return False
    return (
        np.allclose(actual, expected, 1e-4)
        if actual.dtype.kind == "f" and actual.size
        else (actual == expected).all()
    )


def measure_call(function, requests):
    start = time.process_time()
    return list(function(requests)), 1000 * (time.process_time() - start)


def compare_export(name, case, directory):
    """Print a row of the table, and return the number of requests whose results differ."""
    served = Served(gw.export_onnx(case.model, directory).model, threads=1)
    functions = served, case.predict or case.model.predict
    singles = [
        [measure_call(f, [request])[1] for f in functions] for request in case.requests[:LATENCY_REQUESTS]
    ]
    (responses, served_time), (expected, predict_time) = (measure_call(f, case.requests) for f in functions)
    count = sum(map(is_equal, map(case.parse_response, responses), expected))
    distinct_count = len(set(map(str, expected)))
    cells = [name, f"{count:,} of {len(expected):,}", f"{distinct_count:,}"]
    cells += [f"{statistics.median(times):.1f}" for times in zip(*singles, strict=True)]
    print("|", " | ".join([*cells, f"{served_time:,.0f}", f"{predict_time:,.0f}"]), "|", flush=True)
    return len(expected) - count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="searched for the files, recursively")
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    arguments, mismatch_count = parser.parse_args(), 0
    torch.set_num_threads(1)
    print("| Case | Equal | Distinct | One request, ms: served | predict | All, ms: served | predict |")
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as directory:
            mismatch_count += compare_export(name, CASES[name](arguments.data, directory), directory)
    sys.exit(f"{mismatch_count} rows differ." if mismatch_count else 0)


if __name__ == "__main__":
    main()
