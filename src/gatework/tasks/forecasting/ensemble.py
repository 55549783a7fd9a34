"""The selected models, refitted on all the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from gatework.preprocessing.timeseries.combination import Combiner
from gatework.preprocessing.timeseries.distribution import ForecastDistribution
from gatework.preprocessing.timeseries.series import Origins, PreparedSeries
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.preprocessing.timeseries.windows import WindowSpec
from gatework.tasks.forecasting.models.base import ForecastModel
from gatework.tasks.forecasting.models.registry import create_model
from gatework.training.weights import add_key_prefix, strip_key_prefix

_SPEC_KEYS = (
    "horizon",
    "window",
    "patch",
    "seasons",
    "inputs",
    "known",
    "min_history",
    "bounds",
    "max_count_mean",
)


@dataclass(frozen=True)
class ForecastEnsemble:
    """`members`, and how their forecasts become one distribution."""

    spec: WindowSpec
    members: dict[str, ForecastModel]
    combiner: Combiner
    ids: list[str]  # of the training series

    def build_windows(
        self, panel: Sequence[PreparedSeries], ids: Sequence[str], origins: Origins
    ) -> InferenceWindows:
        index_by_id = {series_id: index for index, series_id in enumerate(self.ids)}
        training_indices = {index: index_by_id[ids[index]] for index in origins if ids[index] in index_by_id}
        return InferenceWindows(panel, origins, self.spec, training_indices)

    def predict(self, windows: InferenceWindows) -> ForecastDistribution:
        groups, weights = np.unique(windows.constraints.group), self.combiner.weights
        names = [name for name in self.members if any(weights[name][group] for group in groups)]
        forecasts = {name: self.members[name].predict(windows) for name in names or self.members}
        return self.combiner.combine(forecasts, windows.constraints)

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": dict(zip(_SPEC_KEYS, self.spec, strict=True)),
            "combiner": self.combiner.state_dict(),
            "ids": self.ids,
            "members": {name: member.state_dict() for name, member in self.members.items()},
        }

    def get_weights(self) -> dict[str, np.ndarray]:
        groups = [add_key_prefix(name, member.get_weights()) for name, member in self.members.items()]
        return {key: array for group in groups for key, array in group.items()}

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Any], weights: Mapping[str, np.ndarray], device: torch.device
    ) -> Self:
        layout = state["layout"]
        spec = WindowSpec(*(layout[key] for key in _SPEC_KEYS))
        spec = spec._replace(seasons=tuple(layout["seasons"]), bounds=tuple(layout["bounds"]))
        members = {name: create_model(name) for name in state["members"]}
        for name, member in members.items():
            member.load_state_dict(state["members"][name], strip_key_prefix(name, weights), spec, device)
        return cls(spec, members, Combiner.from_state_dict(state["combiner"]), state["ids"])
