"""Multi-label data in each accepted form. scikit-learn's metrics are the oracle."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import gatework as gw
from gatework.data import ReadOptions
from gatework.errors import DataError
from gatework.tasks.classification import label_sets
from gatework.tasks.classification.inputs import read_training_examples
from gatework.tasks.classification.target import TargetEncoder

CUES = {"account": "password", "billing": "invoice", "late parcel": "courier"}
LABELS = list(CUES)


def make_tickets(count, seed=0):
    rng = np.random.default_rng(seed)
    sets = [[label for label in LABELS if rng.random() < 0.45] for _ in range(count)]
    texts = [" ".join([*map(CUES.get, labels), f"ticket {rng.integers(10_000)}"]) for labels in sets]
    return texts, sets


TEXTS, SETS = make_tickets(40)
MATRIX = MultiLabelBinarizer(classes=LABELS).fit_transform(SETS)


def encode_labels(data, label=None, multi_label=None):
    examples, _ = read_training_examples(data, label, None, None, None, None, ReadOptions(), multi_label)
    target = TargetEncoder.from_examples(examples, None, multi_label)
    return target, target.encode(examples, ReadOptions(), False, [])


@pytest.fixture(scope="module")
def classifier():
    return gw.Classifier(epochs=2, hidden=8).fit(*make_tickets(320))


@pytest.mark.parametrize(
    "data, label",
    [
        (TEXTS, SETS),
        (TEXTS, list(map(set, SETS))),
        (TEXTS, pd.Series(list(map(tuple, SETS)))),
        (TEXTS, pd.DataFrame(MATRIX, columns=LABELS)),
        (TEXTS, MATRIX),
        (TEXTS, sparse.csr_array(MATRIX)),
        (pd.DataFrame({"text": TEXTS}), SETS),
        (pd.DataFrame({"text": TEXTS, "tags": SETS}), None),
        (pd.DataFrame({"text": TEXTS, "tags": list(map(set, SETS))}), None),
        (pd.DataFrame(MATRIX, columns=LABELS).assign(text=TEXTS), LABELS),
        ([np.arange(9.0) + index for index in range(40)], MATRIX),
    ],
)
def test_python_label_sets_are_multi_label(data, label):
    np.testing.assert_array_equal(encode_labels(data, label)[1], MATRIX)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_list_cells_are_multi_label(tmp_path, suffix):
    frame, path = pd.DataFrame({"text": TEXTS, "labels": SETS}), tmp_path / f"tickets.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    target, targets = encode_labels(path)
    assert target.labels == LABELS
    np.testing.assert_array_equal(targets, MATRIX)


def test_fasttext_lines(tmp_path):
    path = tmp_path / "train.txt"
    path.write_text("__label__a one, two\n\n__label__b three\r\nno label\n")
    target, targets = encode_labels(path)
    assert (target.labels, target.multi_label) == (["a", "b"], False)
    np.testing.assert_array_equal(targets, [0, 1, np.nan])
    path.write_text("__label__a one, two\n__label__b three __label__a\n")
    assert gw.data.read_table(path).get_texts("text") == ["one, two", "three"]
    np.testing.assert_array_equal(encode_labels(path)[1], [[1, 0], [1, 1]])


@pytest.mark.parametrize("separator", ["|", ";", ", ", "#", " / ", "+", "、", " and "])
def test_delimited_cells_need_the_option(separator):
    frame = pd.DataFrame({"text": TEXTS, "label": list(map(separator.join, SETS))})
    with pytest.raises(DataError, match="multi_label=True"):
        encode_labels(frame)
    np.testing.assert_array_equal(encode_labels(frame, multi_label=True)[1], MATRIX)
    assert not encode_labels(frame, multi_label=False)[0].multi_label


@pytest.mark.parametrize(
    "cells",
    [
        ["very good", "good", "bad", "very bad"],
        ["Sci/Tech", "World", "sport/golf", "sport/tennis", "sport"],
        ["1", "1,5", "2", "2,5", "5"],
        ["C", "C++", "C#", "[deleted]"],
        ["(0, 1]", "(1, 2]"],
    ],
)
def test_single_labels_with_punctuation_are_not_lists(cells):
    assert label_sets.detect_separator(Counter(cells)) is None
    assert not label_sets.has_list_cells(cells)


def test_scores_match_sklearn_and_count_unseen_labels(classifier):
    sets = [[*SETS[0], "refund"], ["account"], *SETS[2:]]
    binarizer = MultiLabelBinarizer().fit(sets)
    y_true, y_pred = binarizer.transform(sets), binarizer.transform(classifier.predict(TEXTS))
    scores = classifier.evaluate(TEXTS, sets)
    assert 0.9 < scores["micro_f1"] == pytest.approx(f1_score(y_true, y_pred, average="micro"))
    assert scores["macro_f1"] == pytest.approx(f1_score(y_true, y_pred, average="macro"))
    assert scores["counts"]["unseen_label"] == 1
    thresholds = list(classifier.metrics["thresholds"].values())
    np.testing.assert_array_equal(classifier.predict_proba(TEXTS) > thresholds, y_pred[:, :3])


def test_saved_run_predicts_and_evaluates_files(classifier, tmp_path):
    run, path = str(classifier.save(tmp_path / "run")), str(tmp_path / "new.csv")
    pd.DataFrame({"text": TEXTS, "label": list(map("|".join, SETS))}).to_csv(path, index=False)
    assert gw.load(run).evaluate(path)["micro_f1"] == classifier.score(TEXTS, MATRIX)
    predictions = gw.load(run).predict(path)["prediction"]
    assert predictions.tolist() == classifier.predict(TEXTS).tolist()


def test_indicator_matrix_is_predicted_as_a_matrix():
    classifier = gw.Classifier(epochs=1, hidden=4, models="linear").fit(TEXTS, MATRIX)
    np.testing.assert_array_equal(classifier.predict(TEXTS), MATRIX)


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda labels: "{" + ",".join(labels) + "}",
        lambda labels: "[" + ", ".join(labels) + "]",
        lambda labels: "".join(f"<{label}>" for label in labels) or "[]",
        lambda labels: [int(label in labels) for label in LABELS],
        lambda labels: str(np.isin(LABELS, labels).astype(float)),
        lambda labels: str({label: label in labels for label in LABELS}),
    ],
)
def test_other_list_notations_are_multi_label(tmp_path, format_cell):
    frame = pd.DataFrame({"text": TEXTS, "label": list(map(format_cell, SETS))})
    frame.to_csv(tmp_path / "tickets.csv", index=False)
    for data in (frame, tmp_path / "tickets.csv"):
        np.testing.assert_array_equal(encode_labels(data)[1], MATRIX)


def test_pairs_of_label_ids_are_not_decimals():
    assert label_sets.detect_separator(Counter(["0", "1", "2", "0,1", "1,2"])) == ","
    assert label_sets.detect_separator(Counter(["1", "2", "3", "1,2", "2,2", "1,3"])) is None


@pytest.mark.parametrize(
    "labels, multi_label, message",
    [
        (2 * MATRIX - 1, None, "not sets of labels"),
        (0.2 + 0.5 * MATRIX[:, :2] + [0, 0.1], None, "not sets of labels"),
        ([{"a": 0.3, "b": 0.7}] * 40, None, "must be 1 or 0"),
        ([";,"[index % 2].join(labels) for index, labels in enumerate(SETS)], True, "both ';' and ','"),
    ],
)
def test_cells_that_are_not_label_sets_are_refused(labels, multi_label, message):
    with pytest.raises(DataError, match=message):
        encode_labels(TEXTS, labels, multi_label)


def test_a_row_per_label_is_merged_by_text():
    frame = pd.DataFrame({"text": TEXTS, "label": SETS}).explode("label").dropna()
    targets = encode_labels(frame.reset_index(drop=True), multi_label=True)[1]
    np.testing.assert_array_equal(targets, MATRIX[frame.index])
