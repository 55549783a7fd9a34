"""`encoder` and `init_from`."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC

import gatework as gw
from gatework.classical import linear
from gatework.classical.linear import LinearModel
from tests.tasks.classification.examples import long_table, reviews, slopes
from tests.tasks.common.tiny_encoder import save_tiny_encoder

TINY = {"epochs": 2, "hidden": 8}
OLD = reviews(60)
NEW = pd.DataFrame({"text": [f"zzyzx film {index}" for index in range(15)], "label": "added"})


@pytest.fixture(scope="module")
def initial_run(tmp_path_factory):
    return gw.Classifier(**TINY).fit(OLD).save(tmp_path_factory.mktemp("initial") / "run")


def test_update_learns_new_words_and_labels_and_holds_out_only_new_rows(initial_run, tmp_path):
    gw.Classifier(epochs=2).fit(pd.concat([OLD, NEW]), init_from=initial_run, out=tmp_path / "run")
    updated = gw.load(tmp_path / "run")
    assert updated.metrics["split"]["test"] == len(NEW)
    assert updated.predict(["zzyzx"]).tolist() == ["added"]
    assert updated.score(reviews(30, seed=1)) > 0.9
    repeated = gw.Classifier(epochs=1).fit(pd.concat([OLD, NEW]), init_from=tmp_path / "run")
    assert repeated.metrics["scores"] == []


def test_update_on_new_rows_alone_keeps_the_old_labels(initial_run):
    updated = gw.Classifier(epochs=1).fit(NEW[:8], init_from=initial_run)
    assert updated.labels == [*gw.load(initial_run).labels, "added"]
    assert updated.score(OLD) > 0.9
    assert any("forgot" in note for note in updated.metrics["notes"])


def test_incompatible_updates_are_refused(initial_run):
    with pytest.raises(gw.SettingError, match="hidden"):
        gw.Classifier(hidden=16).fit(OLD, init_from=initial_run)
    with pytest.raises(gw.DataError, match="trained on texts"):
        gw.Classifier().fit(slopes(12)[0], [0, 1] * 6, init_from=initial_run)
    with pytest.raises(gw.DataError, match="include lists"):
        gw.Classifier().fit(["a", "b"], [["x", "y"], ["x"]], init_from=initial_run)


def test_update_keeps_the_channel_order_and_the_target_scale(tmp_path):
    sequences, slope = slopes(28)
    old, new = long_table(sequences[:20], slope[:20]), long_table(sequences[20:], slope[20:])
    gw.Classifier(**TINY).fit(old, id="unit", out=tmp_path / "run")
    updated = gw.Classifier(epochs=1).fit(new.iloc[:, ::-1], init_from=tmp_path / "run")
    assert updated.score(old) > 0.8


def test_linear_update_matches_ridge_on_the_residuals():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(10, 200)) / 14, rng.normal(size=(10, 1))
    initial = LinearModel(rng.normal(size=(200, 1)).astype(np.float32), np.ones(1, np.float32))
    ridge = Ridge(0.5, fit_intercept=False).fit(features, targets - initial.predict_scores(features))
    change = initial.update(features, targets, False, 1.0).weights - initial.weights
    np.testing.assert_allclose(change.ravel(), ridge.coef_.ravel(), atol=1e-3)


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_small_solver_matches_linear_svc(is_multi_label):
    rng = np.random.default_rng(0)
    features = sparse.random_array((60, 300), density=0.05, rng=rng, format="csr", dtype=np.float32) / 2
    labels = (rng.random((60, 3)) < 0.3).astype(int) if is_multi_label else np.arange(60) % 3
    expected = OneVsRestClassifier(LinearSVC(C=0.3)).fit(features, labels).decision_function(features)
    actual = LinearModel.fit_classifier(features, labels, 3, 0.3).predict_scores(features)
    np.testing.assert_allclose(actual, expected, atol=0.002)


@pytest.mark.parametrize("row_count, feature_count", [(40, 60), (60, 40)])
@pytest.mark.parametrize("max_leave_one_out_rows", [1, 100])
@pytest.mark.parametrize("useful_count", [2, 30])
def test_ridge_matches_scikit_learn_on_the_useful_features(
    row_count, feature_count, max_leave_one_out_rows, useful_count, monkeypatch
):
    monkeypatch.setattr(linear, "_MAX_LEAVE_ONE_OUT_ROWS", max_leave_one_out_rows)
    monkeypatch.setattr(linear, "_RIDGE_PENALTIES", np.array([1e4, 0.1, 1e3]))
    rng = np.random.default_rng(0)
    features = 1 + rng.normal(size=(row_count, feature_count)).astype(np.float32)
    targets = 5 + features[:, :useful_count] @ rng.normal(size=(useful_count, 3))
    selected = features[:, :2] if useful_count == 2 else features
    expected = Ridge(0.1).fit(selected.astype(float), targets).predict(2 * selected)
    actual = LinearModel.fit_ridge(features, targets, 2).predict_scores(2 * features)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_network_alone_learns_a_new_label_from_few_rows(initial_run):
    updated = gw.Classifier(models="network").fit(pd.concat([OLD, NEW[:8]]), init_from=initial_run)
    assert updated.score(NEW[8:]) == 1


def test_encoder_feeds_both_models_and_is_saved_with_the_run(tmp_path):
    directory, texts = save_tiny_encoder(tmp_path / "encoder"), ["splendid film", "", "dreadful " * 600]
    classifier = gw.Classifier(encoder=directory, epochs=1, hidden=8).fit(OLD[:12], out=tmp_path / "run")
    pipeline = classifier.pipeline
    assert pipeline.linear.weights[-pipeline.pretrained.size :].all()
    assert classifier.metrics["shares"] == pytest.approx({"network": 0.25, "linear": 0.75})
    assert pipeline.network.projection.in_features == pipeline.pretrained.size
    (tmp_path / "encoder").rename(tmp_path / "moved")
    loaded = gw.load(tmp_path / "run")
    assert loaded.pipeline.pretrained.revision == pipeline.pretrained.revision
    np.testing.assert_allclose(loaded.predict_proba(texts), classifier.predict_proba(texts), atol=1e-5)
    assert gw.Classifier(epochs=1).fit(NEW[:4], init_from=tmp_path / "run").pipeline.pretrained
