"""The encoders of token sequences, feature vectors and images."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.layers import apply_variational_dropout
from gatework.training import copy_to_device

IMAGE_SIZE = 64
_CHANNELS = (3, 32, 64, 128, 128)  # each convolution has stride 2
_GRID_SIZE = IMAGE_SIZE >> (len(_CHANNELS) - 1)
_MAX_SHIFT, _MAX_ZOOM = 0.1, 0.1
_MAX_Z_SCORE = 8


class EncoderOutput(NamedTuple):
    """`states` is (B, S, H), `summary` is (B, H), and `padding_mask` (B, 1, S) is -inf on padding."""

    states: Tensor
    summary: Tensor
    padding_mask: Tensor

    def take(self, indices: Tensor) -> "EncoderOutput":
        return EncoderOutput(*(tensor.index_select(0, indices) for tensor in self))


class TextEncoder(torch.nn.Module):
    def __init__(self, hyperparameters: Hyperparameters, vocabulary_size: int) -> None:
        super().__init__()
        self.dropout = hyperparameters.dropout
        self.embedding = torch.nn.Embedding(vocabulary_size, hyperparameters.input_size)
        hidden = -(-hyperparameters.hidden // (1 + hyperparameters.bidirectional))
        single_layer = replace(hyperparameters, hidden=hidden, layers=1)
        input_sizes = [hyperparameters.input_size, *[single_layer.output_size] * (hyperparameters.layers - 1)]
        self.layers = torch.nn.ModuleList(
            replace(single_layer, input_size=size).build_recurrent_layer() for size in input_sizes
        )
        self.norm = torch.nn.LayerNorm(hyperparameters.hidden)

    def forward(self, token_ids: Tensor, lengths: Tensor) -> EncoderOutput:
        """`token_ids` is (B, S)."""
        x = self.embedding(token_ids)
        for index, layer in enumerate(self.layers):
            h, _ = layer(apply_variational_dropout(x, self.dropout, self.training, 1), lengths=lengths)
            x = x + h if index else h
        x = self.norm(x[..., : self.norm.normalized_shape[0]])
        valid_mask = copy_to_device(torch.arange(x.shape[1]) < lengths[:, None], x.device).to(x)[:, None]
        return EncoderOutput(x, (valid_mask @ x)[:, 0] / valid_mask.sum(2), valid_mask.log())


class VectorEncoder(torch.nn.Module):
    """Encodes `region_count` vectors per source. `mean` and `scale` are training set statistics."""

    mean: Tensor
    scale: Tensor

    def __init__(self, hyperparameters: Hyperparameters, region_count: int, feature_count: int) -> None:
        super().__init__()
        self.dropout = hyperparameters.dropout
        self.register_buffer("mean", torch.zeros(region_count, feature_count))
        self.register_buffer("scale", torch.ones(region_count, feature_count))
        self.input_projection = torch.nn.Linear(feature_count, hyperparameters.hidden)
        self.regions = _RegionProjection(region_count, hyperparameters.hidden, hyperparameters.hidden)

    def fit_standardization(self, vectors: Tensor) -> None:
        """`vectors` is (N, regions, features). A constant feature is ignored."""
        for index, column in enumerate(vectors.unbind(1)):
            std, self.mean[index] = torch.std_mean(column.cpu().double(), 0, correction=0)
            self.scale[index] = torch.where(std > 0, std, torch.inf)

    def forward(self, vectors: Tensor, lengths: Tensor) -> EncoderOutput:
        """`vectors` is (B, 1, regions, features)."""
        z_scores = (vectors[:, 0] - self.mean) / self.scale
        x = self.input_projection(z_scores.clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE))
        return self.regions(apply_variational_dropout(functional.gelu(x), self.dropout, self.training, 1))


class ImageEncoder(torch.nn.Module):
    def __init__(self, hyperparameters: Hyperparameters) -> None:
        super().__init__()
        self.dropout = hyperparameters.dropout
        layers: list[torch.nn.Module] = []
        for in_channels, out_channels in pairwise(_CHANNELS):
            convolution = torch.nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)
            # Unlike BatchNorm, GroupNorm does not depend on how a batch is sharded across ranks.
            layers += [convolution, torch.nn.GroupNorm(8, out_channels), torch.nn.ReLU(inplace=True)]
        self.layers = torch.nn.Sequential(*layers)
        self.regions = _RegionProjection(_GRID_SIZE**2, _CHANNELS[-1], hyperparameters.hidden)

    def forward(self, pixels: Tensor, lengths: Tensor) -> EncoderOutput:
        """`pixels` is (B, 1, size, size, 3) uint8."""
        x = 1 - pixels[:, 0].permute(0, 3, 1, 2) / 255  # white, the usual background, is zero
        if self.training and self.dropout:
            x = _augment_images(x).contiguous(memory_format=torch.channels_last)
        x = self.layers(x).flatten(2).transpose(1, 2)
        return self.regions(apply_variational_dropout(x, self.dropout, self.training, 1))


class _RegionProjection(torch.nn.Module):
    """Projects a fixed number of vectors, and adds position embeddings and a global feature vector."""

    def __init__(self, region_count: int, feature_count: int, hidden_size: int) -> None:
        super().__init__()
        self.position_embedding = torch.nn.Parameter(torch.empty(region_count, hidden_size))
        torch.nn.init.normal_(self.position_embedding, std=0.1)
        self.projection = torch.nn.Linear(feature_count, hidden_size)
        self.global_projection = torch.nn.Linear(region_count * feature_count, hidden_size)
        self.norm = torch.nn.LayerNorm(hidden_size)

    def forward(self, x: Tensor) -> EncoderOutput:
        global_features = self.global_projection(x.flatten(1))
        x = self.norm(self.projection(x) + self.position_embedding + global_features[:, None])
        return EncoderOutput(x, x.mean(1), x.new_zeros(x.shape[0], 1, x.shape[1]))


def _augment_images(images: Tensor) -> Tensor:
    """Apply a small random shift and zoom. There are no flips, as captions distinguish left from right."""
    noise = 2 * torch.rand(len(images), 3, 1, device=images.device) - 1
    # The transform is separable, so its grid needs none of the matrix products of `affine_grid`.
    centers = torch.linspace(1 / IMAGE_SIZE - 1, 1 - 1 / IMAGE_SIZE, IMAGE_SIZE, device=images.device)
    x, y = (centers * (1 + _MAX_ZOOM * noise[:, 2:]) + _MAX_SHIFT * noise[:, :2]).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
