"""The base classes of all layers and cells: options, parameter lookup and backend dispatch."""

from typing import Any

import torch

from gatework._torch_compat import get_rnn_weight_names, get_weight, is_any_autocast_enabled
from gatework.cells import Cell
from gatework.engine.backends.base import Backend, BackendRequest, Path
from gatework.engine.backends.reference import get_traced_names
from gatework.engine.dispatch import is_tracing_or_transforming, select_backend
from gatework.engine.types import ScanInputs, ScanSpec, StackSpec, Weights
from gatework.nn.fast_path import get_options, make_stack_spec, try_fast_call
from gatework.nn.inputs import Input, LayerInputs, Lengths, Resets, parse_inputs
from gatework.nn.trace import Trace

# The constructor options that `torch.nn` lacks.
OPTION_DEFAULTS = {"peephole": False, "reset_after": True, "recurrent_dropout": 0.0, "backend": None}


class GateworkModule(torch.nn.Module):
    """Class attributes hold the option defaults, so that a `torch.nn` module can be converted in place."""

    backend: str | None = None
    hidden_size: int
    # A cell that the module's class and options do not determine, and its ID.
    _cell: Any = None
    _cell_id: Any = None
    _is_mode_dependent = False  # The cell reads `step.training`, or has masks.

    @property
    def cell(self) -> Cell:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        self._apply_initializers()

    def extra_repr(self) -> str:
        changed = [f"{name}={value!r}" for name, value in self._get_changed_options().items()]
        return ", ".join([super().extra_repr(), *changed])

    def _get_changed_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in OPTION_DEFAULTS if hasattr(type(self), name)}
        return {name: value for name, value in options.items() if value != OPTION_DEFAULTS[name]}

    def __prepare_scriptable__(self) -> torch.nn.Module:
        from gatework.nn.convert import to_torch_module

        return to_torch_module(self)

    def _get_scan_spec(self, projected: bool = False, masked: bool = False, traced: bool = False) -> ScanSpec:
        cell = self.cell
        cell_id = cell.name if self._cell is None else self._cell_id
        return ScanSpec(
            cell, projected, masked, traced, cell_id, training=self._is_mode_dependent and self.training
        )

    def _list_suffixes(self) -> list[str]:
        return [""]

    def _register_vectors(self) -> None:
        """Call this last, so that a seed gives `torch.nn`'s parameters the same values as in `torch.nn`."""
        bound = self.hidden_size**-0.5
        for suffix in self._list_suffixes() if self.cell.vectors else ():
            values = getattr(self, "weight_ih" + suffix).new_empty(len(self.cell.vectors) * self.hidden_size)
            setattr(self, "weight_ch" + suffix, torch.nn.Parameter(values.uniform_(-bound, bound)))
        self._apply_initializers("weight_ch")

    @torch.no_grad()
    def _apply_initializers(self, prefix: str = "") -> None:
        if "backend" not in vars(self):
            return  # `torch.nn`'s constructor calls `reset_parameters` before the module has its cell.
        for suffix in self._list_suffixes():
            for key, initializer in (self.cell.initializers or {}).items():
                name, _, block = key.partition(".")
                if (values := getattr(self, name + suffix, None)) is None or not name.startswith(prefix):
                    continue
                if block:
                    values = values.split(self.hidden_size)[self.cell.get_blocks()[name].index(block)]
                result = initializer(values) if callable(initializer) else values.fill_(initializer)
                if isinstance(result, torch.Tensor) and result is not values:
                    values.copy_(result)  # The function returned new values instead of filling its argument.


def check_rate(name: str, rate: float) -> float:
    if isinstance(rate, bool) or not 0 <= rate <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}.")
    return float(rate)


class RecurrentBase(GateworkModule, torch.nn.RNNBase):
    """A stack of layers of one cell."""

    recurrent_dropout = 0.0
    # One recurrent dropout mask for the whole batch can be folded into the weights, which lets cuDNN run.
    allow_shared_dropout_mask = False

    def _set_options(self, recurrent_dropout: float, backend: str | None) -> None:
        self.recurrent_dropout, self.backend = check_rate("recurrent_dropout", recurrent_dropout), backend

    # All are positional and default to None because the TorchScript ONNX exporter passes every default.
    def forward(
        self,
        input: Input,
        hx: Any = None,
        lengths: Lengths = None,
        trace: bool | None = None,
        resets: Resets = None,
    ) -> Any:
        """Return `(output, state)` as `torch.nn` does, and with `trace` also a `Trace` of every step.

        Args:
            lengths: (B,) number of real steps in each padded sequence. The output is zero past them, the
                final state is that of the last real step, and the reverse direction starts there.
            resets: Boolean, shaped like `input` without its features. True zeroes every state before that
                step. The reverse direction zeroes it at the same boundary, so episodes are independent.
        """
        if not (is_tracing_or_transforming() or trace) and lengths is None:
            has_dropout = self.training and (
                self.dropout or self.recurrent_dropout or self._is_mode_dependent
            )
            results = None if has_dropout or self.backend else try_fast_call(self, input, hx, resets)
            if results is not None:
                return results
        inputs, weights, stack, backend, path = self._prepare_call(input, hx, lengths, bool(trace), resets)
        if path.name == "reference" and torch.jit.is_tracing():
            message = "Use torch.export, or torch.onnx.export(..., dynamo=True)."
            raise NotImplementedError(f"A TorchScript trace of {self} would fix the length. {message}")
        scan_inputs = ScanInputs(inputs.x, inputs.state, weights)
        output, state, traces = backend.run_stack(self, stack, inputs.layout, scan_inputs)
        results = inputs.format_output(output), inputs.format_state(state)
        return (
            (*results, Trace(inputs, get_traced_names(stack.spec, weights[0]), traces)) if trace else results
        )

    def path(
        self,
        input: Input,
        hx: Any = None,
        lengths: Lengths = None,
        trace: bool = False,
        resets: Resets = None,
    ) -> Path:
        """Return the path that a call with these arguments would take, and the reason."""
        return self._prepare_call(input, hx, lengths, trace, resets)[-1]

    def _prepare_call(
        self, input: Input, hx: Any, lengths: Lengths, traced: bool, resets: Resets = None
    ) -> tuple[LayerInputs, list[Weights], StackSpec, Backend, Path]:
        # A branch, because Dynamo may make the rate symbolic, and `bool()` of it cannot be traced.
        is_masked = True if self.training and self.recurrent_dropout > 0 else False  # noqa: SIM210
        stack = self._get_stack_spec(is_masked, traced)
        inputs = parse_inputs(self, stack.spec.cell.states, input, hx, lengths, resets)
        weights = self._get_weights(stack)
        actual, expected = inputs.x.dtype, weights[0].weight_ih.dtype
        if actual != expected and not is_any_autocast_enabled():
            message = f"Use input.to({expected}) or layer.to({actual})."
            raise ValueError(f"The input's dtype is {actual}, but the weights' is {expected}. {message}")
        tensors = [inputs.x, *inputs.state, *[tensor for group in weights for tensor in group]]
        options = self.backend, stack, inputs.layout, self.allow_shared_dropout_mask
        return inputs, weights, stack, *select_backend(BackendRequest("stack", tensors, *options))

    def _get_stack_spec(self, masked: bool = False, traced: bool = False) -> StackSpec:
        return make_stack_spec(self._get_scan_spec(self.proj_size > 0, masked, traced), get_options(self))

    def _list_suffixes(self) -> list[str]:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in directions]

    def _get_weights(self, stack: StackSpec) -> list[Weights]:
        """Not cached: optimizers and assignments to `.data` change weights without notification."""
        return [
            Weights(
                get_weight(self, "weight_ih" + suffix),
                get_weight(self, "weight_hh" + suffix),
                get_weight(self, "bias_ih" + suffix) if stack.has_bias else None,
                get_weight(self, "bias_hh" + suffix) if stack.has_bias else None,
                get_weight(self, "weight_hr" + suffix) if stack.spec.projected else None,
                get_weight(self, "weight_ch" + suffix) if stack.spec.cell.vectors else None,
            )
            for suffix in self._list_suffixes()
        ]

    def _register_vectors(self) -> None:
        super()._register_vectors()
        if self.cell.vectors:
            for suffix, names in zip(self._list_suffixes(), get_rnn_weight_names(self), strict=True):
                names.append("weight_ch" + suffix)
