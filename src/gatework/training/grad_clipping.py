"""Gradient clipping that supports sparse gradients, which `clip_grad_norm_` does not."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gatework._torch_compat import foreach_norm
from gatework.training.device import is_asynchronous


def clip_global_norm(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients in place to a global 2-norm of at most `max_norm`. Return the unclipped norm."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # Duplicate indices must be summed before squaring.
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    # `get_total_norm` would also group and copy the tensors, which doubles the time for a small model.
    norm = torch.linalg.vector_norm(torch.stack(foreach_norm(gradients))) if gradients else torch.zeros(())
    if is_asynchronous(norm.device):
        scale: Tensor | float = (max_norm / norm).clamp(max=1)
    elif (value := norm.item()) > max_norm:
        scale = max_norm / value
    else:
        return norm
    for gradient in gradients:
        gradient.mul_(scale)
    return norm
