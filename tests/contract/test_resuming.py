"""Interrupted runs resume bitwise identically, and no saved work is overwritten."""

import json
import math
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.numpy

import gatework as gw
from gatework.training import TrainingError, memory
from gatework.training.trainer import Trainer
from tests.contract.patches import record_steps, skip_report_rendering
from tests.contract.tasks import MODEL_SELECTION, read_run_contents
from tests.tasks.forecasting.patches import use_real_model_selection


@pytest.fixture(autouse=True)
def _skip_report_rendering():
    with skip_report_rendering():
        yield


def read_checkpoints(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("checkpoint*")}


@contextmanager
def simulate_full_disk():
    """Yield a function after whose call no file can grow past 100 bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_resume_is_bitwise_identical_after_interrupt_full_disk_and_nan_loss(reference_run, command, tmp_path):
    task, file, out, all_steps = reference_run.task, reference_run.file, tmp_path / "run", reference_run.steps
    early_step, late_step, train_step = len(all_steps) // 3, len(all_steps) - 2, Trainer.train_step
    # The last step of a stage writes a checkpoint of its own, which would supersede that of `early_step`.
    early_step -= all_steps[early_step] != all_steps[early_step + 1]
    with record_steps(fail_after=early_step + 1, checkpoint_at=early_step), pytest.raises(KeyboardInterrupt):
        task.fit(file, out)

    saved_checkpoints = read_checkpoints(out)
    with (
        pytest.raises(gw.SettingError, match=r"Cannot save the run .* too large"),
        simulate_full_disk() as fill_disk,
        record_steps(fail_after=0, inject_fault=fill_disk, checkpoint_at=1),
    ):
        task.fit(file, out, resume=True)
    assert read_checkpoints(out) == saved_checkpoints

    def inject_nan(trainer, loss):
        factor = math.nan if early_step + len(steps) == late_step else 1
        train_step(trainer, loss._replace(objective=loss.objective * factor))

    with (
        patch.object(Trainer, "train_step", inject_nan),
        record_steps(checkpoint_at=late_step - early_step) as steps,
        pytest.raises(TrainingError, match=r"loss of .* became nan at step .* learning rate"),
    ):
        task.fit(file, out, resume=True)
    assert steps == all_steps[early_step:late_step]

    with record_steps() as steps:
        assert command(*task.build_arguments(file, "--out", out, "--resume"))[0] == 0
    assert steps == all_steps[late_step:]
    assert read_run_contents(out) == read_run_contents(reference_run.directory)


def test_first_epoch_is_checkpointed_and_changed_arguments_are_refused(reference_run, command, tmp_path):
    task, file = reference_run.task, reference_run.file
    with patch.object(Trainer, "end_epoch", side_effect=KeyboardInterrupt):
        status, _, stderr = command(*task.build_arguments(file))
    (out,) = Path("runs").iterdir()
    assert status == 130 and "--resume" in stderr
    assert safetensors.numpy.load_file(out / "checkpoint-00000.safetensors")

    saved_checkpoints, other_file = (
        read_checkpoints(out),
        task.write_data(tmp_path / "other_file.txt", seed=1),
    )
    for arguments, message in [
        (task.build_arguments(file, "--out", out), "unfinished run"),
        (task.build_arguments(file, "--resume", "--hidden=9"), "--hidden was 8 and is now 9"),
        (task.build_arguments(other_file, "--resume", "--out", out), "the data has changed"),
        (["predict", out, file], "--resume"),
    ]:
        status, stdout, stderr = command(*arguments)
        assert (status, stdout) == (2, "") and message in stderr
    assert read_checkpoints(out) == saved_checkpoints

    with record_steps(fail_after=0):
        assert f"Resuming the run in {out}" in command(*task.build_arguments(file, "--resume"))[2]


def test_finished_run_is_not_retrained_or_replaced_without_overwrite(reference_run, run_copy, command):
    arguments = reference_run.task.build_arguments(reference_run.file, "--out", run_copy)
    with record_steps() as steps:
        status, stdout, _ = command(*arguments, "--resume")
        assert status == 0 and reference_run.model.verdict in stdout
        assert "--seed was 0 and is now 1" in command(*arguments, "--resume", "--seed=1")[2]
        assert "--overwrite" in command(*arguments)[2]
        with pytest.raises(gw.SettingError, match="overwrite=True"):
            reference_run.task.fit(reference_run.file, run_copy)
    with record_steps(fail_after=0):
        assert command(*arguments, "--overwrite")[0] == 130
    assert not steps
    assert read_run_contents(run_copy).items() >= read_run_contents(reference_run.directory).items()


def test_a_resumed_forecast_selects_the_same_models(tmp_path):
    file = MODEL_SELECTION.write_data(tmp_path / "data.csv")
    with use_real_model_selection():
        with record_steps() as all_steps:
            model = MODEL_SELECTION.fit(file, tmp_path / "reference")
        # One interruption during the backtest, and one just before the end.
        for step_count in (len(all_steps) // 3, len(all_steps) - len(all_steps) // 3 - 2):
            with (
                record_steps(fail_after=step_count, checkpoint_at=step_count),
                pytest.raises(KeyboardInterrupt),
            ):
                MODEL_SELECTION.fit(file, tmp_path / "run", resume=True)
        with record_steps() as steps:
            MODEL_SELECTION.fit(file, tmp_path / "run", resume=True)
    assert steps == all_steps[-2:] and read_run_contents(tmp_path / "run") == read_run_contents(
        tmp_path / "reference"
    )
    assert not all(score["weight"] for score in model.metrics["scores"])


def test_network_that_exceeds_memory_is_refused_before_allocation(reference_run, command, monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 10**9)
    with record_steps() as steps:
        status, _, stderr = command(
            *reference_run.task.build_arguments(reference_run.file, "--hidden=2048", "--layers=8")
        )
    assert status == 2 and "1.0 GB is free" in stderr and "--hidden" in stderr
    assert not steps and not os.listdir()


def test_directory_lock_is_held_until_its_process_exits(get_reference_run, command):
    task, file, _, model, *_ = get_reference_run("tag")
    lock_script = (
        "from pathlib import Path\n"
        "from gatework.runs.directory import lock_directory\n"
        "with lock_directory(Path('run')): input('\\n')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", lock_script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        for flags in ([], ["--resume"], ["--overwrite"]):
            status, _, stderr = command(*task.build_arguments(file, "--out", "run", *flags))
            assert status == 2 and "another process" in stderr
        with pytest.raises(gw.SettingError, match="another process"):
            model.save("run", overwrite=True)
        child.kill()
        child.wait()
    assert read_run_contents(model.save("run")) == read_run_contents(get_reference_run("tag").directory)


def test_an_experiment_resumes(command):
    for part in ("train", "valid", "test"):
        Path(f"ptb.{part}.txt").write_text("a b c b a c\n" * 130)
    arguments = ["reproduce", "ptb", "--data", ".", "--epochs", 2, "--json"]
    with record_steps(fail_after=5, checkpoint_at=4):
        assert command(*arguments)[0] == 130
    with record_steps() as steps:
        resumed, reference = (json.loads(command(*arguments, *flags)[1])[0] for flags in (["--resume"], []))
    assert len(steps) == 2 + 6 and resumed["test_perplexity"] == reference["test_perplexity"]
