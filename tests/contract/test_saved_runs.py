"""Saved runs load without unpickling, and corrupt ones are refused."""

import json
import pickle

import pandas as pd
import pytest
import torch

import gatework as gw
from gatework.runs.serialization import _compute_manifest_checksum
from tests.contract.tasks import predict_frame, read_run_contents


def test_a_loaded_run_predicts_the_same_without_unpickling(reference_run, tmp_path, monkeypatch):
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.delattr(module, name)
    loaded = gw.load(reference_run.directory, "cpu")
    monkeypatch.undo()
    assert type(loaded) is type(reference_run.model) and loaded.verdict == reference_run.model.verdict
    pd.testing.assert_frame_equal(
        predict_frame(loaded, reference_run.file),
        predict_frame(reference_run.model, reference_run.file),
        check_exact=True,
    )
    assert read_run_contents(loaded.save(tmp_path)) == read_run_contents(reference_run.directory)
    assert set(read_run_contents(tmp_path)) - {"forecast.csv", "series.csv", "backtest.parquet"} == {
        "run.json",
        "metrics.json",
        "weights.safetensors",
        "report.html",
    }


def test_a_newer_or_corrupt_run_is_refused_with_the_cause(run_copy):
    manifest = json.loads((run_copy / "run.json").read_bytes())
    assert manifest["format_version"] == 3
    for change, message in [
        ({"format_version": 4}, "newer Gatework"),
        ({"weights": "sha256:0"}, "corrupt: weights.safetensors"),
        ({"settings": manifest["settings"] | {"hidden": "wide"}}, "corrupt: run.json has a setting"),
        ({"state": {}}, "corrupt: its state and weights"),
        ({"state": dict.fromkeys(manifest["state"], 3)}, "corrupt: its state and weights"),
    ]:
        checksum = {"checksum": _compute_manifest_checksum(manifest | change)}
        (run_copy / "run.json").write_text(json.dumps(manifest | change | checksum))
        with pytest.raises(gw.DataError, match=message):
            gw.load(run_copy)
    (run_copy / "run.json").write_text(json.dumps(manifest))
    (run_copy / "metrics.json").write_text("{}")
    with pytest.raises(gw.DataError, match=r"corrupt: metrics\.json"):
        gw.load(run_copy)
