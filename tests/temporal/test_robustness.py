"""TimeSeriesImputer against linear interpolation: on drifting signals, faulty sensors, uneven times and counters."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from series import compute_error, draw_drivers, hide_runs

from itnet import TimeSeriesImputer


def compute_error_ratio(filled, truth, masked):
    interpolated = pd.DataFrame(masked).interpolate(limit_direction="both")
    return compute_error(filled, truth, masked) / compute_error(interpolated, truth, masked)


def test_independent_random_walks_in_long_outages():
    """In their training rows, any of them seems to predict the others."""
    truth = np.random.default_rng(0).standard_normal((2000, 24)).cumsum(axis=0)
    masked = hide_runs(truth, 200)
    filled, std = TimeSeriesImputer().fit(masked).impute(masked, return_std=True)
    assert compute_error_ratio(filled, truth, masked) < 1.25
    assert (np.abs(filled - truth) < 1.96 * std)[np.isnan(masked)].mean() > 0.85


@pytest.fixture(scope="module")
def twins():
    """New rows of pairs of nearly equal sensors, and an imputer that was fitted on earlier rows."""
    truth = np.tile(draw_drivers(6000, 3), 2) + 0.1 * draw_drivers(6000, 6, seed=1, memory=0.8)
    return truth[3000:], TimeSeriesImputer().fit(truth[:3000])


@pytest.mark.parametrize("bias", [3, 10])
@pytest.mark.parametrize(("length", "whole_rows"), [(1, False), (20, False), (6, True)])
def test_biased_sensor_does_not_mislead_the_others(twins, bias, length, whole_rows):
    truth, imputer = twins
    masked = hide_runs(truth + bias * np.eye(6)[0], length, whole_rows)
    assert compute_error_ratio(imputer.transform(masked)[:, 1:], truth[:, 1:], masked[:, 1:]) < 1.15


def test_gate_with_fewer_features_ignores_the_others(twins):
    truth, imputer = twins
    gate, masked = imputer.model_.smoothing_gate, hide_runs(truth[:200], 3)
    shorter = {name: getattr(gate, name)[:, :-1] for name in ("feature_range", "hidden_weights")}
    zeroed = {"hidden_weights": np.pad(shorter["hidden_weights"], ((0, 0), (0, 1)))}
    gates = (dataclasses.replace(gate, **fields) for fields in (shorter, zeroed))
    np.testing.assert_allclose(*(dataclasses.replace(imputer.model_, smoothing_gate=g).impute(masked) for g in gates))


def test_unevenly_spaced_times():
    times = np.sort(np.random.default_rng(0).choice(8000, 2000, replace=False))
    truth = draw_drivers(8000, 3, memory=0.99).cumsum(axis=0)[times]
    masked = pd.DataFrame(hide_runs(truth, 2), times)
    filled = TimeSeriesImputer().fit_transform(masked.to_numpy(), times=times)
    assert compute_error_ratio(filled, truth, masked.to_numpy()) < 0.8
    interpolated = masked.interpolate("index", limit_direction="both")
    assert compute_error(filled, truth, masked) < 1.15 * compute_error(interpolated, truth, masked)


def test_dropped_rows_do_not_cut_a_gap_from_its_readings():
    times = np.flatnonzero(np.arange(1500) % 15)
    truth = draw_drivers(1500, 3, memory=0.99).cumsum(axis=0)[times]
    masked = hide_runs(truth, 40)
    assert compute_error_ratio(TimeSeriesImputer().fit_transform(masked, times=times), truth, masked) < 1.1


@pytest.mark.parametrize("causal", [False, True])
def test_counter_never_decreases(causal):
    flow = draw_drivers(2000, 1).clip(0)
    truth = np.hstack([flow.cumsum(axis=0), flow, draw_drivers(2000, 1, seed=1)])
    masked = hide_runs(truth[1000:], 10)
    masked[0] = truth[1000]
    counter = TimeSeriesImputer().fit(truth[:1000]).impute(masked, causal=causal)[:, 0]
    assert (counter >= pd.Series(masked[:, 0]).ffill() - 1e-9).all()
    assert causal or np.diff(counter).min() > -1e-9
