import numpy as np
import pandas as pd
import pytest

from gatework.data import ReadOptions, read_future_covariates, read_series


def make_rows(**ids_by_series):
    """Four days of each series. Each keyword has the id of each of its rows."""
    frames = [
        pd.DataFrame({"date": pd.date_range("2024-01-01", periods=4), "store": ids, "sales": np.arange(4.0)})
        for ids in ids_by_series.values()
    ]
    return pd.concat(frames, ignore_index=True).assign(promo=0)


@pytest.mark.parametrize("aggregate", [None, "sum"])
@pytest.mark.parametrize("spelling, variant", [("North", "north"), ("1", "1.0"), ("7", "007"), ("A 1", "a1")])
def test_variants_of_an_id_are_one_series(spelling, variant, aggregate):
    rows = make_rows(dirty=[variant, *[spelling] * 3], clean=["South"] * 4)
    data = read_series(rows, ReadOptions("sales", id="store", aggregate=aggregate))
    assert data.ids == [spelling, "South"] and data.values.tolist() == [0, 1, 2, 3] * 2
    assert f"{variant!r} as {spelling!r}" in data.summary


@pytest.mark.parametrize(
    "rows, known_ids, expected",
    [
        (make_rows(first=["North"] * 4, second=["north"] * 4), [], ["North", "north"]),
        (make_rows(first=["North", "North", "north", "north"]), ["north", "North"], ["North", "north"]),
        (make_rows(first=["a", "a", "A", "A"]), [], ["a", "A"]),
        (make_rows(first=["north", "north", "north", "NORTH"]), ["North", "South"], ["North"]),
    ],
)
def test_concurrent_and_known_ids_keep_their_spelling(rows, known_ids, expected):
    assert read_series(rows, ReadOptions("sales", id="store"), known_ids=known_ids).ids == expected


def test_future_rows_match_variants_of_an_id():
    data = read_series(make_rows(a=["North"] * 4, b=["2"] * 4), ReadOptions("sales", id="store"), ["promo"])
    future = pd.DataFrame({"date": "2024-01-05", "store": ["2.0", "NORTH"], "promo": [1, 0]})
    assert read_future_covariates(future, data, ["promo"], 1)["promo"].tolist() == [[0], [1]]
