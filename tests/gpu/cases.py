"""What the tests of the Triton backend share, with and without a GPU."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import gatework as gw
from gatework import cells
from gatework.engine.backends.triton import tuning
from gatework.engine.backends.triton.backend import BACKEND as TRITON
from gatework.engine.types import BatchLayout, ScanInputs, ScanSpec, Weights
from tests.engine.cases import SPECS, make_random_case
from tests.engine.test_operations import FUNCTIONS
from tests.nn.test_cell_language import EVERY_FEATURE

REQUIRES_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


def apply_diagonal_recurrence(step, h):
    return torch.tanh(step.input("x") + step.vector("u") * h)


def apply_three_levels(step, h, c):
    """Products at three levels, one of them on a state other than h, and a gate without recurrent weights."""
    a = torch.sigmoid(step.gate("a", c))
    b = torch.tanh(step.recurrent("b", a * h) + step.input("skip"))
    c = a * c + torch.tanh(step.gate("c", b) + step.recurrent("d", h))
    return torch.tanh(c), c


def apply_reduced_levels(step, h, c):
    """A reduction before the first product, between two products, and after the last."""
    a = torch.sigmoid(step.gate("a", c - c.mean(-1, keepdim=True)))
    c = c + torch.tanh(step.gate("b", h * a / a.sum(-1, keepdim=True)))
    return torch.tanh(c - c.mean(-1, keepdim=True)), c


ALL_SPECS = SPECS | {
    "no_products": ScanSpec(gw.nn.Cell(apply_diagonal_recurrence, gates=("x",), vectors=("u",))),
    "three_levels": ScanSpec(gw.nn.Cell(apply_three_levels, ("a", "skip", "b", "c", "d"), ("h", "c"))),
}


REDUCING_SPECS = {
    "layer_norm": ScanSpec(cells.LAYER_NORM_GRU),
    "reduced_levels": ScanSpec(gw.nn.Cell(apply_reduced_levels, ("a", "b"), ("h", "c"))),
    "every_feature": ScanSpec(EVERY_FEATURE, training=True),
}
FEATURE_SPECS = REDUCING_SPECS | {
    "min_gru": ScanSpec(cells.MIN_GRU),
    "zoneout_heads": ScanSpec(cells.parse_cell_id("gru:0.3:2"), training=True),
    "masked": SPECS["masked"],
}


def make_case_with_resets(
    name, step_count, batch_size, hidden_size, directions, layout_name, input_size=None
):
    sizes = (step_count, batch_size, input_size or hidden_size, hidden_size, directions)
    spec, layout, inputs = make_random_case(FEATURE_SPECS[name], *sizes, layout_name, seed=2)
    resets = torch.rand(inputs.x.shape[:-1], generator=torch.Generator().manual_seed(0)) < 0.4
    return spec, layout._replace(resets=resets), inputs


@contextmanager
def use_tf32(is_enabled):
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, is_enabled
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous


@contextmanager
def fill_new_tensors_with_nan():
    """Expose a read of memory that nothing wrote."""
    new_empty = torch.Tensor.new_empty
    with mock.patch.object(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(torch.nan)):
        yield


def select_config(index):
    """Force the preferred kernel (0), the streaming one (-2), or its launch per step (-1)."""
    list_configs = tuning.list_configs
    return mock.patch.object(tuning, "list_configs", lambda *args: [list_configs(*args)[index]])


def check_operations(names, device):
    """Compare element-wise functions and their derivatives with float64, and their extremes with float32."""

    def apply_functions(step, h):
        step.show(**{name: FUNCTIONS[name](step.input(name)) for name in names})
        return h

    magnitudes, extremes = (
        torch.logspace(-12, 1.5, 121),
        torch.tensor([0, 88.5, 89, 200, torch.inf, torch.nan]),
    )
    points = torch.cat([magnitudes, -magnitudes, extremes, -extremes])
    count, size, finite = len(names), len(points), slice(2 * len(magnitudes))
    # With an input of one, each unit of each gate receives one point.
    weight_ih = points.repeat(count)[:, None].to(device).requires_grad_()
    weights = Weights(weight_ih, torch.zeros(count * size, size, device=device))
    x, probe = torch.ones(1, 1, 1, device=device), torch.zeros(1, 1, size, device=device)
    spec = ScanSpec(gw.nn.Cell(apply_functions, gates=tuple(names)), traced=True)
    with use_tf32(False):
        outputs = TRITON.run_scan(spec, BatchLayout(1, 1), ScanInputs(x, [None], [weights], None, [probe]))
        values = torch.cat(outputs.sequences[1:]).view(count, size)
        slopes = torch.autograd.grad(values.sum(), weight_ih)[0].view(count, size).cpu()
    for name, actual, slope in zip(names, values.cpu(), slopes, strict=True):
        exact = points[finite].double().requires_grad_()
        expected = FUNCTIONS[name](exact)
        cancellation = (
            1e-6 if name in ("hardsigmoid", "gelu", "tanh gelu", "mixing", "in place", "clamps") else 0
        )
        # The hardware's exp2 multiplies the rounding error of its argument by that argument.
        tolerances = {"rtol": 5e-6, "atol": cancellation, "msg": lambda text, name=name: f"{name}: {text}"}
        torch.testing.assert_close(actual[finite].double(), expected, **tolerances)
        expected_slope = torch.autograd.grad(expected.sum(), exact)[0]
        torch.testing.assert_close(
            slope[finite].double(), expected_slope, **tolerances | {"rtol": 1e-5, "atol": 1e-6}
        )
        if name in ("sigmoid", "tanh", "exp", "expm1", "log", "log1p", "relu", "softplus", "logsigmoid"):
            tolerances |= {"rtol": 1e-5, "atol": 1e-37, "equal_nan": True}
            torch.testing.assert_close(actual, FUNCTIONS[name](points), **tolerances)
