"""Helpers that compare the results and gradients of a layer with those of `torch.nn`'s."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

import gatework as gw

KINDS = ("RNN", "LSTM", "GRU")


def make_layer_pair(kind, *args, **options):
    gw_layer, torch_layer = (getattr(namespace, kind)(*args, **options) for namespace in (gw.nn, torch.nn))
    gw_layer.load_state_dict(torch_layer.state_dict())
    return gw_layer, torch_layer


def get_float_tensors(nested):
    return [t for t in tree_leaves(nested) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def make_random_state(layer, *batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    widths = [layer.proj_size or layer.hidden_size] + [layer.hidden_size] * (len(layer.cell.states) - 1)
    state = [torch.randn(count, *batch, width).to(layer.weight_ih_l0).requires_grad_() for width in widths]
    return state[0] if len(state) == 1 else tuple(state)


def compute_weighted_sum(results):
    """Random weights, because all ones would hide indexing mistakes."""
    generator = torch.Generator().manual_seed(1)
    return sum(
        (t * torch.randn(t.shape, generator=generator).to(t)).sum() for t in get_float_tensors(results)
    )


def run_forward_backward(layer, *args, call=None, **options):
    """Return a call's results, and their gradient for each argument and parameter that has one."""
    torch.manual_seed(2)
    results = (layer if call is None else call)(*args, **options)
    sources = [t for t in [*get_float_tensors(args), *layer.parameters()] if t.requires_grad]
    packing = [t for r in results if isinstance(r, PackedSequence) for t in r[1:] if t is not None]
    return [
        *get_float_tensors(results),
        *packing,
        *torch.autograd.grad(compute_weighted_sum(results), sources),
    ]


def assert_close_results(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False, check_device=False)


REQUIRES_TORCHSCRIPT = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)
