"""Reconciliation keeps the effect of one series' plan, launch or closure on that series."""

import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.tasks.forecasting.report_summary import build_series_browser
from tests.tasks.forecasting.examples import make_frame, make_noise

HORIZON, LENGTH, LEVELS = 7, 140, {1: 20, 2: 60, 3: 100, 4: 400}


@pytest.fixture(scope="module")
def history():
    frames = []
    for store, level in LEVELS.items():
        promo, is_open = 1 * (make_noise(LENGTH, store) > 0.8), 1 * (make_noise(LENGTH, 10 + store) < 1.5)
        season = 1 + 0.3 * np.sin(2 * np.pi * np.arange(LENGTH) / 7)
        sales = level * season * 1.5**promo * is_open * (1 + 0.02 * make_noise(LENGTH, 20 + store))
        frames.append(make_frame(sales, store=store, region=f"r{store % 2}", promo=promo, open=is_open))
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="module")
def plan(history):
    last_rows = history.groupby("store").tail(HORIZON)
    return last_rows[["store"]].assign(date=last_rows["date"] + pd.Timedelta(days=HORIZON), promo=0, open=1)


@pytest.fixture(scope="module")
def forecaster(history, plan):
    options = {"id": "store", "future": "promo,open", "hierarchy": "region"}
    return gw.Forecaster(HORIZON, models="theta").fit(history, "sales", future_data=plan, **options)


def assert_mean_levels(table, multipliers):
    expected = [level * multipliers.get(store, 1) for store, level in LEVELS.items()]
    means = table.groupby("series")["forecast"].mean()
    np.testing.assert_allclose(means[[*map(str, LEVELS), "Total"]], [*expected, sum(expected)], rtol=0.03)


@pytest.mark.parametrize("store", [1, 4])
def test_promotion_lifts_only_its_own_store(forecaster, plan, store):
    table = forecaster.predict(future_data=plan.assign(promo=1 * (plan["store"] == store)))

    assert_mean_levels(table, {store: 1.5})


@pytest.mark.parametrize("store", [3, 4])
@pytest.mark.parametrize("day_count", [2, HORIZON])
def test_closure_does_not_move_sales_to_other_stores(forecaster, plan, store, day_count):
    is_closed = (plan["store"] == store) & (plan.groupby("store").cumcount() < day_count)
    actual = forecaster.predict(future_data=plan.assign(open=1 - is_closed))["forecast"][: len(plan)]

    expected = forecaster.predict()["forecast"][: len(plan)] * ~is_closed.to_numpy()
    np.testing.assert_allclose(actual, expected, rtol=0.03)


def test_launch_is_not_a_trend_of_the_total(forecaster, history, plan):
    is_before_launch = (history["store"] == 3) & (history.groupby("store").cumcount() < LENGTH - 35)

    assert_mean_levels(forecaster.predict(history[~is_before_launch], future_data=plan), {})


def test_report_can_be_searched_by_group(forecaster):
    table = build_series_browser(forecaster.pipeline.outputs.report).table

    assert {row[:2] for row in table.rows} == {("1", "r1"), ("2", "r0"), ("3", "r1"), ("4", "r0")}
