"""Fits weights for the models' logits on validation rows, to calibrate one model and to blend two."""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy
from scipy.special import expit, log_softmax

LogitWeights = dict[str, float]  # by "network", "linear" and the keys of `TargetEncoder.constant_logits`
Logits = Mapping[str, np.ndarray]

# The prior mean of each model's inverse temperature. With few validation rows the fit stays near it.
_INVERSE_TEMPERATURES = {"network": 0.8, "linear": 3.0}
_BLEND_PRIOR_STD = 0.15
# With an encoder and few rows per class, the linear model is stronger, and fitted fractions are noise.
_FEW_SHOT_FRACTIONS = {"network": 0.25, "linear": 0.75}
_MIN_BLEND_FRACTION, _MIN_ROWS_TO_REJECT = 0.15, 100
_THRESHOLD_SHIFTS, _THRESHOLD_SMOOTHING = np.linspace(-2, 4, 25), 0.25  # in log-odds


def combine_logits(weights: LogitWeights, logits: Logits) -> np.ndarray:
    return np.asarray(sum(weight * logits[name] for name, weight in weights.items()))


def average_weights(fold_weights: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return each name's mean weight, where an absent name counts as 0."""
    names = dict.fromkeys(name for weights in fold_weights for name in weights)
    return {name: sum(fold.get(name, 0.0) for fold in fold_weights) / len(fold_weights) for name in names}


def calibrate_model(name: str, logits: Logits, y_true: np.ndarray) -> tuple[LogitWeights, float]:
    """Return the weights for the model `name`, and its calibrated loss."""
    if logits[name].shape[1] == 1:
        return {name: 1.0}, _compute_loss(logits[name], y_true)[0]
    scale = _INVERSE_TEMPERATURES[name]
    # A softmax ignores an intercept.
    terms = [name, "prior", "intercept"][: 1 + y_true.ndim]
    means, stds = [scale, 0, 0][: len(terms)], [scale, 0.5, 1][: len(terms)]
    weights, loss = _fit_weights([logits[term] for term in terms], y_true, means, stds)
    return dict(zip(terms, weights, strict=True)), loss


def select_odds_multiplier(scores: np.ndarray, y_true: np.ndarray) -> float:
    """Return the factor on the odds `exp(scores)` that maximizes micro F1, with a smoothed threshold."""
    if not y_true.any():
        return 1.0
    f1_scores = []
    for shift in _THRESHOLD_SHIFTS:
        y_pred = expit((scores + shift) / _THRESHOLD_SMOOTHING)
        f1_scores.append(2 * (y_pred * y_true).sum() / (y_pred.sum() + y_true.sum()))
    # Among equal scores, as on separable data, the penalty prefers a threshold of one half.
    return float(np.exp(_THRESHOLD_SHIFTS[np.argmax(f1_scores - np.abs(_THRESHOLD_SHIFTS) / y_true.sum())]))


def blend_models(
    calibrations: Mapping[str, LogitWeights], logits: Logits, y_true: np.ndarray, is_few_shot: bool = False
) -> tuple[LogitWeights, dict[str, float]]:
    """Return the final weights and each model's fraction of them. A model that adds little is dropped."""
    outputs = [combine_logits(weights, logits) for weights in calibrations.values()]
    losses, count = [_compute_loss(output, y_true)[0] for output in outputs], len(outputs)
    if count > 1:
        if outputs[0].shape[1] == 1 and len(y_true):
            # In units of the better model's RMSE, the squared error is a negative log-likelihood.
            rmse = np.sqrt(2 * min(losses)) + 1e-6
            outputs, y_true = [output / rmse for output in outputs], y_true / rmse
        if is_few_shot:
            coefficients = [_FEW_SHOT_FRACTIONS[name] for name in calibrations]
        else:
            coefficients, _ = _fit_weights(outputs, y_true, [1 / count] * count, [_BLEND_PRIOR_STD] * count)
        blended = np.tensordot(coefficients, outputs, 1)
        # The prior pulls toward equal weights, even where that is clearly worse than one model alone.
        excess = _compute_loss(blended, y_true)[0] - min(_compute_loss(o, y_true)[0] for o in outputs)
        is_harmful = not is_few_shot and len(y_true) >= _MIN_ROWS_TO_REJECT and excess * len(y_true) > 1
        if min(coefficients) > _MIN_BLEND_FRACTION * (total := sum(coefficients)) and not is_harmful:
            blend: LogitWeights = {}
            for coefficient, weights in zip(coefficients, calibrations.values(), strict=True):
                blend |= {name: blend.get(name, 0) + coefficient * weight for name, weight in weights.items()}
            return blend, {
                name: value / total for name, value in zip(calibrations, coefficients, strict=True)
            }
    best = list(calibrations)[losses.index(min(losses))]
    return calibrations[best], {best: 1.0}


def _compute_loss(logits: np.ndarray, y_true: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mean loss, and the gradient of the summed loss."""
    row_count = max(len(y_true), 1)
    if y_true.ndim > 1:
        return float((np.logaddexp(0, logits) - logits * y_true).sum() / row_count), expit(logits) - y_true
    if logits.shape[1] == 1:
        errors = logits - y_true[:, None]
        return float(np.square(errors).sum() / 2 / row_count), errors
    log_probabilities, true_entries = log_softmax(logits, 1), (np.arange(len(y_true)), y_true.astype(int))
    gradient = np.exp(log_probabilities)
    gradient[true_entries] -= 1
    return float(-log_probabilities[true_entries].sum() / row_count), gradient


def _fit_weights(
    terms: Sequence[np.ndarray], y_true: np.ndarray, prior_mean: list[float], prior_std: list[float]
) -> tuple[list[float], float]:
    """Return the MAP weights of `terms` under a normal prior, and the objective per row."""
    stacked = np.stack(np.broadcast_arrays(*terms), axis=-1).astype(np.float64)

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _compute_loss(np.einsum("rcp,p->rc", stacked, weights), y_true)
        z = (weights - prior_mean) / prior_std
        return loss * len(y_true) + z @ z / 2, np.einsum("rcp,rc->p", stacked, gradient) + z / prior_std

    start, bounds = np.array(prior_mean, float), [(0 if mean else None, None) for mean in prior_mean]
    fit = scipy.optimize.minimize(compute_objective, start, jac=True, bounds=bounds, options={"ftol": 1e-7})
    return fit.x.tolist(), fit.fun / max(len(y_true), 1)
