"""The noise model: stacked base estimators that give each missing value an estimate and a standard deviation."""

import numpy as np

from itcore.imputation.asinh import AsinhTransform
from itcore.imputation.ensemble import GroupEnsemble
from itcore.imputation.impute import ImputationKernel
from itnet.runtime.frozen import Frozen
from itnet.runtime.imputation.base_estimators import Gaussian, LatentModel, Mixtures, OutlierFilter, TailModel
from itnet.runtime.scaling import Scaling


class SensorGroup(Frozen):
    """The base estimators of related sensors: the mixtures, then the network if `residuals` is set."""

    outlier_filter: OutlierFilter
    asinh_parameters: np.ndarray | None  # of the mixtures' input: see `itcore.imputation.asinh.AsinhTransform`
    mixtures: Mixtures
    residuals: Gaussian | None
    weights: np.ndarray  # (n_estimators, n_features)
    std_factors: np.ndarray
    tail_model: TailModel | None = None

    def validate(self) -> None:
        n_features = len(self)
        self.check_condition(n_features, "outlier_filter must have at least one feature")
        self.check_array("weights", self.mixtures.n_estimators + (self.residuals is not None), n_features)
        self.check_array("std_factors", n_features)
        if self.asinh_parameters is not None:
            self.check_array("asinh_parameters", n_features, 6)
        for name, size in {
            "mixtures": self.mixtures.means.shape[1],
            "residuals": self.residuals and len(self.residuals.mean),
            "tail_model": self.tail_model and len(self.tail_model.std),
        }.items():
            self.check_condition(size in (None, n_features), f"{name} has {size} features; expected {n_features}")

    def __len__(self) -> int:
        return len(self.outlier_filter.gaussian.mean)

    def build_kernel(self) -> GroupEnsemble:
        return GroupEnsemble(
            self.outlier_filter.compiled,
            self.mixtures.build_kernel(),
            self.weights,
            self.std_factors,
            None if self.asinh_parameters is None else AsinhTransform(self.asinh_parameters),
            None if self.residuals is None else (self.residuals.mean, self.residuals.precision),
            None if self.tail_model is None else self.tail_model.build_kernel(),
        )


class NoiseModel(Frozen):
    """Estimates the missing values of rows in the user's units, with angles encoded.

    `non_constant_columns` lists the columns of each sensor group in turn, which are also the network's outputs. Other
    columns are constant, at `scaling.centre`, or empty. `replacement_rmse` is each column's held-out error.
    """

    scaling: Scaling
    non_constant_columns: np.ndarray
    sensor_groups: tuple[SensorGroup, ...]
    latent_model: LatentModel | None
    replacement_rmse: np.ndarray

    def validate(self) -> None:
        n_columns, n_features = len(self.scaling.scale), sum(map(len, self.sensor_groups))
        self.check_array("non_constant_columns", n_features, kind="i")
        self.check_array("replacement_rmse", n_columns, finite=False)
        steps = np.diff(np.sort(self.non_constant_columns), prepend=-1, append=n_columns)
        self.check_condition((steps > 0).all(), f"non_constant_columns must be distinct indices below {n_columns}")
        if self.latent_model is None:
            has_residuals = any(group.residuals is not None for group in self.sensor_groups)
            self.check_condition(not has_residuals, "a sensor group with residuals requires latent_model")
        else:
            n_outputs = self.latent_model.net.n_outputs
            self.check_condition(n_outputs == n_features, f"the network has {n_outputs} outputs; expected {n_features}")

    def build_kernel(self, bounds: np.ndarray | None = None) -> ImputationKernel:
        """`bounds` is (2, k), for the first k columns. The remaining columns are unbounded."""
        all_bounds = np.full((2, len(self.scaling.scale)), [[-np.inf], [np.inf]])
        if bounds is not None:
            all_bounds[:, : bounds.shape[1]] = bounds
        columns = self.non_constant_columns, self.scaling.centre, self.scaling.scale, all_bounds, self.replacement_rmse
        network = (None, None) if self.latent_model is None else self.latent_model.build_kernel()
        return ImputationKernel([group.build_kernel() for group in self.sensor_groups], *columns, *network)
