"""Quantized layers, 16-bit layers and autocast, against the float64 reference."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence

import gatework as gw
from gatework.engine.backends.cpu.precision import resolve_matmul_dtype
from tests.nn.parity import get_float_tensors, make_random_state, run_forward_backward

LAYERS = {
    "lstm": lambda **options: gw.nn.LSTM(37, 70, 2, proj_size=45, peephole=True, **options),
    "gru": lambda **options: gw.nn.GRU(3, 50, 2, reset_after=False, bias=False, **options),
}
for_each_layer = pytest.mark.parametrize("create_layer", LAYERS.values(), ids=LAYERS)


class CustomGRU(torch.nn.GRU):
    def forward(self, x):
        return -super().forward(x)[0]


def make_reference(layer):
    reference = copy.deepcopy(layer).double()
    reference.backend = "reference"
    return reference


def to_double(value):
    if isinstance(value, tuple):
        return value.double() if hasattr(value, "batch_sizes") else tuple(map(to_double, value))
    return value.detach().double().requires_grad_(value.requires_grad)


def compute_relative_error(actual, expected):
    pairs = zip(get_float_tensors(actual), get_float_tensors(expected), strict=True)
    return max(float((a - e).detach().norm() / e.detach().norm()) for a, e in pairs)


@for_each_layer
@torch.no_grad()
def test_a_quantized_layer_is_close_to_the_reference_in_every_layout(create_layer):
    layer = create_layer(bidirectional=True, batch_first=True)
    quantized, reference = gw.nn.quantize(layer), make_reference(layer)
    x, lengths, state = torch.randn(4, 9, layer.input_size), [3, 9, 1, 5], make_random_state(layer, 4)
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    calls = [((x,), {}), ((x[0],), {}), ((packed, state), {}), ((x, state), {"lengths": [3, 9, 0, 5]})]
    for args, options in calls:
        error = compute_relative_error(quantized(*args, **options), reference(*to_double(args), **options))
        assert 1e-4 < error < 0.02
    if resolve_matmul_dtype("int8") == "int8":
        assert quantized.path(x) == ("compiled", "the matrix products are int8")


@for_each_layer
def test_a_quantized_stream_matches_its_layer(create_layer):
    quantized = gw.nn.quantize(create_layer())
    stream, x, state, outputs = gw.nn.Stream(quantized), torch.randn(6, 2, quantized.input_size), None, []
    for step in x:
        output, state = stream(step, state)
        outputs.append(output)
    torch.testing.assert_close((torch.stack(outputs), state), quantized(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
@pytest.mark.skipif(torch.backends.quantized.engine == "none", reason="PyTorch has no quantized engine")
@torch.no_grad()
def test_the_int8_error_is_no_larger_than_pytorchs():
    model, x = torch.nn.Sequential(torch.nn.GRU(64, 96)), torch.randn(12, 3, 64)
    peer, expected = torch.ao.quantization.quantize_dynamic(model, {torch.nn.GRU}), model(x)
    assert compute_relative_error(gw.nn.quantize(model)(x), expected) < compute_relative_error(
        peer(x), expected
    )


def test_quantize_returns_a_copy_that_saves_loads_and_follows_changes():
    model, other = (torch.nn.Sequential(torch.nn.Linear(3, 40), CustomGRU(40, 64)) for _ in range(2))
    x = torch.randn(5, 2, 3)
    with torch.inference_mode():
        quantized, loaded = gw.nn.quantize(model), gw.nn.quantize(other)
    expected = quantized(x)
    assert type(model[1]) is CustomGRU and model.training and model[0].weight.requires_grad
    assert isinstance(quantized[1], CustomGRU) and not expected.requires_grad
    assert compute_relative_error(expected, model(x)) < 0.02
    assert quantized.state_dict()["1.weight_hh_l0_int8"].dtype is torch.int8
    assert len(pickle.dumps(quantized)) < 0.4 * len(pickle.dumps(model))

    assert not torch.equal(loaded(x), expected)
    loaded.load_state_dict(quantized.state_dict())
    for duplicate in (loaded, pickle.loads(pickle.dumps(quantized)), gw.nn.quantize(quantized)):
        assert torch.equal(duplicate(x), expected)


def test_gradients_and_traces_use_the_dequantized_weights():
    layer, x = gw.nn.GRU(40, 33), torch.randn(5, 2, 40, requires_grad=True)
    quantized = gw.nn.quantize(layer)
    layer.load_state_dict({name: getattr(quantized, name) for name in layer.state_dict()})
    assert "dequantized" in quantized.path(x).reason
    torch.testing.assert_close(run_forward_backward(quantized, x), run_forward_backward(layer, x)[:3])
    torch.testing.assert_close(quantized(x.detach(), trace=True)[:2], layer(x))


@pytest.mark.parametrize("layer_class, options", [(gw.nn.SLSTM, {"num_heads": 2}), (gw.nn.MinGRU, {})])
@torch.no_grad()
def test_heads_pruned_weights_and_resets_are_quantized(layer_class, options):
    layer, x, resets = layer_class(40, 70, **options), torch.randn(9, 3, 40), torch.rand(9, 3) < 0.3
    quantized, expected = gw.nn.quantize(layer), make_reference(layer)(x.double(), resets=resets)[0]
    for run in (quantized, gw.nn.Stream(quantized).run):
        assert 1e-4 < compute_relative_error(run(x, resets=resets)[0], expected) < 0.02


def test_quantize_rejects_what_it_cannot_convert():
    diverged = gw.nn.GRU(3, 4)
    diverged.weight_hh_l0.data[0, 0] = torch.nan
    cases = {
        "no RNN": torch.nn.Linear(3, 4),
        "float64": gw.nn.GRU(3, 4).double(),
        "NaN": diverged,
        "computed in each call": weight_norm(gw.nn.GRU(3, 4), "weight_hh_l0"),
    }
    for message, model in cases.items():
        with pytest.raises(ValueError, match=message):
            gw.nn.quantize(model)


@for_each_layer
@pytest.mark.parametrize("is_autocast", [True, False])
def test_bfloat16_stays_compiled_with_a_float32_state(create_layer, is_autocast):
    layer = create_layer() if is_autocast else create_layer().bfloat16()
    x, state = torch.randn(30, 3, layer.input_size).bfloat16().requires_grad_(), make_random_state(layer, 3)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
        assert layer.path(x, state).name == "compiled"
        actual = run_forward_backward(layer, x, state)
    expected = run_forward_backward(make_reference(layer), *to_double((x, state)))
    assert actual[0].dtype is actual[1].dtype is layer.weight_ih_l0.dtype
    assert compute_relative_error(actual, expected) < 0.01


def test_a_bfloat16_state_is_not_rounded_between_steps():
    """In bfloat16, 256 + 1 rounds to 256."""
    layer = gw.nn.RNN(1, 1, nonlinearity="relu", bias=False).bfloat16().requires_grad_(False)
    for weight in layer.parameters():
        weight.fill_(1)
    x = torch.ones(1000, 1, dtype=torch.bfloat16)
    for _, state in (layer(x), gw.nn.Stream(layer).run(x)):
        assert (state.item(), state.dtype) == (1000, torch.bfloat16)


def test_steps_and_the_fused_loss_keep_float32_under_autocast():
    cell, x, h, targets = gw.nn.GRUCell(5, 6), torch.randn(9, 5), torch.randn(9, 6), torch.arange(9)
    expected = cell(x, h), torch.nn.functional.cross_entropy(x @ x.T, targets)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close((cell(x, h), gw.nn.linear_cross_entropy(x, x, targets)), expected)
        actual = cell(x.bfloat16(), h)
    torch.testing.assert_close(actual, cell(x.bfloat16().float(), h))


@pytest.mark.parametrize("bidirectional", [False, True])
@torch.no_grad()
def test_quantization_is_accurate_on_features_of_different_scales(bidirectional):
    layer, scales = gw.nn.LSTM(40, 33, 2, bidirectional=bidirectional), torch.logspace(-3, 3, 40)
    for name, weight in layer.named_parameters():
        if name.startswith("weight_ih_l0"):
            weight /= scales
            weight[:, 5] = 0
    x, quantized = torch.randn(6, 3, 40) * scales, gw.nn.quantize(layer)
    loaded = gw.nn.quantize(gw.nn.LSTM(40, 33, 2, bidirectional=bidirectional))
    loaded.load_state_dict(quantized.state_dict())
    results = [quantized(x), loaded(x), quantized(x, trace=True)[:2]]
    results += [] if bidirectional else [gw.nn.Stream(quantized).run(x)]
    for result in results:
        assert compute_relative_error(result, make_reference(layer)(x.double())) < 0.02


@torch.inference_mode()
def test_loading_a_state_dict_repacks_inference_tensors():
    quantized, x = gw.nn.quantize(gw.nn.GRU(40, 33)), torch.randn(5, 2, 40)
    loaded = copy.deepcopy(gw.nn.quantize(gw.nn.GRU(40, 33)))
    loaded(x)
    loaded.load_state_dict(quantized.state_dict())
    assert torch.equal(loaded(x)[0], quantized(x)[0])
