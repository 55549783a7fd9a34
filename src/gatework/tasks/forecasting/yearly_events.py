"""Finds the days of the year on which daily series depart from their weekday's level every year."""

from collections.abc import Sequence

import numpy as np

from gatework.preprocessing.timeseries.effects import DAY_SECONDS, encode_days

_MAX_EVENTS, _MIN_DEVIATION, _MIN_YEAR_FRACTION = 16, 3.0, 0.75
_NEIGHBOR_DAYS = 7 * np.array([-3, -2, -1, 1, 2, 3])


def find_event_days(panel: Sequence[np.ndarray], seconds: Sequence[np.ndarray]) -> list[int]:
    """Return days as `encode_days` does. `seconds` has the local time of each value in `panel`."""
    scaled = [
        values / np.nanmean(np.abs(values)) if np.nan_to_num(values).any() else values for values in panel
    ]
    values, days = np.concatenate(scaled), (np.concatenate(seconds) // DAY_SECONDS).astype(int)
    values, days = values[~np.isnan(values)], days[~np.isnan(values)]
    if not len(days) or np.ptp(days) < 365:
        return []
    dates, indices = np.unique(days, return_inverse=True)
    means = np.bincount(indices, values) / np.bincount(indices)
    neighbors = dates[:, None] + _NEIGHBOR_DAYS
    positions = np.minimum(dates.searchsorted(neighbors), len(dates) - 1)
    expected = np.ma.median(np.ma.array(means[positions], mask=dates[positions] != neighbors), 1)
    deviations = (means - expected).filled(0)
    if means.min() >= 0:
        deviations /= expected.filled(0) + 0.1
    # The median absolute deviation alone is 0 for a series that is mostly zeros.
    deviations /= max(1.48 * np.median(np.abs(deviations)), deviations.std() / 2, 1e-9)

    codes, sizes = encode_days(dates * DAY_SECONDS), {}
    for code in np.unique(codes[np.abs(deviations) > _MIN_DEVIATION]).tolist():
        by_year = deviations[codes == code]
        count = max(np.sum(by_year > _MIN_DEVIATION), np.sum(by_year < -_MIN_DEVIATION))
        if count >= max(2, _MIN_YEAR_FRACTION * len(by_year)):
            sizes[code] = abs(np.median(by_year))
    return sorted(sorted(sizes, key=sizes.__getitem__)[-_MAX_EVENTS:])
