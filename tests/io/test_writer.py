"""Unmodified cells round-trip in every format, and text is never written as a formula."""

import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from itnet.io import numbers, writer
from itnet.io.options import ReadOptions
from itnet.io.reader import read_table

EXPORT = (
    "\ufeffUnit 7\r\n\r\nDate;Time;Flow;Level;Remark;\r\n;;t/h;%;;\r\n"
    '30.01.2024;22.00.00;1,50;45%;"pump; off";\r\n'
    "30.01.2024;23.00.00;Bad;46%;;\r\n"
    ";;;;;\r\n"
    '31.01.2024;00.00.00;-1,0E+2;;"two\nlines";\r\n'
    "Total;;3;91;;\r\n"
)


def write_filled(source, target, value=2.25):
    table = read_table(source, ReadOptions())
    missing_rows = [np.flatnonzero(np.isnan(column)) for column in table.values.T]
    writer.write_cleaned(target, table, [writer.Repair(rows, np.full(len(rows), value)) for rows in missing_rows])
    return target


@pytest.fixture
def export(tmp_path):
    (path := tmp_path / "in.csv").write_bytes(EXPORT.encode())
    return path


def test_only_the_repaired_cells_differ(export, tmp_path):
    expected = EXPORT.replace("Bad", "2,25").replace("E+2;;", "E+2;2,25%;")
    assert write_filled(export, tmp_path / "out.csv").read_bytes() == expected.encode()


@pytest.mark.parametrize("suffix", [".tsv", ".xlsx", ".parquet", ".npy"])
def test_other_formats_preserve_values(export, tmp_path, suffix):
    table = read_table(write_filled(export, tmp_path / f"out{suffix}"), ReadOptions())
    np.testing.assert_array_equal(table.values, [[1.5, 45], [2.25, 46], [-100, 2.25]])
    if suffix != ".npy":
        assert table.raw_table.columns[4].take(table.row_indices).to_pylist() == ["pump; off", "", "two\nlines"]
        np.testing.assert_array_equal(table.times.local, read_table(export, ReadOptions()).times.local)


def test_parquet_keeps_its_types_and_index(tmp_path):
    frame = pd.DataFrame(
        {
            "a": np.float32([0.1, np.nan, 0.3]),
            "b": pd.array([7, 9, None], "Int16"),
            "open": [True, False, True],
            "code": ["007", "x", "y"],
            "shift": pd.Categorical(["day", "night", "day"]),
        },
        pd.date_range("2024-03-31", periods=3, freq="h", tz="Europe/Oslo").as_unit("ns"),
    )
    frame.to_parquet(tmp_path / "in.parquet")
    cleaned = pd.read_parquet(write_filled(tmp_path / "in.parquet", tmp_path / "out.parquet", 2.0))
    pd.testing.assert_frame_equal(cleaned, frame.fillna({"a": 2, "b": 2}), check_freq=False)


def test_npy_keeps_its_type_and_every_column(tmp_path):
    array = np.float32([[0.1, np.nan, row, np.nan if row == 2 else 5] for row in range(6)])
    np.save(tmp_path / "in.npy", array)
    cleaned = np.load(write_filled(tmp_path / "in.npy", tmp_path / "out.npy"))
    np.testing.assert_array_equal(cleaned, np.nan_to_num(array, nan=2.25), strict=True)


def test_formulas_are_escaped_and_names_round_trip(tmp_path):
    names = ["=1+1", "+A1-TI101", "@SUM(A1)", "{=A1}"]
    frame = pd.DataFrame(-np.random.default_rng(0).random((4, 4)), columns=names).assign(note="=HYPERLINK(1)")
    frame.to_csv(source := tmp_path / "in.csv", index=False)
    header, first, *_ = csv.reader(write_filled(source, tmp_path / "out.csv").read_text().splitlines())
    assert header == ["'=1+1", "'+A1-TI101", "'@SUM(A1)", "{=A1}", "note"]
    assert first == [*source.read_text().splitlines()[1].split(",")[:4], "'=HYPERLINK(1)"]
    assert read_table(tmp_path / "out.csv", ReadOptions()).names == names
    # A formula would read back as its cached value.
    rows = (
        CalamineWorkbook.from_path(write_filled(source, tmp_path / "out.xlsx"))
        .get_sheet_by_index(0, load_merged_cells=False)
        .to_python()
    )
    assert rows[0][:4] == names
    assert rows[1][4] == "=HYPERLINK(1)"


def test_estimates_have_the_resolution_of_their_sensor():
    readings = np.random.default_rng(0).normal(50, 5, 100)
    estimate = np.array([51.23456789])
    assert numbers.round_to_resolution(estimate, readings.round(1)) == 51.2
    assert numbers.round_to_resolution(estimate, readings.round()) == 51
    assert numbers.round_to_resolution(estimate * 1e-9, readings * 1e-9) == pytest.approx(estimate * 1e-9, rel=1e-5)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.text('ab ,;"\n\té', max_size=6), min_size=1, max_size=4))
def test_text_round_trips_through_csv(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("text")
    (directory / "in.csv").write_text("a,b\n1,2\n")
    table = pa.table({"text": texts, "n": range(len(texts))})
    writer.write_table(directory / "out.csv", table, read_table(directory / "in.csv", ReadOptions()))
    with open(directory / "out.csv", newline="", encoding="utf-8") as file:
        assert [row["text"] for row in csv.DictReader(file)] == texts
