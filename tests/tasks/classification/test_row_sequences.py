"""Sequences from `.ts` files and from tables with a row each, and their random convolution features."""

import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.data import ReadOptions
from gatework.preprocessing.ragged import Ragged
from gatework.tasks.classification.convolutions import RandomConvolutions
from gatework.tasks.classification.inputs import read_training_examples
from gatework.tasks.classification.target import TargetEncoder

VALUES = np.random.default_rng(0).normal(size=(12, 10, 2)).round(3)
LABELS = ["up", "down"] * 6
TS_HEADER = "# A comment\n@problemName toy\n@timeStamps false\n@classLabel true up down\n@data\n"


def read_examples(data):
    return read_training_examples(data, None, None, None, None, None, ReadOptions(), None)[0]


def make_wide_frame(values, labels):
    names = [f"{channel}_{step}" for step in range(values.shape[1]) for channel in "ab"]
    return pd.DataFrame(values.reshape(len(values), -1), columns=names).assign(label=labels)


def test_ts_file_with_missing_values_and_unequal_lengths(tmp_path):
    (path := tmp_path / "toy.ts").write_text(TS_HEADER + "1,2,3:4,?,6:up\r\n\n7,8:9,1e1:down\n")
    examples = read_examples(path)
    np.testing.assert_array_equal(examples.inputs.values, [[1, 4], [2, np.nan], [3, 6], [7, 9], [8, 10]])
    assert examples.inputs.lengths.tolist() == [3, 2]
    assert examples.label_table.get_texts("label") == ["up", "down"]


@pytest.mark.parametrize("line", ["1,2:up", "1,2:3,4:sideways", "1,x:3,4:up"])
def test_malformed_ts_line_is_named(tmp_path, line):
    (path := tmp_path / "toy.ts").write_text(f"{TS_HEADER}1,2:3,4:up\n{line}\n")
    with pytest.raises(gw.DataError, match="line 7"):
        read_examples(path)


def test_wide_and_nested_tables_give_the_same_sequences(tmp_path):
    make_wide_frame(VALUES, LABELS).to_csv(tmp_path / "wide.csv")
    nested = pd.DataFrame({"a": VALUES[..., 0].tolist(), "b": VALUES[..., 1].tolist(), "label": LABELS})
    nested.to_json(tmp_path / "nested.jsonl", orient="records", lines=True)
    for data in (tmp_path / "wide.csv", tmp_path / "nested.jsonl", nested):
        np.testing.assert_allclose(read_examples(data).inputs.to_padded(), VALUES)


def test_headerless_table_with_a_leading_label(tmp_path):
    np.savetxt(tmp_path / "ucr.tsv", np.c_[[1, 2] * 6, VALUES[..., 0]], "%g", "\t")
    examples = read_examples(tmp_path / "ucr.tsv")
    np.testing.assert_allclose(examples.inputs.to_padded(), VALUES[..., :1])


def test_features_match_numpy_and_ignore_padding():
    sequences = Ragged.from_lengths(VALUES.reshape(-1, 2).astype(np.float32), [40, 3, 77])
    module, features = RandomConvolutions.fit_transform(sequences, 0)
    np.testing.assert_allclose(module.transform(sequences.take(np.array([1])))[0], features[1], atol=1e-4)
    arrays, x = module.get_arrays(), sequences[0].astype(float)
    dilation, kernel = arrays["dilations"][-1], arrays["kernels"][1, -1, -1]
    padded = np.pad(np.diff(x, axis=0, prepend=x[:1]), [(4 * dilation, 4 * dilation), (0, 0)])
    outputs = (
        sum(padded[tap * dilation :][:40] @ kernel[:, tap] for tap in range(9)) + arrays["biases"][1, -1, -1]
    )
    expected = outputs.clip(0).sum() / ((outputs / 0.05).clip(0, 1).sum() + 1)
    assert features[0, -1] / arrays["scale"][-1] + arrays["mean"][-1] == pytest.approx(expected, abs=1e-4)


def test_frequency_is_learned_from_a_wide_table(tmp_path):
    """The phase is random, so summary statistics cannot separate the classes."""
    rng, frequencies = np.random.default_rng(0), np.tile([0.9, 1.4], 20)
    values = np.sin(frequencies[:, None, None] * np.arange(24)[:, None] + rng.uniform(0, 7, (40, 1, 2)))
    frame = make_wide_frame(values, np.where(frequencies > 1, "fast", "slow"))
    classifier = gw.load(gw.Classifier(epochs=1, hidden=8).fit(frame[:20]).save(tmp_path / "run"))
    reordered = frame[20:].iloc[:, ::-1]
    assert classifier.predict(reordered)["prediction"].to_dict() == frame["label"][20:].to_dict()
    with pytest.raises(gw.DataError, match="a_24"):
        classifier.predict(frame.assign(a_24=0.0))


def test_text_column_takes_precedence_over_numbered_columns():
    feedback = [f"the room was on floor {index}" for index in range(len(LABELS))]
    assert read_examples(make_wide_frame(VALUES, LABELS).assign(feedback=feedback)).inputs == feedback


def test_ts_header_declares_the_target(tmp_path):
    path = tmp_path / "data.ts"
    path.write_text("@problemName a\n@targetLabel true\n@data\n" + "1,2,3:1\n3,2,1:2\n" * 9)
    assert not TargetEncoder.from_examples(read_examples(path), None).labels
    path.write_text("@problemName a\n@classLabel false\n@data\n1,2,3\n3,2,1\n")
    with pytest.raises(gw.DataError, match="no column for the label"):
        read_examples(path)


@pytest.mark.parametrize("index", [False, True])
def test_numbered_header_of_pandas_is_not_a_sequence(tmp_path, index):
    values = np.random.default_rng(0).normal(size=(12, 9))
    pd.DataFrame(values).assign(label=[0, 1] * 6).to_csv(tmp_path / "data.csv", index=index)
    np.testing.assert_allclose(read_examples(tmp_path / "data.csv").inputs.values.reshape(12, 9), values)
