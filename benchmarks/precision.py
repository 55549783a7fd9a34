"""int8 inference and autocast. Run `python -m benchmarks.precision [--quick] [SUITE ...]`.

On one thread (OMP_NUM_THREADS=1) it measures CPU time, which other processes disturb less.
"""

import argparse
import logging
import math
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import onnx
import torch
from onnxruntime import quantization

import gatework as gw
from benchmarks.layers import Shape, make_inference_step, make_training_step, sample_shapes
from benchmarks.resources import LARGE
from benchmarks.streaming import build_onnx_model, create_session
from benchmarks.timing import time_interleaved
from gatework.engine.backends.cpu.precision import resolve_matmul_dtype

CLOCK = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
DENSE_LARGE = {name: shape for name, shape in LARGE.items() if not shape.ragged}


class Row(NamedTuple):
    name: str
    cell: str
    seconds: float
    peer_seconds: float
    note: str = ""


def time_calls(options: argparse.Namespace, *functions: Callable[[], object]) -> list[float]:
    return time_interleaved(*functions, seconds=0.1 if options.quick else 0.6, clock=CLOCK)


def create_onnx_int8_call(cell: str, layer: torch.nn.RNNBase, x: torch.Tensor) -> Callable[[], object]:
    """ONNX Runtime quantizes only the LSTM. Without `reduce_range` it saturates where there is no VNNI."""
    has_vnni = any(value for name, value in torch.cpu.get_capabilities().items() if "vnni" in name)
    model = onnx.load_from_string(build_onnx_model(cell, layer, stateful=False))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "int8.onnx")
        quantization.quantize_dynamic(model, path, per_channel=True, reduce_range=not has_vnni)
        session = create_session(path.read_bytes(), torch.get_num_threads())
    feed = {"x0": x.numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0][:, 0])


@torch.no_grad()
def compare_int8(options: argparse.Namespace) -> Iterator[Row]:
    """The peer is the faster of the two. Errors are relative RMS errors of the output."""
    rng = random.Random(options.seed)
    for _ in range(6 if options.quick else 16):
        ranges = ((10, 100), (1, 32), (256, 1024), (256, 1024))
        sizes = [round(math.exp(rng.uniform(math.log(low), math.log(high)))) for low, high in ranges]
        shape = Shape(*sizes, rng.randint(1, 2))
        for cell in ("LSTM", "GRU"):
            layer, x = shape.build_layer(getattr(torch.nn, cell)).eval(), shape.make_input().detach()
            ours, expected = gw.nn.quantize(layer), layer(x)[0]
            peer = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layer), {type(layer)})[0]
            calls = [lambda ours=ours, x=x: ours(x)[0], lambda peer=peer, x=x: peer(x)[0]]
            seconds = time_calls(options, *calls)
            if cell == "LSTM":
                # Each library's idle threads spin, which would slow the other in interleaved calls.
                calls.append(create_onnx_int8_call(cell, layer, x))
                seconds += time_calls(options, calls[-1])
            errors = [float((call() - expected).norm() / expected.norm()) for call in calls]
            calls.clear()
            peers = zip(("PyTorch", "ONNX Runtime"), seconds[1:], errors[1:], strict=False)
            notes = [f"{name} {t / seconds[0]:.2f}x, {error:.2%}" for name, t, error in peers]
            note = "; ".join([f"error {errors[0]:.2%}", *notes])
            yield Row("x".join(map(str, shape[:5])), cell, seconds[0], min(seconds[1:]), note=note)


def sample_dense_shapes(options: argparse.Namespace) -> dict[str, Shape]:
    return sample_shapes(12 if options.quick else 40, options.seed, ragged=False)


def compare_autocast(options: argparse.Namespace, shapes: dict[str, Shape]) -> Iterator[Row]:
    """The peer is the same layer in float32. The autocast context is entered on both sides."""
    for name, shape in shapes.items():
        for cell in ("LSTM", "GRU"):
            layer, x = shape.build_layer(getattr(gw.nn, cell)), shape.make_input()

            def make_forward(is_enabled: bool, layer=layer, x=x) -> Callable[[], torch.Tensor]:
                return torch.autocast("cpu", torch.bfloat16, enabled=is_enabled)(lambda: layer(x)[0])

            for note, make_step in (("training", make_training_step), ("inference", make_inference_step)):
                steps = [make_step(layer, x, make_forward(is_enabled)) for is_enabled in (True, False)]
                yield Row(name, cell, *time_calls(options, *steps), note=note)


SUITES: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    "int8": compare_int8,
    "autocast": lambda options: compare_autocast(options, sample_dense_shapes(options)),
    "autocast-large": lambda options: compare_autocast(options, DENSE_LARGE),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--quick", action="store_true", help="fewer shapes and repetitions")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}")
    warnings.filterwarnings("ignore", "(?s).*deprecated")
    logging.disable(logging.WARNING)
    torch.manual_seed(options.seed)
    formats = [resolve_matmul_dtype(name) for name in ("int8", "bfloat16")]
    print(f"{torch.get_num_threads()} threads; int8 and bfloat16 run as {formats}")
    for suite in options.suites or ["int8", "autocast"]:
        print(f"\n{suite:32}{'ours, ms':>10}{'peer, ms':>10}{'speed-up':>10}")
        ratios: dict[str, list[float]] = {}
        for name, cell, seconds, peer_seconds, note in SUITES[suite](options):
            ratios.setdefault(cell, []).append(peer_seconds / seconds)
            times = f"{seconds * 1e3:10.3f}{peer_seconds * 1e3:10.3f}{ratios[cell][-1]:9.2f}x"
            print(f"{name:26}{cell:6}{times}  {note}", flush=True)
        all_ratios = [ratio for group in ratios.values() for ratio in group]
        per_cell = ", ".join(f"{cell} {geometric_mean(group):.2f}x" for cell, group in ratios.items())
        print(f"geometric mean {geometric_mean(all_ratios):.2f}x ({per_cell}); worst {min(all_ratios):.2f}x")


if __name__ == "__main__":
    main()
