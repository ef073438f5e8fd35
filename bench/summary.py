"""The comparisons with rivals that the README and the benchmarks page lead with, computed from the result tables."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

type Rows = list[dict[str, Any]]
type Ratios = Iterator[tuple[str, float]]  # each case's name, and the rival's time or error divided by itnet's


class Comparison(NamedTuple):
    task: str
    rival: str
    table_title: str
    is_time: bool  # or else an error
    compute_ratios: Callable[[Rows], Ratios]
    is_headline: bool = False  # the README shows it too
    is_lower_bound: bool = False


def format_advantage(comparison: Comparison, ratios: list[float]) -> str:
    """Describe the geometric mean of `ratios` in words."""
    ratio = geometric_mean(ratios)
    if not comparison.is_time:
        return f"{abs(1 - 1 / ratio):.0%} {'less' if ratio >= 1 else 'more'} error"
    factor = float(f"{max(ratio, 1 / ratio):.2g}")
    if ratio < 1:
        return f"{factor:g} times slower"
    return f"{'at least ' * comparison.is_lower_bound}{factor:g} times faster"


def _compare_columns(case: str, ours: str, *rivals: str) -> Callable[[Rows], Ratios]:
    """For a table with a column per method. `case` is a format string; rows of means lack a rival's column."""

    def compute_ratios(rows: Rows) -> Ratios:
        for row in rows:
            if all(row.get(name) for name in (ours, *rivals)):
                yield case.format_map(row), min(row[name] for name in rivals) / row[ours]

    return compute_ratios


def _compare_rows(
    case: str, method_column: str, ours: str, get_value: Callable[[dict[str, Any]], float]
) -> Callable[[Rows], Ratios]:
    """For a table with a row per method. `ours` starts the name of each of itnet's methods; the first one counts."""

    def compute_ratios(rows: Rows) -> Ratios:
        for name in dict.fromkeys(map(case.format_map, rows)):
            values = {row[method_column]: get_value(row) for row in rows if case.format_map(row) == name}
            own_value = next(value for method, value in values.items() if method.startswith(ours))
            yield name, min(value for method, value in values.items() if not method.startswith(ours)) / own_value

    return compute_ratios


def _compare_rough_fits(rows: Rows) -> Ratios:
    """The table's ratios are rounded to integers, so one below 2 is taken from the curve, which has fewer points."""
    for own in (row for row in rows if row["method"] == "itnet"):
        rivals = [row for row in rows if row["case"] == own["case"] and row is not own]
        ratio = min(float(row["ratio within 10%"].removeprefix("> ")) for row in rivals)
        times = [seconds for row in rivals for seconds, error in row["curve"] if error <= 1.1 * own["RMSE"] and seconds]
        yield own["case"], ratio if ratio >= 2 or not times else min(times) / own["seconds"]


CONVERGENCE_TITLE = "Time to the same training error"
COMPARISONS = [
    Comparison(
        "Repair sensor faults",
        "Best of Hampel filter, PCA and Mahalanobis distance",
        "Forward protocol, by record",
        False,
        _compare_rows("{data}", "method", "SensorMonitor", lambda row: row["error left"]),
        is_headline=True,
    ),
    Comparison(
        "Detect process faults (missed rows)",
        "Best of PCA, autoencoder and Mahalanobis distance",
        "Fault detection: Tennessee Eastman",
        False,
        _compare_rows("Tennessee Eastman", "method", "SensorMonitor", lambda row: 100 - row["detected, %"]),
    ),
    Comparison(
        "Fill gaps in time series",
        "Best of interpolation and row-by-row filling",
        "Time series: gaps in plant records",
        False,
        _compare_columns("{set}, {pattern}", "TimeSeriesImputer", "interpolation", "ITNetImputer"),
        is_headline=True,
    ),
    Comparison(
        "Fill gaps in TSI-Bench",
        "Published errors of HELIX",
        "Time series: TSI-Bench",
        False,
        _compare_columns("{set}, {pattern}", "TimeSeriesImputer", "published"),
    ),
    Comparison(
        "Fill gaps row by row",
        "Best of five imputers",
        "Filling: RMSE",
        False,
        _compare_columns("{set}, {hidden}", "ITNetImputer", "Gaussian", "KNN", "BayesianRidge", "ExtraTrees", "TSR"),
        is_headline=True,
    ),
    Comparison(
        "Reconstruct from 3 components",
        "PCA",
        "Reconstruction of real plant data",
        False,
        _compare_columns("{data}", "auto hidden", "PCA"),
    ),
    Comparison(
        "Emulate a simulator",
        "Best of Gaussian process and thin-plate spline",
        "Surrogate: accuracy and coverage",
        False,
        _compare_columns("{simulator}, {runs} runs", "ours", "PCA + Matern", "thin plate"),
        is_headline=True,
    ),
    Comparison(
        "Fit nonlinear PCA to the same error",
        "Best of JAX and PyTorch",
        CONVERGENCE_TITLE,
        True,
        _compare_rows("{case}", "method", "itnet", lambda row: row["seconds"]),
        is_headline=True,
        is_lower_bound=True,
    ),
    Comparison("Fit it to within 10%", "Best of JAX and PyTorch", CONVERGENCE_TITLE, True, _compare_rough_fits),
    Comparison(
        "One training epoch",
        "Best of JAX, PyTorch and NumPy",
        "One epoch",
        True,
        _compare_columns("{net}, {rows:,} rows", "gradient", "JAX", "PyTorch", "NumPy"),
    ),
    Comparison(
        "Nonlinear transform of many rows",
        "scikit-learn's linear PCA",
        "Transform",
        True,
        lambda rows: _compare_columns("{rows:,} rows", "itnet", "PCA")([row for row in rows if row["rows"] > 1]),
    ),
    Comparison(
        "Fill a row",
        "scikit-learn's KNNImputer",
        "Filling: microseconds a row",
        True,
        _compare_columns("{set}", "ITNetImputer", "KNNImputer"),
    ),
    Comparison(
        "Fit a surrogate to 20,000 runs",
        "Tuned PyTorch",
        "Surrogate: the default on sonar",
        True,
        lambda rows: _compare_rows("sonar", "emulator", "Surrogate", lambda row: row["fit (s)"])(
            [row for row in rows if row["emulator"] != "MLPRegressor"]  # it stops at three times the error
        ),
        is_headline=True,
    ),
    Comparison(
        "Predict many rows with Gaussian processes",
        "Best of PyTorch and scikit-learn",
        "Surrogate: public simulators",
        True,
        _compare_rows("{data}", "emulator", "Surrogate", lambda row: row["1,000 rows (ms)"]),
    ),
]
