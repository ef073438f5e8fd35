"""The gating network that stacks the base estimates."""

from functools import cached_property

import numpy as np

from itcore.temporal.gating import N_ESTIMATES, N_FEATURES, stack_estimates
from itnet.runtime.frozen import Frozen
from itnet.runtime.temporal.base_models import CellTable


class Gate(Frozen):
    """See `itcore.temporal.gating`. The last output is the logarithm of the standard deviation.

    A gate may use only the first n_features of the N_FEATURES features.
    """

    feature_range: np.ndarray  # (2, n_features)
    hidden_weights: np.ndarray  # (n_hidden, n_features)
    output_weights: np.ndarray  # (N_ESTIMATES + 1, n_hidden)
    biases: np.ndarray  # (n_sensors, n_hidden + N_ESTIMATES + 1)

    def validate(self) -> None:
        self.check_array("feature_range", 2, None)
        n_features = self.feature_range.shape[1]
        self.check_condition(n_features <= N_FEATURES, f"feature_range must have at most {N_FEATURES} columns")
        self.check_array("hidden_weights", None, n_features)
        n_hidden = len(self.hidden_weights)
        self.check_condition(n_hidden, "hidden_weights must not be empty")
        self.check_array("output_weights", N_ESTIMATES + 1, n_hidden)
        self.check_array("biases", None, n_hidden + N_ESTIMATES + 1)

    def stack_estimates(self, cells: CellTable, n_threads: int) -> np.ndarray:
        """Return (2, n_cells): each cell's estimate and standard deviation, in scaled units."""
        feature_range, hidden_weights, output_weights, biases = self._float64_arrays
        return stack_estimates(
            cells.fields, cells.sensors, feature_range, hidden_weights, output_weights, biases, n_threads
        )

    @cached_property
    def _float64_arrays(self) -> list[np.ndarray]:
        padding = (0, 0), (0, N_FEATURES - self.feature_range.shape[1])
        padded = (np.pad(array, padding) for array in (self.feature_range, self.hidden_weights))
        return [np.asarray(array, float) for array in (*padded, self.output_weights, self.biases)]
