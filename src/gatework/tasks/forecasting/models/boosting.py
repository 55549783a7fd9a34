"""A global model: gradient-boosted trees on lags, the calendar and covariates, with a row for each lead."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch

from gatework.classical import FitError
from gatework.preprocessing.timeseries.series import Forecasts
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.preprocessing.timeseries.windows import (
    INTERMITTENT_VOLATILITY,
    TARGET_CHANNELS,
    Batch,
    WindowSpec,
)
from gatework.tasks.forecasting.models.base import ForecastModel, TrainingData
from gatework.tasks.forecasting.models.trees import TreeEnsemble
from gatework.training.weights import add_key_prefix, strip_key_prefix

_MIN_TRAINING_VALUES, _ROWS_PER_VALUE, _MAX_ROWS = 500, 4, 100_000
_LEADS_PER_WINDOW, _MAX_CHUNK_ROWS, _SHORT_FRACTION = 4, 50_000, 0.1
_SPREAD_TREE_COUNT, _LEARNING_RATE = 40, 0.08
_TREE_COUNTS = (20, 50, 100, 200)  # tried in this order, until the validation loss stops falling
# In a window's scale. Clipping makes the squared error robust, so that the forecast is near the median.
_MAX_RESIDUAL, _MAX_INTERMITTENT_RESIDUAL = 5.0, 50.0
_RECENT_STEP_COUNT, _INVERSE_TEMPERATURE = 3, 4.0
_SECONDS_PER_ROW = 5e-5


class BoostingModel(ForecastModel):
    """`location` corrects a mixture of the base forecasts, and `spread` predicts the log of its error."""

    name = "boosting"
    is_global = True
    location: TreeEnsemble | None = None
    spread: TreeEnsemble

    def estimate_seconds(self, data: TrainingData) -> float:
        return _SECONDS_PER_ROW * _plan_row_count(data)

    def fit(self, data: TrainingData, max_time: float | None) -> None:
        if self.location is None and (count := data.value_count) < _MIN_TRAINING_VALUES:
            raise FitError(f"There are {count} training values; boosting needs {_MIN_TRAINING_VALUES}.")
        row_count = _plan_row_count(data)
        if max_time is not None:
            row_count = int(np.clip(max_time / _SECONDS_PER_ROW, _MIN_TRAINING_VALUES, row_count))
        self.covariate_count = data.profile.future_covariate_count
        self.location, self.spread = data.context.checkpoints.run_cached_stage(
            f"{data.stage}_{self.name}",
            partial(self._train_trees, data, row_count),
            lambda ensembles: [list(map(torch.from_numpy, ensemble)) for ensemble in ensembles],
            lambda states: [TreeEnsemble(*(tensor.numpy() for tensor in state)) for state in states],
        )

    def _train_trees(self, data: TrainingData, row_count: int) -> list[TreeEnsemble]:
        from sklearn.ensemble import HistGradientBoostingRegressor

        features, residuals, weights = self._sample_rows(data, row_count)
        build = partial(
            HistGradientBoostingRegressor,
            min_samples_leaf=30,
            max_features=0.3,
            max_bins=127,
            early_stopping=False,
            random_state=data.context.config.seed,
        )
        leaf_count = int(np.clip(np.sqrt(row_count) / 8, 6, 40))
        estimator = build(learning_rate=_LEARNING_RATE, max_leaf_nodes=leaf_count, warm_start=True)

        def grow_trees(tree_count: int) -> TreeEnsemble:
            estimator.set_params(max_iter=tree_count).fit(features, residuals, weights)
            return TreeEnsemble.from_sklearn(estimator)

        if data.compute_validation_loss:
            location = self._select_trees(grow_trees, data.compute_validation_loss)
        else:
            location = grow_trees(_TREE_COUNTS[-1] if self.location is None else len(self.location.roots))
        errors = np.abs(residuals[::2] - location.predict(features[::2])) + 1e-3
        spread = build("gamma", max_iter=_SPREAD_TREE_COUNT, max_leaf_nodes=leaf_count // 2)
        return [location, TreeEnsemble.from_sklearn(spread.fit(features[::2], errors))]

    def _select_trees(
        self, grow_trees: Callable[[int], TreeEnsemble], validate: Callable[[ForecastModel], float]
    ) -> TreeEnsemble:
        """Stop early on the validation windows. Their loss does not depend on `spread`."""
        # Each call of `grow_trees` bins the features again, so the first serves two counts.
        candidate, grown = copy(self), grow_trees(_TREE_COUNTS[1])
        best, best_loss, candidate.spread = grown, np.inf, grown.truncate(1)
        for tree_count in _TREE_COUNTS:
            grown = grown if tree_count <= len(grown.roots) else grow_trees(tree_count)
            candidate.location = grown.truncate(tree_count)
            if (loss := validate(candidate)) >= best_loss:
                break
            best, best_loss = candidate.location, loss
        return best

    def _sample_rows(
        self, data: TrainingData, row_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the features, the residuals of the mixture, and their weights."""
        sampler, spec, rng = data.sampler, data.spec, np.random.default_rng(data.context.config.seed)
        lead_count, chunks = min(_LEADS_PER_WINDOW, spec.horizon), []
        origins = sampler.sample_origins(rng, 1, row_count // lead_count, _SHORT_FRACTION)[0]
        for positions in np.array_split(origins, len(origins) * spec.horizon // _MAX_CHUNK_ROWS + 1):
            batch = sampler.store.get_batch(positions)
            leads = rng.integers(spec.horizon, size=(len(positions), lead_count))
            actual, mask = (
                np.take_along_axis(x, leads, 1) for x in sampler.store.get_targets(positions, batch)
            )
            features, mixture = _build_features(batch, leads, spec, self.covariate_count)
            is_mean = np.broadcast_to(batch.volatility == INTERMITTENT_VOLATILITY, leads.shape)
            limit = np.where(is_mean, _MAX_INTERMITTENT_RESIDUAL, _MAX_RESIDUAL)
            # As for the networks, a mean is fitted in the series' scale and not the window's.
            weights = np.where(is_mean, np.minimum(batch.scale**2, 1), 1)
            chunks.append(
                [x[mask > 0] for x in (features, np.clip(actual - mixture, -limit, limit), weights)]
            )
        features, residuals, weights = map(np.concatenate, zip(*chunks, strict=True))
        if len(features) < 4:
            raise FitError("Too few training windows are followed by a value.")
        return features, residuals, None if weights.min() == 1 else weights

    def predict(self, windows: InferenceWindows) -> Forecasts:
        assert self.location is not None
        points, errors, size = [], [], max(_MAX_CHUNK_ROWS // windows.horizon, 1)
        for whole in windows.batches:
            for start in range(0, len(whole.scale), size):
                batch = Batch(*(array[start : start + size] for array in whole))
                leads = np.tile(np.arange(windows.horizon), (len(batch.scale), 1))
                features, mixture = _build_features(batch, leads, windows.spec, self.covariate_count)
                rows = features.reshape(leads.size, -1)
                points.append(mixture + self.location.predict(rows).reshape(leads.shape))
                errors.append(np.exp(self.spread.predict(rows)).reshape(leads.shape))
        return windows.inverse_transform(np.concatenate(points), np.tile(np.concatenate(errors), 2))

    def state_dict(self) -> dict[str, Any]:
        return {"covariate_count": self.covariate_count}

    def get_weights(self) -> dict[str, np.ndarray]:
        assert self.location is not None
        location = add_key_prefix("location", self.location.get_arrays())
        return location | add_key_prefix("spread", self.spread.get_arrays())

    def load_state_dict(
        self, state: Mapping[str, Any], weights: Mapping[str, np.ndarray], *_: Any, **__: Any
    ) -> None:
        self.covariate_count = state["covariate_count"]
        self.location = TreeEnsemble.from_arrays(strip_key_prefix("location", weights))
        self.spread = TreeEnsemble.from_arrays(strip_key_prefix("spread", weights))


def _plan_row_count(data: TrainingData) -> int:
    return min(_ROWS_PER_VALUE * data.value_count, _MAX_ROWS) // (4 if data.stage == "screening" else 1)


def _build_features(
    batch: Batch, leads: np.ndarray, spec: WindowSpec, covariate_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (B, L, features) and the (B, L) mixture of base forecasts, for (B, L) zero-based `leads`."""
    rows = np.arange(len(leads))[:, None]
    anchors = batch.anchors.swapaxes(1, 2)[rows, leads]
    near, far = batch.log_errors[:, :1], batch.log_errors[:, 1:]
    log_errors = near + (far - near) * (np.log1p(leads) / np.log(max(spec.horizon, 2)))[..., None]
    weights = np.exp(-_INVERSE_TEMPERATURE * (log_errors - log_errors.min(2, keepdims=True)))
    mixture = np.sum(weights * anchors, 2) / weights.sum(2)

    history = batch.history.reshape(len(leads), spec.patch_count * spec.patch_size, -1)
    by_window = [
        batch.slopes,
        batch.volatility,
        history[:, -_RECENT_STEP_COUNT:, :2].reshape(len(leads), -1),
        history[:, -1, TARGET_CHANNELS:],
        history[..., :TARGET_CHANNELS].mean(1),
    ]
    window_features = np.repeat(np.hstack(by_window)[:, None], leads.shape[1], 1)
    # A closure or a promotion also moves demand on the adjacent steps.
    adjacent = [batch.known[rows, np.clip(leads + k, 0, spec.horizon - 1), :covariate_count] for k in (-1, 1)]
    by_lead = [leads[..., None], log_errors.min(2, keepdims=True), anchors - mixture[..., None]]
    features = [*by_lead, batch.known[rows, leads], *adjacent, window_features]
    return np.concatenate(features, 2, dtype=np.float32), mixture
