import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.data import ReadOptions, read_table
from gatework.tasks.classification.columns import ColumnRoles
from gatework.tasks.classification.examples import build_array_examples, build_table_examples
from gatework.tasks.classification.target import TargetEncoder
from tests.tasks.classification.examples import long_table, slopes

QUICK = {"epochs": 8, "hidden": 8}


def get_accuracies(result):
    return {row["model"]: row["accuracy"] for row in result["scores"]}


def test_sequence_classification(tmp_path):
    (x, slope), (new, new_slope) = slopes(), slopes(30, seed=1)
    x[0][2, 0] = np.nan
    classifier = gw.load(gw.Classifier(**QUICK).fit(x, slope > 0).save(tmp_path))
    assert classifier.predict(new).tolist() == (new_slope > 0).tolist()
    assert get_accuracies(classifier.evaluate(new, new_slope > 0))["network"] == 1
    assert classifier.metrics["counts"]["missing_values"] == 1
    with pytest.raises(gw.DataError, match="1 channels, but the model was trained on 2"):
        classifier.predict([[1.0, 2.0]])
    with pytest.raises(gw.DataError, match="trained on numeric sequences"):
        classifier.predict(["text"])


def test_long_sequence_regression_predicts_in_original_units():
    (x, slope), (new, new_slope) = slopes(), slopes(30, seed=1)
    x, new = ([item.repeat(20, axis=0) for item in part] for part in (x, new))
    classifier = gw.Classifier(**QUICK).fit(x, 1000 + 50 * slope)
    errors = classifier.predict(new) - (1000 + 50 * new_slope)
    result = classifier.evaluate(new, 1000 + 50 * new_slope)
    assert result["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4) and result["mae"] < 10
    assert {row["model"]: row["r2"] for row in result["scores"]}["network"] > 0.8


def test_unidirectional_per_step_classification_is_causal():
    rng = np.random.default_rng(0)
    x = [np.arange(length) == rng.integers(length) for length in rng.integers(10, 20, 200)]
    x = [item + rng.normal(0, 0.01, len(item)) for item in x]
    y = [np.where(np.maximum.accumulate(item) > 0.5, "after", "before") for item in x]
    classifier = gw.Classifier(**QUICK, bidirectional=False).fit(x[:170], y[:170])
    scores = get_accuracies(classifier.evaluate(x[170:], y[170:]))
    assert scores["network"] > 0.97 > 0.85 > scores["linear"]
    assert [len(item) for item in classifier.predict(x[:3])] == [len(item) for item in x[:3]]
    whole, start = classifier.predict_proba([x[0]]), classifier.predict_proba([x[0][:5]])
    np.testing.assert_allclose(whole[:5], start, atol=1e-5)


def test_single_sequence_is_scored_on_its_last_segment():
    x = np.random.default_rng(0).normal(size=(1000, 1))
    metrics = gw.Classifier(epochs=1, hidden=4).fit([x], [np.r_[x[:850] > 0, x[850:] < 0]]).metrics
    assert (
        get_accuracies(metrics)["linear"] < 0.1 and sum(row["support"] for row in metrics["classes"]) == 150
    )


def test_per_step_predictions_follow_the_input_row_order():
    x, _ = slopes()
    table = long_table(x, [item[:, 0] * 3 for item in x]).sample(frac=1, random_state=0)
    table.iloc[:20, -1] = np.nan
    classifier = gw.Classifier(**QUICK).fit(table, id="unit")
    assert (
        classifier.pipeline.input_spec.roles.features == ["a", "b"]
        and classifier.metrics["counts"]["unlabelled"] == 20
    )
    predicted = classifier.predict(table.drop(columns="label"))["prediction"]
    np.testing.assert_allclose(predicted, 3 * table["a"], atol=0.5)


def test_sequence_label_may_be_on_a_single_row():
    x, slope = slopes()
    labels = np.where(slope > 0, "up", "down")
    table = long_table(x, labels)
    table.loc[table["step"] != 3, "label"] = None
    classifier = gw.Classifier(**QUICK).fit(table.sort_values("step", ascending=False), id="unit")
    predicted = classifier.predict(table)
    assert predicted["id"].tolist() == [f"u{index}" for index in range(80)]
    assert predicted["prediction"].tolist() == labels.tolist() == classifier.predict(x).tolist()


def test_rare_label_change_within_a_sequence_is_rejected():
    x, slope = slopes()
    table = long_table(x, np.where(slope > 0, "up", "down"))
    table.loc[0, "label"] = "pu"
    with pytest.raises(gw.DataError, match=r"only 1 of the 80 sequences .* 'u0'"):
        gw.Classifier().fit(table, id="unit")


@pytest.mark.parametrize(
    "x, y, message",
    [
        ([np.ones((3, 2)), np.ones((3, 1))], [0, 1], "Sequence 1 has 1 channels"),
        ([[1.0], []], [0, 1], "at least one step"),
        ([[1.0], [np.inf]], [0, 1], "finite"),
        ([[1, 2], [3, 4]], [[0, 1], [1]], "Sequence 1 has 2 steps"),
    ],
)
def test_invalid_arrays_raise_a_specific_error(x, y, message):
    with pytest.raises(gw.DataError, match=message):
        gw.Classifier().fit(x, y)


def test_row_counter_and_id_columns_are_not_inputs():
    x, slope = slopes()
    table = read_table(long_table(x, slope > 0).assign(No=lambda rows: rows.index + 1))
    assert ColumnRoles.infer(table, ReadOptions(id="unit")).features == ["a", "b"]
    with pytest.raises(gw.DataError, match="`id`"):
        ColumnRoles.infer(table, ReadOptions())


def test_per_step_counter_is_inferred_as_regression():
    def infer_labels(steps):
        examples = build_array_examples([np.zeros(60)] * 10, [steps] * 10)
        return list(TargetEncoder.from_examples(examples, None).labels)

    assert infer_labels(np.arange(60)[::-1]) == []
    assert len(infer_labels(np.random.default_rng(0).permutation(60))) == 60


@pytest.mark.parametrize(
    "ids, lengths",
    [
        ("1 1 1.0 1.0 2 2 2 2", [4, 4]),
        ("a A a a b b b b", [4, 4]),
        ("7 7 7 07 8 8 8 8", [4, 4]),
        ("a a a a A A A A", [4, 4]),
        ("a a a b b b b A", [3, 4, 1]),
    ],
)
def test_a_misspelled_id_does_not_split_its_sequence(ids, lengths):
    frame = pd.DataFrame({"id": ids.split(), "x": np.arange(8.0)})
    examples = build_table_examples(
        read_table(frame), ColumnRoles(id=["id"], features=["x"]), ReadOptions(), False
    )
    assert examples.inputs.lengths.tolist() == lengths
