"""Upgrades from format 2 to format 3."""

from collections.abc import Callable

from gatework.runs.migrations.contents import RunContents
from gatework.runs.migrations.format2 import classify, forecast

# A task whose saved state did not change needs no entry.
MIGRATIONS: dict[str, Callable[[RunContents], RunContents]] = {
    "classify": classify.upgrade_from_v2,
    "forecast": forecast.upgrade_from_v2,
}
