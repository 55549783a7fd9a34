"""The worker script of test_torchrun.py. The first attempt ends by killing rank 0."""

import io
import json
import os
import signal
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import safetensors.torch
import torch

from gatework.cli.main import main
from gatework.training import CheckpointManager
from gatework.training.distributed import DistributedContext
from tests.contract.patches import (
    compute_first_gradients,
    raise_interrupt,
    record_steps,
    skip_report_rendering,
    train_linear_model,
)
from tests.contract.tasks import MODEL_SELECTION, TASKS
from tests.tasks.forecasting.patches import shorten_forecast_training, use_real_model_selection

RANK = int(os.environ["RANK"])
ATTEMPT_LOG = Path("attempts.jsonl")
IS_FIRST_ATTEMPT = not ATTEMPT_LOG.exists()


def run_cli(arguments):
    sys.argv = ["gatework", *arguments]
    with redirect_stdout(io.StringIO()) as stdout, suppress(SystemExit):
        main()
    return stdout.getvalue()


def kill_main_process():
    pause_marker = Path("..", "rank-1-paused")
    if RANK == 0:
        while not pause_marker.exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    pause_marker.touch()
    # As during a long computation, this worker does not fail, so its launcher counts no restart.
    signal.pause()


with ATTEMPT_LOG.open("a") as log_file:
    restart_count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print(json.dumps({"rank": RANK, "restart_count": restart_count}), file=log_file)
with shorten_forecast_training(), skip_report_rendering():
    safetensors.torch.save_file(
        train_linear_model(CheckpointManager(DistributedContext.initialize(torch.device("cpu")))),
        "line",
    )
    with use_real_model_selection():
        file = Path("forecast.txt")
        if IS_FIRST_ATTEMPT:
            with record_steps() as steps:
                MODEL_SELECTION.fit(file, "selection-reference")
            with (
                record_steps(fail_after=len(steps) // 3 + 1, checkpoint_at=len(steps) // 3),
                suppress(KeyboardInterrupt),
            ):
                MODEL_SELECTION.fit(file, "selection-resumed")
        else:
            model = MODEL_SELECTION.fit(file, "selection-resumed", resume=True)
            model.predict().to_csv("selection.csv")
    for name, task in TASKS.items():
        file = Path(f"{name}.txt")
        arguments = task.build_arguments(file, "--out", f"{name}-resumed", "--resume", "--json")
        if IS_FIRST_ATTEMPT:
            gradients = {
                str(index): gradient for index, gradient in enumerate(compute_first_gradients(task, file))
            }
            safetensors.torch.save_file(gradients, f"{name}-gradients")
            with record_steps() as steps:
                task.fit(file).save(f"{name}-reference")
            late_step, is_last = len(steps) - 2, name == list(TASKS)[-1]
            with record_steps(
                fail_after=late_step + 1,
                inject_fault=kill_main_process if is_last else raise_interrupt,
                checkpoint_at=late_step,
            ):
                run_cli(arguments)
        else:
            with record_steps() as steps:
                Path(f"{name}-stdout").write_text(run_cli(arguments), encoding="utf-8")
            Path(f"{name}-steps").write_text(str(len(steps)))
