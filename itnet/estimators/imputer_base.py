"""The base class of the estimators that impute missing values."""

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import Tags, TransformerTags
from sklearn.utils._param_validation import StrOptions

from itnet.estimators.base import Estimator


class ImputerBase(Estimator):
    """Subclasses have `bounds` and `angles`, and a reducer with a noise model."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **Estimator._parameter_constraints,
        "bounds": [StrOptions({"auto"}), dict, "array-like", None],
        "angles": ["array-like", dict, set, str, Integral, None],
    }
    bounds: Any
    angles: Any

    @property
    def _reducer(self) -> Any:
        return self._model

    @property
    def replaceability_(self) -> np.ndarray:
        return self._reducer.replaceability

    @property
    def replacement_rmse_(self) -> np.ndarray:
        return self._reducer.replacement_rmse

    @property
    def bounds_(self) -> np.ndarray:
        return self._reducer.bounds

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags = TransformerTags(preserves_dtype=["float64", "float32"])
        return tags
