"""The distribution of an emulator's error, estimated from the residuals of held-out runs.

The error at x has the covariance v(x) * sum_i w_i(x) r_i r_i'. Each r_i is the residual vector of a held-out run over
all outputs, divided by sqrt(v) at that run, so it includes truncation and the correlation between outputs. v is the
variance of a Gaussian process, which grows away from the runs, and the weights w favour the runs near x.
"""

from functools import cached_property

import numpy as np

from itcore.surrogate.covariance import compute_covariance, compute_explained_variance, compute_squared_distances
from itcore.surrogate.uncertainty import convert_to_weights
from itnet.runtime.frozen import Frozen


class ErrorModel(Frozen):
    """Points and features are scaled inputs. Residuals are in the outputs' units, after a logarithm or square root."""

    residuals: np.ndarray  # (n_residuals, n_outputs), divided by `residual_scale` so that float32 holds them
    residual_scale: np.ndarray  # (n_outputs,)
    residual_points: np.ndarray  # (n_residuals, n_features)
    inverse_bandwidth: np.ndarray  # (n_features,), of the weights; zeros give equal weights
    points: np.ndarray  # (n_points, n_features), of the process; with none, v is 1
    inverse_length_scale: np.ndarray
    is_squared_exponential: bool
    noise_level: float
    extrapolation_variance: float  # added to v at a distance of one range beyond the inputs' bounds
    typical_variance: float = 0.0  # see `moderate_variance`

    def validate(self) -> None:
        self.check_array("residual_scale", None)
        self.check_array("residuals", None, len(self.residual_scale))
        self.check_array("inverse_bandwidth", None)
        n_features = len(self.inverse_bandwidth)
        self.check_array("inverse_length_scale", n_features)
        self.check_array("residual_points", len(self.residuals), n_features)
        self.check_array("points", None, n_features)
        self.check_condition(len(self.residuals) and self.noise_level > 0, "it needs residuals and a noise_level")
        self.check_condition(self.typical_variance >= 0, "typical_variance must not be negative")

    @cached_property
    def _scaled_points(self) -> np.ndarray:
        return np.asarray(self.points * self.inverse_length_scale, float)

    @cached_property
    def _scaled_residual_points(self) -> np.ndarray:
        return self.residual_points * self.inverse_bandwidth

    @cached_property
    def _cholesky_factor(self) -> np.ndarray:
        covariance = compute_covariance(self._scaled_points, self._scaled_points, self.is_squared_exponential)
        return np.linalg.cholesky(covariance + self.noise_level * np.eye(len(self.points)))

    @cached_property
    def _whitening(self) -> np.ndarray:
        return np.linalg.inv(self._cholesky_factor.T).T.copy()  # LU does not pivot an upper triangular matrix

    @cached_property
    def _squared_residuals(self) -> np.ndarray:
        return self.residuals**2

    def compute_posterior_covariance(self, features: np.ndarray) -> np.ndarray:
        """Return the covariance of the process, (n_rows, n_rows), without noise."""
        rows = features * self.inverse_length_scale
        covariance = compute_covariance(rows, rows, self.is_squared_exponential)
        if len(self.points):
            cross_covariance = compute_covariance(rows, self._scaled_points, self.is_squared_exponential)
            projections = cross_covariance @ self._whitening.T
            # One step of iterative refinement keeps the round-off far below noise_level.
            projections += (cross_covariance - projections @ self._cholesky_factor.T) @ self._whitening.T
            covariance -= projections @ projections.T
        return covariance

    def compute_variance_factor(self, features: np.ndarray, outside_distance: np.ndarray) -> np.ndarray:
        """Return v. `outside_distance` is each row's distance beyond the inputs' bounds, in units of their ranges."""
        variance = np.ones(len(features))
        if len(self.points):
            process = self._scaled_points, self._whitening, self.is_squared_exponential
            variance -= compute_explained_variance(features * self.inverse_length_scale, *process)
        variance = moderate_variance(np.maximum(variance, 0) + self.noise_level, self.typical_variance)
        return variance + self.extrapolation_variance * np.minimum(outside_distance, 1e6) ** 4

    def compute_weights(self, features: np.ndarray) -> np.ndarray:
        """Return w, (n_rows, n_residuals)."""
        rows = features * self.inverse_bandwidth
        return convert_to_weights(compute_squared_distances(rows, self._scaled_residual_points))

    def compute_std(self, features: np.ndarray, outside_distance: np.ndarray, out: np.ndarray) -> None:
        """Write the standard deviations to `out`, (n_rows, n_outputs)."""
        variance = self.compute_weights(features) @ self._squared_residuals
        np.multiply(np.sqrt(variance, out=variance), self.residual_scale, out=out)
        out *= np.sqrt(self.compute_variance_factor(features, outside_distance))[:, None]

    def sample_errors(
        self, features: np.ndarray, outside_distance: np.ndarray, n_samples: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return (n_samples, n_rows, n_outputs). Rows are correlated as in the posterior of the process."""
        covariance = self.compute_posterior_covariance(features)
        covariance.flat[:: len(features) + 1] += self.noise_level
        factor = (np.linalg.cholesky(covariance) / np.sqrt(covariance.diagonal())[:, None]).astype(np.float32)
        factor[np.abs(factor) < 1e-12] = 0  # subnormal products are slow
        amplitudes = np.sqrt(self.compute_weights(features))
        errors = np.empty((n_samples, len(features), len(self.residual_scale)))
        for sample in errors:
            sample[:] = (factor @ rng.standard_normal(amplitudes.shape, np.float32) * amplitudes) @ self.residuals
        errors *= np.sqrt(self.compute_variance_factor(features, outside_distance))[:, None] * self.residual_scale
        return errors


def moderate_variance(variance: np.ndarray, typical_variance: float) -> np.ndarray:
    """Raise variances below the typical one: near a run, errors fall more slowly than a process expects."""
    return variance + np.sqrt(variance * typical_variance)
