"""The paper's linear model: PCA by SVD, and by alternating least squares (Eqs. 4-5) with missing values."""

from typing import Any

import numpy as np
from scipy import linalg

from itnet.runtime.network.net import Net
from itnet.training.loop import Session
from itnet.training.network.dataset import TrainingData
from itnet.training.network.export import FitResult, export_model
from itnet.training.network.options import Options, check_components
from itnet.training.network.shard import NetworkRows
from itnet.training.solvers import Solver

MAX_GRAM_COLUMNS = 4096


class AlternatingLeastSquares(Solver):
    """Solve for each row's latent variables (Eq. 5), then for each column's weights (Eq. 4)."""

    rows: NetworkRows
    name = "als"
    convergence_window = 1
    default_max_iter = 200

    def __init__(self, rows: NetworkRows, net: Net) -> None:
        super().__init__(rows, net.weights)
        self.net = net

    def step(self) -> float:
        self.error, grams, right_sides = self.rows.accumulate_normal_equations(self.net)
        ridge = (1e-9 * np.trace(grams, axis1=1, axis2=2) + 1e-30)[:, None, None] * np.eye(grams.shape[1])
        weights = np.linalg.solve(grams + ridge, right_sides[:, :, None])[:, :, 0]
        # Only the span matters. On rank-deficient data, unnormalized axes become parallel and underflow.
        is_used = weights[:, :-1].any(axis=1, keepdims=True)
        weights[:, :-1] = np.linalg.qr(weights[:, :-1])[0] * is_used
        self.net = _create_linear_net(weights)
        return self.error


def fit_linear(X: Any, options: Options, session: Session | None = None, row_weights: Any = None) -> FitResult:
    """Fit masked PCA. It uses only the options n_components, scaling, sensor_weights, max_iter and tol."""
    session, n_components = session or Session(), options.n_components
    with session.phase("prepare"):
        data = TrainingData(X, row_weights, session.n_threads)
        data.prepare(options.scaling, options.sensor_weights, robust=False, seed=0)
        n_components = n_components or min(3, int(data.non_constant.sum()), data.n_rows - 1)
        check_components(n_components, data.n_rows, int(data.non_constant.sum()), data.columns.count)
    with session.phase("train"):
        axes, is_exact = _compute_principal_axes(data, n_components)
        net = _create_linear_net(np.column_stack([axes * data.non_constant[:, None], np.zeros(len(axes))]))
        session.report.solver, session.report.stop_reason, session.report.start = "svd", "exact", "pca"
        if not is_exact:
            solver = AlternatingLeastSquares(data.shards, net)
            session.train(solver, data.n_observed, options.max_iter, options.tol)
            net = solver.net
        error = data.shards.project_rows(net)
        session.report.loss = session.report.loss or [error / data.n_observed]
    with session.phase("finish"):
        return export_model(data, net, error)


def _create_linear_net(weights: np.ndarray) -> Net:
    n_columns, n_components = weights.shape[0], weights.shape[1] - 1
    return Net(n_components, 0, n_columns, weights.ravel(), np.zeros((1, n_components)))


def _compute_principal_axes(data: TrainingData, n_components: int) -> tuple[np.ndarray, bool]:
    """Return the leading axes with missing values replaced by the mean, and whether they are exact."""
    n_columns, sample = data.columns.count, data.subsample
    if n_columns <= min(data.n_rows, MAX_GRAM_COLUMNS):
        axes = linalg.eigh(data.shards.compute_gram(), subset_by_index=(n_columns - n_components, n_columns - 1))[1]
        return axes[:, ::-1], data.is_complete
    rows = np.nan_to_num(data.scaling.transform(sample.values)) * np.sqrt(sample.weights)[:, None]
    return linalg.svd(rows, full_matrices=False)[2][:n_components].T, data.is_complete and len(rows) == data.n_rows
