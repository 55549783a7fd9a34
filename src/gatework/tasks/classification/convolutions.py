"""Random convolution features of numeric sequences, as in ROCKET and MultiRocket (Tan et al. 2022)."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gatework.preprocessing.ragged import Ragged, make_sorted_batches

_KERNEL_SIZE, _MAX_DILATIONS = 9, 8
_MIN_KERNELS, _MAX_KERNELS = 128, 2048
# These bound the time of the convolutions and of the ridge regression.
_MAX_ACTIVATIONS, _MAX_ROWS_TIMES_KERNELS = 2_000_000_000, 6_000_000
_SAMPLE_SEQUENCES, _SAMPLE_STEPS = 32, 4096
_ACTIVATIONS_PER_BATCH = 1 << 19
# A ramp, in standard deviations, replaces the step function, so that rounding cannot change a count.
_RAMP_WIDTH = 0.05
_FEATURE_NORM = 3  # the summary statistics beside these features have 1


class RandomConvolutions(torch.nn.Module):
    """Fixed dilated kernels on the channels and on their first differences.

    Each kernel gives two features: the proportion of its positive outputs, and their mean.

    Attributes:
        kernels: (2, dilations, kernels, channels, taps). The first axis is values, then differences.
        biases: (2, dilations, kernels), each minus a random quantile of the kernel's training outputs.
        mean, scale: (features,) standardization, which gives rows of about the norm `_FEATURE_NORM`.
    """

    kernels: Tensor
    biases: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        """`arrays` is the result of `get_arrays`."""
        super().__init__()
        self.dilations: list[int] = arrays["dilations"].tolist()
        for name in ("kernels", "biases", "mean", "scale"):
            self.register_buffer(name, torch.tensor(arrays[name], dtype=torch.float32))

    def get_arrays(self) -> dict[str, np.ndarray]:
        buffers = {name: buffer.cpu().numpy() for name, buffer in self.named_buffers()}
        return buffers | {"dilations": np.array(self.dilations)}

    @classmethod
    def fit_transform(cls, sequences: Ragged, seed: int) -> tuple[Self, np.ndarray]:
        """Return the module and the features of `sequences`, whose channels are standardized."""
        rng, (step_count, channel_count) = np.random.default_rng(seed), sequences.values.shape
        max_dilation = max((np.median(sequences.lengths) - 1) / (_KERNEL_SIZE - 1), 1)
        dilations = np.unique(np.geomspace(1, max_dilation, _MAX_DILATIONS).astype(int))
        budget = min(
            _MAX_ACTIVATIONS / step_count / (1 + channel_count / 8), _MAX_ROWS_TIMES_KERNELS / len(sequences)
        )
        shape = (2, len(dilations), int(np.clip(budget, _MIN_KERNELS, _MAX_KERNELS)) // (2 * len(dilations)))
        kernels = rng.normal(size=(*shape, channel_count, _KERNEL_SIZE))
        kernels -= kernels.mean(axis=-1, keepdims=True)
        # Each kernel reads a random subset of the channels, whose size is log-uniform.
        ranks = rng.random((*shape, channel_count)).argsort(axis=-1)
        kernels *= (ranks < np.floor((channel_count + 1) ** rng.random((*shape, 1))))[..., None]
        arrays = {"kernels": kernels, "biases": np.zeros(shape), "mean": np.zeros(1), "scale": np.ones(1)}
        module = cls(arrays | {"dilations": dilations})
        module._fit_biases(sequences.take(rng.permutation(len(sequences))[:_SAMPLE_SEQUENCES]), rng)
        features = module.transform(sequences)
        std = features.std(axis=0)
        # The offset keeps nearly constant features from being amplified.
        scale = _FEATURE_NORM / (std + 0.05 * std.mean() + 1e-3) / np.float32(np.sqrt(len(std)))
        module.mean, module.scale = torch.from_numpy(features.mean(axis=0)), torch.from_numpy(scale)
        return module, (features - module.mean.numpy()) * scale

    def _fit_biases(self, sample: Ragged, rng: np.random.Generator) -> None:
        """Scale each kernel to outputs of unit variance, and set its bias."""
        stride = -(-len(sample.values) // _SAMPLE_STEPS)
        signals, mask = _make_signals(torch.from_numpy(sample.to_padded()), torch.from_numpy(sample.lengths))
        for signal, kernel_sets, bias_sets in zip(signals, self.kernels, self.biases, strict=True):
            for dilation, kernels, biases in zip(self.dilations, kernel_sets, bias_sets, strict=True):
                padding = dilation * (_KERNEL_SIZE // 2)
                outputs = functional.conv1d(signal, kernels, None, stride, padding, dilation)
                values = np.sort(outputs.transpose(0, 1)[:, mask[:, 0, ::stride] > 0].numpy())
                std = np.where(values.std(axis=1) > 1e-6, values.std(axis=1), np.inf)
                quantiles = values[np.arange(len(values)), rng.integers(values.shape[1], size=len(values))]
                kernels /= torch.from_numpy(std)[:, None, None]
                biases.copy_(torch.from_numpy(-quantiles / std))

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Map zero-padded (B, T, channels) values to (B, features)."""
        signals, mask = _make_signals(values, lengths)
        features, divisors = [], lengths[:, None].clamp(min=1).to(values)
        for signal, kernel_sets, bias_sets in zip(signals, self.kernels, self.biases, strict=True):
            for dilation, kernels, biases in zip(self.dilations, kernel_sets, bias_sets, strict=True):
                padding = dilation * (_KERNEL_SIZE // 2)
                positive = functional.conv1d(signal, kernels, biases, 1, padding, dilation).relu_().mul_(mask)
                total = positive.sum(dim=2)
                count = positive.clamp_(max=_RAMP_WIDTH).sum(dim=2) / _RAMP_WIDTH
                features += [count / divisors, total / (count + 1)]
        return (torch.cat(features, dim=1) - self.mean) * self.scale

    @torch.no_grad()
    def transform(self, sequences: Ragged) -> np.ndarray:
        features = np.empty((len(sequences), 2 * self.biases.numel()), np.float32)
        for rows in make_sorted_batches(sequences.lengths, _ACTIVATIONS_PER_BATCH // self.biases.shape[-1]):
            batch = sequences.take(rows)
            features[rows] = self(
                torch.from_numpy(batch.to_padded()), torch.from_numpy(batch.lengths)
            ).numpy()
        return features


def _make_signals(values: Tensor, lengths: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the (B, channels, T) values and first differences, and the (B, 1, T) mask of real steps."""
    x = values.transpose(1, 2)
    mask = (torch.arange(x.shape[2], device=x.device) < lengths[:, None, None]).to(x)
    previous = torch.cat([x[..., :1], x], dim=2)[..., :-1]
    return [x, (x - previous) * mask], mask
