"""Accuracy with ten examples per class and a pretrained encoder, beside logistic regression on its vectors.

    python -m benchmarks.few_shot --data DIR [--encoder NAME] [--samples N] [CASE ...]

Each case has about 700 rows, balanced by class. Every sample trains on ten per class and is scored on the
others. The peer has L2-normalized sentence embeddings, and its best C on the scored rows.
"""

import argparse
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import gatework as gw
from benchmarks.forecasting import find_file
from gatework.tasks.classification import evaluation
from gatework.tasks.common.encoder import PretrainedTextEncoder


def read_sst2(directory, part="train"):
    frame = pd.read_csv(find_file(directory, f"sst2/{part}.tsv"), sep="\t", quoting=3, header=None, dtype=str)
    return frame.set_axis(["text", "label"], axis=1)


def read_emoji_groups(directory):
    frame = pd.read_csv(find_file(directory, "twemoji/captions.csv"))
    return frame[["caption", "group"]].set_axis(["text", "label"], axis=1)


def read_products(directory):
    """Which of the 14 most reviewed products a Flipkart review is about."""
    frame = pd.read_csv(find_file(directory, "flipkart-reviews.csv*"), dtype=str, encoding_errors="replace")
    frame = pd.DataFrame({"text": frame["Summary"], "label": frame.iloc[:, 0]})
    frame = frame[frame["text"].str.count(" ").between(5, 30)].drop_duplicates("text")
    return frame[frame["label"].isin(frame["label"].value_counts().index[:14])]


def read_review_titles(directory):
    """Whether an Amazon review with this title has under, exactly or over three stars."""
    frame = pd.read_csv(find_file(directory, "amazon-fine-food-reviews.csv"))
    return pd.DataFrame({"text": frame["Summary"], "label": np.sign(frame["Score"] - 3)}).dropna()


CASES = {
    "sst2": read_sst2,
    "emoji-groups": read_emoji_groups,
    "products": read_products,
    "review-titles": read_review_titles,
}


def score_sample(frame, encoded, encoder, seed):
    """`encoded` has the vectors of every row of `frame`, so that no sample encodes a text again."""
    training = frame.sample(frac=1, random_state=seed).groupby("label").head(10)
    test, rows = frame.drop(training.index), pd.Index(frame["text"])
    with (
        patch.object(PretrainedTextEncoder, "from_pretrained", lambda *_: encoder),
        patch.object(evaluation, "compute_word_effects", lambda *_: []),  # for the report only
        patch.object(
            PretrainedTextEncoder, "encode_texts", lambda _, texts, *__: encoded.take(rows.get_indexer(texts))
        ),
    ):
        scores = gw.Classifier(encoder=encoder.name, seed=seed).fit(training).evaluate(test)["scores"]
    x_train, x_test = (normalize(encoded.pooled[part.index]) for part in (training, test))
    peers = (LogisticRegression(C=c, max_iter=1000).fit(x_train, training["label"]) for c in (1, 10, 100))
    accuracies = {score["model"]: score["accuracy"] for score in scores}
    return {
        "gatework": scores[0]["accuracy"],
        "network": accuracies["network"],
        "linear": accuracies["linear"],
        "peer": max(model.score(x_test, test["label"]) for model in peers),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="searched for the files, recursively")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("cases", nargs="*", default=CASES)
    arguments = parser.parse_args()
    encoder = PretrainedTextEncoder.from_pretrained(arguments.encoder, torch.device("cpu"))
    for name in arguments.cases:
        frame = CASES[name](arguments.data).drop_duplicates("text").sample(frac=1, random_state=0)
        frame = frame.groupby("label").head(700 // frame["label"].nunique()).reset_index(drop=True)
        encoded = encoder.encode_texts(list(frame["text"]))
        scores = pd.DataFrame(
            score_sample(frame, encoded, encoder, seed) for seed in range(arguments.samples)
        )
        cells = ", ".join(f"{model} {accuracy:.1%}" for model, accuracy in scores.mean().items())
        error = (scores["gatework"] - scores["peer"]).sem()
        print(f"{name}: {cells}; standard error of the difference {error:.1%}", flush=True)


if __name__ == "__main__":
    main()
