"""A global model: networks that are trained on all series at once."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch

from gatework import training
from gatework.classical import FitError
from gatework.preprocessing.timeseries.series import Forecasts
from gatework.preprocessing.timeseries.window_sampling import DECILE_PER_MAE, InferenceWindows
from gatework.preprocessing.timeseries.windows import INTERMITTENT_VOLATILITY, Batch, WindowSpec
from gatework.tasks.forecasting import hyperparameters
from gatework.tasks.forecasting.hyperparameters import NetworkTrainingConfig
from gatework.tasks.forecasting.models.base import MIN_STAGE_SECONDS, ForecastModel, TrainingData
from gatework.tasks.forecasting.network import Architecture, ForecasterNetwork
from gatework.training.time_budget import TimeBudget
from gatework.training.weights import load_module, strip_key_prefix

_EPOCHS, _WEIGHT_DECAY, _QUANTILE_LOSS_WEIGHT = 10, 0.2, 0.5
_MAX_SINGLE_THREAD_HIDDEN, _MIN_TRAINING_VALUES = 32, 24
_ARCHITECTURE_KEYS = (
    "kind",
    "hidden",
    "layers",
    "bidirectional",
    "dropout",
    "quantiles",
    "covariate_hidden",
    "covariate_offsets",
)
_MAX_ERROR = 50.0  # in a window's scale; a larger error is an unpredictable level shift
# A short run whose second half still improves the validation loss is repeated with more steps.
_MAX_SHORT_RUN_STEPS, _MIN_IMPROVEMENT, _EXTENSION_FACTOR = 250, 0.05, 4


class NeuralModel(ForecastModel):
    """The mean of networks of the architecture `name`, one for each seed."""

    is_network = is_global = True

    def __init__(self, name: str) -> None:
        self.name = name

    def estimate_seconds(self, data: TrainingData) -> float:
        return data.seed_count * self._plan_training(data)[0].estimate_seconds(data.spec)

    def estimate_bytes(self, data: TrainingData) -> int:
        config = self._plan_training(data)[0]
        build = partial(ForecasterNetwork, data.spec, config.architecture)
        return training.estimate_training_bytes(build, config.batch_size * data.spec.patch_count)

    def fit(self, data: TrainingData, max_time: float | None) -> None:
        config, initial = self._plan_training(data)
        label, stage_id = data.format_label(self.name), f"{data.stage}_{self.name}"
        if data.stage == "refit":
            clock, self.networks = data.context.checkpoints.get_virtual_time, []
            budget = TimeBudget(max_time, clock, clock(), data.seed_count)
            for number in range(1, data.seed_count + 1):
                names = f"{label} ({number} of {data.seed_count})", f"{stage_id}_{number}"
                seconds = budget.allocate(1, MIN_STAGE_SECONDS)
                self.networks.append(self._train_network(data, config, *names, seconds, initial)[0])
            return
        _check_training_size(data)
        runs = [self._train_network(data, config, label, stage_id, max_time)]
        if max_time is None and data.stage == "backtest" and _is_undertrained(runs[0][1]):
            config = config._replace(step_count=_EXTENSION_FACTOR * config.step_count)
            runs.append(self._train_network(data, config, f"{label}, longer", f"{stage_id}_extended"))
        network, self.training_history = min(runs, key=lambda run: _get_best_loss(run[1].epochs))
        self.networks = [network]

    def _plan_training(self, data: TrainingData) -> tuple[NetworkTrainingConfig, ForecasterNetwork | None]:
        """Return the configuration, and the backtest's network if refitting can warm-start from it."""
        config = hyperparameters.infer_training_config(
            self.name, data.value_count, len(data.panel), data.context.config
        )
        step_count, history, initial = config.step_count, self.training_history, None
        if data.stage == "screening":
            step_count //= 3
        if history and history.best and history.stop_reason == "finished":
            # A complete schedule learns less in a given number of steps than the start of a longer one.
            fraction = min(history.best.number + 2, _EPOCHS) / _EPOCHS
            step_count = round(fraction * max(step_count, history.epochs[-1].step))
        # With several seeds, a common initialization would reduce the gain from averaging.
        if data.seed_count == 1 and any(
            n.can_initialize(data.spec, config.architecture) for n in self.networks
        ):
            initial = self.networks[0]
        # On ample data the backtest stops short of convergence, so the refit doubles its steps.
        if data.stage == "refit" and data.value_count >= hyperparameters.AMPLE_VALUE_COUNT:
            step_count *= 2
        step_count //= 2 if initial else 1
        return config._replace(step_count=step_count), initial

    def _train_network(
        self,
        data: TrainingData,
        config: NetworkTrainingConfig,
        label: str,
        stage_id: str,
        max_time: float | None = None,
        initial: ForecasterNetwork | None = None,
    ) -> tuple[ForecasterNetwork, training.TrainingHistory]:
        context, sampler, validate = data.context, data.sampler, data.compute_validation_loss
        seed, device = (context.config.seed + next(data.seed_offsets)) % 2**32, context.device
        rng, epoch_steps = np.random.default_rng(seed), math.ceil(config.step_count / _EPOCHS)

        def compute_loss(origins: torch.Tensor) -> training.LossOutput:
            arrays = sampler.store.get_batch(origins.numpy())
            # The offset varies between batches, and follows from the batch so that resuming repeats it.
            steps = slice(int(origins[-1]) % config.lead_stride, None, config.lead_stride)
            targets = sampler.store.get_targets(origins.numpy(), arrays, steps)
            if not targets[1].any():  # Regular gaps can coincide with the stride.
                targets = sampler.store.get_targets(origins.numpy(), arrays, steps := slice(None))
            (actual, mask), count = _to_tensors(targets, device), int(targets[1].sum())
            point, log_mae = network(batch := Batch(*_to_tensors(arrays, device)), steps)
            error = (point - actual).abs().clamp(max=_MAX_ERROR)
            # The pinball loss at 0.1 and 0.9 trains the distances to those quantiles only.
            residual = (actual - point.detach()).clamp(-_MAX_ERROR, _MAX_ERROR)
            excess = torch.cat([-residual, residual], 1) - DECILE_PER_MAE * log_mae.clamp(max=5).exp()
            pinball = (excess.relu() - 0.1 * excess).unflatten(1, (2, -1)).sum(1)
            if (arrays.volatility == INTERMITTENT_VOLATILITY).any():
                squared_error = ((point - actual) * batch.scale).square()
                error = torch.where(batch.volatility == INTERMITTENT_VOLATILITY, squared_error, error)
            total = ((error + _QUANTILE_LOSS_WEIGHT * pinball) * mask).sum()
            return training.LossOutput(total / count, count)

        schedule = training.make_linear_warmup_decay(_EPOCHS)
        is_small = config.architecture.hidden <= _MAX_SINGLE_THREAD_HIDDEN
        with training.fork_seeded_rng(seed, device), training.limit_threads() if is_small else nullcontext():
            network = ForecasterNetwork(data.spec, config.architecture).to(device)
            if initial:
                network.copy_weights(initial)
            candidate = copy(self)
            candidate.networks = [network]
            return network, training.train(
                network,
                [training.AdamW(network.parameters(), config.learning_rate, _WEIGHT_DECAY)],
                lambda _: torch.from_numpy(sampler.sample_origins(rng, epoch_steps, config.batch_size)),
                compute_loss,
                training.TrainerConfig(
                    _EPOCHS,
                    epoch_steps,
                    schedule,
                    max_grad_norm=1.0,
                    restore_best_weights=True,
                    max_time=max_time,
                ),
                validate=partial(validate, candidate) if validate else None,
                name=label,
                stage_id=stage_id,
                progress_callback=context.progress_callback,
                checkpoints=context.checkpoints,
            )

    @torch.no_grad()
    def predict(self, windows: InferenceWindows) -> Forecasts:
        device, outputs = next(self.networks[0].parameters()).device, []
        for arrays in windows.batches:
            batch = Batch(*_to_tensors(arrays, device))
            by_seed = zip(*(network(batch) for network in self.networks), strict=True)
            point, log_mae = (torch.stack(tensors).mean(0).cpu().double() for tensors in by_seed)
            outputs.append((point.numpy(), log_mae.exp().numpy()))
        return windows.inverse_transform(*map(np.concatenate, zip(*outputs, strict=True)))

    def compute_gradient_norms(self, windows: InferenceWindows) -> dict[str, list[float]]:
        batch = Batch(*_to_tensors(windows.batches[0], next(self.networks[0].parameters()).device))
        # cuDNN has no backward pass in evaluation mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            batch.history.requires_grad_()
            (gradient,) = torch.autograd.grad(self.networks[0](batch)[0].sum(), batch.history)
        norms = gradient.cpu().double().norm(dim=2).median(0).values.flip(0)
        lags = 1 + windows.spec.patch_size * np.arange(len(norms))
        return {"steps_back": lags.tolist(), "gradient": (norms / norms.max().clamp(min=1e-300)).tolist()}

    def state_dict(self) -> dict[str, Any]:
        architecture = dict(zip(_ARCHITECTURE_KEYS, self.networks[0].architecture, strict=True))
        return {"architecture": architecture, "copies": len(self.networks)}

    def get_weights(self) -> dict[str, np.ndarray]:
        return {k: v.cpu().numpy() for k, v in torch.nn.ModuleList(self.networks).state_dict().items()}

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        weights: Mapping[str, np.ndarray],
        spec: WindowSpec,
        device: torch.device,
    ) -> None:
        build = partial(
            ForecasterNetwork, spec, Architecture(*map(state["architecture"].get, _ARCHITECTURE_KEYS))
        )
        self.networks = [
            load_module(build, strip_key_prefix(str(index), weights), device)
            for index in range(state["copies"])
        ]


def _to_tensors(arrays: tuple[np.ndarray, ...], device: torch.device) -> list[torch.Tensor]:
    return [training.copy_to_device(array, device) for array in arrays]


def _check_training_size(data: TrainingData) -> None:
    value_count = sum(count for series in data.panel if (count := series.value_count) > 1)
    if value_count < _MIN_TRAINING_VALUES:
        raise FitError(f"There are {value_count} training values; a network needs {_MIN_TRAINING_VALUES}.")
    if (length := max(map(len, data.panel))) < data.spec.window:
        raise FitError(f"There are {length} training steps, fewer than one window of {data.spec.window}.")


def _is_undertrained(history: training.TrainingHistory) -> bool:
    epochs = history.epochs
    threshold = (1 - _MIN_IMPROVEMENT) * _get_best_loss(epochs[: len(epochs) // 2])
    return epochs[-1].step <= _MAX_SHORT_RUN_STEPS and _get_best_loss(epochs) < threshold


def _get_best_loss(epochs: Sequence[training.EpochMetrics]) -> float:
    return min(epoch.validation_loss or 0.0 for epoch in epochs)
