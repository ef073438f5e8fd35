"""Trains the net, or the linear model, that gives a monitor its manifold."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from itnet.runtime.angles import Angles
from itnet.runtime.reducer import Reducer
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import Columns
from itnet.training.loop import Session
from itnet.training.monitoring.sample import Sample
from itnet.training.network.fit import fit_reducer
from itnet.training.network.linear import fit_linear
from itnet.training.network.options import MAX_COMPONENTS, Options
from itnet.training.preprocessing.scaling import fit_standard_scaling

MAX_CELLS, MIN_ROWS = 160_000, 1000
# The monitor solves for the output layer again, so the tolerance is loose. One initialization and more regularization
# make the manifold, and so the repairs, follow the data smoothly.
NET_OPTIONS: dict[str, Any] = {"tol": 0.02, "init": "pca", "regularization": 12.0}
AMPLE_HIDDEN = 16  # weight decay limits the curvature, so a search would only add a choice that flips with rounding
PCA_VARIANCE_FRACTION = 0.9
MAX_SEARCH_COMPONENTS, MAX_PROBE_COMPONENTS = 6, 12


class NetworkFitter:
    """Searching a net's sizes is slow on data of many dimensions, where the monitor seldom gains from a net at all.

    There the first net is a probe, of PCA's size. `is_probe` says so, and the next net has its sizes searched.
    """

    def __init__(
        self,
        model: str,
        n_components: Any,
        n_hidden: Any,
        session: Session,
        create_rng: Callable[[], np.random.Generator],
    ) -> None:
        self.model, self.sizes, self.session, self.create_rng = model, (n_components, n_hidden), session, create_rng
        self.may_probe, self.is_probe = self.sizes == ("auto", "auto"), False

    def fit(self, sample: Sample, columns: Columns, angles: Angles) -> Reducer:
        step = max(1, len(sample.values) // max(MAX_CELLS // columns.count, MIN_ROWS))
        rows = angles.encode_angles(sample.values[::step])
        # Training amplifies rounding, so work in a column order that the data define.
        order = np.argsort(np.nansum(np.abs(fit_standard_scaling(rows).transform(rows)), axis=0))
        fitted, inverse = self._fit_rows(rows.take(order, axis=1)), np.argsort(order)
        hidden_layer, output_layer = fitted.net.split_weights()
        net = dataclasses.replace(fitted.net, weights=np.append(hidden_layer, output_layer[inverse]))
        scaling = Scaling(fitted.scaling.centre[inverse], fitted.scaling.scale[inverse])
        return Reducer(columns, scaling, net, fitted.explained_variance_ratio, angles)

    def _fit_rows(self, rows: np.ndarray) -> Reducer:
        n_components, n_hidden = self.sizes
        if self.model == "pca":
            options = Options(_count_principal_components(rows) if n_components == "auto" else n_components)
            return fit_linear(rows, options, self.session).reducer
        count = min(_count_principal_components(rows), MAX_PROBE_COMPONENTS, len(rows) // 10) if self.may_probe else 0
        # A probe that paid at PCA's size suggests a curled manifold, which needs the search over initializations.
        net_options: dict[str, Any] = NET_OPTIONS | ({"init": "auto"} if self.is_probe else {})
        self.may_probe, self.is_probe = False, count > MAX_SEARCH_COMPONENTS
        if n_hidden == "auto" and len(rows) >= MIN_ROWS:
            n_hidden = AMPLE_HIDDEN if n_components == "auto" else max(AMPLE_HIDDEN, 2 * n_components)
        options = Options(*(count, 2 * count) if self.is_probe else (n_components, n_hidden), **net_options)
        return fit_reducer(rows, options, self.session, self.create_rng()).reducer


def _count_principal_components(rows: np.ndarray) -> int:
    """Return how many components hold most of the variance, with missing values read as the mean."""
    varying = rows[:, np.fmax.reduce(rows) > np.fmin.reduce(rows)]
    max_count = min(varying.shape[1] - 1, len(rows) - 2, MAX_COMPONENTS)
    if max_count <= 1:
        return 1
    scaled = np.nan_to_num(fit_standard_scaling(varying).transform(varying))
    variances = np.linalg.eigvalsh(scaled.T @ scaled)[::-1]
    return min(int(np.searchsorted(np.cumsum(variances), PCA_VARIANCE_FRACTION * variances.sum())) + 1, max_count)
