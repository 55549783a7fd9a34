"""The description of a scan (one layer over one batch), shared by all backends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from gatework.cells import Cell

Shape = tuple[int, ...]
Tensors = Sequence[Tensor | None]
# A subclass may override operators, which a kernel that reads the storage would bypass.
PLAIN_TENSOR_TYPES = (Tensor, Parameter)


class ScanSpec(NamedTuple):
    """A cell, and the options that its layer adds to each step."""

    cell: Cell
    projected: bool = False  # `weight_hr` projects the new h to a smaller size.
    masked: bool = False  # A dropout mask multiplies each operand of the recurrent weights.
    traced: bool = False  # Every state and shown value is an output, and a probe is added to each new state.
    cell_id: str | None = None  # The cell's name in exported graphs; None if it cannot be compiled.
    matmul_dtype: str = "float32"  # CPU matmul operands: also "bfloat16", or "int8" for inference
    training: bool = False  # `step.training`. It stays False for a cell that does not depend on the mode.

    # Not a property: PyTorch 2.10's Dynamo cannot trace one on a named tuple.
    def get_noise_count(self) -> int:
        return len(self.cell.masks) if self.training else 0


class StackSpec(NamedTuple):
    spec: ScanSpec
    input_size: int
    hidden_size: int
    output_size: int  # of one direction: `proj_size` or `hidden_size`
    layer_count: int = 1
    direction_count: int = 1
    has_bias: bool = True


class Weights(NamedTuple):
    """One direction's parameters in `torch.nn`'s layout: G gates, R recurrent, H units, I in, P out."""

    weight_ih: Tensor  # (G H, I)
    weight_hh: Tensor  # (R H, P / heads); None if R is 0
    bias_ih: Tensor | None = None  # (G H,)
    bias_hh: Tensor | None = None  # (R H,)
    weight_hr: Tensor | None = None  # (P, H)
    weight_ch: Tensor | None = None  # (vectors H,)

    def get_widths(self, cell: Cell) -> tuple[int, int]:
        """Return H and P."""
        hidden_size = self.weight_ih.shape[0] // len(cell.gates)
        return hidden_size, hidden_size if self.weight_hr is None else self.weight_hr.shape[0]


class BatchLayout(NamedTuple):
    """How the leading dimensions of the input, and of each output, hold B sequences of T steps.

    They are (T, B), or (B, T) with `batch_first`, or packed into one as `batch_sizes` describes.
    One leading dimension without `batch_sizes` is a single step, and its state has no D dimension.

    `resets` marks the first step of each episode. The state is zeroed before that step, and in the reverse
    direction after it, unless it is the first step of its sequence.
    """

    batch_size: int
    step_count: int
    batch_first: bool = False
    lengths: Tensor | None = None  # (B,) int64 on the CPU
    batch_sizes: Tensor | None = None  # (T,) int64 on the CPU
    resets: Tensor | None = None  # bool, with the input's leading dimensions and device


class ScanInputs(NamedTuple):
    """The tensors of a scan in D directions, of which the second is the reverse direction."""

    x: Tensor  # (..., I)
    state: Tensors  # (D, B, width) each; None is zero
    weights: Sequence[Weights]  # one for each direction
    mask: Tensor | None = None  # (D, B, P)
    probes: Sequence[Tensor] = ()  # (..., D width), one for each state
    noise: Sequence[Tensor] = ()  # (..., D H), uniform in [0, 1), one for each of the cell's masks

    def flatten(self) -> list[Tensor | None]:
        weights = [w for group in self.weights for w in group]
        return [self.x, self.mask, *self.state, *self.probes, *self.noise, *weights]

    @staticmethod
    def unflatten(spec: ScanSpec, tensors: Sequence) -> "ScanInputs":
        state_end, count = 2 + len(spec.cell.states), len(Weights._fields)
        probe_end = state_end + spec.traced * len(spec.cell.states)
        noise_end = probe_end + spec.get_noise_count()
        weights = [Weights(*tensors[i : i + count]) for i in range(noise_end, len(tensors), count)]
        probes, noise = tensors[state_end:probe_end], tensors[probe_end:noise_end]
        return ScanInputs(tensors[0], tensors[2:state_end], weights, tensors[1], probes, noise)


class ScanOutputs(NamedTuple):
    sequences: Sequence[Tensor]  # (..., D width), zero on padding: h, then the other traced values
    state: Sequence[Tensor]  # (D, B, width), at each sequence's last step


class LayerStep(ABC):
    """Implements `cells.Step` for one step of a scan. Subclasses supply the matrix products."""

    def __init__(self, spec: ScanSpec, mask: Any, probes: Sequence[Tensor], noise: Sequence[Tensor]) -> None:
        self.spec, self._mask, self._probes, self._noise = spec, mask, probes, noise
        self.is_mode_dependent = False
        self.shown_values: dict[str, Tensor] = {}
        self._masked_operands: list[tuple[Tensor, Tensor]] = []

    @abstractmethod
    def input(self, name: str) -> Tensor: ...

    @abstractmethod
    def vector(self, name: str) -> Tensor: ...

    @abstractmethod
    def raw_input(self) -> Tensor: ...

    @abstractmethod
    def multiply_recurrent(self, name: str, operand: Tensor, add_input: bool) -> Tensor: ...

    @abstractmethod
    def project_output(self, h: Tensor) -> Tensor: ...

    @property
    def training(self) -> bool:
        self.is_mode_dependent = True
        return self.spec.training

    def mask(self, name: str, rate: float) -> Tensor | float:
        index = self.get_index("masks", name)
        if not 0 <= rate <= 1:
            raise ValueError(f"The rate of mask {name!r} must be from 0 to 1, got {rate!r}.")
        return (self._noise[index] >= rate).to(self._noise[index].dtype) if self.training else 1.0 - rate

    def gate(self, name: str, h: Tensor) -> Tensor:
        return self.multiply_recurrent(name, self._apply_mask(h), add_input=True)

    def recurrent(self, name: str, h: Tensor) -> Tensor:
        return self.multiply_recurrent(name, self._apply_mask(h), add_input=False)

    def show(self, **values: Tensor) -> None:
        self.shown_values.update(values)

    def run_cell(self, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return this step's outputs and the new state."""
        cell = self.spec.cell
        result = cell.equations(self, *state)
        new_state = [result] if isinstance(result, Tensor) else list(result)
        if len(new_state) != len(state):
            raise ValueError(f"The cell has states {cell.states}, but its equations return {len(new_state)}.")
        if self.spec.projected:
            new_state[0] = self.project_output(new_state[0])
        if not self.spec.traced:
            return new_state[:1], new_state
        new_state = [value + probe for value, probe in zip(new_state, self._probes, strict=True)]
        return [*new_state, *self.shown_values.values()], new_state

    def get_index(self, field: str, name: str) -> int:
        names = getattr(self.spec.cell, field)
        if name not in names:
            raise ValueError(
                f"The cell's equations use {name!r}, but its {field.replace('_', ' ')} are {names}."
            )
        return names.index(name)

    def _apply_mask(self, h: Tensor) -> Tensor:
        if self._mask is None:
            return h
        # Gates with the same operand must receive the same tensor, so that their matmuls are merged.
        for operand, masked in self._masked_operands:
            if operand is h:
                return masked
        self._masked_operands.append((h, h * self._mask))
        return self._masked_operands[-1][1]
