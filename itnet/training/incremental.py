"""`ITNet.partial_fit`: the network and its noise model, fitted again on replay rows and the new ones."""

import dataclasses
import functools
from typing import Any

import numpy as np

from itnet.runtime.reducer import Reducer
from itnet.runtime.table import Columns
from itnet.training.imputation.noise_model import REDUCER_BUDGET
from itnet.training.imputation.pipeline import FitPipeline
from itnet.training.loop import Session
from itnet.training.network.dataset import resolve_sensor_weights, validate_weights
from itnet.training.network.export import FitResult
from itnet.training.network.fit import fit_reducer
from itnet.training.network.options import Options
from itnet.training.network.replay import generate_replay_rows
from itnet.training.network.update import NetworkUpdater
from itnet.training.preprocessing.bounds import parse_bounds


def update_reducer(
    model: Reducer,
    values: np.ndarray,
    row_weights: Any,
    options: Options,
    bounds: Any,
    session: Session,
    rng: np.random.Generator,
) -> FitResult:
    """Return `model` updated with the rows `values`. The result's embedding and outliers are those of these rows."""
    rng = np.random.default_rng([int(rng.integers(2**31)), model.n_samples_seen])  # other draws for each update
    with session.phase("prepare"):
        replay = generate_replay_rows(model, len(values), rng)
    n_old, weights = len(replay.rows), None
    if row_weights is not None or replay.weight < 1:
        weights = np.ones(len(values)) if row_weights is None else row_weights
        weights = validate_weights(weights, len(values), "sample_weight")
        weights = np.append(np.full(n_old, replay.weight), weights / weights[weights > 0].mean())

    # The stacked rows have no labels, so options refer to their columns by position.
    sensor_weights = resolve_sensor_weights(options.sensor_weights, model.columns)
    options = dataclasses.replace(options, solver="auto", init="auto", sensor_weights=sensor_weights, checkpoint=None)
    angles = dict(zip(model.angles.columns.tolist(), model.angles.periods)) or None
    bounds = bounds if isinstance(bounds, str | None) else parse_bounds(bounds, model.columns, model.angles)
    previous = dataclasses.replace(model, columns=Columns(model.columns.count))
    task = FitPipeline(np.vstack([replay.rows, values]), options, angles, bounds, previous)
    create_trainer = functools.partial(NetworkUpdater, replay=replay)
    fitted = fit_reducer(task.X, task.options, session, rng, weights, task.previous, create_trainer)
    fitted = task.complete_model(fitted, REDUCER_BUDGET, session, rng)

    assert fitted.embedding is not None
    return dataclasses.replace(
        fitted,
        reducer=dataclasses.replace(fitted.reducer, columns=model.columns, angles=model.angles),
        embedding=fitted.embedding[n_old:],
        outlier_cells=fitted.outlier_cells[fitted.outlier_cells[:, 0] >= n_old] - [n_old, 0],
    )
