"""`init_from` with a tenth more data, beside retraining on all of it, with default settings.

python -m benchmarks.updating --data DIR [classify] [tag] [seq2seq] [lm] [--scale X] [--seed N]
"""

import argparse
import gzip
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd

import gatework as gw
from benchmarks.few_shot import read_sst2
from benchmarks.forecasting import find_file
from gatework.tasks.tagging.config import FileOptions
from gatework.tasks.tagging.dataset import read_corpus


def read_sentences(path):
    corpus = read_corpus(path, None, FileOptions())
    return [list(zip(*pair, strict=True)) for pair in zip(corpus.sentences, corpus.tags, strict=True)]


def load_reviews(data):
    """The rows of SST-2's training file that are left over join its test file, which reduces the noise."""
    rows = read_sst2(data).sample(frac=1, random_state=0)
    return (
        gw.Classifier,
        rows[:5500],
        5000,
        pd.concat([rows[5500:], read_sst2(data, "test")]),
        {"accuracy": ".2%"},
    )


def load_tagging(data):
    training, test = (read_sentences(find_file(data, f"en_ewt-ud-{part}.conllu")) for part in ("dev", "test"))
    random.Random(0).shuffle(training)
    return gw.Tagger, training, 900, test, {"accuracy": ".2%"}


def load_pronunciations(data):
    lines = Path(find_file(data, "cmudict.dict")).read_text(encoding="utf-8").splitlines()
    pairs = [tuple(line.split(" ", 1)) for line in lines if "(" not in line and "#" not in line]
    random.Random(0).shuffle(pairs)
    return gw.Seq2Seq, pairs[3000:], 1000, pairs[:3000], {"token_error_rate": ".2%", "exact_match": ".2%"}


def load_text(data):
    """Rare words become <unk>, because perplexities compare only between models with one vocabulary."""
    with gzip.open(find_file(data, "ptb.train.txt.gz"), "rt", encoding="utf-8") as file:
        lines = file.readlines()
    random.Random(0).shuffle(lines)
    common = dict(Counter(" ".join(lines[:600]).split()).most_common(1000))
    lines = [" ".join(word if word in common else "<unk>" for word in line.split()) for line in lines]
    return gw.LanguageModel, lines[:-2000], 800, lines[-2000:], {"perplexity": ".1f"}


LOADERS = {"classify": load_reviews, "tag": load_tagging, "seq2seq": load_pronunciations, "lm": load_text}


def compare_update(task, data, scale, seed):
    estimator_class, rows, count, test, formats = LOADERS[task](data)
    count = round(count * scale)
    both = rows[: count + count // 10]
    old, new = both[:count], both[count:]
    print(f"{task}: {len(old):,} old and {len(new):,} new rows")
    with tempfile.TemporaryDirectory() as run:
        for name, training, keywords in [
            ("initial", old, {"out": run}),
            ("retrained", both, {}),
            ("updated on old and new rows", both, {"init_from": run}),
            ("updated on new rows", new, {"init_from": run}),
        ]:
            start_time = time.process_time()
            model = estimator_class(seed=seed).fit(training, **keywords)
            seconds, scores = time.process_time() - start_time, model.evaluate(test)
            summary = ", ".join(f"{key} {scores[key]:{spec}}" for key, spec in formats.items())
            print(f"  {name}: {summary}, {seconds:.1f} CPU s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(LOADERS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies the number of rows.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for task in options.tasks:
        compare_update(task, options.data, options.scale, options.seed)
