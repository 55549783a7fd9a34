"""Attention, the residual sum and LayerNorm of one decoder layer, as one Numba kernel in each direction.

A small batch spends most of its time dispatching PyTorch's 35 or so operators for the same function.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatework._numba import compile_kernel

_SUBJECT = "the decoder's attention"


class FusedAttention(torch.autograd.Function):
    """Computes `layer_norm(residual + gain * h + softmax((h * scale) @ memory.mT + mask) @ memory)`.

    `h` and the optional `residual` are (B, T, H), `memory` is (B, S, H), and `mask` is (B, 1, S), of 0 and
    -inf. It returns that and the (B, T, S) attention weights, which are both zero past `lengths`.
    """

    @staticmethod
    def forward(
        ctx: Any, constants: tuple[Tensor, Tensor, float, float], residual: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`constants` is (mask, lengths, gain, epsilon). `tensors` is (h, memory, scale, weight, bias)."""
        (mask, lengths, gain, epsilon), (h, *parameters, bias) = constants, map(_to_array, tensors)
        ctx.arguments = h, *parameters, _to_array(lengths), np.float32(gain)
        addend = np.zeros_like(h) if residual is None else _to_array(residual)
        output, *ctx.saved = _run_forward(*ctx.arguments, bias, addend, _to_array(mask), np.float32(epsilon))
        ctx.mark_non_differentiable(weights := torch.from_numpy(ctx.saved[0]))
        ctx.set_materialize_grads(False)
        return torch.from_numpy(output), weights

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Any:
        gradients = _run_backward(*ctx.arguments, *ctx.saved, _to_array(d_outputs[0]))
        d_residual, *others = map(torch.from_numpy, gradients)
        return None, d_residual if ctx.needs_input_grad[1] else None, *others


def _to_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy())


@compile_kernel(_SUBJECT, can_reassociate=True)
def _run_forward(
    h: Any, memory: Any, scale: Any, weight: Any, lengths: Any, gain: Any,
    bias: Any, residual: Any, mask: Any, epsilon: Any,
) -> Any:  # fmt: skip
    (batch_size, step_count, size), source_length, zero = h.shape, memory.shape[1], np.float32(0)
    output, normalized = np.zeros(h.shape, np.float32), np.empty(h.shape, np.float32)
    attention = np.zeros((batch_size, step_count, source_length), np.float32)
    inverse_std = np.empty((batch_size, step_count, 1), np.float32)
    for b in range(batch_size):
        for t in range(lengths[b]):
            maximum, total, mean, variance = np.float32(-np.inf), zero, zero, zero
            for s in range(source_length):
                score = zero
                for i in range(size):
                    score += h[b, t, i] * scale[i] * memory[b, s, i]
                attention[b, t, s] = score + mask[b, 0, s]
                maximum = max(maximum, attention[b, t, s])
            for s in range(source_length):
                attention[b, t, s] = math.exp(attention[b, t, s] - maximum)
                total += attention[b, t, s]
            for i in range(size):
                normalized[b, t, i] = residual[b, t, i] + gain * h[b, t, i]
            for s in range(source_length):
                attention[b, t, s] = probability = attention[b, t, s] / total
                for i in range(size):
                    normalized[b, t, i] += probability * memory[b, s, i]
            for i in range(size):
                mean += normalized[b, t, i]
            mean /= np.float32(size)
            for i in range(size):
                variance += (normalized[b, t, i] - mean) * (normalized[b, t, i] - mean)
            inverse_std[b, t, 0] = factor = np.float32(1 / math.sqrt(variance / size + epsilon))
            for i in range(size):
                normalized[b, t, i] = value = (normalized[b, t, i] - mean) * factor
                output[b, t, i] = value * weight[i] + bias[i]
    return output, attention, normalized, inverse_std


@compile_kernel(_SUBJECT, can_reassociate=True)
def _run_backward(
    h: Any, memory: Any, scale: Any, weight: Any, lengths: Any, gain: Any,
    attention: Any, normalized: Any, inverse_std: Any, d_output: Any,
) -> Any:  # fmt: skip
    """Return the gradients of the residual, `h`, `memory`, `scale`, `weight` and the bias."""
    size, source_length, zero = h.shape[2], memory.shape[1], np.float32(0)
    d_sum, d_h = np.zeros(h.shape, np.float32), np.zeros(h.shape, np.float32)
    d_memory, d_attention = np.zeros(memory.shape, np.float32), np.zeros(source_length, np.float32)
    d_scale, d_weight = np.zeros(size, np.float32), np.zeros(size, np.float32)
    d_bias = np.zeros(size, np.float32)
    for b in range(len(h)):
        for t in range(lengths[b]):
            mean, covariance, expectation, factor = zero, zero, zero, inverse_std[b, t, 0]
            for i in range(size):
                mean += d_output[b, t, i] * weight[i]
                covariance += d_output[b, t, i] * weight[i] * normalized[b, t, i]
            mean, covariance = mean / np.float32(size), covariance / np.float32(size)
            for i in range(size):
                d_bias[i] += d_output[b, t, i]
                d_weight[i] += d_output[b, t, i] * normalized[b, t, i]
            for i in range(size):
                centered = d_output[b, t, i] * weight[i] - mean
                d_sum[b, t, i] = factor * (centered - normalized[b, t, i] * covariance)
            for s in range(source_length):
                product = zero
                for i in range(size):
                    product += d_sum[b, t, i] * memory[b, s, i]
                d_attention[s] = product
                expectation += product * attention[b, t, s]
            for s in range(source_length):
                probability = attention[b, t, s]
                d_score = probability * (d_attention[s] - expectation)
                for i in range(size):
                    d_memory[b, s, i] += probability * d_sum[b, t, i] + d_score * h[b, t, i] * scale[i]
                for i in range(size):
                    d_h[b, t, i] += d_score * memory[b, s, i]  # the query's gradient, until the next loop
            for i in range(size):
                d_scale[i] += d_h[b, t, i] * h[b, t, i]
                d_h[b, t, i] = d_h[b, t, i] * scale[i] + gain * d_sum[b, t, i]
    return d_sum, d_h, d_memory, d_scale, d_weight, d_bias
