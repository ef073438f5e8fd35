"""Memory maps and Dask clusters: the same training loop over many shards."""

import os
import signal
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import add_missing_values, rms

from itnet import ITNet, MaskedPCA, RotatedPCA, Surrogate
from itnet.datasets import air_heater
from itnet.training.network import dataset

X, TEST = add_missing_values(air_heater(9000), 0.02), air_heater(500, random_state=1)
X[4321, 7] = 1e4


def compute_test_error(model):
    return rms((model.reconstruct(TEST) - TEST) / TEST.std(axis=0))


@pytest.mark.parametrize(
    "model",
    [ITNet(3, 11), ITNet(3, 11, solver="rprop", max_iter=30), ITNet(3, 11, solver="lbfgs", max_iter=30), MaskedPCA()],
)
def test_a_memory_map_fits_like_an_array(model, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "SHARD_CELLS", 44 * 2000)
    np.save(tmp_path / "rows.npy", X)
    expected = compute_test_error(model.fit(X))
    assert compute_test_error(model.fit(np.load(tmp_path / "rows.npy", mmap_mode="r"))) == pytest.approx(
        expected, rel=0.1
    )
    assert model.embedding_.shape == (len(X), 3)


def test_a_memory_map_is_never_copied_whole(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float32, (400_000, 44))
    mapped.reshape(40, -1, 44)[:] = air_heater(10_000)
    tracemalloc.start()
    ITNet(3, 11, max_iter=1, tol=0.1).fit(mapped).transform(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * mapped.nbytes


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def to_dask_array(client):
    import dask.array

    try:
        client.wait_for_workers(2, timeout=20)
    except TimeoutError:  # Dask does not always restart a worker that an earlier test killed
        client.cluster.scale(len(client.cluster.worker_spec) + 1)
        client.wait_for_workers(2, timeout=60)
    return lambda values: dask.array.from_array(values, chunks=(2000, 30)[: values.ndim])


@pytest.mark.processes
def test_a_dask_array_is_fitted_on_the_cluster_and_used_lazily(to_dask_array):
    rows = to_dask_array(X)
    model = ITNet(3, 11).fit(rows, sample_weight=np.linspace(1, 2, len(X)))
    assert compute_test_error(model) == pytest.approx(compute_test_error(ITNet(3, 11).fit(X)), rel=0.02)
    assert model.wild_cells_.tolist() == [[4321, 7]]
    assert_array_equal(model.embedding_.compute(), model.transform(X))
    for lazy, eager in zip(model.impute(rows, return_std=True), model.impute(X, return_std=True)):
        assert_allclose(lazy.compute(), eager, rtol=1e-5)


@pytest.mark.processes
def test_a_dask_frame_keeps_its_names(client):
    import dask.dataframe

    frame = pd.DataFrame(X).add_prefix("tag")
    rows = dask.dataframe.from_pandas(frame, npartitions=3)
    model = MaskedPCA(max_iter=3).fit(rows)
    assert list(model.feature_names_in_) == list(frame)
    pd.testing.assert_frame_equal(model.reconstruct(rows.loc[4001:]).compute(), model.reconstruct(frame[4001:]))
    assert_array_equal(model.transform(rows).compute(), model.transform(frame))
    frame.loc[8000, "tag5"] = np.inf
    with pytest.raises(ValueError, match="'tag5' holds infinity in row 8000"):
        model.fit(dask.dataframe.from_pandas(frame, npartitions=3))


def create_worker_killer(client, iteration):
    def callback(progress):
        if progress.iteration == iteration:
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)

    return callback


@pytest.mark.processes
@pytest.mark.parametrize(("solver", "iterations"), [("lm", 6), ("lbfgs", 25)])
def test_a_fit_survives_worker_loss(client, to_dask_array, solver, iterations):
    model = ITNet(3, 11, solver=solver, max_iter=iterations, tol=0)
    expected = compute_test_error(model.fit(X))
    model.set_params(callback=create_worker_killer(client, 3)).fit(to_dask_array(X))
    assert model.report_.loss[-1] < 0.9 * model.report_.loss[2]
    assert compute_test_error(model) < 1.3 * expected
    assert model.wild_cells_.tolist() == [[4321, 7]]


RUNS = np.random.default_rng(0).random((9000, 9))
RESULTS = np.sin(RUNS[:, :3] @ np.random.default_rng(1).normal(size=(3, 40)))


def test_a_surrogate_fits_memory_maps_like_arrays(tmp_path):
    np.save(tmp_path / "results.npy", RESULTS)
    model = Surrogate(15, max_iter=2)
    expected = model.fit(RUNS, RESULTS).predict(RUNS)
    assert_array_equal(model.fit(RUNS, np.load(tmp_path / "results.npy", mmap_mode="r")).predict(RUNS), expected)


@pytest.mark.processes
def test_a_surrogate_survives_worker_loss_and_predicts_lazily(client, to_dask_array):
    model = Surrogate((15, 15), max_iter=12)
    expected = model.fit(RUNS, RESULTS).errors(RUNS, RESULTS).data
    model.set_params(callback=create_worker_killer(client, 3)).fit(
        to_dask_array(RUNS), to_dask_array(RESULTS).rechunk(700)
    )
    assert model.errors(RUNS, RESULTS).data < 1.5 * expected
    assert_array_equal(model.predict(to_dask_array(RUNS)).compute(), model.predict(RUNS))
    pca = RotatedPCA(3).fit(RESULTS)
    assert_allclose(pca.transform(to_dask_array(RESULTS)).compute(), pca.transform(RESULTS))


@pytest.mark.processes
def test_a_surrogate_takes_dask_frames_and_names_bad_rows(to_dask_array):
    import dask.dataframe

    frame = pd.DataFrame(RUNS).add_prefix("p").assign(y=RESULTS[:, 0])
    rows = dask.dataframe.from_pandas(frame, npartitions=3)
    local, remote = (Surrogate(8, solver="lbfgs", max_iter=8).fit(t.drop(columns="y"), t["y"]) for t in (frame, rows))
    assert_allclose(remote.predict(rows.drop(columns="y")).compute(), local.predict(frame.drop(columns="y")), atol=1e-3)
    invalid_runs = RUNS.copy()
    invalid_runs[7000, 2] = np.nan
    with pytest.raises(ValueError, match="column 2 of X holds nan in row 7000"):
        Surrogate().fit(to_dask_array(invalid_runs), RESULTS)
    with pytest.raises(ValueError, match="X has 9000 rows, but y has 8999"):
        Surrogate().fit(to_dask_array(RUNS), to_dask_array(RESULTS[1:]))


def test_a_memory_map_with_angles_gives_the_model_of_its_rows(tmp_path):
    rows = air_heater(500)[:, ::4]
    rows[:, 0] = 9 * rows[:, 1] % 360
    np.save(tmp_path / "rows.npy", np.asfortranarray(rows))
    mapped, in_memory = (MaskedPCA(3, angles=[0]).fit(X) for X in (np.load(tmp_path / "rows.npy", "r"), rows))
    np.testing.assert_allclose(mapped.transform(rows), in_memory.transform(rows), atol=1e-3)
