"""`accelerate`, `restore_torch_layers`, and tools that dispatch on a layer's class."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations

import gatework as gw
from examples.own_cells import MGU
from tests.nn.parity import KINDS, REQUIRES_TORCHSCRIPT, assert_close_results, run_forward_backward

pytestmark = pytest.mark.filterwarnings(
    "error:gw.", "ignore::DeprecationWarning", "ignore:torch.quantize_per_tensor"
)


class InheritsForward(torch.nn.GRU):
    pass


class CallsForward(torch.nn.LSTM):
    def forward(self, x):
        return super().forward(2 * x)[0]


class CellCallsForward(torch.nn.GRUCell):
    def forward(self, x):
        return super().forward(x) + 1


class ReplacesForward(torch.nn.GRU):
    def forward(self, x):
        return x @ self.weight_ih_l0.T


class EditsFlatWeights(torch.nn.GRU):
    def forward(self, x):
        self._flat_weights[1] = self.weight_hh_l0 * 0.5
        return super().forward(x)


class HasOwnRecurrentDropout(torch.nn.GRU):
    def __init__(self, *args):
        super().__init__(*args)
        self.recurrent_dropout = 0.5


class GateworkSubclass(gw.nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


def test_round_trip_preserves_parameters_hooks_and_results():
    normalized = parametrizations.weight_norm(torch.nn.LSTM(3, 5), "weight_hh_l0")
    cells = [torch.nn.RNNCell(3, 5, nonlinearity="relu"), torch.nn.LSTMCell(3, 5), CellCallsForward(3, 5)]
    layers = [torch.nn.RNN(3, 5, nonlinearity="relu"), normalized, InheritsForward(3, 5), CallsForward(3, 5)]
    model, x, calls = torch.nn.ModuleList([*layers, *cells]), torch.randn(4, 3), []
    expected, parameter_ids = (
        [run_forward_backward(layer, x) for layer in model],
        list(map(id, model.parameters())),
    )
    classes = list(map(parametrizations.parametrize.type_before_parametrizations, model))
    layers[0].register_forward_hook(lambda *_: calls.append(1))

    assert gw.accelerate(gw.accelerate(model)) is model
    assert_close_results([run_forward_backward(layer, x) for layer in model], expected)
    assert [layer.path(x).name for layer in model] == ["compiled"] * 4 + ["pytorch"] * 3
    assert all(map(isinstance, model, classes))
    assert "Scan" in layers[3](x[:, None]).grad_fn.name()

    assert gw.restore_torch_layers(model) is model
    assert list(map(parametrizations.parametrize.type_before_parametrizations, model)) == classes
    assert_close_results([run_forward_backward(layer, x) for layer in model], expected)
    assert (list(map(id, model.parameters())), calls) == (parameter_ids, [1, 1])


@pytest.mark.parametrize("kind", KINDS)
def test_gatework_layer_converts_in_both_directions(kind):
    layer, x = getattr(gw.nn, kind)(3, 5, 2).double(), torch.randn(4, 3, dtype=torch.float64)
    expected = layer(x)
    assert type(gw.restore_torch_layers(layer)) is getattr(torch.nn, kind)
    assert_close_results(layer(x), expected)
    assert type(gw.accelerate(layer)) is getattr(gw.nn, kind)


def test_accelerated_subclass_survives_pickle_and_deepcopy():
    layer, x = gw.accelerate(CallsForward(3, 5)), torch.randn(4, 3)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(duplicate) is type(layer)
        assert_close_results(duplicate(x), layer(x))


@pytest.mark.parametrize(
    "make_layer, message",
    [
        (ReplacesForward, "does not call super"),
        (EditsFlatWeights, "_flat_weights"),
        (HasOwnRecurrentDropout, "recurrent_dropout"),
        pytest.param(
            lambda *sizes: torch.jit.script(torch.nn.GRU(*sizes)),
            "not an instance",
            marks=REQUIRES_TORCHSCRIPT,
        ),
        (torch.ao.nn.quantized.dynamic.LSTM, "not an instance"),
    ],
)
def test_accelerate_warns_about_each_layer_that_it_leaves(make_layer, message):
    model = torch.nn.ModuleDict({"encoder": make_layer(3, 5)})
    original_class = type(model.encoder)
    with pytest.warns(UserWarning, match=f"'encoder'.*{message}"):
        assert type(gw.accelerate(model).encoder) is original_class


@pytest.mark.parametrize(
    "layer",
    [
        gw.nn.LSTM(3, 5, peephole=True),
        gw.nn.GRUCell(3, 5, reset_after=False),
        gw.nn.RNN(3, 5, recurrent_dropout=0.5),
        gw.nn.Recurrent(MGU, 3, 5),
        GateworkSubclass(3, 5),
    ],
)
@REQUIRES_TORCHSCRIPT
def test_layer_without_a_torch_equivalent_is_neither_restored_nor_scripted(layer):
    original_class = type(layer)
    with pytest.warns(UserWarning, match="torch.nn has no"):
        assert type(gw.restore_torch_layers(layer)) is original_class
    with pytest.raises(NotImplementedError, match="TorchScript cannot run"):
        torch.jit.script(layer)


def test_quantize_dynamic_skips_gatework_layers_until_they_are_restored():
    model = torch.nn.ModuleList([gw.nn.LSTM(3, 5, peephole=True), gw.nn.LSTM(3, 5)])
    x, quantize = torch.randn(4, 2, 3), torch.ao.quantization.quantize_dynamic
    assert_close_results([layer(x) for layer in quantize(model)], [layer(x) for layer in model])
    gw.restore_torch_layers(model[1])
    assert isinstance(quantize(model)[1], torch.ao.nn.quantized.dynamic.LSTM)


def test_a_layer_whose_exact_class_the_model_tests_is_left_unchanged():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = torch.nn.LSTM(2, 3), torch.nn.GRU(2, 3)

        def forward(self, x):
            return self.lstm(x)[1][0 if type(self.lstm) is torch.nn.LSTM else 1]

    model, x = Model(), torch.randn(4, 1, 2)
    expected = model(x)
    with pytest.warns(UserWarning, match=r"'lstm' \(LSTM\) unchanged: Model.forward appears to test"):
        gw.accelerate(model)
    assert torch.equal(model(x), expected)
    assert type(model.gru) is gw.nn.GRU
