"""scikit-learn generates set_*_request methods only if it can evaluate the signatures as the class is created."""

import inspect

import pytest
import sklearn

import itnet

ESTIMATOR_NAMES = [name for name in itnet.__all__ if name[0].isupper()]


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_every_extra_fit_parameter_can_be_requested(name):
    estimator = getattr(itnet, name)()
    for parameter in inspect.signature(estimator.fit).parameters.keys() - {"X", "y"}:
        with sklearn.config_context(enable_metadata_routing=True):
            estimator.set_fit_request(**{parameter: True})
        assert estimator.get_metadata_routing().consumes("fit", [parameter]) == {parameter}
