"""`torch.compile`, `torch.export`, TorchScript and ONNX."""

import io

import onnxruntime
import pytest
import torch
from torch.export import Dim

import gatework as gw
from examples.own_cells import MGU
from tests.nn.parity import (
    REQUIRES_TORCHSCRIPT,
    assert_close_results,
    get_float_tensors,
    make_random_state,
    run_forward_backward,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)
STEPS, BATCH = Dim("steps"), Dim("batch")


@pytest.fixture(autouse=True)
def reset_compiler():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield
    torch.compiler.set_stance("default")
    torch.compiler.reset()


def count_scan_nodes(graph):
    return sum("gatework.scan" in str(node.target) for node in graph.nodes)


@pytest.mark.parametrize(
    "layer",
    [
        gw.nn.LSTM(3, 8, 2, bidirectional=True, peephole=True, recurrent_dropout=0.3),
        gw.accelerate(torch.nn.GRU(3, 8, bias=False)),
        gw.nn.Recurrent(MGU, 3, 8),
    ],
)
def test_compile_records_one_operator_per_layer_without_recompiling(layer):
    counts = []

    def backend(graph, inputs):
        counts.append(count_scan_nodes(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for steps, size in [(5, 6), (40, 7)]:
        x, lengths = torch.randn(steps, size, 3, requires_grad=True), torch.randint(steps + 1, (size,))
        args = x, make_random_state(layer, size), lengths
        assert_close_results(
            run_forward_backward(layer, *args, call=compiled), run_forward_backward(layer, *args)
        )
        torch.compiler.set_stance("fail_on_recompile")
    assert set(counts) == {layer.num_layers}


@pytest.mark.parametrize("has_gradients", [True, False])
def test_compile_with_the_default_configuration_matches_eager(has_gradients):
    layer, x = gw.nn.LSTM(3, 8, 2, peephole=True), torch.randn(5, 2, 3)
    with torch._dynamo.config.patch(allow_rnn=False), torch.set_grad_enabled(has_gradients):
        compiled = torch.compile(lambda x: layer(x + 1)[0] * 2, backend="aot_eager")
        for each in (x, x[:3]):
            assert_close_results(compiled(each), layer(each + 1)[0] * 2)
        if has_gradients:
            assert_close_results(
                run_forward_backward(layer, x, call=compiled),
                run_forward_backward(layer, x, call=compiled.__wrapped__),
            )


def test_compile_supports_cells_and_float64():
    for layer in (
        gw.nn.LSTMCell(3, 8, peephole=True),
        gw.nn.GRU(3, 8, reset_after=False, dtype=torch.float64),
    ):
        x = torch.randn(4, 3).to(next(layer.parameters()))
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_close_results(run_forward_backward(layer, x, call=compiled), run_forward_backward(layer, x))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_supports_dynamic_shapes_and_backward(strict):
    layer, saved = gw.nn.LSTM(3, 8, batch_first=True, proj_size=4), io.BytesIO()
    with torch.no_grad():
        shapes = [{0: BATCH, 1: STEPS}]
        program = torch.export.export(layer, (torch.randn(4, 5, 3),), dynamic_shapes=shapes, strict=strict)
    assert count_scan_nodes(program.graph) == 1
    torch.export.save(program, saved)
    x = torch.randn(2, 50, 3, requires_grad=True)
    assert_close_results(
        run_forward_backward(torch.export.load(saved).module(), x), run_forward_backward(layer, x)
    )


def test_jvp_under_compile_is_correct_and_under_export_raises():
    layer, x = gw.nn.GRU(3, 4), torch.randn(2, 2, 3)

    def derivative(module):
        return torch.func.jvp(lambda x: module(x)[0], (x,), (torch.ones_like(x),))[1]

    assert_close_results(torch.compile(derivative, backend="aot_eager")(layer), derivative(layer))
    with pytest.raises(NotImplementedError, match="forward derivative"):
        derivative(torch.export.export(layer, (x,)).module())


@REQUIRES_TORCHSCRIPT
def test_torchscript_trace_supports_packed_input_and_rejects_variants():
    class PackingModel(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, lengths):
            return self.layer(torch.nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    model, example = PackingModel(gw.nn.GRU(3, 8)), (torch.randn(5, 2, 3), torch.tensor([5, 2]))
    args = torch.randn(7, 3, 3), torch.tensor([7, 4, 1])
    assert_close_results(torch.jit.trace(model, example)(*args), model(*args))
    with pytest.raises(NotImplementedError, match="reset_after=False"):
        torch.jit.trace(PackingModel(gw.nn.GRU(3, 8, reset_after=False)), example)


@pytest.mark.parametrize("kind, shape", [(gw.nn.LSTM, (9, 2, 3)), (gw.nn.GRUCell, (9, 3))])
@REQUIRES_TORCHSCRIPT
def test_torchscript_supports_standard_layers(kind, shape):
    model, x = torch.nn.Sequential(kind(3, 8)), torch.randn(shape)
    expected = model(x)
    for scripted in (torch.jit.trace(model, x[:5]), torch.jit.script(model)):
        assert_close_results(scripted(x), expected)


@pytest.mark.parametrize("kind", [gw.nn.RNN, gw.nn.LSTM, gw.nn.GRU])
def test_torchscript_onnx_exporter_supports_a_top_level_layer(kind):
    layer, x, file = kind(3, 8).eval(), torch.randn(9, 2, 3), io.BytesIO()
    torch.onnx.export(layer, (x[:5],), file, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    actual = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close_results([torch.from_numpy(array) for array in actual], get_float_tensors(layer(x)))


class AllLayers(torch.nn.Module):
    """Every cell in one model, because each export takes seconds."""

    def __init__(self):
        super().__init__()
        self.padded = torch.nn.ModuleList(
            [
                gw.nn.LSTM(3, 5, 2, bidirectional=True, peephole=True),
                gw.nn.GRU(3, 5, 2, bidirectional=True, reset_after=False),
                gw.nn.RNN(3, 5, 2, "relu", bidirectional=True),
            ]
        )
        self.full = torch.nn.ModuleList(
            [gw.nn.LSTM(3, 5, bias=False), gw.nn.GRU(3, 5, batch_first=True), gw.nn.RNN(3, 5)]
        )
        self.cell = gw.nn.LSTMCell(3, 5, peephole=True)

    def forward(self, x, h, lengths):
        padded = [m(x, (h, 2 * h) if m.mode == "LSTM" else h, lengths) for m in self.padded]
        return tuple(get_float_tensors([padded, [layer(x) for layer in self.full], self.cell(x[0])]))


def test_onnx_runtime_matches_with_dynamic_shapes():
    model, example = AllLayers().eval(), (torch.randn(6, 3, 3), torch.randn(4, 3, 5), torch.tensor([6, 2, 3]))
    shapes = [{0: STEPS, 1: BATCH}, {1: BATCH}, {0: BATCH}]
    proto = torch.onnx.export(model, example, dynamic_shapes=shapes, dynamo=True, verbose=False).model_proto
    operators = [node.op_type for node in proto.graph.node]
    assert [operators.count(name) for name in ("RNN", "LSTM", "GRU")] == [3, 3, 3]
    assert {node.domain for node in proto.graph.node} == {""}

    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for steps, lengths in [(11, [4, 0, 11, 7, 1]), (1, [1])]:
        size = len(lengths)
        inputs = {
            "x": torch.randn(steps, size, 3),
            "h": torch.randn(4, size, 5),
            "lengths": torch.tensor(lengths),
        }
        actual = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        assert_close_results([torch.from_numpy(array) for array in actual], list(model(**inputs)))


@pytest.mark.parametrize(
    "layer, message",
    [
        (gw.nn.LSTM(3, 5, zoneout=0.5), "zoneout"),
        (gw.nn.GRU(3, 5, recurrent_dropout=0.5), "recurrent_dropout"),
    ],
)
def test_onnx_export_error_names_the_unsupported_feature(layer, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"cannot express {message}"):
        torch.onnx.export(layer, (torch.randn(4, 2, 3),), dynamo=True, verbose=False)
