"""Bounds and angles in `impute`, for ITNet, MaskedPCA and ITNetImputer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from itnet import ITNet, ITNetImputer, MaskedPCA

for_each_estimator = pytest.mark.parametrize("estimator_class", [ITNet, MaskedPCA, ITNetImputer])


def make_saturated_frame(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    demand = rng.normal(size=(n_rows, 1))
    rows = demand + 0.3 * rng.normal(size=(n_rows, 5))
    rows[:, 0], rows[:, 1], rows[:, 2] = rows[:, 0].clip(0.1, None), rows[:, 1].clip(None, 0.7), rows[:, 2].round(1)
    return pd.DataFrame(rows, columns=["valve", "level", "coarse", "a", "b"])


@for_each_estimator
def test_saturation_limits_are_detected_and_can_be_overridden(estimator_class):
    frame = make_saturated_frame(1000)
    X_missing = (1.4 * frame).mask(np.arange(5) < np.full((1000, 1), 4)).astype(np.float32)
    detected = estimator_class(2).fit(frame)
    assert_array_equal(np.isfinite(detected.bounds_), [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0]])
    imputed = detected.impute(X_missing).astype(float)
    assert imputed.valve.min() >= 0.1 and imputed.level.max() <= 0.7 and imputed.a.max() > frame.a.max()
    assert estimator_class(2, bounds=None).fit(frame).impute(X_missing).valve.min() < 0.1

    per_column = (
        estimator_class(2, bounds={"a": (-0.1, None), 1: (None, None)}).fit(frame).impute(X_missing).astype(float)
    )
    assert per_column.a.min() >= -0.1 and per_column.valve.min() >= 0.1 and per_column.level.max() > 0.7
    all_columns = estimator_class(2, bounds=(0, [1, 1, 1, 2, 2])).fit(frame).impute(X_missing)
    assert all_columns.a.between(0, 2).all() and all_columns.b.equals(X_missing.b)


def make_wind_frame(n_rows, period=360.0, start=0.0):
    rng = np.random.default_rng(0)
    heading, speed = rng.vonmises(0, 0.7, n_rows), rng.gamma(4, size=n_rows)
    vanes = (heading[:, None] + 0.03 * rng.normal(size=(n_rows, 3))) * period / (2 * np.pi)
    speeds = speed[:, None] + 0.1 * rng.normal(size=(n_rows, 2))
    return pd.DataFrame(np.hstack([speeds, (vanes - start) % period + start]), columns=["s1", "s2", "d1", "d2", "d3"])


@for_each_estimator
@pytest.mark.parametrize(("period", "start"), [(360, 0), (360, -180), (2 * np.pi, 0)])
def test_angles_wrap(estimator_class, period, start):
    frame = make_wind_frame(1500, period, start)
    angles = ["d1", "d2", 4] if period == 360 else dict.fromkeys(["d1", "d2", "d3"], period)
    fitted = estimator_class(3, angles=angles).fit(frame[:1000])
    imputed, std = fitted.impute(frame[1000:].assign(d2=np.nan), return_std=True)
    errors = (imputed.d2 - frame.d2[1000:] + period / 2) % period - period / 2
    assert imputed.d2.between(start, start + period).all()
    assert errors.std() < 0.007 * period  # the noise floor is 0.0058
    assert 0.9 < np.mean(errors.abs() < 1.96 * std.d2) < 0.99
    assert_allclose(fitted.replacement_rmse_[3], errors.std(), rtol=0.3)


def test_angles_apply_to_all_network_methods():
    frame = make_wind_frame(800)
    net = ITNet(2, 10, angles=["d1", "d2", "d3"], sensor_weights={"s1": 2}, warm_start=True).fit(frame).fit(frame)
    errors = (net.reconstruct(frame).d1 - frame.d1 + 180) % 360 - 180
    assert errors.abs().median() < 3 and net.score(frame) > -0.5
    latent = net.transform(frame[:20])
    assert_allclose(net.transform(frame[:20].assign(d1=frame.d1 + 720)), latent, atol=1e-3)
    step = np.array([1e-3, 0])
    change = np.asarray(net.inverse_transform(latent + step)) - np.asarray(net.inverse_transform(latent - step))
    derivatives = ((change + 180) % 360 - 180) / 2e-3
    assert_allclose(net.jacobian(latent)[:, :, 0], derivatives, rtol=0.02, atol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"angles": ["d9"]}, "angles names 'd9'"),
        ({"angles": {"d1": 0}}, "column 'd1' a full turn of 0"),
        ({"bounds": {"s1": (2, 1)}}, "bounds of column 's1'"),
        ({"bounds": {"s1": 0}}, "must be a pair"),
        ({"bounds": {7: (0, 1)}}, "bounds names 7"),
        ({"bounds": ([0, 0], 1)}, "5 numbers each"),
        ({"bounds": {"d1": (0, 1)}, "angles": "d1"}, "is an angle"),
    ],
)
def test_invalid_options_raise_descriptive_errors(options, message):
    with pytest.raises(ValueError, match=message):
        MaskedPCA(2, **options).fit(make_wind_frame(100))


def test_model_file_size_is_independent_of_row_count(tmp_path):
    for n_rows in (4000, 40_000):
        MaskedPCA(2).fit(make_saturated_frame(n_rows)).save(tmp_path / str(n_rows))
    assert (tmp_path / "40000").stat().st_size < 1.2 * (tmp_path / "4000").stat().st_size


@pytest.mark.parametrize("as_frame", [False, True])
def test_dask_collections_with_angles(as_frame):
    dask_frames = pytest.importorskip("dask.dataframe")
    frame = make_wind_frame(600)
    frame.loc[::3, "d2"] = np.nan
    lazy = dask_frames.from_pandas(frame, 3)
    lazy = lazy if as_frame else lazy.to_dask_array(lengths=True)
    imputed = np.asarray(ITNetImputer(angles=[2, 3, 4]).fit(lazy).impute(lazy).compute())
    assert np.std((imputed[:, 3] - make_wind_frame(600).d2 + 180) % 360 - 180) < 2
