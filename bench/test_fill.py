"""Replacing missing sensors: accuracy, error bars and speed against today's imputers."""

import time
from functools import partial

import numpy as np
import pytest
from scipy.stats import gmean

from bench.fill_protocol import REAL_DATASETS, SCENARIOS, load_dataset, make_task, subsample_rows
from bench.rivals import imputers
from itnet import ITNet, ITNetImputer
from itnet.datasets import air_heater

SIMULATOR = "air_heater (simulated)"
FOREST = "ExtraTrees"
RIVALS = {
    "Gaussian": [partial(imputers.fit_gaussian, ridge=ridge) for ridge in (1e-4, 1e-3, 1e-2)],
    "KNN": [partial(imputers.fit_knn, n_neighbors=count) for count in (5, 15)],
    "BayesianRidge": [imputers.fit_bayesian_ridge],
    FOREST: [imputers.fit_extra_trees],
    "TSR": [partial(imputers.fit_trimmed_scores, rank_fraction=fraction) for fraction in (0.5, 0.8)],
}

pytestmark = pytest.mark.filterwarnings("ignore:.*Early stopping", "ignore:.*have no usable values")


def load_rows_and_columns(name, data, n_simulated):
    return (air_heater(n_simulated), [""] * 44) if name == SIMULATOR else load_dataset(data, name)


def run_tasks(fit, tasks):
    """Each task's result, and the seconds to fit and fill the first. The first two have the same training data."""
    start_time = time.perf_counter()
    fill = fit(tasks[0].train)
    first = fill(tasks[0].masked)
    seconds, second = time.perf_counter() - start_time, fill(tasks[1].masked)
    del fill  # a forest takes gigabytes
    return [first, second, fit(tasks[2].train)(tasks[2].masked)], seconds


def create_itnet_adapter(kind, angles):
    return lambda train: partial(kind(angles=angles).fit(train).impute, return_std=True)


def test_accuracy(request, full, record):
    """Every fourth of 20 time blocks is held out. All methods learn from the same 2,000 rows of the rest, at most, and
    fill 1,000 held-out rows. Hidden are 15% of the cells at random, or 15% of the sensors side by side; "gaps in
    training" also takes 20% of the history's cells. Figures are RMSE in standard deviations of the history, with
    directions compared the short way round. Ours have default settings, and are told which columns are angles.

    Rivals get standardized columns and whichever of their settings does best on the held-out cells: a ridge of 1e-4 to
    1e-2 for the Gaussian conditional mean (fitted by EM), 5 or 15 distance-weighted neighbours, and 50% or 80% of the
    components for process-improve's trimmed score regression (TSR). IterativeImputer runs 5 rounds of BayesianRidge, or
    3 rounds of 30 ExtraTrees, on all cores where that is quicker; larger forests are slower still."""
    data = request.config.getoption("data")
    names = [*(() if data is None else REAL_DATASETS if full else REAL_DATASETS[:2]), SIMULATOR]
    sizes = {} if full else {"n_train": 200, "n_test": 200}
    to_best, to_gaussian = [], []
    for name in names:
        rows, columns = load_rows_and_columns(name, data, 4000)
        tasks = [make_task(rows, columns, scenario, **sizes) for scenario in SCENARIOS]
        errors, seconds = {}, {}
        for rival, settings in RIVALS.items():
            results, times = zip(*(run_tasks(fit, tasks) for fit in settings))
            errors[rival] = np.min(
                [[task.compute_rmse(filled) for task, filled in zip(tasks, r)] for r in results], axis=0
            )
            seconds[rival] = min(times)
        best, covered = np.min(list(errors.values()), axis=0), {}
        for kind in (ITNet, ITNetImputer):
            results, seconds[kind.__name__] = run_tasks(create_itnet_adapter(kind, tasks[0].angles), tasks)
            errors[kind.__name__] = np.array([task.compute_rmse(filled) for task, (filled, _) in zip(tasks, results)])
            covered[kind.__name__] = [100 * task.compute_coverage(*result) for task, result in zip(tasks, results)]
        to_best.extend(errors["ITNetImputer"] / best)
        to_gaussian.extend(errors["ITNet"] / errors["Gaussian"])

        for k, scenario in enumerate(SCENARIOS):
            ratios = {"ITNetImputer / best rival": to_best[k - 3], "ITNet / Gaussian": to_gaussian[k - 3]}
            record("Filling: RMSE", set=name, hidden=scenario, **{key: row[k] for key, row in errors.items()}, **ratios)
        percentages = {
            f"{kind}, {case}": fraction for kind in covered for case, fraction in zip(SCENARIOS, covered[kind])
        }
        record("Filling: % of true values inside the 95% interval", set=name, **percentages)
        speedup = {"ExtraTrees / ITNetImputer": seconds[FOREST] / seconds["ITNetImputer"]}
        record("Filling: seconds to fit and fill", set=name, **seconds, **speedup)
    ratios = {"ITNetImputer / best rival": gmean(to_best), "ITNet / Gaussian": gmean(to_gaussian)}
    record("Filling: RMSE", set="geometric mean", **ratios)


def test_twin_anemometers(data, full, record):
    """RMSE in m/s on held-out time blocks of met_mast, with an anemometer's mean, deviation and maximum hidden
    together. Its twin is the anemometer at the same height on the other side of the mast."""
    rows, columns = load_dataset(data, "met_mast")
    task = make_task(rows, columns, SCENARIOS[0], n_train=10_000 if full else 1000, n_test=2000 if full else 300)
    fills = {"Gaussian": imputers.fit_gaussian(task.train, ridge=1e-4), "KNN": imputers.fit_knn(task.train)}
    fills |= {kind.__name__: kind(angles=task.angles).fit(task.train).impute for kind in (ITNet, ITNetImputer)}
    for name in ("Spd80mN", "Spd60mN", "Spd40mN"):
        speed, twin = columns.index(name), columns.index(name[:-1] + "S")
        truth = task.truth[~np.isnan(task.truth[:, [speed, twin]]).any(axis=1)]
        masked = np.where([column.startswith(name) for column in columns], np.nan, truth)
        estimates = {"copy of the twin": truth[:, twin]} | {key: fill(masked)[:, speed] for key, fill in fills.items()}
        errors = {key: np.sqrt(np.mean((values - truth[:, speed]) ** 2)) for key, values in estimates.items()}
        record("Filling: a lost anemometer", anemometer=name, **errors)


@pytest.mark.parametrize("name", [SIMULATOR, "gas_turbine", "met_mast"])
def test_speed_of_filling(name, request, full, measure_seconds, record):
    """Microseconds a row to fill 15% random cells, after fitting 20,000 rows of history. Ours fill 5,000 rows and
    KNNImputer 1,000. "One pattern" hides the same sensors in every row; "one row" is a call with a single row."""
    data = None if name == SIMULATOR else request.getfixturevalue("data")
    rows, columns = load_rows_and_columns(name, data, 28_000)
    task = make_task(rows, columns, SCENARIOS[0], n_train=20_000 if full else 2000, n_test=5000 if full else 500)
    imputer, net = (kind(angles=task.angles).fit(task.train) for kind in (ITNetImputer, ITNet))
    n = task.truth.shape[1]
    one_pattern = np.where(np.arange(n) < round(0.15 * n), np.nan, task.truth)
    cases = {
        "KNNImputer": (imputers.fit_knn(task.train), subsample_rows(task.masked, len(task.masked) // 5)),
        "ITNetImputer": (imputer.transform, task.masked),
        "ITNetImputer, one pattern": (imputer.transform, one_pattern),
        "ITNetImputer, one row": (imputer.transform, one_pattern[:1]),
        "ITNet": (net.impute, task.masked),
    }
    costs = {key: 1e6 * measure_seconds(partial(fill, masked)) / len(masked) for key, (fill, masked) in cases.items()}
    speedup = {"KNNImputer / ITNetImputer": costs["KNNImputer"] / costs["ITNetImputer"]}
    record("Filling: microseconds a row", set=name, **costs, **speedup)
