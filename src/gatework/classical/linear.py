"""Linear models that are stored as weights, so that prediction is one matrix product."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from scipy import sparse

_ABSENT_CLASS_MARGIN = -3.0  # the margin of a class that has no training rows
_RIDGE_PENALTIES = np.logspace(-4, 2, 7)  # for rows of about unit norm
# Leave-one-out needs an eigendecomposition, which costs as much as 25 Cholesky factorizations.
_MAX_LEAVE_ONE_OUT_ROWS, _HOLDOUT_FRACTION = 1200, 0.2
_UPDATE_EPOCHS, _ADMM_ITERATIONS, _ADMM_RELAXATION = 4, 24, 1.6
_MAX_ROWS_FOR_GRAM_SOLVER = 1500  # below this, a fit takes less time than importing scikit-learn


class LinearModel(NamedTuple):
    weights: np.ndarray  # (features, outputs)
    bias: np.ndarray

    @classmethod
    def fit_classifier(
        cls, features: Any, labels: np.ndarray, classes: int, inverse_regularization: float
    ) -> Self:
        """A support vector machine per class, whose C is `inverse_regularization`.

        `labels` holds class indices, or is a (rows, classes) indicator matrix.
        """
        if sparse.issparse(features) and len(labels) <= _MAX_ROWS_FOR_GRAM_SOLVER:
            return cls._fit_small_classifier(features, labels, classes, inverse_regularization)
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC

        if labels.ndim > 1:
            models = [cls.fit_classifier(features, y, 2, inverse_regularization) for y in labels.T]
            return cls(
                *(np.stack([array[..., 1] for array in arrays], -1) for arrays in zip(*models, strict=True))
            )
        weights = np.zeros((features.shape[1], classes), np.float32)
        bias = np.full(classes, _ABSENT_CLASS_MARGIN, np.float32)
        if len(present := np.unique(labels)) == 1 or not features.shape[1]:
            bias[present] = 2 * np.bincount(labels)[present] / len(labels) - 1
            return cls(weights, bias)
        # The dual solver is faster on sparse rows. A tighter tolerance changes no prediction.
        is_sparse = not isinstance(features, np.ndarray)
        svm = LinearSVC(C=inverse_regularization, dual=is_sparse, tol=0.03, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            warnings.filterwarnings("ignore", "The number of unique classes")
            svm.fit(features, labels)
        signs = np.array([-1, 1]) if len(present) == 2 else 1
        weights[:, present], bias[present] = svm.coef_.T * signs, svm.intercept_ * signs
        return cls(weights, bias)

    @classmethod
    def _fit_small_classifier(
        cls, features: Any, labels: np.ndarray, classes: int, inverse_regularization: float
    ) -> Self:
        """Minimize `LinearSVC`'s objective, in which the bias is the weight of a constant feature."""
        is_member = labels > 0 if labels.ndim > 1 else labels[:, None] == np.arange(classes)
        matrix, is_present = sparse.csr_array(features, dtype=np.float32), is_member.any(axis=0)
        signs = np.where(is_member, np.float32(1), np.float32(-1))
        duals = _solve_svm_dual(_compute_gram_matrix(matrix) + 1, signs, inverse_regularization) * is_present
        return cls(matrix.T @ duals, np.where(is_present, duals.sum(axis=0), _ABSENT_CLASS_MARGIN))

    @classmethod
    def fit_regressor(cls, features: Any, values: np.ndarray, inverse_regularization: float) -> Self:
        """Ridge regression, with a penalty that matches that of `fit_classifier`."""
        from sklearn.linear_model import Ridge

        if not features.shape[1]:
            return cls(np.zeros((0, 1), np.float32), np.array([values.mean()], np.float32))
        ridge = Ridge(alpha=0.5 / inverse_regularization).fit(features.astype(np.float64), values)
        return cls(ridge.coef_[:, None].astype(np.float32), np.array([ridge.intercept_], np.float32))

    @classmethod
    def fit_ridge(cls, features: np.ndarray, targets: np.ndarray, leading_count: int) -> Self:
        """Ridge regression on (rows, outputs) `targets`, tuned by cross-validation.

        That selects the penalty, and whether the first `leading_count` features are better than all of them.
        """
        weights = np.zeros((features.shape[1], targets.shape[1]), np.float32)
        if len(targets) < 2:
            return cls(weights, targets.mean(axis=0, dtype=np.float32))
        select = _select_by_leave_one_out if len(targets) <= _MAX_LEAVE_ONE_OUT_ROWS else _select_by_holdout
        counts = leading_count, features.shape[1]
        (_, penalty), count = min((select(features[:, :count], targets), count) for count in counts)
        weights[:count], bias = next(_iter_ridge_solutions(features[:, :count], targets, [penalty]))
        return cls(weights, bias.astype(np.float32))

    def extend(self, columns: np.ndarray, feature_count: int, output_count: int) -> Self:
        """Return a larger model, in which the existing features have the indices `columns`."""
        weights = np.zeros((feature_count, output_count), np.float32)
        weights[columns, : len(self.bias)] = self.weights
        return type(self)(weights, np.pad(self.bias, (0, output_count - len(self.bias)), constant_values=-1))

    def update(
        self, features: Any, targets: np.ndarray, is_hinge: bool, inverse_regularization: float
    ) -> Self:
        """Fit (rows, outputs) `targets` with an L2 penalty on the change of the weights. The bias is fixed.

        The loss is the squared error, or with `is_hinge` the squared hinge loss for targets of 1 and -1. The
        method is dual coordinate descent (Hsieh et al. 2008), which scikit-learn cannot start from weights.
        """
        matrix, weights, duals = sparse.csr_array(features), self.weights.copy(), np.zeros(targets.shape)
        rng, damping = np.random.default_rng(0), 0.5 / inverse_regularization
        for row in np.concatenate([rng.permutation(len(targets)) for _ in range(_UPDATE_EPOCHS)]):
            entries = slice(*matrix.indptr[row : row + 2])
            columns, x = matrix.indices[entries], matrix.data[entries]
            block = weights.take(columns, axis=0)
            residual = targets[row] - x @ block - self.bias - damping * duals[row]
            dual = duals[row] + residual / (x @ x + damping)
            dual *= (dual * targets[row] > 0) | (not is_hinge)
            weights[columns] = block + x[:, None] * (dual - duals[row]).astype(np.float32)
            duals[row] = dual
        return type(self)(weights, self.bias)

    def predict_scores(self, features: Any) -> np.ndarray:
        return features @ self.weights + self.bias


def _compute_gram_matrix(matrix: sparse.csr_array) -> np.ndarray:
    """Return `matrix @ matrix.T`. The frequent columns, which have most of the products, go through BLAS."""
    is_frequent = np.bincount(matrix.indices, minlength=matrix.shape[1]) > matrix.shape[0] / 16
    frequent, rare = matrix[:, is_frequent].toarray(), matrix[:, ~is_frequent]
    return frequent @ frequent.T + (rare @ rare.T).toarray()


def _solve_svm_dual(gram: np.ndarray, signs: np.ndarray, inverse_regularization: float) -> np.ndarray:
    """Return the (rows, classes) signed dual variables of the squared hinge loss, for `signs` of 1 and -1.

    The method is over-relaxed ADMM, in which an iteration for all the classes is one matrix product.
    """
    damping = 0.5 / inverse_regularization
    penalty = 3 * damping + 0.5  # converges fastest for rows of about unit norm
    system = gram + np.float32(damping + penalty) * np.eye(len(gram), dtype=np.float32)
    inverse, feasible, multipliers = scipy.linalg.inv(system), np.zeros_like(signs), np.zeros_like(signs)
    for _ in range(_ADMM_ITERATIONS):
        duals = inverse @ (signs + penalty * (feasible - multipliers))
        relaxed = feasible + _ADMM_RELAXATION * (duals - feasible) + multipliers
        feasible = relaxed * (relaxed * signs > 0)
        multipliers = relaxed - feasible
    return duals


def _select_by_leave_one_out(features: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Return the lowest mean squared error of ridge regression, and its penalty."""
    from sklearn.linear_model import RidgeCV

    ridge = RidgeCV(_RIDGE_PENALTIES).fit(features.astype(np.float64), targets)
    return -ridge.best_score_, ridge.alpha_


def _select_by_holdout(features: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Like `_select_by_leave_one_out`, with the error measured on one random subset of the rows."""
    order = np.random.default_rng(0).permutation(len(targets))
    held_out, training = np.split(order, [round(_HOLDOUT_FRACTION * len(order))])
    solutions = _iter_ridge_solutions(features[training], targets[training], _RIDGE_PENALTIES)
    x, y = features[held_out].astype(np.float64), targets[held_out]
    errors = (np.square(x @ weights + bias - y).mean() for weights, bias in solutions)
    return min(zip(errors, _RIDGE_PENALTIES, strict=True))


def _iter_ridge_solutions(
    features: np.ndarray, targets: np.ndarray, penalties: Iterable[float]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each penalty's weights and bias, from the smaller of the primal and dual normal equations."""
    x_mean, y_mean = (array.mean(axis=0, dtype=np.float64) for array in (features, targets))
    x, y, is_dual = features - x_mean, targets - y_mean, len(features) < features.shape[1]
    gram, right_side = (x @ x.T, y) if is_dual else (x.T @ x, x.T @ y)
    diagonal = gram.diagonal().copy()
    for penalty in penalties:
        np.fill_diagonal(gram, diagonal + penalty)
        solution = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram.T), right_side)
        weights = x.T @ solution if is_dual else solution
        yield weights, y_mean - x_mean @ weights
