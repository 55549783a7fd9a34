"""Two torchrun launchers on loopback, each in its own directory. Both restart their worker once."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gatework as gw
from tests.contract.patches import compute_first_gradients, train_linear_model
from tests.contract.tasks import TASKS, read_run_contents


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """Run the workers, and return their working directories in rank order."""
    directories = [tmp_path_factory.mktemp("node") for _ in range(2)]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    arguments = (
        "-m torch.distributed.run --nnodes=2 --max-restarts=1 --local-addr=127.0.0.1 --rdzv-backend=c10d "
        f"--rdzv-endpoint=127.0.0.1:{find_free_port()} --rdzv-id=test -m tests.contract.worker"
    )
    # The workers import the same gatework as this process, whichever one is installed.
    import_path = os.pathsep.join([str(Path(__file__).parents[2]), str(Path(gw.__file__).parents[1])])
    # torchrun sets the thread count only for a node that has several workers.
    environment = {"PYTHONPATH": import_path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        launchers = []
        for directory in directories:
            for name, task in TASKS.items():
                task.write_data(directory / f"{name}.txt")
            log_file = stack.enter_context((directory / "stderr").open("w"))
            launcher = subprocess.Popen(
                [sys.executable, *arguments.split()],
                cwd=directory,
                env=os.environ | environment,
                stderr=log_file,
            )
            launchers.append(stack.enter_context(launcher))
            stack.callback(launcher.terminate)
        exit_codes = [launcher.wait(timeout=900) for launcher in launchers]
    errors = "\n".join((directory / "stderr").read_text(encoding="utf-8") for directory in directories)
    assert exit_codes == [0, 0] and "reducer.cpp" not in errors, errors
    return sorted(directories, key=lambda directory: read_attempts(directory)[0]["rank"])


def read_attempts(directory):
    return [json.loads(line) for line in (directory / "attempts.jsonl").read_text().splitlines()]


def test_workers_rejoin_although_their_restart_counts_differ(directories):
    assert [read_attempts(directory)[1] for directory in directories] == [
        {"rank": 0, "restart_count": 1},
        {"rank": 1, "restart_count": 0},
    ]


def test_only_rank_0_writes_run_directories(directories):
    assert {path.name for path in directories[1].iterdir() if path.is_dir()} == {"images"}


@pytest.mark.parametrize("name", TASKS)
def test_every_rank_has_the_single_process_gradients(directories, name):
    expected = compute_first_gradients(TASKS[name], directories[0] / f"{name}.txt")
    assert any(gradient.any() for gradient in expected)
    for directory in directories:
        actual = safetensors.torch.load_file(directory / f"{name}-gradients")
        torch.testing.assert_close(
            [actual[key] for key in sorted(actual, key=int)], expected, rtol=1e-4, atol=1e-6
        )


@pytest.mark.parametrize("name", TASKS)
def test_restarted_workers_resume_bitwise_and_only_rank_0_prints(directories, name):
    resumed, reference = (directories[0] / f"{name}-{suffix}" for suffix in ("resumed", "reference"))
    assert [(directory / f"{name}-steps").read_text() for directory in directories] == ["2", "2"]
    assert read_run_contents(resumed) == read_run_contents(reference)
    first, second = ((directory / f"{name}-stdout").read_text(encoding="utf-8") for directory in directories)
    assert json.loads(first)["verdict"] == gw.load(reference).verdict and second == ""


def test_all_ranks_select_the_same_models_after_a_restart(directories):
    resumed = read_run_contents(directories[0] / "selection-resumed")
    assert resumed == read_run_contents(directories[0] / "selection-reference")
    first, second = ((directory / "selection.csv").read_text() for directory in directories)
    assert first == second
    assert not all(score["weight"] for score in resumed["metrics.json"]["scores"])


def test_a_batch_may_have_fewer_rows_than_there_are_processes(directories):
    for directory in directories:
        torch.testing.assert_close(
            safetensors.torch.load_file(directory / "line"), dict(train_linear_model())
        )
