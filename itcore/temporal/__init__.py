"""Missing values in a time series: the autoregression's smoother and filter, and the stacking of estimates."""

from itcore import get_build_directory

__path__.append(get_build_directory(__name__))
