"""Every estimator's behaviour in a script, a notebook and scikit-learn."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.metrics import accuracy_score, log_loss, r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score

import gatework as gw
from gatework.training import CheckpointManager
from tests.contract.patches import compute_first_gradients, record_steps
from tests.contract.tasks import TASKS, predict_frame
from tests.tasks.classification.examples import reviews, slopes

DEVICE_AVAILABILITY = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


def test_fit_prints_nothing_and_changes_no_global_state(reference_run):
    before, after = reference_run.global_states
    assert reference_run.output_lines == [] and after == before


TRAIN_ALL_TASKS_SCRIPT = """
import sys
from pathlib import Path
import gatework as gw
from tests.contract.patches import skip_report_rendering
from tests.tasks.forecasting.patches import shorten_forecast_training
from tests.contract.tasks import TASKS, predict_frame

for name, task in TASKS.items():
    file, run = task.write_data(Path(sys.argv[1], f"{name}.txt")), Path(sys.argv[1], name)
    with shorten_forecast_training(), skip_report_rendering():
        task.fit(file, run)
    predict_frame(gw.load(run), file)
    assert "torch._dynamo" not in sys.modules, name
"""


def test_no_task_imports_dynamo(tmp_path):
    command = [sys.executable, "-c", TRAIN_ALL_TASKS_SCRIPT, tmp_path]
    process = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr


def test_different_seeds_give_different_gradients(reference_run):
    first, second = (compute_first_gradients(reference_run.task, reference_run.file, seed) for seed in (0, 1))
    assert not all(map(torch.equal, first, second))


def test_repr_shows_verdict_and_escaped_scores(reference_run, monkeypatch):
    model, unfitted = reference_run.model, clone(reference_run.model)
    assert (
        model.verdict in repr(model)
        and "not fitted" in repr(unfitted)
        and "not fitted" in unfitted._repr_html_()
    )
    assert all(f"<td>{score['model']}</td>" in model._repr_html_() for score in model.metrics["scores"])
    monkeypatch.setitem(model.metrics, "verdict", "<script>")
    monkeypatch.setitem(model.metrics, "scores", [{"model": "<script>"}])
    assert "<script>" not in model._repr_html_()


def test_invalid_calls_raise_specific_errors(reference_run):
    task, file = reference_run.task, reference_run.file
    for call, message in [
        (lambda: task.build_model().predict(file), "not been fitted"),
        (lambda: task.build_model(hiden=3), "'hiden'"),
        (lambda: task.build_model(device="tpu"), "auto, cpu, cuda, mps"),
        (lambda: task.fit(file, resume=True), "requires `out`"),
        (lambda: task.fit(file.with_name("absent")), "absent"),
    ]:
        with pytest.raises(gw.GateworkError, match=message):
            call()


def test_unavailable_device_is_refused(reference_run, command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, stderr = command(*reference_run.task.build_arguments(reference_run.file, "--device=cuda"))
    assert status == 2 and "no cuda device" in stderr and not os.listdir()


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("case", ["small", "large", "custom model", "cuda requested"])
def test_auto_device_trains_small_jobs_on_the_cpu(name, case, tmp_path, monkeypatch):
    task = TASKS[name]
    file = task.write_data(tmp_path / "data.txt")
    open_checkpoints = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr(CheckpointManager, "open", open_checkpoints)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    if case == "large":
        monkeypatch.setattr("gatework.training.device._MIN_GPU_POSITION_COUNT", 50)
    device, hidden = "cuda" if case == "cuda requested" else "auto", 8 if case == "custom model" else None
    with pytest.raises(KeyboardInterrupt):
        task.fit(file, device=device, hidden=hidden)
    expected = "cpu" if case == "small" and name != "caption" else "cuda"
    assert open_checkpoints.call_args.args[-1].type == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "device",
    [
        pytest.param(name, marks=pytest.mark.skipif(not is_available, reason=f"needs {name}"))
        for name, is_available in DEVICE_AVAILABILITY.items()
    ],
)
def test_gpu_run_resumes_and_matches_cpu_predictions(reference_run, device, tmp_path):
    task, file = reference_run.task, reference_run.file
    with record_steps(fail_after=4, checkpoint_at=3), pytest.raises(KeyboardInterrupt):
        task.fit(file, tmp_path, device=device)
    model = task.fit(file, tmp_path, resume=True, device=device)
    pd.testing.assert_frame_equal(
        predict_frame(model, file), predict_frame(gw.load(tmp_path, "cpu"), file), rtol=1e-2, atol=1e-3
    )


def test_classifier_preserves_the_dataframe_index(get_reference_run):
    model, shuffled = get_reference_run("texts").model, reviews(12).iloc[::-2]
    assert model.predict(shuffled).prediction.tolist() == model.predict(shuffled.text).tolist()
    assert model.predict(shuffled).index.equals(shuffled.index)
    assert model.predict_proba(shuffled).index.equals(shuffled.index)


def test_classifier_supports_grid_search():
    data = reviews(60)
    labels = data.label.map(
        {"01": "10", "NA": "2", "=1+1": "3"}
    )  # as text, these sort otherwise than as numbers
    search = GridSearchCV(
        gw.Classifier(epochs=2, hidden=4, models="linear"),
        {"cell": ["gru", "rnn"]},
        scoring="neg_log_loss",
        cv=2,
        error_score="raise",
    ).fit(data[["text"]], labels)
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    assert is_classifier(best) and best.get_params()["cell"] == search.best_params_["cell"]
    assert search.best_score_ > -0.7 and search.classes_.tolist() == ["10", "2", "3"]
    assert best.score(data[["text"]], labels) == accuracy_score(labels, best.predict(data.text)) == 1
    assert best.evaluate(data.text, labels)["log_loss"] == pytest.approx(
        log_loss(labels, best.predict_proba(data.text)), abs=1e-5
    )


def test_classifier_supports_cross_validation():
    sequences, slope = slopes(60)
    model = gw.Classifier(epochs=2, hidden=4)
    assert cross_val_score(model, sequences, slope > 0, scoring="roc_auc", cv=2).min() > 0.9
    assert is_regressor(model.set_params(regression=True))
    score = model.fit(sequences, slope).score(sequences, slope)
    assert score == pytest.approx(r2_score(slope, model.predict(sequences)), abs=1e-5)
