import numpy as np
import pytest
from scipy.stats import norm
from sklearn.ensemble import HistGradientBoostingRegressor

import gatework as gw
from gatework.preprocessing.timeseries.combination import _compute_demand_quantiles
from gatework.preprocessing.timeseries.constraints import REGULAR
from gatework.preprocessing.timeseries.distribution import SCORES, ForecastDistribution
from gatework.tasks.forecasting.calibration import _fit_dependence
from gatework.tasks.forecasting.models.trees import TreeEnsemble
from tests.tasks.forecasting.examples import make_noise

LEADS = np.arange(1, 15)


def make_distribution(knots, dependence=(1, 0, 0, 0), lower=-np.inf):
    point, limits = knots[len(knots) // 2], np.array([[lower, np.inf]])
    return ForecastDistribution(point, point, knots, limits, np.array([dependence]), *np.zeros((2, 1), int))


def test_quantiles_and_mean_match_a_censored_normal():
    distribution = make_distribution(1 + 2 * SCORES[:, None, None], lower=0)
    levels = [0.001, 0.3, 0.42, 0.5, 0.93, 0.9999]
    np.testing.assert_allclose(distribution.get_quantiles(levels).ravel(), norm.ppf(levels, 1, 2).clip(0))
    assert distribution.integrate_quantiles() == pytest.approx(norm.cdf(0.5) + 2 * norm.pdf(0.5), rel=0.01)


@pytest.mark.parametrize("is_walk", [False, True])
def test_totals_have_the_dependence_of_the_residuals(is_walk):
    noise, std = make_noise((2000, 14)), np.sqrt(LEADS) if is_walk else np.ones(14)
    dependence = _fit_dependence(noise.cumsum(1) / std if is_walk else noise, 2000, REGULAR)
    distribution = make_distribution(SCORES[:, None, None] * std, dependence)
    expected = np.sqrt(np.sum(LEADS**2) if is_walk else 14)
    assert distribution.get_total_quantiles([0.9], 14) == pytest.approx(norm.ppf(0.9) * expected, rel=0.08)
    paths = distribution.sample_paths(4000, np.random.default_rng(0))
    assert paths.sum(2).std() == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("mean", [0.1, 0.3, 1.0, 1.7])
def test_paths_of_intermittent_demand_have_its_mean(mean):
    knots = _compute_demand_quantiles(np.array([[mean]]), np.array([[3.0]]), np.array([[0.2]]))
    paths = make_distribution(knots, lower=0).sample_paths(50_000, np.random.default_rng(0))
    assert paths.mean() == pytest.approx(mean, rel=0.1)
    assert (np.diff(knots, axis=0) >= 0).all()


def test_trees_match_scikit_learn_and_refuse_a_cycle():
    features = make_noise((300, 4)).astype(np.float32)
    estimator = HistGradientBoostingRegressor(max_iter=6).fit(features, 3 + features[:, 0] * features[:, 1])
    trees, stages = TreeEnsemble.from_sklearn(estimator), list(estimator.staged_predict(features))
    np.testing.assert_allclose(trees.predict(features), stages[-1])
    stump = HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=len(features)).fit(features, stages[0])
    np.testing.assert_allclose(TreeEnsemble.from_sklearn(stump).predict(features), stump.predict(features))
    np.testing.assert_allclose(trees.truncate(2).predict(features), stages[1])
    with pytest.raises(gw.DataError, match="inconsistent"):
        trees._replace(children=0 * trees.children).predict(features)
