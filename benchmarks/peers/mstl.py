"""Components, autocorrelations and ADF tests of each series, with statsmodels' defaults.

python mstl.py SERIES.csv SEASON[,SEASON] OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import pandas as pd
from statsmodels.tsa.seasonal import MSTL
from statsmodels.tsa.stattools import acf, adfuller, pacf


def main():
    path, seasons, directory = sys.argv[1:]
    periods, components, correlations, tests = list(map(int, seasons.split(","))), {}, {}, {}
    for name, rows in pd.read_csv(path).groupby("series"):
        values, lags = rows.set_index("time")["value"], 2 * periods[0]
        fit = MSTL(values, periods=periods).fit()
        components[name] = pd.concat([values, fit.trend, fit.seasonal, fit.resid], axis=1)
        correlations[name] = pd.DataFrame({"acf": acf(values, nlags=lags), "pacf": pacf(values, lags, "ldb")})
        tests[name] = [adfuller(x, periods[0], autolag=None)[1] for x in (values, values.diff().dropna())]
    pd.concat(components).to_csv(Path(directory, "decomposition.csv"))
    pd.concat(correlations).to_csv(Path(directory, "autocorrelation.csv"))
    pd.DataFrame(tests).T.to_csv(Path(directory, "stationarity.csv"))


if __name__ == "__main__":
    main()
