"""The export, served at other sizes than were traced, matches Gatework's predictions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.preprocessing.timeseries.features import ColumnEncoding
from gatework.serving import Served
from gatework.serving.forecast_requests import parse_columns, parse_local_seconds
from gatework.tasks.forecasting.export import build_export_spec
from tests.export.helpers import export_and_serve, serve_in_isolation
from tests.tasks.forecasting.examples import BANDS, make_frame, make_noise, make_noisy_weekly

SAVED_RUN = Path(__file__).with_name("saved_run")


def load_with_members(*names):
    forecaster = gw.load(SAVED_RUN)
    members = forecaster.pipeline.ensemble.members
    for name in set(members) - set(names):
        del members[name]
    if "mlp" in members:
        members["mlp"].networks.pop()  # an unequal number of seeds
    return forecaster


def test_networks_are_exported_and_other_members_are_listed(tmp_path):
    export, served = export_and_serve(load_with_members("ets", "lstm", "mlp"), tmp_path)
    assert export.left_out == ["ets"] and "only its networks export (lstm, mlp)" in export.statement

    table = pd.read_csv(SAVED_RUN / "newer.csv")
    requests = [
        {
            "series": name,
            "values": rows.sales[:-7].tolist(),
            "columns": rows[["visits", "offer"]].to_dict("list"),
            "times": rows.date[-7:].tolist(),
        }
        for name, rows in table.groupby("series")
    ]
    actual = pd.concat(map(pd.DataFrame, served(requests)))
    np.testing.assert_allclose(
        actual[BANDS], load_with_members("lstm", "mlp").predict(table)[BANDS], rtol=1e-4
    )

    arrays = served._predictor.build_inputs(**requests[0]).batches[0]._asdict()
    assert served.run(**arrays | {"history": arrays["history"][:, -3:]})[0].shape == (1, 2, 7)
    for invalid in (
        [1, 2],
        {"value": [1]},
        requests[0] | {"values": []},
        requests[0] | {"times": list("abcdefg")},
    ):
        with pytest.raises(gw.DataError, match=r"must be|wrong type"):
            served([invalid])
    columns = requests[0]["columns"]
    for name, cells, message in [
        ("offer", [*columns["offer"][:-1], "male"], "category 'male'"),
        ("offer", [*columns["offer"][:-1], None], "empty at 1 of 7 steps"),
        ("offer", ["none", *columns["offer"]], f"but has {len(columns['offer']) + 1}"),
        ("visits", dict(enumerate(columns["visits"])), "must be a list"),
        ("visits", [np.inf, *columns["visits"][1:]], "finite numbers"),
        ("in_stock", columns["visits"], "no column 'in_stock'"),
    ]:
        with pytest.raises(gw.DataError, match=message):
            served([requests[0] | {"columns": columns | {name: cells}}])
    variants = columns | {"offer": [f" {label.title()}" for label in columns["offer"]]}
    assert served([requests[0] | {"columns": variants}]) == served(requests[:1])
    with pytest.raises(gw.DataError, match="needs `series`"):
        served([requests[0] | {"series": None}])
    with pytest.raises(gw.DataError, match="Only training series"):
        served([requests[0] | {"series": "unseen"}])


STEPS = np.arange(300)
SERIES = {
    "seasonal": make_noisy_weekly(300),
    "negative, with gaps": np.where(make_noise(300, 1) > 0.8, np.nan, make_noise(300).cumsum() - 5),
    "late start": np.where(STEPS < 280, np.nan, make_noisy_weekly(300)),
    "near zero": np.abs(make_noise(300)) * (STEPS % 9 > 0),
    "mostly zero": np.maximum(make_noise(300) - 1, 0),
    "constant": np.full(40, -3.0),
    "one value": np.array([4.0]),
    "short": make_noisy_weekly(5),
    "an outlier": np.where(STEPS == 200, 1e5, make_noisy_weekly(300)),
    "a shift": make_noisy_weekly(300) * np.where(STEPS > 280, 9, 1),
    "a last-step shift": make_noisy_weekly(300) + 50 * (STEPS == 299),
    "two shifts": make_noisy_weekly(300) + 50 * (STEPS > 100) + 70 * (STEPS > 250),
    "a temporary shift": make_noisy_weekly(300) + 50 * ((STEPS > 270) & (STEPS < 290)),
    "past the context": make_noisy_weekly(5000) + np.arange(5000) / 100,
}


def test_edge_cases_are_served_with_numpy_and_onnx_runtime_alone(tmp_path):
    forecaster = gw.Forecaster(5, models="gru", hidden=4, season=(7, 30)).fit(
        make_frame(make_noisy_weekly(120))
    )
    export = gw.export_onnx(forecaster, tmp_path)
    expected = [forecaster.predict(make_frame(values)) for values in SERIES.values()]
    requests = [
        {"values": values.tolist(), "times": forecast.time.astype(str).tolist()}
        for values, forecast in zip(SERIES.values(), expected, strict=True)
    ]
    responses = serve_in_isolation(export.model, requests)
    batched_responses = Served(export.model)(requests)
    for name, forecast, *pair in zip(SERIES, expected, responses, batched_responses, strict=True):
        actual = [pd.DataFrame(response)[BANDS] for response in pair]
        np.testing.assert_allclose(actual, [forecast[BANDS]] * 2, 1e-4, 1e-4, err_msg=name)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "-03:30", "UTC"])
def test_times_with_a_utc_offset_are_converted_to_the_training_zone(zone):
    times = pd.date_range("2024-10-26 23:00", periods=5, freq="h", tz="UTC")
    local_times = times.tz_convert(zone).tz_localize(None)
    expected = (local_times - pd.Timestamp(0)).total_seconds()
    for variant in (times, times.tz_convert(zone), local_times):
        np.testing.assert_array_equal(
            parse_local_seconds([time.isoformat() for time in variant], zone), expected
        )


def test_ambiguous_times_are_refused():
    for time, message in [(1701011200, "the number"), ("2024-01-01T00:00Z", "no time zone")]:
        with pytest.raises(gw.DataError, match=message):
            parse_local_seconds([time], None)


def test_categories_are_matched_as_in_training():
    spec = {"name": "a", "is_known_ahead": True, "is_usually_empty": True}
    for categories, known_categories, cells, expected in [
        (["", "1"], ["", "1", "0"], [True, 1.0, "1", False, None], [1, 1, 1, np.nan, np.nan]),
        (["x", "None"], ["None", "rare", "x"], ["None", "rare", None, pd.NA, "x"], [1, *[np.nan] * 3, 0]),
    ]:
        specs = [spec | {"categories": categories, "known_categories": known_categories}]
        np.testing.assert_array_equal(parse_columns(specs, {"a": cells}, np.ones(3), 2)["a"], expected)


@pytest.mark.parametrize("is_pooled, label", [(False, "Christmas Day"), (True, "holiday")])
def test_misspelled_holiday_is_refused(is_pooled, label):
    pipeline, name = load_with_members("lstm").pipeline, "public holiday [+0]"
    roles = replace(pipeline.roles, holidays="US", are_holidays_pooled=is_pooled)
    encoder = replace(pipeline.encoder, columns=[ColumnEncoding(name, True, ["", label])])
    specs = build_export_spec(replace(pipeline, roles=roles, encoder=encoder)).parameters["columns"]

    def parse_label(text):
        return parse_columns(specs, {name: [None, text]}, np.ones(1), 1)[name][1]

    assert parse_label(label) == parse_label(label.upper()) == 1
    with pytest.raises(gw.DataError, match="category 'Chrismas Day'"):
        parse_label("Chrismas Day")
    if not is_pooled:  # As in `predict`, a holiday that the history lacks has no effect.
        assert np.isnan(parse_label("Labor Day"))


def test_export_requires_a_network(tmp_path):
    with pytest.raises(gw.SettingError, match=r'it delivers ets.*`models="lstm"`'):
        gw.export_onnx(load_with_members("ets"), tmp_path / "a.onnx")


def test_the_statement_of_a_hierarchical_run_names_what_is_missing():
    pipeline = load_with_members("lstm").pipeline
    assert not build_export_spec(pipeline).caveat
    hierarchical = replace(pipeline, roles=replace(pipeline.roles, hierarchy=["region"]))
    assert "before reconciliation" in build_export_spec(hierarchical).caveat
