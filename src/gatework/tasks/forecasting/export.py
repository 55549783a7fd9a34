"""The ensemble's networks as one ONNX graph. Its other members are not exported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatework.errors import SettingError
from gatework.export import ExportSpec, GraphSpec, TensorSpec
from gatework.preprocessing.timeseries import base_forecasts
from gatework.preprocessing.timeseries.features import ColumnEncoding
from gatework.preprocessing.timeseries.windows import Batch
from gatework.tasks.forecasting.pipeline import ForecasterPipeline
from gatework.tasks.forecasting.public_holidays import is_holiday_column, list_holiday_names

_HIERARCHY_CAVEAT = (
    "The export forecasts each series separately: it has no totals for `hierarchy`, and its forecasts are "
    "the run's before reconciliation."
)
_PROFILE_KEYS = ("period", "rate", "level_rates", "blur")


class _EnsembleGraph(torch.nn.Module):
    def __init__(self, members: Sequence[Sequence[Any]], patch_count: int) -> None:
        super().__init__()
        self.patch_count = patch_count
        self.members: Any = torch.nn.ModuleList(map(torch.nn.ModuleList, members))

    def forward(self, history: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        anchors, log_errors, slopes, volatility, *known = others
        future = known[0] if known else history.new_zeros(1, 1, 0)
        batch = Batch(history, future, anchors, log_errors, slopes, volatility, center=None, scale=None)
        # An MLP needs a fixed length. Zeros represent the steps before the series' start.
        padded = torch.nn.functional.pad(history, (0, 0, self.patch_count, 0))
        fixed_batch, means = batch._replace(history=padded[:, -self.patch_count :]), []
        for networks in self.members:
            outputs = [
                network(batch if network.encoder.is_recurrent else fixed_batch) for network in networks
            ]
            means.append([torch.stack(tensors).mean(0) for tensors in zip(*outputs, strict=True)])
        point, log_error = (torch.stack(tensors, 1) for tensors in zip(*means, strict=True))
        return point, log_error


def build_export_spec(pipeline: ForecasterPipeline) -> ExportSpec:
    ensemble, spec = pipeline.ensemble, pipeline.ensemble.spec
    networks = {name: member.networks for name, member in ensemble.members.items() if member.is_network}
    omitted = [name for name in ensemble.members if name not in networks]
    if not networks:
        raise SettingError(
            f"This run has no network to export: it delivers {', '.join(omitted)}, and only networks "
            'export. To get one, train again with `models="lstm"`.'
        )
    caveat = (
        f"The delivered model is a blend of {len(ensemble.members)} models, and only its networks export "
        f"({', '.join(networks)}). Without {', '.join(omitted)}, the forecasts differ from the run's, and "
        "neither they nor their intervals have been tested. For an export that is the whole model, train "
        f'again with `models="{",".join(networks)}"`.'
    ) * bool(omitted)
    if pipeline.roles.hierarchy:
        caveat = f"{caveat} {_HIERARCHY_CAVEAT}".strip()
    base_count = len(base_forecasts.get_profile_indices(spec.seasons))
    inputs = [
        TensorSpec(
            "history", ("batch", "patches", spec.patch_width), f"Trained on {spec.patch_count} patches."
        ),
        TensorSpec(
            "anchors", ("batch", base_count, spec.horizon), "The base forecasts that the networks mix."
        ),
        TensorSpec("log_errors", ("batch", 2, base_count), "Their recent errors, at leads 1 and horizon."),
        TensorSpec("slopes", ("batch", base_forecasts.SLOPE_COUNT), "The trend per step."),
        TensorSpec("volatility", ("batch", 1), "The size of the errors, relative to the values."),
    ]
    if width := spec.future_feature_count:
        inputs.append(
            TensorSpec("known", ("batch", spec.horizon, width), "Future covariates and the calendar.")
        )
    shape = ("batch", len(networks), spec.horizon)
    side_count = 1 + next(iter(networks.values()))[0].architecture.has_quantiles
    outputs = [
        TensorSpec("point", shape, "The scaled forecast of each of `networks`."),
        TensorSpec(
            "log_error",
            (*shape[:2], side_count * spec.horizon),
            "The logarithm of its expected absolute error; with two horizons, below and then above it.",
        ),
    ]
    profiles = base_forecasts.build_seasonal_profiles(spec.seasons)
    parameters = {
        "networks": list(networks),
        "step": pipeline.schema.calendar.step,
        "horizon": spec.horizon,
        "window": spec.window,
        "patch": spec.patch_size,
        "seasons": spec.seasons,
        "profiles": [dict(zip(_PROFILE_KEYS, profile, strict=True)) for profile in profiles],
        **pipeline.encoder.state_dict(),
        "columns": [_describe_column(pipeline, column) for column in pipeline.encoder.columns],
        "cycles": pipeline.encoder.cycles,
        "zone": pipeline.schema.calendar.zone,
        "min_history": spec.min_history,
        "bounds": spec.bounds,
        "max_count_mean": spec.max_count_mean,
        "combiner": ensemble.combiner.state_dict(),
    }
    graph = GraphSpec(_EnsembleGraph(list(networks.values()), spec.patch_count), inputs, outputs)
    return ExportSpec("forecast", graph, parameters, left_out=omitted, caveat=caveat)


def _describe_column(pipeline: ForecasterPipeline, column: ColumnEncoding) -> dict[str, Any]:
    """Add what serving needs to refuse the cells that `predict` refuses.

    `categories` has only the most frequent of `known_categories`, which is None if any label is accepted.
    """
    schema, name = pipeline.schema.covariates.get(column.name), column.name
    known_categories = schema.categories if schema else None
    if not schema and pipeline.roles.holidays and is_holiday_column(name):
        year = pipeline.schema.calendar.to_pandas(pipeline.prediction.times[0])[0].year
        names = list_holiday_names(pipeline.roles.holidays, year, pipeline.roles.are_holidays_pooled)
        known_categories = tuple(sorted({*names, *(column.categories or ())} - {""}))
    is_usually_empty: bool | None = True
    if schema and name in pipeline.roles.future:
        is_usually_empty = schema.is_usually_empty
        if is_usually_empty is None:  # format 1 does not record it
            is_usually_empty = column.is_zero_filled or "" in (column.categories or ())
        if column.categories and not schema.is_categorical:  # one marker number, whose absence can be 0
            known_categories = (*column.categories, "0")
    return column.state_dict() | {"known_categories": known_categories, "is_usually_empty": is_usually_empty}
