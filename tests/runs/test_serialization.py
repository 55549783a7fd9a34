import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gatework as gw
from gatework.runs import (
    CorruptRunError,
    SavedRun,
    check_output_directory,
    compute_fingerprint,
    get_next_run_directory,
    read_run,
    write_run,
)

RUN = SavedRun(
    "toy", {"name": "기온"}, {"size": np.int64(2)}, {"w": np.eye(2, 3).T}, {"mae": np.nan}, "sha256:0"
)


def test_run_round_trips(tmp_path):
    write_run(tmp_path, RUN, {"report.html": lambda path: path.write_text("page")})
    run = read_run(tmp_path)
    assert (run.settings, run.state, run.metrics) == ({"name": "기온"}, {"size": 2}, {"mae": None})
    np.testing.assert_array_equal(run.weights["w"], RUN.weights["w"])
    assert len(list(tmp_path.iterdir())) == 4


def test_a_run_is_replaced_only_on_request_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_run(tmp_path, RUN, {"forecast.csv": Path.touch})
    with pytest.raises(gw.SettingError, match="overwrite=True"):
        write_run(tmp_path, RUN)
    write_run(tmp_path, replace(RUN, task="other"), overwrite=True)
    assert read_run(tmp_path).task == "other"
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "forecast.csv").exists()


def test_failed_save_preserves_the_old_run(tmp_path):
    def raise_disk_full(path):
        raise OSError(28, "No space left on device")

    write_run(tmp_path, RUN)
    with pytest.raises(gw.SettingError, match="No space"):
        write_run(tmp_path, replace(RUN, task="other"), {"report.html": raise_disk_full}, overwrite=True)
    assert read_run(tmp_path).task == "toy"


def test_file_in_the_output_path_is_detected_early(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(gw.SettingError, match="is a file"):
        check_output_directory(tmp_path / "file" / "run")


def test_default_directory_is_the_next_unused_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(get_next_run_directory("demo"), RUN)
    assert get_next_run_directory("demo") == Path("runs/demo-2")


@pytest.mark.parametrize("name", ["run.json", "metrics.json", "weights.safetensors"])
@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_missing_or_truncated_file_is_named(tmp_path, name, corrupt_file):
    corrupt_file(write_run(tmp_path, RUN) / name)
    with pytest.raises(gw.DataError, match=name):
        read_run(tmp_path)


@pytest.mark.parametrize(
    "change, message",
    [({"format_version": 4}, "newer Gatework"), ({"state": 3}, "corrupt"), ({}, "'toy' run")],
)
def test_unreadable_run_error_names_the_cause(tmp_path, change, message):
    manifest = write_run(tmp_path, RUN) / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | change))
    with pytest.raises(gw.DataError, match=message):
        gw.load(tmp_path)


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("run.json", '"size": 2', '"size": 3'),
        ("run.json", '"format_version": 3', '"format_version": 1'),
        ("run.json", '"checksum"', '"checksun"'),
        ("metrics.json", "null", "0.1"),
    ],
)
def test_a_changed_value_fails_the_checksum(tmp_path, name, old, new):
    path = write_run(tmp_path, RUN) / name
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(gw.DataError, match=f"{name} does not match its checksum"):
        read_run(tmp_path)


def test_converted_line_endings_pass_the_checksum(tmp_path):
    for path in write_run(tmp_path, RUN).glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_run(tmp_path).state == {"size": 2}


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"vectors": "/data/glove.txt"}, {"vectors": "glove.txt"}),
        ({"encoder": "/models/clip"}, {"encoder": "clip"}),
        ({"encoder": "org/clip", "separator": "/"}, {"encoder": "org/clip", "separator": "/"}),
        ({"vectors": "caf\udce9.txt"}, {"vectors": "caf\udce9.txt"}),
    ],
)
def test_paths_are_saved_without_their_directory(tmp_path, settings, expected):
    assert read_run(write_run(tmp_path, replace(RUN, settings=settings))).settings == expected


def test_fingerprint_depends_on_part_boundaries():
    assert compute_fingerprint(["ab", "c"]) != compute_fingerprint(["a", "bc"])


def test_corrupt_run_error_survives_a_broadcast_between_ranks():
    error = pickle.loads(pickle.dumps(CorruptRunError("run", "the cause")))
    assert isinstance(error, gw.DataError) and "The run in run is corrupt: the cause." in str(error)
