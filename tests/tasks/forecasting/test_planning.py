"""What planners bring and get: attributes, holidays, stock-outs, hierarchies, totals and output files."""

import json

import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.data import ReadOptions, read_series
from gatework.errors import DataError, SettingError
from gatework.runs.ownership import list_owned_files
from gatework.tasks.forecasting.hierarchy import Hierarchy
from gatework.tasks.forecasting.input_roles import InputRoles
from gatework.tasks.forecasting.public_holidays import encode_holidays
from gatework.tasks.forecasting.series_ids import infer_id_types, restore_id_types, split_ids
from tests.tasks.forecasting.examples import make_frame, make_noise, make_weekly

HORIZON, LENGTH, STORES = 7, 140, {11: "north", 12: "north", 13: "south", 14: "south"}
OPTIONS = {"target": "sales", "id": "store", "future": "promo"}


@pytest.fixture(scope="module")
def stores():
    """The history and the future of four stores, whose sales a promotion raises by half."""
    frames = []
    for store, region in STORES.items():
        promo = (make_noise(LENGTH + HORIZON, store) > 0.5).astype(int)
        sales = store * make_weekly(len(promo)) * (1 + 0.5 * promo) + make_noise(len(promo), -store % 99)
        frames.append(make_frame(sales, store=store, region=region, promo=promo))
    history = pd.concat(frame[:LENGTH] for frame in frames)
    return history, pd.concat(frame[LENGTH:][["store", "date", "promo"]] for frame in frames)


@pytest.fixture(scope="module")
def run(stores, tmp_path_factory):
    directory, (history, future) = tmp_path_factory.mktemp("planning"), stores
    forecaster = gw.Forecaster(HORIZON, models="theta", quantiles="0.1,0.9", total_steps=5)
    forecaster.fit(history, **OPTIONS, future_data=future, hierarchy="region", out=directory)
    return forecaster, directory


def test_forecast_has_requested_quantiles_and_typed_ids(run):
    forecaster, directory = run
    table, saved = gw.load(directory).predict(), pd.read_csv(directory / "forecast.csv")

    assert ",".join(saved) == "series,time,forecast,lo80,hi80,lo95,hi95,mean,q0.1,q0.9"
    pd.testing.assert_frame_equal(table, forecaster.predict())
    np.testing.assert_allclose(table[["q0.1", "q0.9"]], saved[["lo80", "hi80"]])
    labels = table.drop_duplicates("series").set_index("series")
    assert labels["store"].dropna().tolist() == list(STORES)
    assert labels.loc[["12", "Total/south"], "region"].tolist() == ["north", "south"]
    assert forecaster.metrics["point"] == "mean"


@pytest.mark.parametrize("column", ["forecast", "mean"])
def test_totals_of_a_hierarchy_add_up(run, column):
    table = run[0].predict().pivot(index="time", columns="series", values=column)

    np.testing.assert_allclose(table["Total/north"], table["11"] + table["12"])
    np.testing.assert_allclose(table["Total"], table["Total/north"] + table["Total/south"])


def test_mint_matches_generalized_least_squares():
    labels = pd.DataFrame({"state": list("aaabbbc"), "city": list("xxyxzzx")})
    hierarchy = Hierarchy.from_labels(labels, ["state", "city"], list("1234567"))
    summing, rng = np.vstack([hierarchy.summing_matrix.toarray(), np.eye(7)]), np.random.default_rng(0)
    forecasts, variances = rng.uniform(1, 9, (2, len(summing), 3))

    actual = hierarchy.reconcile(forecasts, variances)

    assert hierarchy.ids[:5] == ["Total", "Total/a", "Total/b", "Total/c", "Total/a/x"]
    for step, weights in enumerate(variances.T**-0.5):
        expected = np.linalg.lstsq(summing * weights[:, None], forecasts[:, step] * weights)[0]
        np.testing.assert_allclose(actual[:, step], expected)


def test_bottom_up_total_includes_a_series_that_reports_late(stores):
    history = stores[0][:-2]
    forecaster = gw.Forecaster(3, models="seasonal-naive", reconciliation="bottom-up")
    table = forecaster.fit(history, "sales", hierarchy="region,store").predict()
    table = table.pivot(index="time", columns="series", values="forecast")

    assert table.notna().all(axis=None)
    np.testing.assert_allclose(table["Total/south"], table["south/13"] + table["south/14"])


def test_totals_match_sample_paths(run):
    forecaster, directory = run
    totals, paths = pd.read_csv(directory / "totals.csv"), gw.load(directory).sample_paths(4000)
    steps = forecaster.predict().groupby("series", sort=False).head(5).groupby("series", sort=False)

    assert ",".join(totals) == "series,start,end,mean,q0.1,q0.9"
    assert paths.shape == (4000, 7, HORIZON)
    assert (totals["end"] == "2020-05-24").all()
    np.testing.assert_allclose(totals["mean"], steps["mean"].sum())
    low, high = np.quantile(paths[..., :5].sum(2), [0.1, 0.9], axis=0)
    np.testing.assert_allclose(totals["q0.9"] - totals["q0.1"], high - low, rtol=0.1)
    assert (totals["q0.9"].to_numpy() < steps["q0.9"].sum()).all()


def test_backtest_reproduces_the_scores(run, stores):
    forecaster, directory = run
    backtest, series = gw.load(directory).get_backtest(), pd.read_csv(directory / "series.csv")
    sales = stores[0].astype({"store": str}).set_index(["store", "date"])["sales"]

    pd.testing.assert_frame_equal(backtest, forecaster.get_backtest())
    np.testing.assert_array_equal(
        backtest["actual"], sales[pd.MultiIndex.from_frame(backtest[["series", "time"]])]
    )
    assert set((backtest["time"] - backtest["cutoff"]).dt.days) == set(range(1, HORIZON + 1))
    backtest = backtest.assign(
        error=(backtest["forecast"] - backtest["actual"]), size=lambda x: x["error"].abs()
    )
    sums, scores = backtest.groupby("model")[["size", "actual"]].sum(), forecaster.evaluate()
    np.testing.assert_allclose(100 * sums["size"] / sums["actual"], scores["wape"][sums.index])
    sums = backtest[backtest["model"] == "theta"].groupby("series")[["error", "actual"]].sum()
    np.testing.assert_allclose(100 * sums["error"] / sums["actual"], series["bias"])
    assert series[["store", "region", "status"]].to_numpy().tolist() == [
        [*item, "ok"] for item in STORES.items()
    ]


def test_what_if_needs_no_history(run, stores):
    forecaster, future = gw.load(run[1]), stores[1]
    without, with_promo = (forecaster.predict(future_data=future.assign(promo=value)) for value in (0, 1))

    pd.testing.assert_frame_equal(forecaster.predict(future_data=future), forecaster.predict())
    assert with_promo["forecast"].sum() / without["forecast"].sum() == pytest.approx(1.5, abs=0.1)
    assert forecaster.metrics["covariate_effects"][0]["change"] == pytest.approx(50, abs=10)


def test_reading_options_describe_the_what_if_file(tmp_path):
    frame = make_frame([1.0, 2, 3, np.nan], "2020-01-31", price=[1, 2, 1, 2.5])
    forecaster = gw.Forecaster(1, models="naive").fit(frame, "sales", future="price")
    (tmp_path / "plan.csv").write_text("date|price\n03/02/2020|2,5\n", encoding="utf-16-le")

    actual = forecaster.predict(
        future_data=tmp_path / "plan.csv", date_order="dmy", separator="|", encoding="utf-16-le"
    )

    pd.testing.assert_frame_equal(actual, forecaster.predict())


@pytest.mark.parametrize("use_trailing_rows", [False, True])
def test_closed_store_is_skipped_and_new_store_is_named(run, stores, caplog, use_trailing_rows):
    history, future = stores
    history = history[(history["store"] != 14) | (history["date"] < "2020-04-01")]
    future = future.replace({"store": {14: 99}})
    inputs = (pd.concat([history, future]), None) if use_trailing_rows else (history, future)

    table = run[0].predict(inputs[0], future_data=inputs[1])

    assert table["store"].dropna().unique().tolist() == [11, 12, 13]
    assert "closed store: '14'" in caplog.text and "'99'" in caplog.text


def test_trailing_future_rows_are_not_counted_as_missing():
    frame = make_frame([1, np.nan, 3, 4, np.nan, np.nan], promo=[0, 1, 0, 1, 0, 1])
    assert read_series(frame, ReadOptions("sales"), ["promo"]).summary.endswith(
        "3 values, 1 missing, 2020-01-01 to 2020-01-04, step 1 day. "
        "After the last value: 2 steps with an empty target."
    )


def test_item_whose_rows_ended_gets_no_demand(tmp_path):
    sales = np.tile([0.0, 7, 5], 20)
    lengths = {"a": 60, "b": 60, "c": 60, "d": 60, "ended": 30, "unrecorded": 30}
    frame = pd.concat(
        make_frame(sales[:n] + 0.5 * (name == "unrecorded"), series=name) for name, n in lengths.items()
    )
    table = gw.Forecaster(3, models="naive").fit(frame, out=tmp_path).predict().set_index("series")

    assert table.loc["ended", "time"].tolist() == table.loc["a", "time"].tolist()
    assert (table.loc["ended", ["forecast", "mean", "hi95"]] == 0).all(axis=None)
    assert (table.loc["unrecorded", "forecast"] == 5.5).all()
    assert pd.read_csv(tmp_path / "series.csv")["status"].tolist()[3:] == ["ok", *["discontinued"] * 2]


def test_incomplete_future_of_an_open_store_is_refused(run, stores):
    with pytest.raises(DataError, match="no row for 2020-05-26 of series '14'"):
        run[0].predict(future_data=stores[1][:-1])


def test_overwrite_removes_totals_but_never_a_users_file(run, stores, tmp_path):
    gw.load(run[1]).save(tmp_path)
    assert {"totals.csv", "series.csv", "backtest.parquet"} < list_owned_files(tmp_path)
    gw.Forecaster(1, models="naive").fit(stores[0][:3], "sales", out=tmp_path, overwrite=True)
    assert not (tmp_path / "totals.csv").exists()

    # A run of format 1 lists no files, and wrote no series.csv.
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "task": "forecast", "weights": ""}))
    with pytest.raises(SettingError, match=r"series\.csv is not part of an earlier run"):
        run[0].save(tmp_path, overwrite=True)


@pytest.mark.parametrize("flags", [(1, 0), (True, False), ("yes", "No"), (25, 0)])
def test_stockouts_are_masked_without_moving_the_forecast(flags):
    frame = make_frame([10.0, 0, 10, 10, 3, 0], stock=[flags[index] for index in (0, 1, 0, 0, 1, 1)])
    table = gw.Forecaster(1, models="naive").fit(frame, "sales", availability="stock").predict()

    assert table[["time", "forecast"]].to_numpy().tolist() == [[pd.Timestamp("2020-01-07"), 10]]


def test_static_attribute_is_constant_over_history_and_future():
    frame = make_frame([1.0] * 4, store=list("aabb"), size=[5, None, 7, 7], promo=[0, 1, 0, 0])
    data = read_series(frame, ReadOptions("sales", id="store"), ["size", "promo"])

    history, future = InputRoles(static=["size", "store"]).apply(data, 3)

    assert history.covariates["size"].values.tolist() == [5, 5, 7, 7]
    assert (future["size"].tolist(), future["store"].tolist()) == ([[5] * 3, [7] * 3], [[0] * 3, [1] * 3])
    with pytest.raises(DataError, match="'promo' changes within series 'a'"):
        InputRoles(static=["promo"]).apply(data, 3)


def test_holidays_have_leads_and_lags():
    history = read_series(make_frame(np.ones(30), "2024-02-25"))
    past, future = encode_holidays("DE", history, 10)

    labels = {
        str(history.get_future_times(0, 10)[step])[
            :10
        ]: f"{past[name].categories[int(codes[0, step])]} {name[-4:]}"
        for name, codes in future.items()
        for step in np.flatnonzero(~np.isnan(codes[0]))
    }
    assert dict(sorted(labels.items())) == {
        "2024-03-27": "Good Friday [-2]",
        "2024-03-28": "Good Friday [-1]",
        "2024-03-29": "Good Friday [+0]",
        "2024-03-30": "Good Friday [+1]",
        "2024-03-31": "Easter Monday [-1]",
        "2024-04-01": "Easter Monday [+0]",
        "2024-04-02": "Easter Monday [+1]",
    }


def test_large_run_keeps_the_latest_history_and_pools_holidays(stores, monkeypatch):
    monkeypatch.setattr("gatework.tasks.forecasting.saved_history._MAX_NUMBERS", 1)
    monkeypatch.setattr("gatework.tasks.forecasting.input_roles._MAX_VALUES_FOR_NAMED_HOLIDAYS", 1)
    history, future = stores
    forecaster = gw.Forecaster(HORIZON, models="theta", holidays="DE").fit(
        history, **OPTIONS, future_data=future
    )

    expected = forecaster.predict(history.groupby("store").tail(128), future_data=future)

    pd.testing.assert_frame_equal(forecaster.predict(future_data=future), expected)
    assert forecaster.pipeline.encoder.columns[-1].categories == ["", "holiday"]


def test_hierarchy_refuses_to_add_up_different_targets(stores):
    with pytest.raises(SettingError, match="several `target` columns"):
        gw.Forecaster(1).fit(stores[0], "sales,promo", id="store", hierarchy="region")


def test_moving_holiday_is_forecast():
    frame = make_frame(100 + make_noise(5 * 365 + 84), "2019-01-01")
    saturdays = ["2019-04-20", "2020-04-11", "2021-04-03", "2022-04-16", "2023-04-08"]
    frame.loc[frame["date"].isin(pd.to_datetime(saturdays)), "sales"] = 300
    forecast = (
        gw.Forecaster(14, models="theta", holidays="de").fit(frame).predict().set_index("time")["forecast"]
    )

    assert 230 < forecast.pop("2024-03-30") < 350
    np.testing.assert_allclose(forecast, 100, atol=10)


def test_id_columns_keep_their_values_and_types():
    ids = pd.DataFrame(
        {"store": np.int32([7, 8]), "sku": pd.Categorical(["a/b", "007"]), "is_new": [True, False]}
    )
    frame = pd.concat([ids.assign(step=step, sales=1.0) for step in (1, 2, 3)])
    data = read_series(frame, ReadOptions("sales", "step", "store,sku,is_new"))

    actual = restore_id_types(split_ids(data.ids, data.options), infer_id_types(frame, data))

    pd.testing.assert_frame_equal(actual, ids)


@pytest.mark.parametrize(
    "parameters",
    [{"holidays": "DE-XX"}, {"quantiles": "10,90"}, {"total_steps": 8}, {"lower_bound": 2, "upper_bound": 1}],
)
def test_invalid_parameter_is_named(parameters):
    with pytest.raises(SettingError, match=f"`{next(iter(parameters))}`"):
        gw.Forecaster(7, **parameters)


def test_stockouts_are_masked_where_availability_never_reaches_one():
    availability = np.where(np.arange(60) % 4 == 1, 0.2, 0.98)
    frame = make_frame(100 * availability, in_stock=availability)
    forecaster = gw.Forecaster(3, models="theta", season=1).fit(frame, "sales", availability="in_stock")

    np.testing.assert_allclose(forecaster.predict()["forecast"], 98)


def test_history_outside_a_bound_is_reported(caplog):
    gw.Forecaster(1, models="naive", lower_bound=0, upper_bound=7).fit(make_frame(np.arange(10.0)))

    assert "2 values of the history are outside `upper_bound`, 7" in caplog.text
    assert "lower_bound" not in caplog.text


@pytest.mark.parametrize("level, expected", [(20, 0), (20.5, 20.5), (-20, -20)])
def test_only_counts_are_forecast_as_zero_after_their_rows_end(level, expected, caplog):
    frames = [
        make_frame(np.full(length, level), item=f"i{index}") for index, length in enumerate([40, 40, 40, 20])
    ]
    table = gw.Forecaster(2, models="naive").fit(pd.concat(frames), "sales", id="item").predict()

    assert table["forecast"].tolist() == [level] * 6 + [expected] * 2
    assert "1 series ended before the others" in caplog.text
