"""The forecasting network: it encodes a window, mixes the base forecasts, and adds a correction."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gatework.preprocessing.timeseries.base_forecasts import SLOPE_COUNT, get_profile_indices
from gatework.preprocessing.timeseries.windows import Batch, WindowSpec
from gatework.tasks.common.layers import LAYER_BY_CELL

_MAX_KNOTS = 6


class Architecture(NamedTuple):
    kind: str  # a cell, or "mlp"
    hidden: int
    layers: int
    bidirectional: bool
    dropout: float
    has_quantiles: bool = True  # a format-1 network has one symmetric error instead
    covariate_hidden: int = 32
    covariate_offsets: Sequence[int] = (-1, 1)  # the adjacent leads whose future features a lead also reads


class ForecasterNetwork(nn.Module):
    """Forecasts the whole horizon at once. Untrained, it favours the base forecasts with low recent error."""

    knot_weights: Tensor
    lead_weights: Tensor
    leads: Tensor
    known_indices: Tensor

    def __init__(self, spec: WindowSpec, architecture: Architecture) -> None:
        super().__init__()
        self.spec, self.architecture = spec, architecture
        base_count, hidden = len(get_profile_indices(spec.seasons)), architecture.hidden
        # Mixture weights and scales are predicted at log-spaced knots, and interpolated.
        knots = np.unique(np.geomspace(1, spec.horizon, _MAX_KNOTS).round())
        leads, log_knots = np.arange(1.0, spec.horizon + 1), np.log(knots) / max(math.log(spec.horizon), 1e-9)
        for name, constant in {
            "knot_weights": np.stack([np.interp(leads, knots, row) for row in np.eye(len(knots))]),
            "lead_weights": np.stack([1 - log_knots, log_knots]),
            "leads": leads,
        }.items():
            # These are not saved, so they need values when `load_module` builds on the meta device.
            self.register_buffer(name, torch.from_numpy(constant).float(), persistent=False)

        self.encoder = _WindowEncoder(spec, architecture)
        head_inputs = self.encoder.output_size + 3 * base_count + SLOPE_COUNT + 1
        self.head = nn.Sequential(
            nn.Linear(head_inputs, 2 * hidden), nn.ReLU(), nn.Dropout(architecture.dropout)
        )
        context_size = architecture.covariate_hidden if spec.future_feature_count else 0
        self.output_sizes = [base_count * len(knots), SLOPE_COUNT, len(knots), spec.horizon, context_size]
        self.output_sizes.append(len(knots) * architecture.has_quantiles)
        self.output = _build_zero_linear(2 * hidden, sum(self.output_sizes))
        self.inverse_temperature = nn.Parameter(torch.full((len(knots),), 4.0))
        if context_size:
            # A closure or a promotion also moves demand on the adjacent steps. Lead 0 marks the origin.
            steps = np.arange(spec.horizon)
            rows = np.stack([steps, 0 * steps, *(steps + k for k in architecture.covariate_offsets)], 1)
            indices = torch.from_numpy(rows.clip(0, spec.horizon - 1))
            self.register_buffer("known_indices", indices, persistent=False)
            self.known_in = nn.Linear(rows.shape[1] * spec.future_feature_count, context_size)
            self.known_out = _build_zero_linear(context_size, 2)

    def can_initialize(self, spec: WindowSpec, architecture: Architecture) -> bool:
        """Return whether a new network for these can start from this one's weights."""

        def get_sizes(spec: WindowSpec, architecture: Architecture) -> tuple[Any, ...]:
            inputs = spec.patch_count, spec.patch_size, spec.past_feature_count, spec.future_feature_count > 0
            return *inputs, spec.horizon, spec.seasons, architecture._replace(dropout=0)

        has_all_features = spec.future_feature_count >= self.spec.future_feature_count
        return has_all_features and get_sizes(spec, architecture) == get_sizes(self.spec, self.architecture)

    def copy_weights(self, source: "ForecasterNetwork") -> None:
        """A longer history can add future features, such as the time of year. Their weights start at 0."""
        weights, count = source.state_dict(), source.spec.future_feature_count
        if count:
            by_lead = weights["known_in.weight"].unflatten(1, (-1, count))
            padded = nn.functional.pad(by_lead, (0, self.spec.future_feature_count - count))
            weights["known_in.weight"] = padded.flatten(1)
        self.load_state_dict(weights)

    def forward(self, batch: Batch, steps: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return the forecast and the log of its expected absolute error: (B, H), in the batch's units.

        With `has_quantiles` the second is (B, 2 * H), as `InferenceWindows.inverse_transform` describes.
        Only `steps` of the horizon are computed.
        """
        summary = [batch.log_errors.flatten(1), batch.anchors[..., 0].asinh(), batch.slopes, batch.volatility]
        features = self.head(torch.cat([self.encoder(batch.history), *summary], 1))
        logits, trend, log_mae, correction, context, skew = self.output(features).split(self.output_sizes, 1)

        knot_weights, correction = self.knot_weights[:, steps], correction[:, steps]
        log_errors = batch.log_errors.mT @ self.lead_weights  # (B, A, knots)
        weights = (2 * logits.view_as(log_errors) - self.inverse_temperature * log_errors).softmax(1)
        mixture = ((weights @ knot_weights) * batch.anchors[..., steps]).sum(1)
        min_log_error = log_errors.amin(1)
        log_mae = (log_mae + min_log_error) @ knot_weights
        if batch.known.shape[2]:
            indices = self.known_indices[steps]
            known = batch.known.index_select(1, indices.flatten())
            known = known.reshape(-1, len(indices), self.known_in.in_features)
            shift, log_factor = self.known_out((self.known_in(known) + context[:, None]).relu()).unbind(2)
            correction, log_mae = correction + 2 * shift, log_mae + log_factor
        if self.architecture.has_quantiles:
            skew = skew @ knot_weights
            log_mae = torch.cat([log_mae - skew, log_mae + skew], 1)
        drift = ((trend + 0.25) * batch.slopes).sum(1, keepdim=True) * self.leads[steps]
        return mixture + drift + correction * (min_log_error @ knot_weights).exp(), log_mae


class _WindowEncoder(nn.Module):
    """Maps (B, patches, width) to (B, output_size) with a recurrent layer or an MLP."""

    def __init__(self, spec: WindowSpec, architecture: Architecture) -> None:
        super().__init__()
        kind, hidden, layer_count, bidirectional, *_ = architecture
        self.is_recurrent = kind in LAYER_BY_CELL
        self.direction_count = 2 if bidirectional and self.is_recurrent else 1
        self.output_size = self.direction_count * hidden
        self.layers: nn.Module
        if self.is_recurrent:
            self.layers = LAYER_BY_CELL[kind](
                spec.patch_width, hidden, layer_count, batch_first=True, bidirectional=bidirectional
            )
        else:
            sizes = [spec.patch_count * spec.patch_width] + [hidden] * (layer_count - 1)
            dense = [layer for size in sizes for layer in (nn.Linear(size, hidden), nn.Tanh())]
            self.layers = nn.Sequential(nn.Flatten(), *dense)

    def forward(self, history: Tensor) -> Tensor:
        if not self.is_recurrent:
            return self.layers(history)
        _, state = self.layers(history)
        hidden = state[0] if isinstance(state, tuple) else state
        return hidden[-self.direction_count :].transpose(0, 1).flatten(1)


def _build_zero_linear(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
