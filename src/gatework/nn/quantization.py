"""int8 inference: a copy of a model whose recurrent layers store their weight matrices as int8."""

import copy
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from gatework._torch_compat import get_buffer_dict, get_parameter_dict, get_version
from gatework.engine.backends.base import BackendRequest, Path
from gatework.engine.backends.cpu.codegen.operand_formats import ENCODED_DEPTHS, MAX_INT8_WEIGHT
from gatework.engine.backends.cpu.inference_plan import PackedStack
from gatework.engine.backends.cpu.precision import (
    HALF_DTYPES,
    cast_tensors,
    compute_feature_scales,
    resolve_matmul_dtype,
)
from gatework.engine.dispatch import get_backend, is_tracing_or_transforming, select_backend
from gatework.engine.types import PLAIN_TENSOR_TYPES, StackSpec
from gatework.nn.base import RecurrentBase
from gatework.nn.convert import accelerate, make_accelerated_class
from gatework.nn.fast_path import list_weight_names
from gatework.nn.inputs import Input, LayerInputs, Lengths, Resets, parse_inputs

Model = TypeVar("Model", bound=Module)


def quantize(model: Model) -> Model:
    """Return a copy of `model` for inference, in which every recurrent layer multiplies in int8.

    The copy is in evaluation mode, and its parameters require no gradients. `torch.nn`'s layers are
    converted as by `accelerate`. Each output channel of a weight matrix has its own scale, and each row of
    activations is quantized as it is used, so no calibration is needed. States and outputs are float32.
    """
    # A weight that a hook computes is not a leaf tensor, which `deepcopy` rejects.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    with torch.inference_mode(False), torch.no_grad():
        computed = {id(value): value.clone() for value in attributes if isinstance(value, Tensor)}
        result = accelerate(copy.deepcopy(model, computed)).eval()
        layers = [item for item in result.named_modules() if isinstance(item[1], RecurrentBase)]
        if not layers:
            raise ValueError(f"{type(model).__name__} has no RNN, LSTM, GRU or Recurrent layer to quantize.")
        for name, layer in layers:
            if not isinstance(layer, _QuantizedLayer):
                _quantize_layer(name, layer)
    return result.requires_grad_(False)


def _quantize_layer(layer_name: str, layer: RecurrentBase) -> None:
    stack = layer._get_stack_spec()
    names, parameters = list_weight_names(stack), get_parameter_dict(layer)
    for name in names:
        description = f"{layer_name}.{name}".lstrip(".")
        if name not in parameters:
            advice = "Remove the parametrization, pruning or hook first."
            raise ValueError(f"Cannot quantize {description}, which is computed in each call. {advice}")
        weight = parameters[name]
        if weight.dtype is not torch.float32 or not weight.is_cpu:
            actual = f"{weight.dtype} on {weight.device}"
            raise ValueError(f"{description} is {actual}. Quantize model.float().cpu() instead.")
        if not weight.isfinite().all():
            raise ValueError(f"Cannot quantize {description}, which contains NaN or infinity.")
    input_names = [name for name in names if name.startswith("weight_ih_l0")]
    feature_scales = compute_feature_scales(stack.spec, [parameters[name] for name in input_names])
    for name in names:
        weight = parameters[name]
        if weight.dim() == 2 and weight.shape[1] in ENCODED_DEPTHS:
            if name in input_names:
                layer.register_buffer(f"{name}_column_scale", feature_scales.clone())
                weight = weight / feature_scales
            scale = weight.abs().amax(1, keepdim=True) / MAX_INT8_WEIGHT
            integers = (weight / scale.clamp(min=torch.finfo().tiny)).round().to(torch.int8)
            setattr(layer, name, None)  # This also clears `torch.nn`'s own reference.
            del parameters[name]
            layer.register_buffer(f"{name}_int8", integers)
            layer.register_buffer(f"{name}_scale", scale)
    layer_class: Any = type(layer)
    layer.__class__ = _make_quantized_class(layer_class)


class _QuantizedLayer(RecurrentBase):
    """Reading a matrix by its usual name, such as `weight_hh_l0`, dequantizes it.

    Calls that the int8 kernels cannot run use those dequantized weights, in float32.
    """

    # The tensors that were packed, their versions, and the result.
    _packed: tuple[list[Tensor], list[tuple[int, int]], PackedStack | None] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("weight_") and f"{name}_int8" in (buffers := get_buffer_dict(self)):
            weight = buffers[f"{name}_int8"] * buffers[f"{name}_scale"]
            return weight * buffers[f"{name}_column_scale"] if name.startswith("weight_ih_l0") else weight
        return super().__getattr__(name)

    def forward(
        self,
        input: Input,
        hx: Any = None,
        lengths: Lengths = None,
        trace: bool | None = None,
        resets: Resets = None,
    ) -> Any:
        inputs = parse_inputs(self, self.cell.states, input, hx, lengths, resets)
        if self._get_float_reason(inputs, trace) or (packed := self._get_packed_stack()) is None:
            return super().forward(input, hx, lengths, trace, resets)
        x, state = cast_tensors((inputs.x, inputs.state), torch.float32)
        output, state = packed.run(x, state, inputs.layout)
        return inputs.format_output(output), inputs.format_state(state)

    def path(
        self,
        input: Input,
        hx: Any = None,
        lengths: Lengths = None,
        trace: bool = False,
        resets: Resets = None,
    ) -> Path:
        path = super().path(input, hx, lengths, trace, resets)
        reason = self._get_float_reason(parse_inputs(self, self.cell.states, input, hx, lengths), trace)
        if reason is None and self._get_packed_stack() is None:
            reason = path.reason
        if reason is None and resolve_matmul_dtype("int8") != "int8":
            reason = "this processor has no int8 dot product"
        if reason is None:
            return Path("compiled", "the matrix products are int8")
        return Path(path.name, f"the weights are dequantized, because {reason}")

    def _get_float_reason(self, inputs: LayerInputs, trace: bool | None) -> str | None:
        if trace or self.training or is_tracing_or_transforming():
            return "the layer is in training mode" if self.training else "the call is traced"
        for tensor in (inputs.x, *inputs.state):
            if tensor is None:
                continue
            if tensor.requires_grad and torch.is_grad_enabled():
                return "an argument requires a gradient"
            is_float = tensor.dtype is torch.float32 or (
                tensor.dtype in HALF_DTYPES and torch.is_autocast_enabled("cpu")
            )
            if not (type(tensor) in PLAIN_TENSOR_TYPES and tensor.is_cpu and is_float and tensor.numel()):
                return "an argument is empty, or is not a plain float32 tensor on the CPU"
        return None

    def _get_packed_stack(self) -> PackedStack | None:
        """Pack the weights on first use, and again after a tensor has been replaced or modified."""
        tensors = [*get_buffer_dict(self).values(), *get_parameter_dict(self).values()]
        versions = [
            (t.data_ptr(), 0 if t.is_inference() else get_version(t)) for t in tensors if t is not None
        ]
        if self._packed is None or self._packed[1] != versions:
            stack = self._get_stack_spec()
            weights = [getattr(self, name).detach() for name in list_weight_names(stack)]
            backend, _ = select_backend(BackendRequest("stream", weights, self.backend, stack))
            is_supported = backend is get_backend("cpu") and all(w.dtype is torch.float32 for w in weights)
            self._packed = tensors, versions, PackedStack(stack, weights) if is_supported else None
        return self._packed[2]

    def _get_stack_spec(self, *args: Any, **kwargs: Any) -> StackSpec:
        stack = super()._get_stack_spec(*args, **kwargs)
        return stack._replace(spec=stack.spec._replace(matmul_dtype=resolve_matmul_dtype("int8")))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._packed = None  # A tensor that was created in inference mode has no version counter.
        super()._load_from_state_dict(*args, **kwargs)

    def _init_flat_weights(self) -> None:
        """`torch.nn`'s list of weights would keep dequantized copies."""

    _update_flat_weights = flatten_parameters = _init_flat_weights

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}


@cache
def _make_quantized_class(cls: type) -> type:
    """`_QuantizedLayer` comes directly before `RecurrentBase`, so a subclass's `forward` still runs."""
    original_class = vars(cls).get("_original_class", cls)
    namespace = {
        # Pickle cannot import a generated class by name.
        "__reduce_ex__": lambda self, _: (_create_quantized_instance, (original_class,), self.__getstate__()),
    }
    return type(f"Quantized{cls.__name__}", (cls, _QuantizedLayer), namespace)


def _create_quantized_instance(cls: Any) -> Any:
    """Pickles refer to this function by its module and name."""
    layer_class: Any = cls if issubclass(cls, RecurrentBase) else make_accelerated_class(cls)
    return object.__new__(_make_quantized_class(layer_class))
