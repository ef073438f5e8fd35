"""The posterior of a simulator's inputs given observed outputs, allowing for the emulator's own error.

observed = prediction(x) + noise + scale * error. The error is Gaussian with the emulator's covariance near the
posterior, which a first, rough pass locates. Its scale is sampled too, under a log-normal prior that is cut
off at 1: small errors in most directions do not show that the error is small in the few that determine the inputs.
"""

import dataclasses

import numpy as np
from scipy.special import ndtr, ndtri

from itcore.surrogate.uncertainty import convert_std
from itnet.runtime.surrogate.emulator import Emulator
from itnet.runtime.surrogate.output_layer import iter_product_blocks
from itnet.runtime.table import Table
from itnet.training.surrogate.input_space import InputSpace, draw_sobol_points
from itnet.training.surrogate.sampler import MAX_R_HAT, run_chains, temper_population

N_INITIAL_PARTICLES, N_PARTICLES, N_REFERENCE_ROWS = 64, 256, 64
LOG_SCALE_STD = 0.7
# A covariance from few residuals misses directions, so these fractions of the variance are added again: along the
# principal components, which are the directions in which predictions move, and independently on each output.
COMPONENT_FRACTION, INDEPENDENT_FRACTION = 0.5, 0.05
# An error can also mimic a change of the inputs, as when a front is misplaced, in a direction that no residual has.
TANGENT_FRACTION = 0.15  # of the variance, along each direction in which the inputs move the prediction
MAX_RANK, MIN_EIGENVALUE = 128, 0.02  # of the error's covariance, relative to the noise's
MIN_EFFECTIVE_SAMPLES = 100


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The posterior of the inputs. Arrays have dtype object if an input is categorical.

    Attributes
    ----------
    samples : ndarray of shape (n_samples, n_inputs)
        Draws from the posterior, in the inputs' units.
    best_inputs : ndarray of shape (n_inputs,)
        The visited point with the largest likelihood.
    r_hat : ndarray of shape (n_inputs,)
        The split R-hat convergence statistic; 1 for a fixed input.
    effective_sample_size : ndarray of shape (n_inputs,)
        At most n_samples.
    acceptance_rate : float
        The fraction of accepted moves.
    misfit : float
        Chi-squared per observed value at `best_inputs`. Far above 1, no inputs explain the observation.
    converged : bool
        Whether R-hat is under 1.05, with at least 100 effective samples.
    input_names : tuple of str or None
        The names of the inputs.

    Examples
    --------
    >>> import numpy as np
    >>> import itnet
    >>> X = np.random.default_rng(0).random((20, 2))
    >>> y = 2 * X[:, 0] + X[:, 1]
    >>> surrogate = itnet.Surrogate().fit(X, y)
    >>> surrogate.calibrate_inputs([1.3], noise_std=0.01, priors={1: 0.5}).best_inputs.round(1)
    array([0.4, 0.5])
    """

    samples: np.ndarray
    best_inputs: np.ndarray
    r_hat: np.ndarray
    effective_sample_size: np.ndarray
    acceptance_rate: float
    misfit: float
    input_names: tuple[str, ...] | None

    @property
    def converged(self) -> bool:
        min_size = min(MIN_EFFECTIVE_SAMPLES, len(self.samples))
        return bool(self.r_hat.max() < MAX_R_HAT and self.effective_sample_size.min() >= min_size)


@dataclasses.dataclass(frozen=True)
class Observation:
    values: np.ndarray  # (n_outputs,), NaN if not observed
    noise_std: np.ndarray


class _Likelihood:
    """A function of standard normal points: one coordinate per free input, then one for the error's scale.

    The error's covariance is evaluated at the `reference` points, the most probable of which comes first.
    """

    def __init__(
        self, model: Emulator, space: InputSpace, observation: Observation, reference: np.ndarray, n_threads: int
    ) -> None:
        self.model, self.space, self.n_threads = model, space, n_threads
        factor = _factorize_error_covariance(
            model, self.convert_points(reference[:: -(-len(reference) // N_REFERENCE_ROWS)])
        )
        variance = observation.noise_std**2 + INDEPENDENT_FRACTION * (factor**2).sum(axis=0)
        is_used = ~np.isnan(observation.values) & (variance > 0)
        if not is_used.any():
            raise ValueError("y_observed has no value for an output that varies")
        self.values, self.n_observed = np.where(is_used, observation.values, 0), int(is_used.sum())
        self.inverse_std = is_used / np.sqrt(np.where(is_used, variance, 1))
        total_variance = np.sum(factor[:, is_used] ** 2)
        factor *= self.inverse_std
        tangents = self._compute_tangents(reference[0])
        factor = np.vstack([factor, tangents * self.inverse_std * np.sqrt(TANGENT_FRACTION * total_variance)])
        is_wide = factor.shape[1] > len(factor)
        eigenvalues, eigenvectors = np.linalg.eigh(factor @ factor.T if is_wide else factor.T @ factor)
        kept = np.flatnonzero(eigenvalues > max(MIN_EIGENVALUE, 1e-12 * eigenvalues[-1]))[-MAX_RANK:]
        self.eigenvalues = eigenvalues[kept]
        self.axes = factor.T @ eigenvectors[:, kept] / np.sqrt(self.eigenvalues) if is_wide else eigenvectors[:, kept]

    def convert_points(self, points: np.ndarray) -> np.ndarray:
        return self.space.convert_points(ndtr(points[:, :-1]))

    def _compute_tangents(self, point: np.ndarray) -> np.ndarray:
        """Return an orthonormal basis of the changes of the observed outputs around `point`."""
        X = self.convert_points(point + np.vstack([np.zeros(len(point)), 1e-2 * np.eye(len(point))[:-1]]))
        outputs = self.model.predict_table(Table(X), 1) * (self.inverse_std > 0)
        _, singular_values, directions = np.linalg.svd(outputs[1:] - outputs[0], full_matrices=False)
        basis = directions[singular_values > 1e-3 * singular_values[0]]
        return basis / np.sqrt(max(1, TANGENT_FRACTION * len(basis)))

    def compute_terms(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return chi-squared and the log determinant of the covariance, up to a constant."""
        X, chi_squared = self.convert_points(points), np.empty(len(points))
        variances = np.exp(2 * LOG_SCALE_STD * np.clip(points[:, -1:], 0, 20)) * self.eigenvalues
        for block in iter_product_blocks(len(X), len(self.values)):
            residuals = self.model.predict_table(Table(X[block]), self.n_threads)
            residuals -= self.values
            residuals *= self.inverse_std
            explained = (residuals @ self.axes) ** 2 * (variances[block] / (1 + variances[block]))
            chi_squared[block] = np.einsum("ij,ij->i", residuals, residuals) - explained.sum(axis=1)
        return chi_squared, np.log1p(variances).sum(axis=1)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.fmax(-np.add(*self.compute_terms(points)) / 2, -1e300)


def _factorize_error_covariance(model: Emulator, X: np.ndarray) -> np.ndarray:
    """Return F such that F'F is the mean covariance of the error at the rows X, in the outputs' units."""
    error_model, transform = model.get_error_model(), model.data_transform
    features, outside_distance = model.locate_rows(X)
    variance_factors = error_model.compute_variance_factor(features, outside_distance)
    weights = variance_factors @ error_model.compute_weights(features) / len(X)
    factor = np.sqrt(weights)[:, None] * error_model.residuals * error_model.residual_scale
    components = transform.layer.components
    component_std = np.linalg.norm(factor * transform.sqrt_output_weight @ components.T, axis=0)
    extra = np.sqrt(COMPONENT_FRACTION) * component_std[:, None] * components / transform.sqrt_output_weight
    std = np.linalg.norm(factor, axis=0)
    converted = np.tile(std, (len(X), 1))
    convert_std(converted, model.predict_table(Table(X), 1), transform.exponents)
    return np.vstack([factor, extra]) * (np.sqrt((converted**2).mean(axis=0)) / np.where(std > 0, std, 1))


def calibrate_inputs(
    model: Emulator,
    space: InputSpace,
    observation: Observation,
    n_samples: int,
    rng: np.random.Generator,
    n_threads: int,
) -> Calibration:
    free_inputs = space.free_inputs
    prior_points = ndtri(np.clip(draw_sobol_points(N_PARTICLES, len(free_inputs) + 1, rng), 1e-9, 1 - 1e-9))
    likelihood = _Likelihood(model, space, observation, prior_points, n_threads)
    initial = temper_population(likelihood, prior_points[: max(N_INITIAL_PARTICLES, 16 * len(free_inputs))], rng)
    likelihood = _Likelihood(model, space, observation, initial.points[np.argsort(-initial.log_likelihoods)], n_threads)
    chains = run_chains(likelihood, temper_population(likelihood, prior_points, rng), n_samples, rng)

    log_likelihoods = chains.states.log_likelihoods.T.ravel()
    points = chains.states.points.transpose(1, 0, 2).reshape(len(log_likelihoods), -1)
    thinned = rng.permutation(np.linspace(0, len(points) - 1, n_samples).astype(int))
    best = points[log_likelihoods.argmax()][None]
    r_hat, effective_size = np.ones(model.columns.count), np.full(model.columns.count, float(n_samples))
    r_hat[free_inputs] = chains.r_hat[:-1]
    effective_size[free_inputs] = np.minimum(chains.effective_sample_size[:-1], n_samples)
    decode_rows = model.data_transform.input_encoding.decode
    samples, best_inputs = (decode_rows(likelihood.convert_points(rows)) for rows in (points[thinned], best))
    misfit = float(likelihood.compute_terms(best)[0][0]) / likelihood.n_observed
    return Calibration(
        samples, best_inputs[0], r_hat, effective_size, float(chains.acceptance_rate), misfit, model.columns.names
    )
