"""Which backend a CUDA tensor gets. Fake tensors or the CPU backend stand in, so no GPU is needed."""

import runpy
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import gatework as gw
from gatework import _experimental
from gatework.engine import dispatch
from gatework.engine.backends import compiled
from gatework.engine.backends.triton import backend, compiler, selection


@pytest.mark.parametrize(
    "switch, reason, expected",
    [
        ("0", None, ["pytorch", "reference"]),
        ("1", None, ["compiled", "compiled"]),
        ("1", "cuDNN is faster", ["pytorch", "compiled"]),
        ("1", "Triton is not installed", ["pytorch", "reference"]),
    ],
)
def test_the_switch_selects_triton_where_it_can_run(switch, reason, expected, monkeypatch):
    layers = [gw.nn.LSTM(3, 4), gw.nn.LSTM(3, 4, peephole=True)]
    monkeypatch.setenv("GATEWORK_EXPERIMENTAL_GPU", switch)
    is_enabled = runpy.run_path(_experimental.__file__)["IS_GPU_ENABLED"]
    monkeypatch.setattr(_experimental, "IS_GPU_ENABLED", is_enabled)
    monkeypatch.setattr(dispatch, "BACKENDS", runpy.run_path(dispatch.__file__)["BACKENDS"])
    is_slower = reason == "cuDNN is faster"
    monkeypatch.setattr(compiler, "get_unavailable_reason", lambda _: None if is_slower else reason)
    monkeypatch.setattr(backend, "is_cudnn_faster", lambda r, _: is_slower and not r.stack.spec.cell.vectors)
    monkeypatch.setattr(compiled, "PLAIN_TENSOR_TYPES", (FakeTensor,))
    with FakeTensorMode():
        x = torch.empty(5, 2, 3, device="cuda")
        for layer in layers:
            for name, weight in layer.named_parameters():
                setattr(layer, name, torch.nn.Parameter(torch.empty(weight.shape, device="cuda")))
    paths = [layer.path(x) for layer in layers]
    assert [path.name for path in paths] == expected
    assert reason is None or all(reason in path.reason for path in paths if path.name != "compiled")


@pytest.fixture
def time_backends(monkeypatch, tmp_path):
    """Make the CPU backend ask for the choice as the Triton backend does, and record the measurements."""
    cpu = dispatch.get_backend("cpu")

    def get_unsupported_reason(request):
        return "PyTorch is faster" if selection.is_cudnn_faster(request, cpu) else None

    monkeypatch.setenv("GATEWORK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(selection, "_choices", {})
    monkeypatch.setattr(selection, "_describe_device", str)
    monkeypatch.setattr(cpu, "get_unsupported_reason", get_unsupported_reason)
    with mock.patch.object(selection, "time_backends", wraps=selection.time_backends) as function:
        yield function


def test_the_faster_backend_is_measured_once_for_each_class_of_shapes(time_backends):
    layer = gw.nn.GRU(3, 4)
    time_backends.side_effect = [[1.0, 2.0], [2.0, 1.0], [2.0, 1.0]]
    for _ in range(2):
        paths = [layer.path(torch.zeros(*shape, 3)).name for shape in [(8, 4), (31, 7), (32, 4), (8, 8)]]
        assert paths == ["pytorch", "pytorch", "compiled", "compiled"]
        selection._choices.clear()  # as in a new process
    assert gw.nn.GRU(3, 4, reset_after=False).path(torch.zeros(8, 4, 3)).name == "compiled"
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True):
        assert layer.path(torch.zeros(8, 4, 3)).name == "compiled"
    assert time_backends.call_count == 3


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("layout", ["padded", "lengths", "packed", "step"])
def test_a_measurement_changes_no_gradient_or_random_number(layout, time_backends):
    options = {"bidirectional": True, "proj_size": 2, "dropout": 0.5, "batch_first": True}
    layer = gw.nn.LSTMCell(3, 4) if layout == "step" else gw.nn.LSTM(3, 4, 2, **options)
    x = torch.randn(2, 5, 3)
    arguments = {
        "padded": [x],
        "lengths": [x, None, [5, 0]],
        "packed": [pack_padded_sequence(x, [5, 2], batch_first=True)],
        "step": [x[:, 0]],
    }[layout]

    def run_step():
        torch.manual_seed(0)
        state = checkpoint(lambda: layer(*arguments), use_reentrant=False)[1]
        loss = state[0].sum()
        return torch.autograd.grad(loss, list(layer.parameters())), torch.rand(3)

    torch.testing.assert_close(run_step(), run_step(), rtol=0, atol=0)
    assert time_backends.call_count == 1
    assert all(parameter.grad is None for parameter in layer.parameters())
