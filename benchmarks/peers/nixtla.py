"""A model of neuralforecast with its default training, or mlforecast's automatically tuned LightGBM.

python nixtla.py NHITS|LSTM|AutoLightGBM HISTORY.csv FUTURE.csv SEASON FORECAST.csv
"""

import sys

import pandas as pd

NAMES = {"series": "unique_id", "time": "ds", "value": "y"}
# mlforecast requires both. Ten trials are the default of neuralforecast's automatic models.
TRIAL_COUNT, WINDOW_COUNT = 10, 2


def forecast_with_lightgbm(history, future, horizon, frequency, season):
    from mlforecast.auto import AutoLightGBM, AutoMLForecast

    forecaster = AutoMLForecast(
        [AutoLightGBM()], frequency, season, fit_config=lambda _: {"static_features": []}
    )
    forecaster.fit(history, WINDOW_COUNT, horizon, TRIAL_COUNT)
    return forecaster.predict(horizon, future if len(future.columns) > 2 else None)


def forecast_with_network(name, history, future, horizon, frequency):
    from neuralforecast import NeuralForecast, models

    options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    # The series' scales differ by orders of magnitude, and NHITS does not scale them unless asked.
    options |= {"scaler_type": "robust", "futr_exog_list": list(future.columns[2:])}
    forecaster = NeuralForecast([getattr(models, name)(horizon, 2 * horizon, **options)], frequency)
    forecaster.fit(history)
    return forecaster.predict(futr_df=future)


def main():
    name, history_path, future_path, season, destination = sys.argv[1:]
    history, future = (pd.read_csv(path).rename(columns=NAMES) for path in (history_path, future_path))
    horizon, frequency = len(future) // future["unique_id"].nunique(), 1
    if history["ds"].dtype.kind != "i":
        history, future = (frame.assign(ds=pd.to_datetime(frame["ds"])) for frame in (history, future))
        frequency = pd.infer_freq(future["ds"][:horizon])
    for column in future.columns[2:]:
        if history[column].dtype == object:
            categories = sorted({*history[column], *future[column]})
            history[column], future[column] = (
                frame[column].map(categories.index) for frame in (history, future)
            )
    if name == "AutoLightGBM":
        table = forecast_with_lightgbm(history, future, horizon, frequency, int(season))
    else:
        table = forecast_with_network(name, history, future, horizon, frequency)
    table.set_axis(["series", "time", "forecast"], axis=1).to_csv(destination, index=False)


if __name__ == "__main__":
    main()
