"""What an emulator records about its training runs."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from itcore.surrogate.covariance import compute_squared_distances, find_isolated_rows
from itnet.runtime.frozen import Frozen
from itnet.runtime.table import iter_row_blocks


class Validation(Frozen):
    """Errors on runs that the predicting model was not trained on, in the outputs' units. Runs are row indices.

    Attributes
    ----------
    rmse : float
        The root-mean-square error.
    relative_error : float
        `rmse` over the root-mean-square deviation of the outputs.
    output_rmse : ndarray of shape (n_outputs,)
        NaN for an output with no held-out value.
    output_relative_error : ndarray of shape (n_outputs,)
        0 for a constant output.
    coverage : float
        The fraction of held-out values within 1.96 standard deviations.
    runs : ndarray of shape (n_held_out,)
        The held-out runs.
    run_rmse : ndarray of shape (n_held_out,)
        The error of each.
    worst_runs : ndarray of shape (n_held_out,)
        The same runs, from the largest error to the smallest.
    suspect_runs : ndarray of int
        The runs that are inconsistent with the others, and were excluded from the fit.
    failed_runs : ndarray of int
        The runs with no output.
    sampled_outputs : ndarray of shape (n_sampled_outputs,)
        The indices of evenly spaced outputs. Empty in `model_`, and in a file or pickle unless keep_runs=True.
    observed : ndarray of shape (n_held_out, n_sampled_outputs)
        The simulated values of those outputs.
    predicted : ndarray of shape (n_held_out, n_sampled_outputs)
        Their held-out predictions.

    Examples
    --------
    >>> import numpy as np
    >>> import itnet
    >>> X = np.random.default_rng(0).random((20, 2))
    >>> y = 2 * X[:, 0] + X[:, 1]
    >>> surrogate = itnet.Surrogate().fit(X, y)
    >>> surrogate.validation_.relative_error < 0.05
    True
    """

    rmse: float
    relative_error: float
    output_rmse: np.ndarray
    output_relative_error: np.ndarray
    coverage: float
    runs: np.ndarray
    run_rmse: np.ndarray
    suspect_runs: np.ndarray
    failed_runs: np.ndarray
    sampled_outputs: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray

    def validate(self) -> None:
        self.check_array("output_rmse", None, finite=False)
        self.check_array("output_relative_error", len(self.output_rmse), finite=False)
        for name in ("runs", "suspect_runs", "failed_runs", "sampled_outputs"):
            self.check_array(name, None, kind="i")
        for name in ("observed", "predicted"):
            self.check_array(name, len(self.runs), len(self.sampled_outputs), finite=False)
        self.check_array("run_rmse", len(self.runs))

    @property
    def worst_runs(self) -> np.ndarray:
        """The held-out runs, from the largest error to the smallest."""
        return self.runs[np.argsort(-self.run_rmse, kind="stable")]

    def remove_values(self) -> Validation:
        """Return a copy with no sampled outputs, whose values are training data."""
        names = "sampled_outputs", "observed", "predicted"
        return dataclasses.replace(self, **{name: getattr(self, name)[..., :0] for name in names})

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable summary."""
        return {
            "rmse": self.rmse,
            "relative_error": self.relative_error,
            "coverage": self.coverage,
            "held_out_runs": len(self.runs),
            "output_rmse": [None if np.isnan(value) else value for value in self.output_rmse.tolist()],
            "worst_runs": self.worst_runs[:10].tolist(),
            "suspect_runs": self.suspect_runs.tolist(),
            "failed_runs": self.failed_runs.tolist(),
        }


class Domain(Frozen):
    """The region that the runs cover: within `radius` of a run, and nearer to a successful run than to a failed one."""

    points: np.ndarray  # (n_points, n_features), scaled inputs
    is_failed: np.ndarray
    whitening: np.ndarray  # (n_features, n_features): distances are between rows times this
    radius: float

    def validate(self) -> None:
        self.check_array("points", None, None)
        self.check_array("is_failed", len(self.points), kind="b")
        self.check_array("whitening", self.points.shape[1], self.points.shape[1])
        self.check_condition(not self.is_failed.all(), "it needs a successful run")

    @cached_property
    def _whitened_points(self) -> np.ndarray:
        return self.points @ self.whitening

    @cached_property
    def _extent(self) -> float:
        return np.ptp(self._whitened_points, axis=0).max()

    def find_remote_rows(self, features: np.ndarray, margin: float) -> np.ndarray:
        """Return whether no run is near each row. `margin`, a fraction of the runs' extent, widens the radius."""
        squared_radii = np.full(len(features), (self.radius + margin * self._extent) ** 2 + 1e-9)
        return find_isolated_rows(features @ self.whitening, self._whitened_points, squared_radii)

    def find_failing_rows(self, features: np.ndarray) -> np.ndarray:
        """Return whether each row's nearest run failed."""
        if not self.is_failed.any():
            return np.zeros(len(features), bool)
        rows, failed_points = features @ self.whitening, self._whitened_points[self.is_failed]
        squared_radii = np.empty(len(rows))
        for block in iter_row_blocks(len(rows), len(failed_points), 1 << 17):
            squared_radii[block] = compute_squared_distances(rows[block], failed_points).min(axis=1)
        return find_isolated_rows(rows, self._whitened_points[~self.is_failed], squared_radii)


class Runs(Frozen):
    """The training data, which `partial_fit` extends. Categories are codes."""

    inputs: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None  # integer codes
    group_labels: tuple[str, ...] = ()  # by code; empty or absent for a group without a label

    def validate(self) -> None:
        self.check_array("inputs", None, None)
        self.check_array("outputs", len(self.inputs), None, finite=False)
        self.check_array("weights", len(self.inputs))
        if self.groups is not None:
            self.check_array("groups", len(self.inputs), kind="i")
