"""Data frames of every library match by name, provide their times, and are returned in the caller's type."""

from collections import UserDict
from types import MappingProxyType

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import itnet
from itnet.estimators.base import _serialize_parameter
from itnet.runtime.table import Table
from itnet.training.cluster import _align_blocks, compute_first_block

NAMES = ["a", "b", "c", "d"]
RNG = np.random.default_rng(0)
COMPLETE = pd.DataFrame(
    RNG.normal(size=(60, 2)) @ RNG.normal(size=(2, 4)) + RNG.normal(0, 0.05, (60, 4)),
    pd.date_range("2024-03-01", periods=60, freq="h", name="time"),
    NAMES,
)
FRAME = COMPLETE.mask(np.eye(60, 4, dtype=bool))
# Name -> (conversion from a time-indexed DataFrame, conversion back).
CONTAINERS = {
    "pandas column": (lambda frame: frame.reset_index(), lambda result: result.set_index("time")),
    "pandas periods": (lambda frame: frame.to_period("h"), lambda result: result.to_timestamp()),
    "polars": (lambda frame: pl.from_pandas(frame.reset_index()), lambda result: result.to_pandas().set_index("time")),
    "pyarrow": (pa.Table.from_pandas, lambda result: result.to_pandas(ignore_metadata=True).set_index("time")),
    "xarray": (lambda frame: xr.DataArray(frame, dims=["time", "tag"]), lambda result: result.to_pandas()),
    "transposed": (lambda frame: xr.DataArray(frame, dims=["time", "tag"]).T, lambda result: result.T.to_pandas()),
    "dataset": (lambda frame: frame.to_xarray(), lambda result: result.to_pandas()),
}


@pytest.fixture(scope="module")
def model():
    return itnet.MaskedPCA(2).fit(COMPLETE)


@pytest.mark.parametrize("container", CONTAINERS)
def test_columns_match_by_name_and_the_type_is_kept(model, container):
    convert, restore = CONTAINERS[container]
    X = convert(FRAME[NAMES[::-1]])
    result = model.impute(X)
    assert type(result) is type(X)
    assert list(restore(result)) == NAMES[::-1]
    assert_array_equal(restore(result).index, FRAME.index)
    assert_allclose(restore(result)[NAMES], model.impute(FRAME))
    with pytest.raises(ValueError, match=r"missing: \['d'\]"):
        model.impute(convert(FRAME[NAMES[:3]]))


@pytest.mark.parametrize("container", CONTAINERS)
def test_datetime_column_is_the_time(model, container):
    convert = CONTAINERS[container][0]
    table = Table(convert(FRAME))
    assert table.names == tuple(NAMES)
    assert_array_equal(table.values, FRAME)
    assert_array_equal(table.times, FRAME.index)
    assert_allclose(model.transform(convert(FRAME)), model.transform(FRAME))
    with pytest.raises(ValueError, match="same order"):
        model.transform(convert(FRAME[NAMES[::-1]]))
    subset = table.take_rows([3, 5])
    assert_array_equal(subset.times, FRAME.index[[3, 5]])
    assert_array_equal(Table(subset.wrap_cells(subset.values)).values, FRAME.iloc[[3, 5]])
    assert_array_equal(subset.wrap_rows(np.array([1.0, 2.0])), [1, 2])
    assert Table(subset.wrap_cells(np.isnan(subset.values))).values.sum() == 1


def test_polars_types_are_converted():
    times = pl.Series(FRAME.index[:2]).dt.replace_time_zone("Asia/Tokyo")
    table = Table(pl.DataFrame({"count": [1, None], "open": [True, None], "none": [None, None], "time": times}).lazy())
    assert_array_equal(table.values, [[1, 1, np.nan], [np.nan] * 3])
    assert_array_equal(table.times, FRAME.index[:2] - pd.Timedelta(hours=9))
    assert table.wrap_cells(table.values)["count"].to_list() == [1, None]


@pytest.mark.parametrize("convert", [pl.DataFrame, pa.table])
@pytest.mark.parametrize("order", "CF")
def test_a_square_result_keeps_its_orientation_and_marks_missing_values_as_null(convert, order):
    table = Table(convert({"a": np.float32([1, 2]), "b": np.float32([3, 4])}))
    assert table.values.dtype == np.float32
    result = table.wrap_cells(np.array([[1, np.nan], [2, 4]], order=order))
    assert pa.table(result).to_pydict() == {"a": [1, 2], "b": [None, 4]}
    with pytest.raises(ValueError, match="no columns"):
        Table(convert({"time": FRAME.index.to_numpy()}))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_text_and_a_second_datetime_column_are_refused(convert):
    times = FRAME.index[:2].to_numpy()
    with pytest.raises(ValueError, match="'end' holds times, as does 'start'"):
        Table(convert({"start": times, "a": [1.0, 2.0], "end": times}))
    with pytest.raises(ValueError, match="'shift' holds text"):
        Table(convert({"a": [1.0, 2.0], "shift": ["day", "night"]}))


@pytest.mark.parametrize("frame", [FRAME, FRAME.reset_index()], ids=["index", "column"])
def test_lazy_result_keeps_its_times(model, frame):
    result = model.impute(dd.from_pandas(frame, npartitions=3))
    expected = model.impute(frame)
    assert (result.index.dtype, result.index.name) == (expected.index.dtype, expected.index.name)
    pd.testing.assert_frame_equal(result.compute(scheduler="sync"), expected, check_freq=False)


def test_dask_blocks_are_aligned_whatever_their_partitions(tmp_path):
    frame = COMPLETE.reset_index(drop=True)
    dd.from_pandas(frame, npartitions=4).to_parquet(tmp_path)
    stored = dd.read_parquet(tmp_path)
    filtered = dd.from_pandas(frame, npartitions=3)
    filtered = filtered[filtered.index.to_series() >= 25]
    assert_array_equal(compute_first_block(filtered), frame[25:40])
    cases = [(stored[NAMES[:3]], stored["d"], 0), (stored[NAMES[:3]].values, stored["d"].values, 0)]
    cases += [(filtered[NAMES[:3]], frame["d"][25:], 25), (filtered[NAMES[:3]], dd.from_pandas(frame["d"][25:], 4), 25)]
    addresses = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, threads_per_worker=1, **addresses) as client:
        for X, y, first_row in cases:
            blocks, _ = _align_blocks(client, [X, y])
            assert_array_equal(
                np.vstack([np.column_stack(block) for block in client.gather(blocks)]), frame[first_row:]
            )


@pytest.mark.parametrize("mapping_type", [frozendict, MappingProxyType, UserDict])
def test_any_mapping_is_saved_as_a_parameter(mapping_type):
    assert _serialize_parameter(mapping_type({"a": mapping_type({"b": 2.0})})) == {"a": {"b": 2.0}}
