"""The public layer kernels and the tiles under them, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from itcore import layers, tiles

quick_settings = settings(max_examples=40, deadline=None, derandomize=True, database=None)
LAYOUTS = [np.ascontiguousarray, np.asfortranarray, lambda a: np.repeat(a[::-1], 2, axis=1)[::-1, ::2]]


@quick_settings
@given(st.integers(0, 200), st.integers(1, 70), st.integers(1, 70), st.sampled_from(LAYOUTS))
def test_layers_match_numpy(n_rows, n_inputs, n_units, layout):
    rng = np.random.default_rng(n_rows)
    x, deltas = (layout(rng.random((n_rows, width), np.float32)) for width in (n_inputs, n_units))
    x.flags.writeable = False
    weights = rng.standard_normal((n_units, n_inputs + 1), np.float32)
    x_with_bias = np.c_[x, np.ones(n_rows)]
    input_deltas = deltas.astype(float) @ weights[:, :-1]
    assert_allclose(layers.sigmoid_layer(x, weights), expit(x_with_bias @ weights.T), atol=3e-6)
    assert_allclose(layers.input_gradient(deltas, weights), input_deltas, atol=2e-5)
    assert_allclose(layers.backprop_deltas(deltas, weights, x), input_deltas * x * (1 - x), atol=2e-5)
    assert_allclose(layers.weight_gradient(deltas, x), deltas.T @ x_with_bias, rtol=1e-5)


def test_sigmoid_is_accurate_everywhere_and_keeps_nan():
    x = np.r_[np.linspace(-25, 25, 100_001), -1e30, 1e30, np.nan].astype(np.float32)[:, None]
    actual = layers.sigmoid_layer(x, np.array([[1, 0]], np.float32))
    expected, is_central = expit(x.astype(float)), np.abs(x) < 4
    assert_allclose(actual[is_central], expected[is_central], rtol=5e-7)
    assert_allclose(
        actual, expected, rtol=25 * 2.0**-24, atol=1e-12
    )  # in the tails, the error from rounding x to float32


def test_sums_do_not_depend_on_the_thread_count():
    x = np.random.default_rng(0).standard_normal((20_000, 30), np.float32)
    assert_array_equal(layers.weight_gradient(x, x, 1), layers.weight_gradient(x, x, 3))


def test_mismatched_shapes_raise_value_error():
    with pytest.raises(ValueError, match="shape"):
        layers.sigmoid_layer(np.ones((5, 3), np.float32), np.ones((2, 3), np.float32))


@quick_settings
@given(st.integers(1, 150), st.integers(1, 40), st.sampled_from(LAYOUTS), st.sampled_from([np.float32, np.float64]))
def test_packing_scales_in_double_precision(n_rows, n_columns, layout, dtype):
    rng = np.random.default_rng(n_rows)
    centre, gain = 1e4 * rng.random(n_columns), rng.random(n_columns)
    values = layout((centre + rng.standard_normal((n_rows, n_columns))).astype(dtype))
    packed = tiles.pack(values, centre, gain)
    assert_array_equal(tiles.unpack(packed, n_rows), ((values - centre) * gain).astype(np.float32))
    assert np.isnan(packed).sum() == packed.size - values.size
    assert packed.ctypes.data % 64 == 0
