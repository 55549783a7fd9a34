"""On an asynchronous device, a training step never waits for queued work."""

import traceback
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import gatework as gw
from gatework.engine import dispatch
from gatework.engine.backends import reference
from gatework.training import device, trainer
from tests.contract.simulated_mps import SimulatedMpsMode, is_on_device, simulate_mps
from tests.contract.tasks import TASKS
from tests.tasks.classification.examples import long_table, reviews, slopes

# Each reads a value on the host, or has a result whose size depends on the values.
_READING_FUNCTIONS = {
    *("item", "tolist", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "masked_select", "unique", "bincount", "coalesce", "sparse_coo_tensor"),
}


def make_step_labels(seed):
    table = long_table(*slopes(60, seed))
    return table.assign(label=np.resize(["up", "down", "", "down", "up"], len(table))).to_csv(index=False)


def make_label_sets(seed):
    texts = enumerate(reviews(90, seed).text)
    return "".join(f"__label__a{index % 2} __label__b{index % 3} {text}\n" for index, text in texts)


def make_sequence_classes(seed):
    sequences, slope = slopes(60, seed)
    return long_table(sequences, np.where(slope > 0, "up", "down")).to_csv(index=False)


ALL_TASKS = TASKS | {
    "label_sets": replace(TASKS["texts"], make_data=make_label_sets),
    "sequence_classes": replace(TASKS["sequences"], make_data=make_sequence_classes),
    "step_labels": replace(TASKS["sequences"], make_data=make_step_labels),
}


class SynchronizationMode(SimulatedMpsMode):
    """Records the source line of each call that would synchronize on CUDA."""

    def __init__(self):
        super().__init__()
        self.is_recording, self.source_lines = False, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "pin_memory":
            return args[0]
        if name == "__get__" and function.__self__ is Tensor.is_cuda:
            return is_on_device(args[0])
        result = super().__torch_function__(function, types, args, kwargs)
        if self.is_recording and is_synchronizing(name, args, kwargs, result):
            frame = [f for f in traceback.extract_stack() if f.filename.startswith(gw.__path__[0])][-1]
            if frame.filename != reference.__file__:  # On CUDA, Triton runs those cells.
                self.source_lines.add(f"{frame.filename}:{frame.lineno}")
        return result


def is_synchronizing(name, args, kwargs, result):
    if name == "to":
        is_upload = is_on_device(result) and kwargs.get("non_blocking")
        return is_on_device(result) != is_on_device(args[0]) and not is_upload
    if name in ("tensor", "as_tensor", "new_tensor"):
        return is_on_device(result) and not any(result is argument for argument in args)
    if name in ("__getitem__", "__setitem__") and is_on_device(args[0]):
        indices = [index for index in tree_leaves(args[1]) if isinstance(index, Tensor)]
        return any(index.dtype == torch.bool or not is_on_device(index) for index in indices)
    return name in _READING_FUNCTIONS and any(map(is_on_device, tree_leaves(args)))


def run_second_step(task, file, device_name, context):
    """Train until the first network's second step is done. Its forward pass and update run in `context`."""

    def train_two_steps(self, epoch_index, batches, compute_loss):
        batch = next(iter(batches))
        self.train_step(compute_loss(batch))
        with context:
            self.train_step(compute_loss(batch))
        raise KeyboardInterrupt

    with patch.object(trainer.Trainer, "train_epoch", train_two_steps), pytest.raises(KeyboardInterrupt):
        task.fit(file, device=device_name)


@pytest.mark.parametrize("name", ALL_TASKS)
def test_a_step_does_not_synchronize_on_a_simulated_device(name, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_ASYNCHRONOUS_DEVICE_TYPES", ["mps"])
    file = ALL_TASKS[name].write_data(tmp_path / "data.txt")
    with simulate_mps(SynchronizationMode) as mode:
        run_second_step(ALL_TASKS[name], file, "mps", patch.object(mode, "is_recording", True))
    assert not mode.source_lines


@contextmanager
def raise_on_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", ALL_TASKS)
def test_a_step_does_not_synchronize_on_cuda(name, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_ASYNCHRONOUS_DEVICE_TYPES", ["cuda"])
    monkeypatch.setattr(dispatch, "BACKENDS", {"triton": dispatch.BACKENDS["triton"]} | dispatch.BACKENDS)
    file = ALL_TASKS[name].write_data(tmp_path / "data.txt")
    run_second_step(ALL_TASKS[name], file, "cuda", raise_on_synchronization())
