"""Input-training nets and fast surrogates.

Names load on first use, so that `itnet.runtime` and the command line never pay for scikit-learn.
"""

import importlib

lazy from itnet import datasets as datasets
lazy from itnet import io as io
lazy from itnet import plot as plot
lazy from itnet import runtime as runtime
lazy from itnet.config import show_config
lazy from itnet.estimators.base import load
lazy from itnet.estimators.imputer import ITNetImputer
lazy from itnet.estimators.itnet import ITNet
lazy from itnet.estimators.masked_pca import MaskedPCA
lazy from itnet.estimators.monitor import SensorMonitor
lazy from itnet.estimators.rotated_pca import RotatedPCA, rotation_sensitivity
lazy from itnet.estimators.surrogate import Surrogate
lazy from itnet.estimators.time_series_imputer import TimeSeriesImputer
lazy from itnet.training.surrogate.tolerance import tolerance_to_error

# threadpoolctl limits only the libraries that are loaded, so OpenMP must be loaded before the first fit.
importlib.import_module("itcore.parallel")

__version__ = "0.2.0"
__all__ = [
    "ITNet",
    "ITNetImputer",
    "MaskedPCA",
    "RotatedPCA",
    "SensorMonitor",
    "Surrogate",
    "TimeSeriesImputer",
    "load",
    "rotation_sensitivity",
    "show_config",
    "tolerance_to_error",
]
