"""Layers on the Triton backend, together with the rest of PyTorch."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import gatework as gw
from examples.own_cells import SLSTM
from gatework.engine import dispatch
from gatework.engine.backends.triton import compiler, selection
from tests.gpu.cases import REQUIRES_GPU, use_tf32
from tests.nn.parity import (
    KINDS,
    assert_close_results,
    make_layer_pair,
    make_random_state,
    run_forward_backward,
)

pytestmark = REQUIRES_GPU
LENGTHS = [9, 0, 4, 7]


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(9, 4, 6, device="cuda", requires_grad=True)


@pytest.fixture
def wide_layer():
    """Wide enough that its programs wait for each other."""
    with use_tf32(True):
        yield gw.nn.LSTM(6, 200, peephole=True, backend="triton", device="cuda")


def copy_to_reference(layer):
    reference = copy.deepcopy(layer)
    reference.backend = "reference"
    return reference


def measure_error(actual, expected):
    return max(((a - e).norm() / e.norm()).item() for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind, options", [*((kind, {}) for kind in KINDS), ("LSTM", {"proj_size": 7})])
def test_stack_matches_cudnn(kind, options, is_packed, x):
    layer, torch_layer = (
        each.cuda() for each in make_layer_pair(kind, 6, 20, 2, bidirectional=True, **options)
    )
    layer.backend, state = "triton", make_random_state(layer, 4)

    def make_call(module):
        return lambda x, state: module(
            pack_padded_sequence(x, [3, 9, 1, 4], False, False) if is_packed else x, state
        )

    assert_close_results(
        *(run_forward_backward(m, x, state, call=make_call(m)) for m in (layer, torch_layer))
    )


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_error_is_at_most_twice_that_of_cudnn(precision):
    torch.manual_seed(0)
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    layer, torch_layer = (each.to("cuda", dtype) for each in make_layer_pair("LSTM", 64, 256))
    layer.backend, x = "triton", torch.randn(100, 16, 64, device="cuda", dtype=dtype, requires_grad=True)
    expected = run_forward_backward(copy.deepcopy(torch_layer).double(), x.detach().double().requires_grad_())
    with use_tf32(True):
        errors = [measure_error(run_forward_backward(each, x), expected) for each in (layer, torch_layer)]
    assert errors[0] <= 2 * errors[1]


def test_custom_cell_with_dropout_and_trace_matches_reference(x):
    layer = gw.nn.Recurrent(
        SLSTM, 6, 20, 2, dropout=0.3, recurrent_dropout=0.2, backend="triton", device="cuda"
    )

    def run_traced(module):
        torch.manual_seed(1)
        output, _, trace = module(x, lengths=LENGTHS, trace=True)
        return [*trace.values(), trace.gradient_reach(output.square().sum())]

    assert_close_results(run_traced(layer), run_traced(copy_to_reference(layer)))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_autocast_returns_its_dtype_and_float32_gradients(dtype, tolerance, x):
    layer = gw.nn.LSTM(6, 33, 2, peephole=True, backend="triton", device="cuda")
    expected = run_forward_backward(copy_to_reference(layer), x)
    with torch.autocast("cuda", dtype):
        actual = run_forward_backward(layer, x)
    assert (actual[0].dtype, actual[-1].dtype) == (dtype, torch.float32)
    assert measure_error(actual, expected) < tolerance


def test_cell_state_stays_in_float32():
    """In bfloat16 a sum of ones would stop at 256."""
    layer = gw.nn.LSTM(1, 33, backend="triton", device="cuda", dtype=torch.bfloat16)
    for name, parameter in layer.named_parameters():
        torch.nn.init.constant_(parameter, 30 if "bias" in name else 0)
    _, (_, c) = layer(torch.zeros(512, 1, 1, device="cuda", dtype=torch.bfloat16))
    assert (c == 512).all()


def test_stream_and_single_step_match_the_layer(x):
    layer = gw.nn.LSTM(6, 20, peephole=True, backend="triton", device="cuda")
    cell = gw.nn.LSTMCell(6, 20, peephole=True, backend="triton", device="cuda")
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.state_dict().items()})
    stream, stream_state, cell_state = gw.nn.Stream(layer), None, None
    for row in x:
        stream_state, cell_state = stream(row.detach(), stream_state)[1], cell(row, cell_state)
    state = layer(x)[1]
    assert stream.path.name == "compiled"
    assert_close_results([*stream_state, *cell_state], [*state, state[0][0], state[1][0]])
    assert_close_results(*(torch.autograd.grad(c.sum(), x) for c in (cell_state[1], state[1])))


def test_second_derivatives_match_reference(x):
    def differentiate_twice(module):
        (slope,) = torch.autograd.grad(module(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), module.weight_hh_l0)

    layer = gw.nn.GRU(6, 20, backend="triton", device="cuda")
    assert_close_results(differentiate_twice(layer), differentiate_twice(copy_to_reference(layer)))


@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}])
def test_torch_compile_matches_eager(options, wide_layer, x):
    torch.compiler.reset()
    compiled, expected = (
        torch.compile(wide_layer, fullgraph=True, **options),
        run_forward_backward(wide_layer, x),
    )
    for _ in range(3):
        with torch._dynamo.config.patch(allow_rnn=True):
            torch.testing.assert_close(run_forward_backward(wide_layer, x, call=compiled), expected)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_cuda_graph_replays_a_training_step(lengths, wide_layer, x):
    def run_step():
        output = wide_layer(x, lengths=lengths)[0]
        return output.detach(), *torch.autograd.grad(output.square().sum(), [x, *wide_layer.parameters()])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    with torch.cuda.graph(graph, stream=stream):
        captured = run_step()
    for _ in range(2):
        x.data.normal_()
        graph.replay()
        torch.testing.assert_close(captured, run_step(), rtol=0, atol=0)


def test_concurrent_streams_give_the_same_results(wide_layer):
    x = torch.randn(300, 64, 6, device="cuda")

    def run_on_new_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            return [wide_layer(x * 1)[0] for _ in range(5)][-1].cpu()

    expected, setting = wide_layer(x)[0].cpu(), torch.backends.cuda.matmul.fp32_precision
    with ThreadPoolExecutor(4) as threads:
        assert all(torch.equal(actual, expected) for actual in threads.map(run_on_new_stream, range(4)))
    assert torch.backends.cuda.matmul.fp32_precision == setting


def test_training_step_does_not_synchronize(wide_layer, x):
    wide_layer(x)[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        wide_layer(x, lengths=LENGTHS)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len({parameter.grad.untyped_storage().data_ptr() for parameter in wide_layer.parameters()}) == 5


def test_the_choice_of_backend_can_be_measured_inside_a_backward_pass(x, monkeypatch, tmp_path):
    monkeypatch.setenv("GATEWORK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(selection, "_choices", {})
    monkeypatch.setattr(dispatch, "BACKENDS", {"triton": dispatch.BACKENDS["triton"]} | dispatch.BACKENDS)
    layer = gw.nn.GRU(6, 24, device="cuda")
    output = checkpoint(lambda x: layer(x)[0], x, use_reentrant=True)
    output.sum().backward()
    (expected,) = torch.autograd.grad(copy_to_reference(layer)(x)[0].sum(), x)
    torch.testing.assert_close(x.grad, expected, rtol=1e-4, atol=1e-5)
    assert len(list(tmp_path.glob("*.choice"))) == 2


def test_requested_backend_raises_where_it_cannot_run(wide_layer, x):
    with (
        mock.patch.object(compiler, "get_unavailable_reason", lambda _: "Triton is not installed"),
        pytest.raises(RuntimeError, match="Triton is not installed"),
    ):
        wide_layer(x)
    with pytest.raises(RuntimeError, match=r"a tensor is torch\.float64"):
        wide_layer.double()(x.double())
