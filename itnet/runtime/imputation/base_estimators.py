"""The stored parts of the noise model: base estimators, outlier filter and tail model, in standardized units."""

from functools import cached_property

import numpy as np

from itcore.imputation.mixture import StudentMixtures
from itcore.imputation.tail_model import CompiledTailModel
from itcore.network.projection import Projector
from itcore.preprocessing.outliers import OutlierDetector
from itnet.runtime.frozen import Frozen
from itnet.runtime.network.net import Net
from itnet.runtime.scaling import Scaling

N_LINEAR_ESTIMATORS = 2  # followed by the bagged mixtures and then the network, both optional


class Gaussian(Frozen):
    mean: np.ndarray
    precision: np.ndarray

    def validate(self) -> None:
        self.check_array("mean", None)
        self.check_array("precision", len(self.mean), len(self.mean))


class OutlierFilter(Frozen):
    """Finds values that are inconsistent with the rest of their row. See `itcore.preprocessing.outliers`."""

    gaussian: Gaussian
    threshold: float
    extremes: np.ndarray

    def validate(self) -> None:
        self.check_array("extremes", 2, len(self.gaussian.mean))

    @cached_property
    def compiled(self) -> OutlierDetector:
        return OutlierDetector(self.gaussian.mean, self.gaussian.precision, self.threshold, self.extremes)


class TailModel(Frozen):
    """A Gaussian of the training data with its outliers. See `itcore.imputation.tail_model`."""

    gaussian: Gaussian
    std: np.ndarray
    windows: np.ndarray

    def validate(self) -> None:
        self.check_array("std", len(self.gaussian.mean))
        self.check_array("windows", len(self.std), 4)

    def build_kernel(self) -> CompiledTailModel:
        return CompiledTailModel(self.gaussian.mean, self.gaussian.precision, self.std, self.windows)


class Mixtures(Frozen):
    """The linear estimators' mixtures, then the bagged ones. See `itcore.imputation.mixture.StudentMixtures`."""

    means: np.ndarray
    precisions: np.ndarray
    log_scales: np.ndarray
    offsets: np.ndarray
    temperature: float = 1.0

    def validate(self) -> None:
        self.check_array("means", None, None)
        n_components, n_features = self.means.shape
        self.check_array("precisions", n_components, n_features, n_features)
        self.check_array("log_scales", n_components)
        self.check_array("offsets", None, kind="i")
        is_increasing = len(self.offsets) > 1 and self.offsets[0] >= 0 and (np.diff(self.offsets) > 0).all()
        self.check_condition(
            is_increasing and self.offsets[-1] == n_components, f"offsets must increase to n_components={n_components}"
        )
        self.check_condition(0 < self.temperature < np.inf, f"temperature is {self.temperature}; expected above 0")

    @property
    def n_estimators(self) -> int:
        return min(len(self.offsets) - 1, N_LINEAR_ESTIMATORS + 1)

    def build_kernel(self) -> StudentMixtures:
        means, precisions, log_scales = (np.asarray(a, float) for a in (self.means, self.precisions, self.log_scales))
        return StudentMixtures(means, precisions, log_scales, self.offsets, self.n_estimators, self.temperature)


class LatentModel(Frozen):
    """The network, the scaling from its outputs to standardized units, and the prior of its latent variables."""

    net: Net
    scaling: Scaling
    latent_mean: np.ndarray
    latent_precision: np.ndarray

    def validate(self) -> None:
        n_outputs = self.net.n_outputs
        self.check_condition(len(self.scaling.scale) == n_outputs, f"scaling must have length n_outputs={n_outputs}")
        self.check_array("latent_mean", self.net.n_inputs)
        self.check_array("latent_precision", self.net.n_inputs)

    @property
    def prior(self) -> np.ndarray:
        """The `prior` argument of `itcore.imputation.impute.ImputationKernel`."""
        codebook = self.net.codebook
        prior = np.array([self.latent_mean, self.latent_precision, codebook.min(axis=0), codebook.max(axis=0)], float)
        prior[2:, self.net.circular] = [[-np.inf], [np.inf]]
        return prior

    def build_kernel(self) -> tuple[Projector, np.ndarray]:
        """Return the `projector` and `prior` arguments of `ImputationKernel`."""
        return self.net.create_projector(self.scaling.centre, self.scaling.scale), self.prior
