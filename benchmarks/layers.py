"""Layers against `torch.nn`, in float32. Run `python -m benchmarks.layers [SUITE ...]` from the root."""

import argparse
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import sigmoid, tanh
from torch.nn.functional import linear, logsigmoid
from torch.nn.utils.rnn import pack_padded_sequence

import gatework as gw
from benchmarks.timing import measure_fma_peak, time_interleaved
from examples.own_cells import SLSTM

GATES = {"RNN": 1, "LSTM": 4, "GRU": 3}


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    ragged: bool = False

    def build_layer(self, kind, **options):
        return kind(self.inputs, self.hidden, self.layers, bidirectional=self.bidirectional, **options)

    def make_input(self):
        x = torch.randn(self.steps, self.batch, self.inputs)
        if not self.ragged:
            return x.requires_grad_()
        packed = pack_padded_sequence(
            x, torch.randint(1, self.steps + 1, (self.batch,)), enforce_sorted=False
        )
        packed.data.requires_grad_()
        return packed

    def count_multiply_adds(self, position_count: int, gates: int) -> int:
        """Return the number of multiply-adds in the forward pass's matrix products."""
        directions = 1 + self.bidirectional
        widths = self.inputs + (self.layers - 1) * directions * self.hidden + self.layers * self.hidden
        return position_count * directions * gates * self.hidden * widths


SHAPES = {
    "temperature-10": Shape(10, 64, 1, 128),
    "temperature-300": Shape(300, 64, 1, 128),
    "reviews": Shape(150, 256, 128, 20),
    "stock": Shape(30, 128, 4, 256),
    "ptb-small": Shape(20, 20, 200, 200, 2),
    "ptb-medium": Shape(35, 20, 650, 650, 2),
    "single": Shape(100, 1, 64, 128),
}


def sample_shapes(count: int, seed: int, ragged: bool | None = None) -> dict[str, Shape]:
    """Sample log-uniform sizes, excluding those whose training step would take more than about a second.

    Unless `ragged` is given, three batches in ten are packed.
    """
    rng, shapes = random.Random(seed), {}
    while len(shapes) < count:
        ranges = ((5, 1000), (1, 512), (1, 512), (8, 1024))
        sizes = [round(math.exp(rng.uniform(math.log(low), math.log(high)))) for low, high in ranges]
        shape = Shape(*sizes, rng.randint(1, 3), rng.random() < 0.3, rng.random() < 0.3)
        shape = shape if ragged is None else shape._replace(ragged=ragged)
        if shape.count_multiply_adds(shape.steps * shape.batch, 4) < 5e9:
            shapes["x".join(map(str, shape[:5])) + " bi" * shape.bidirectional + " ragged" * shape.ragged] = (
                shape
            )
    return shapes


def get_data(sequence):
    return sequence if isinstance(sequence, torch.Tensor) else sequence.data


def make_training_step(layer, x, forward=None) -> Callable[[], None]:
    """Forward and backward, to every weight and the input, with weights that change between calls."""
    forward = forward or (lambda: get_data(layer(x)[0]))
    sources, upstream = [get_data(x), *layer.parameters()], torch.randn_like(forward())
    first_elements = [weight.detach().view(-1)[:1].numpy() for weight in layer.parameters()]

    def step() -> None:
        for element in first_elements:
            element[0] = -element[0]
        torch.autograd.grad(forward(), sources, upstream)

    return step


def make_inference_step(layer, x, forward=None) -> Callable[[], object]:
    return torch.inference_mode()(forward or (lambda: layer(x)))


def compare_with_torch(shapes: dict[str, Shape], make_step=make_training_step) -> Iterator[tuple]:
    for name, shape in shapes.items():
        for cell, gates in GATES.items():
            x = shape.make_input()
            gatework_seconds, baseline_seconds = time_interleaved(
                *(
                    make_step(shape.build_layer(getattr(namespace, cell)), x)
                    for namespace in (gw.nn, torch.nn)
                ),
                seconds=0.2,
            )
            multiply_adds = shape.count_multiply_adds(get_data(x).shape[:-1].numel(), gates)
            yield (
                name,
                cell,
                gatework_seconds,
                baseline_seconds,
                (6 if make_step is make_training_step else 2) * multiply_adds,
            )


def run_peephole_step(layer, suffix, gates, h, c):
    i, f, g, o = gates.chunk(4, 1)
    to_i, to_f, to_o = getattr(layer, "weight_ch" + suffix).chunk(3)
    c = sigmoid(f + to_f * c) * c + sigmoid(i + to_i * c) * tanh(g)
    return sigmoid(o + to_o * c) * tanh(c), c


def run_slstm_step(layer, suffix, gates, h, c, n, m):
    log_i, f, z, o = gates.chunk(4, 1)
    log_f = logsigmoid(f) + m
    m = torch.maximum(log_f, log_i)
    i, f = (log_i - m).exp(), (log_f - m).exp()
    c, n = f * c + i * tanh(z), f * n + i
    return sigmoid(o) * c / n.clamp(min=1), c, n, m


def run_python_loop(layer, step, x):
    """An optimized eager loop: one input projection for all steps, then one matmul per step."""
    for k in range(layer.num_layers):
        w_ih, w_hh, b_ih, b_hh = layer.all_weights[k][:4]
        state, outputs = [x.new_zeros(x.shape[1], layer.hidden_size)] * len(layer.cell.states), []
        for projected in linear(x, w_ih, b_ih + b_hh):
            state = step(layer, f"_l{k}", torch.addmm(projected, state[0], w_hh.T), *state)
            outputs.append(state[0])
        x = torch.stack(outputs)
    return x


def compare_variants(against_loop: bool) -> Iterator[tuple]:
    for name, shape in SHAPES.items():
        x = shape.make_input()
        peephole = shape.build_layer(gw.nn.LSTM, peephole=True)
        slstm = shape.build_layer(lambda *args, **options: gw.nn.Recurrent(SLSTM, *args, **options))
        for cell, layer, step in (
            ("peephole", peephole, run_peephole_step),
            ("sLSTM", slstm, run_slstm_step),
        ):
            if against_loop:
                baseline = make_training_step(
                    layer, x, lambda layer=layer, step=step, x=x: run_python_loop(layer, step, x)
                )
            else:
                baseline = make_training_step(shape.build_layer(gw.nn.LSTM), x)
            yield (
                name,
                cell,
                *time_interleaved(make_training_step(layer, x), baseline),
                6 * shape.count_multiply_adds(shape.steps * shape.batch, 4),
            )


def compare_single_steps(make_step) -> Iterator[tuple]:
    def make_single_step(kind, x, shape):
        layer, h = kind(shape.inputs, shape.hidden), torch.randn(shape.batch, shape.hidden)
        if isinstance(layer, torch.nn.LSTMCell):
            return make_step(layer, x, lambda: layer(x, (h, h))[0])
        return make_step(layer, x, lambda: layer(x, h))

    shapes = {"tiny": Shape(1, 1, 4, 8), **{n: s for n, s in SHAPES.items() if n != "temperature-300"}}
    shapes["wide"] = Shape(1, 1, 1024, 1024)
    for name, shape in shapes.items():
        for cell, gates in GATES.items():
            x = torch.randn(shape.batch, shape.inputs, requires_grad=True)
            steps = [
                make_single_step(getattr(namespace, cell + "Cell"), x, shape)
                for namespace in (gw.nn, torch.nn)
            ]
            multiply_adds = shape._replace(layers=1).count_multiply_adds(shape.batch, gates)
            yield (
                name,
                cell,
                *time_interleaved(*steps, seconds=0.2),
                (6 if make_step is make_training_step else 2) * multiply_adds,
            )


def compare_random_shapes(ragged: bool, make_step: Callable, options: argparse.Namespace) -> Iterator[tuple]:
    return compare_with_torch(sample_shapes(options.shapes, options.seed, ragged), make_step)


RAGGED = {name: shape._replace(ragged=True) for name, shape in SHAPES.items() if shape.batch > 1}
SUITES = {
    "training": ("torch.nn", lambda _: compare_with_torch(SHAPES)),
    "inference": ("torch.nn", lambda _: compare_with_torch(SHAPES, make_inference_step)),
    "packed": ("torch.nn", lambda _: compare_with_torch(RAGGED)),
    "variants": ("loop", lambda _: compare_variants(against_loop=True)),
    "variant-cost": ("our LSTM", lambda _: compare_variants(against_loop=False)),
    "step-training": ("torch.nn", lambda _: compare_single_steps(make_training_step)),
    "step-inference": ("torch.nn", lambda _: compare_single_steps(make_inference_step)),
    "random-training": ("torch.nn", partial(compare_random_shapes, False, make_training_step)),
    "random-packed": ("torch.nn", partial(compare_random_shapes, True, make_training_step)),
    "random-inference": ("torch.nn", partial(compare_random_shapes, False, make_inference_step)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--shapes", type=int, default=40, help="how many random shapes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}")
    torch.manual_seed(options.seed)
    peak = measure_fma_peak()
    print(f"{torch.get_num_threads()} threads; float32 FMA peak {peak:.0f} GFLOP/s")
    for suite in options.suites or [name for name in SUITES if not name.startswith("random")]:
        baseline_name, rows = SUITES[suite]
        time_columns = f"{'ours, ms':>10}{baseline_name + ', ms':>14}"
        print(f"\n{suite:38}{time_columns}{'speed-up':>10}{'GFLOP/s':>9}{'of peak':>9}")
        ratios: dict[str, list[float]] = {}
        for name, cell, gatework_seconds, baseline_seconds, flops in rows(options):
            ratios.setdefault(cell, []).append(baseline_seconds / gatework_seconds)
            rate = flops / gatework_seconds / 1e9
            times = f"{gatework_seconds * 1e3:10.3f}{baseline_seconds * 1e3:14.3f}{ratios[cell][-1]:9.2f}x"
            print(f"{name:29}{cell:9}{times}{rate:9.0f}{rate / peak:9.0%}", flush=True)
        all_ratios = [ratio for group in ratios.values() for ratio in group]
        per_cell = ", ".join(f"{cell} {geometric_mean(group):.2f}x" for cell, group in ratios.items())
        print(f"geometric mean {geometric_mean(all_ratios):.2f}x ({per_cell}); worst {min(all_ratios):.2f}x")


if __name__ == "__main__":
    main()
