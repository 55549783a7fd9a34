"""The convolutional front end of the network for numeric sequences, and its data augmentation."""

import math

import torch
from torch import Tensor
from torch.nn import Conv1d, Linear

from gatework.training import copy_to_device

_STEP_CHANNELS, _STEP_KERNEL_SIZE, _PATCH_KERNEL_SIZE = 32, 9, 5
_WARP_STD, _WARP_HARMONICS, _GAIN_STD = 0.1, 3, 0.1


class ConvolutionalFrontEnd(torch.nn.Module):
    """Convolves the steps, max-pools them by patch and convolves the patches, beside a linear skip path."""

    def __init__(self, patch_size: int, stride: int, output_size: int) -> None:
        super().__init__()
        self.stride, self.skip = stride, Linear(patch_size, output_size)
        self.steps = Conv1d(
            patch_size // stride, _STEP_CHANNELS, _STEP_KERNEL_SIZE, padding=_STEP_KERNEL_SIZE // 2
        )
        self.patches = Conv1d(
            _STEP_CHANNELS, output_size, _PATCH_KERNEL_SIZE, padding=_PATCH_KERNEL_SIZE // 2
        )

    def forward(self, patches: Tensor, lengths: Tensor) -> Tensor:
        """Map zero-padded (B, P, patch_size) patches to (B, P, output_size). `lengths` counts patches."""
        steps = patches.unflatten(2, (self.stride, -1)).flatten(1, 2).transpose(1, 2)
        pooled = self.steps(steps).unflatten(2, (patches.shape[1], self.stride)).amax(dim=3).relu()
        lengths = copy_to_device(lengths, patches.device)
        mask = torch.arange(patches.shape[1], device=patches.device) < lengths[:, None, None]
        return self.patches(pooled * mask).relu().transpose(1, 2) + self.skip(patches)


def augment_patches(patches: Tensor, lengths: Tensor, stride: int) -> Tensor:
    """Apply a smooth random time warp, which fixes both ends, and a random gain to each sequence."""
    steps = patches.unflatten(2, (stride, -1)).flatten(1, 2)
    batch_size, step_count, channel_count = steps.shape
    last = (lengths.to(patches.dtype) * stride - 1)[:, None]
    positions = torch.arange(step_count, dtype=patches.dtype).expand(batch_size, -1)
    frequencies = math.pi * torch.arange(1, _WARP_HARMONICS + 1, dtype=patches.dtype)
    amplitudes = _WARP_STD * torch.randn(batch_size, 1, _WARP_HARMONICS) / frequencies
    offsets = (amplitudes * torch.sin((positions / last.clamp(min=1))[..., None] * frequencies)).sum(dim=2)
    warped = copy_to_device((positions + offsets * last).clamp(min=0).minimum(last), patches.device)
    gains = copy_to_device((1 + _GAIN_STD * torch.randn(batch_size, 1)) * (positions <= last), patches.device)
    before, after = (
        steps.gather(1, indices.long()[..., None].expand(-1, -1, channel_count))
        for indices in (warped.floor(), warped.ceil())
    )
    return (before.lerp(after, warped.frac()[..., None]) * gains[..., None]).reshape(patches.shape)
