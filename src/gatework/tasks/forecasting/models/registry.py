"""The table of forecasting models. No other module tests a model's name or type."""

from copy import deepcopy

from gatework.tasks.common.layers import LAYER_BY_CELL
from gatework.tasks.forecasting.models.base import ForecastModel
from gatework.tasks.forecasting.models.boosting import BoostingModel
from gatework.tasks.forecasting.models.intermittent import IntermittentModel
from gatework.tasks.forecasting.models.local import LocalModel
from gatework.tasks.forecasting.models.neural import NeuralModel
from gatework.tasks.forecasting.models.peer_profile import PeerProfileModel

# The baselines, which every comparison includes, and their names in a verdict.
BASELINES = {"naive": "the last value", "seasonal-naive": "the last season"}
NAIVE = "naive"  # the reference of skill scores, and the fallback if no candidate can be fitted
SEASONAL_NAIVE = "seasonal-naive"
TSB = "tsb"  # forecasts intermittent series if the validation windows have none
# The terms of the `order` parameter that a model uses. A model that is not a default requires `order`.
ORDER_MASKS = {"arima": (1, 1, 1, 1, 1, 1), "ar": (1, 0, 0), "ma": (0, 0, 1), "arma": (1, 0, 1)}

# Unfitted prototypes. The keys are saved in run.json.
MODELS: dict[str, ForecastModel] = {
    **{name: LocalModel(name, name, is_baseline=True) for name in BASELINES},
    **{name: LocalModel(name, name) for name in ("theta", "ets")},
    **{name: LocalModel(name, "arima", mask, is_slow=True) for name, mask in ORDER_MASKS.items()},
    **{name: NeuralModel(name) for name in (*LAYER_BY_CELL, "mlp")},
    "peer-profile": PeerProfileModel(),
    "boosting": BoostingModel(),
    **{name: IntermittentModel(name, smooths_intervals=name != TSB) for name in ("croston", TSB)},
}
DEFAULT_MODELS = (
    *BASELINES,
    *("theta", "ets", "arima"),
    *("rnn", "lstm", "gru", "mlp"),
    *("boosting", "peer-profile", "croston", TSB),
)


def create_model(entry: str | ForecastModel) -> ForecastModel:
    """Return an unfitted copy of a registered model, or of a user's instance."""
    model = deepcopy(MODELS[entry] if isinstance(entry, str) else entry)
    if isinstance(entry, str):
        model.name = entry
    return model
