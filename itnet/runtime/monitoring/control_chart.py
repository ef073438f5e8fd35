"""The familiar SPE and T² of a least-squares projection, with their limits."""

from typing import NamedTuple

import numpy as np

from itnet.runtime.frozen import Frozen
from itnet.runtime.reducer import Reducer


class ChartPoints(NamedTuple):
    latent: np.ndarray
    spe: np.ndarray
    spe_limit: np.ndarray
    t2: np.ndarray


class ControlChart(Frozen):
    """`spe_limits` has an entry for each number of readings, from none to all."""

    reducer: Reducer
    latent_mean: np.ndarray
    whitening: np.ndarray
    spe_limits: np.ndarray
    t2_limit: float

    def validate(self) -> None:
        net = self.reducer.net
        self.check_array("latent_mean", net.n_inputs)
        self.check_array("whitening", net.n_inputs, net.n_inputs)
        self.check_array("spe_limits", net.n_outputs + 1)

    def compute_points(self, readings: np.ndarray, n_threads: int) -> ChartPoints:
        """The points are NaN for a row with fewer readings than components."""
        rows, net = self.reducer.scaling.transform(self.reducer.angles.encode_angles(readings)), self.reducer.net
        latent = net.project(rows, n_threads)
        errors = rows - net.decode(latent, n_threads)
        spe = np.where(np.isnan(latent[:, 0]), np.nan, np.nansum(errors * errors, axis=1))
        t2 = np.square(np.einsum("rf,fg->rg", latent - self.latent_mean, self.whitening)).sum(axis=1)
        return ChartPoints(latent, spe, self.spe_limits[np.count_nonzero(rows == rows, axis=1)], t2)
