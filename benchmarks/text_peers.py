"""Time and test score of whole `classify`, `tag`, `seq2seq` and `caption` commands, beside their peers.

    python -m benchmarks.text_peers --data DIR --peers PYTHON [--only PEER,...] [--tuner-seconds N] [CASE ...]

Every program is a separate process with default settings, and its time excludes the test predictions. The
scripts in benchmarks/peers describe the peers. With OMP_NUM_THREADS=1 each has one thread, and the CPU
times are comparable on a busy machine.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import sacrebleu

import gatework as gw
from benchmarks import seq2seq, text
from benchmarks.few_shot import read_sst2
from benchmarks.forecasting import find_file
from benchmarks.processes import PEERS, run_gatework, run_process
from benchmarks.updating import read_sentences
from gatework.tasks.classification.network import infer_text_hyperparameters
from gatework.tasks.seq2seq.network import infer_hyperparameters

PEER_SCRIPTS = {
    "classify": ["fasttext_classifier", "torch_classifier"],
    "tag": ["spacy_tagger"],
    "seq2seq": ["torch_seq2seq"],
    "caption": ["torch_seq2seq"],
}


class Dataset(NamedTuple):
    """`arguments` follow the command, and `training` and `test` hold (input, target) pairs."""

    command: str
    arguments: list
    training: list
    test: list
    images: str | None = None


def make_dataset(command, directory, training, test, columns=("text", "label")):
    training.set_axis(columns, axis=1).to_csv(directory / "training.csv", index=False)
    return Dataset(command, [directory / "training.csv"], training.values.tolist(), test.values.tolist())


def load_sst2(data, directory, row_count=None):
    return make_dataset("classify", directory, read_sst2(data)[:row_count], read_sst2(data, "test"))


def load_prepared(prepare, columns, data, directory, row_count=None):
    paths = prepare(data, directory)
    training, test = (pd.read_csv(path, dtype=str, keep_default_na=False)[columns] for path in paths)
    return make_dataset("classify", directory, training[:row_count], test)


def load_treebank(name, data, directory):
    paths = [find_file(data, f"{name}-ud-{part}.conllu") for part in ("dev", "test")]
    parts = ([list(zip(*pairs, strict=True)) for pairs in read_sentences(path)] for path in paths)
    return Dataset("tag", paths[:1], *parts)


def load_pronunciations(data, directory):
    parts = zip(seq2seq.read_pronunciations(data), (2000, 2000), strict=True)
    frames = (part.drop_duplicates("word").sample(count, random_state=0) for part, count in parts)
    return make_dataset("seq2seq", directory, *frames, ("source", "target"))


def load_emoji(data, directory):
    table, images = pd.read_csv(data / "captions/twemoji/captions.csv"), data / "captions/twemoji/images.zip"
    is_test = seq2seq.select_held_out(table.apply(seq2seq.get_emoji_family, axis=1), 5)
    columns = ["image", "caption"]
    dataset = make_dataset(
        "caption",
        directory,
        table[~is_test][columns].sample(500, random_state=0),
        table[is_test][columns],
        columns,
    )
    return dataset._replace(arguments=[*dataset.arguments, "--images", images], images=str(images))


CASES: dict[str, Callable[[Path, Path], Dataset]] = {
    "sst2-800": partial(load_sst2, row_count=800),
    "sst2": load_sst2,
    "nsmc-10000": partial(load_prepared, text.prepare_nsmc, ["document", "label"], row_count=10_000),
    "amazon": partial(load_prepared, text.prepare_amazon, ["Text", "Score"]),
    "hundred-products-800": partial(
        load_prepared, text.prepare_hundred_products, ["text", "label"], row_count=800
    ),
    "hundred-products": partial(load_prepared, text.prepare_hundred_products, ["text", "label"]),
    "english-ewt": partial(load_treebank, "en_ewt"),
    "korean-gsd": partial(load_treebank, "ko_gsd"),
    "cmudict-2000": load_pronunciations,
    "emoji-500": load_emoji,
}


def measure_process(run, *command):
    """Return the wall time, the CPU time and the output."""
    start_time = sum(os.times()[2:4])
    seconds, stdout = run(*command)
    return seconds, sum(os.times()[2:4]) - start_time, stdout


def format_score(dataset, predictions):
    expected = [target for _, target in dataset.test]
    if dataset.command == "caption":
        return f"chrF {sacrebleu.corpus_chrf(list(predictions), [expected]).score:.1f}"
    return f"accuracy {np.mean(np.hstack(expected) == np.hstack(list(predictions)).astype(str)):.2%}"


def predict_test_rows(model, dataset):
    inputs = [list(source) if dataset.command == "tag" else source for source, _ in dataset.test]
    if dataset.images:
        return model.predict(pd.DataFrame({"image": inputs}), images=dataset.images)["prediction"]
    return model.predict(inputs)


def get_peer_hyperparameters(model, dataset):
    """Return the final network's architecture, with the epochs and learning rates of the scored fit."""
    final = defaults = model.pipeline.network.hyperparameters
    lengths = np.ones(len(dataset.training), int)  # The learning rates of these cases do not depend on them.
    if dataset.command == "classify":
        defaults = infer_text_hyperparameters(lengths, model.pipeline.target, False)
    elif dataset.command != "tag":
        defaults = infer_hyperparameters(lengths, not dataset.images)
    rates = {"rate": defaults.learning_rate, "embedding_rate": defaults.embedding_learning_rate}
    return final.state_dict() | rates | {"epochs": len(model.metrics["learning"]["epochs"])}


def compare_with_peers(name, directory, options):
    dataset, run = CASES[name](options.data, directory), directory / name
    seconds, cpu_seconds, _ = measure_process(run_gatework, dataset.command, *dataset.arguments, "--out", run)
    model = gw.load(run)
    score = format_score(dataset, predict_test_rows(model, dataset))
    print(f"{name}\n  gatework: {score} in {seconds:.1f} s ({cpu_seconds:.1f} CPU s)", flush=True)
    case = {
        "training": dataset.training,
        "test": [source for source, _ in dataset.test],
        "images": dataset.images,
        "hyperparameters": get_peer_hyperparameters(model, dataset),
        "ngram_range": model.pipeline.encoder.tfidf.ngram_range if dataset.command == "classify" else None,
        "tuner_seconds": options.tuner_seconds,
    }
    (directory / "case.json").write_text(json.dumps(case))
    for peer in PEER_SCRIPTS[dataset.command]:
        if options.only is None or peer in options.only.split(","):
            python = sys.executable if peer.startswith("torch") else options.peers
            command = python, PEERS / f"{peer}.py", directory / "case.json"
            peer_seconds, cpu_seconds, stdout = measure_process(run_process, *command)
            result = json.loads(stdout)
            peer_seconds -= result["prediction_seconds"]
            print(
                f"  {peer}: {format_score(dataset, result['predictions'])} in {peer_seconds:.1f} s "
                f"({cpu_seconds:.1f} CPU s with its predictions), {peer_seconds / seconds:.2f}x",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has fastText and spaCy")
    parser.add_argument("--only", help="the peer scripts to run, without .py")
    parser.add_argument("--tuner-seconds", type=int, default=300, help="300 is fastText's default")
    options = parser.parse_args()
    print(f"import torch: {run_process(sys.executable, '-c', 'import torch').seconds:.1f} s")
    with tempfile.TemporaryDirectory() as directory:
        for name in options.cases:
            compare_with_peers(name, Path(directory), options)


if __name__ == "__main__":
    main()
