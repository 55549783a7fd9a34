"""Converts series to model inputs, and model outputs to forecasts."""
