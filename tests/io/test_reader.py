"""Equivalent formats parse identically; invalid input raises an error that names the cause and the option."""

import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from itnet.io import cells, numbers
from itnet.io.options import ReadOptions
from itnet.io.reader import read_table
from itnet.io.stream import InvalidLineError, StreamReader

NAMES = ["Flow (t/h)", "TI-101", "ΔP"]
TIMES = [datetime(2024, 1, 30, 22) + timedelta(hours=3 * row) for row in range(24)]
VALUES = np.round(np.random.default_rng(0).normal([1500, 0, 7], [300, 20, 1], (24, 3)), 2)


def make_csv(sep=",", number=str, time=str, names=NAMES):
    rows = [["Time", *names], *([time(timestamp), *map(number, row)] for timestamp, row in zip(TIMES, VALUES.tolist()))]
    return "".join(sep.join(row) + "\n" for row in rows)


def insert_line(text, index, line):
    lines = text.splitlines(keepends=True)
    return "".join([*lines[:index], line + "\n", *lines[index:]])


def replace_cell(cell, row=3):
    return make_csv().replace(f",{VALUES[row, 1]},", f",{cell},")


def drop_times(text):
    return re.sub(r"(?m)^[^,\n]*,", "", text)


def format_decimal_comma(value):
    return str(value).replace(".", ",")


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, model_columns=None, **options):
        path = tmp_path / "plant.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, ReadOptions(**options), model_columns)

    return read_text


EQUIVALENT_FORMATS = {
    "plain": make_csv(),
    "byte-order mark": "\ufeff" + make_csv(),
    "utf-16": make_csv("\t").encode("utf-16"),
    "windows line ends": make_csv().replace("\n", "\r\n"),
    "old mac line ends": make_csv().replace("\n", "\r"),
    "tabs": make_csv("\t"),
    "bars": make_csv("|"),
    "semicolons and decimal commas": make_csv(";", format_decimal_comma),
    "quoted decimal commas": make_csv(",", lambda value: f'"{format_decimal_comma(value)}"'),
    "spaces after separators": make_csv(", "),
    "spaces before quotes": make_csv(", ", lambda value: f'"{value}"'),
    "aligned with spaces": make_csv("   ", time=datetime.isoformat, names=['"Flow (t/h)"', *NAMES[1:]]),
    "separator declared": "sep=;\n" + make_csv(";"),
    "thousands commas": make_csv(";", "{:,.2f}".format),
    "thousands points": make_csv(";", lambda value: f"{value:,.2f}".translate(str.maketrans(",.", ".,"))),
    "thousands spaces": make_csv(";", lambda value: f"{value:,.2f}".translate(str.maketrans(",.", "\u202f,"))),
    "exponents": make_csv(number="{:.6E}".format),
    "typographic minus": make_csv(number=lambda value: str(value).replace("-", "\u2212")),
    "negatives in brackets": make_csv(number=lambda value: f"({-value})" if value < 0 else str(value)),
    "trailing minus": make_csv(number=lambda value: f"{-value}-" if value < 0 else str(value)),
    "units in cells": make_csv(number="{} °C".format),
    "title": "Unit 7, daily export\n\n" + make_csv(),
    "padded preamble": "Exported,2024-02-03,,\nInterval,180,,\n,,,\n" + make_csv(),
    "numbers above the names": "Height,80,60,40\n" + make_csv(),
    "group names": ",Feed,Reactor,\n" + make_csv(),
    "units": insert_line(make_csv(), 1, ",t/h,°C,bar"),
    "ranges below the names": insert_line(insert_line(make_csv(), 1, "Min,0,-50,0"), 2, "Max,3000,50,10"),
    "logger": "TOA5,site,CR1000,1\n" + insert_line(insert_line(make_csv(), 1, "TS,t/h,C,bar"), 2, ",Avg,Avg,Smp"),
    "blank rows": insert_line(insert_line(insert_line(make_csv(), 5, ""), 9, "   "), 12, ",,,") + ",,,\n\n",
    "totals": make_csv() + "Total,36000,12,170\nEnd of report\n",
    "two exports joined": insert_line(make_csv(), 10, ",".join(["Time", *NAMES])),
    "trailing separators": make_csv().replace("\n", ",,\n"),
    "padded names": make_csv(names=[f" {name} " for name in NAMES]),
    "serial dates": make_csv(time=lambda timestamp: f"{(timestamp - datetime(1899, 12, 30)) / timedelta(1):.7f}"),
    "unix time": make_csv(time=lambda timestamp: f"{(timestamp - datetime(1970, 1, 1)).total_seconds():.0f}"),
    "date and time apart": "Date," + make_csv(time="{:%d/%m/%Y,%H.%M.%S}".format),
    "date only where it changes": "Date,"
    + make_csv(
        time=lambda timestamp: (
            f"{timestamp:%Y-%m-%d}" * (timestamp.hour == 1 or timestamp == TIMES[0]) + f",{timestamp:%H:%M}"
        )
    ),
    "descriptions above the names": "Description,Feed,Top,Filter\n" + make_csv(),
    "date and hour apart": "Date,Hour" + make_csv(time="{:%Y-%m-%d,%H}".format).removeprefix("Time"),
    "calendar columns": "Year,Month,Day,Hour" + make_csv(time="{:%Y,%m,%d,%H}".format).removeprefix("Time"),
} | {
    format_name: make_csv(";", time=f"{{:{format_name}}}".format)
    for format_name in [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S.000+05:30",
        "%Y/%m/%d %H:%M",
        "%d.%m.%y %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%d-%b-%y %H:%M:%S",
        "%a, %d %B %Y %H:%M",
        "%b %d, %Y %H:%M",
        "%Y%m%d%H%M",
        "%Y%m%d_%H%M%S",
    ]
}


@pytest.mark.parametrize("format_name", EQUIVALENT_FORMATS)
def test_equivalent_formats_parse_identically(read_text, format_name):
    table = read_text(EQUIVALENT_FORMATS[format_name])
    assert table.names == NAMES
    np.testing.assert_array_equal(table.values, VALUES)
    assert table.times.local.tolist() == TIMES


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text,
        lambda text: text.split("\n", 1)[1],
        lambda text: "0,1,2\n" + text.split("\n", 1)[1],
        lambda text: insert_line(text, 1, "t/h,°C,bar"),
        lambda text: insert_line(text, 7, "  ") + ",,\n",
        lambda text: insert_line(text, 7, ",".join(NAMES)),
        lambda text: insert_line(text, 7, "# logger restarted"),
        lambda text: "80 m,60 m,40 m\n" + text.split("\n", 1)[1],
        lambda text: "# a b c\n" + text.split("\n", 1)[1].replace(",", " "),
        lambda text: f"```csv\n{text}```\n",
    ],
)
def test_tables_without_times(read_text, transform):
    table = read_text(transform(drop_times(make_csv())))
    assert table.times is None
    np.testing.assert_array_equal(table.values, VALUES)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".PARQUET", ".npy"])
def test_typed_formats(tmp_path, suffix):
    path, frame = tmp_path / f"plant{suffix}", pd.DataFrame(VALUES, pd.Index(TIMES, name="Time"), NAMES)
    {".xlsx": frame.to_excel, ".npy": lambda path: np.save(path, VALUES)}.get(suffix, frame.to_parquet)(path)
    table = read_table(path, ReadOptions())
    np.testing.assert_array_equal(table.values, VALUES)
    assert suffix == ".npy" or (table.names == NAMES and table.times.local.tolist() == TIMES)


def test_workbook_with_several_tables_requires_sheet_option(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "plant.xlsx") as workbook:
        for title, factor in [("north", 1), ("south", 2)]:
            pd.DataFrame(factor * VALUES, columns=NAMES).to_excel(workbook, sheet_name=title, startrow=2, startcol=1)
    with pytest.raises(ValueError, match=r"north, south.*--sheet"):
        read_table(path, ReadOptions())
    np.testing.assert_array_equal(read_table(path, ReadOptions(sheet="south")).values, 2 * VALUES)


@pytest.mark.parametrize(
    "word", ["", "Bad", "I/O Timeout", "NAN", "-INF", "#DIV/0!", "[-11059] No Good Data", "Störung", "---"]
)
@pytest.mark.parametrize("row", [0, 3])
def test_status_strings_are_missing_and_counted(read_text, word, row):
    table = read_text(replace_cell(word, row))
    assert np.argwhere(np.isnan(table.values)).tolist() == [[row, 1]]
    assert table.missing_counts.total() == 1


def test_mostly_missing_column_is_a_sensor(read_text):
    table = read_text(make_csv(number=lambda value: "Bad" if value in VALUES[2:, 0] else str(value)))
    assert table.names == NAMES
    assert table.missing_counts == {"'Bad'": 22}


def test_sentinels_are_missing_if_common_or_declared(read_text):
    text = make_csv(number=lambda value: "-999.0" if value in VALUES[4, :2] else str(value))
    assert read_text(text).missing_counts == {"-999": 2}
    assert read_text(text, keep_sentinels=True).values[4, 0] == -999
    assert read_text(text.replace("-999.0", "-777", 1)).values[4, 0] == -777
    assert np.isnan(read_text(text.replace("-999.0", "-777"), na_values=["-1,-777"]).values).sum() == 2


def test_counters_and_text_are_not_sensors(read_text):
    frame = pd.DataFrame(VALUES, columns=NAMES).assign(
        n=range(5, 29), t=np.arange(24) / 10, BatchID=[7, 9] * 12, shift="night", empty=""
    )
    table = read_text(frame.to_csv())
    assert table.names == NAMES
    assert "no readings at all: empty" in table.notes
    assert read_text(frame.to_csv(), columns=["n", "T*"]).names == ["n", "TI-101"]
    assert read_text(frame.to_csv(), ignore=["flow(t/h),ΔP"]).names == ["TI-101"]


def test_model_columns_match_in_any_order_and_case(read_text):
    np.testing.assert_array_equal(read_text(make_csv(), ["δp", "Flow (t/h)"]).values, VALUES[:, [2, 0]])


def test_all_missing_sensor_keeps_its_index_without_header(read_text):
    np.testing.assert_array_equal(
        read_text("1.5,,2.5\n3.5,,1.5\n", NAMES).values, [[1.5, np.nan, 2.5], [3.5, np.nan, 1.5]]
    )


def test_duplicate_names_are_made_unique(read_text):
    assert read_text(make_csv(names=["T", "T", "T (2)"])).names == ["T", "T (3)", "T (2)"]


def test_truncated_last_row_is_padded_with_nan(read_text):
    table = read_text(make_csv().rsplit(",", 2)[0])
    np.testing.assert_array_equal(table.values[-1], [VALUES[-1, 0], np.nan, np.nan])
    assert "1 short row" in " ".join(table.notes)


@pytest.mark.parametrize(
    ("text", "message", "resolving_options"),
    [
        (
            make_csv(time=lambda timestamp: f"03/04/2024 {timestamp:%H:%M}"),
            "'03/04/2024' could be.*--date-order",
            {"date_order": "mdy"},
        ),
        (make_csv("\t", lambda value: f"{1000 + abs(value):,.0f}"), "'Flow.*thousands.*--decimal", {"decimal": "."}),
        (replace_cell("<0.5"), "'TI-101', data row 4: '<0.5'.*--na-values", {"na_values": ["<0.5"]}),
        (replace_cell('"12,5"'), "data row 4: '12,5'.*--ignore", {"ignore": ["TI-101"]}),
        (
            make_csv().replace("2024-01-31 04", "2024-01-32 04"),
            "data row 3: '2024-01-32.*--time none",
            {"time": ["none"]},
        ),
        (make_csv(names=["°C", "b", "c"]).encode("cp1252"), "not utf-8.*--encoding", {"encoding": "cp1252"}),
        ("101,205,317\n" + "1.5,2.5,3.5\n" * 24, "header or data.*--header", {"header": 1}),
    ],
    ids=["dates", "thousands", "limit", "mixed marks", "impossible date", "cp1252", "numbers as names"],
)
def test_ambiguity_error_names_the_resolving_option(read_text, text, message, resolving_options):
    with pytest.raises(ValueError, match=f"plant.csv: .*{message}"):
        read_text(text)
    assert len(read_text(text, **resolving_options).values) == 24


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b,c\n", "no rows of numbers"),
        (replace_cell("12,5"), "data row 4 has 5 cells where the table has 4"),
        (make_csv(number=format_decimal_comma), "4 names, but the rows have 7 cells"),
        (replace_cell('"12'), "quote"),
        ('a,b,note\n1,2,"oops\n3,4,x\n5,6,y\n', "data row 1 opens a quote"),
    ],
    ids=["empty", "names only", "long row", "unquoted decimal commas", "open quote", "open quote at the end"],
)
def test_malformed_file_raises(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


def test_date_order_is_inferred_from_consecutive_days(read_text):
    shift = timedelta(days=3)
    table = read_text(make_csv(time=lambda timestamp: f"{timestamp + shift:%m/%d/%Y %H:%M}"))
    assert table.times.local.tolist() == [timestamp + shift for timestamp in TIMES]


def test_rows_are_sorted_by_time_except_at_daylight_saving_end(read_text):
    header, *rows = make_csv().splitlines(keepends=True)
    newest_first = read_text(header + "".join(rows[::-1]))
    np.testing.assert_array_equal(newest_first.values[newest_first.time_order], VALUES)
    clock = iter(["01:30", "02:00", "02:30", "02:00", "02:30", *(f"{hour:02}:00" for hour in range(3, 22))])
    clock_change = read_text(make_csv(time=lambda _: f"2024-10-27 {next(clock)}"))
    np.testing.assert_array_equal(clock_change.values[clock_change.time_order], VALUES)
    assert np.all(np.diff(clock_change.ordered_times).astype(int) >= 0)


@pytest.mark.parametrize(
    "format_name", ["plain", "semicolons and decimal commas", "logger", "date and time apart", "title"]
)
def test_stream_matches_file(format_name):
    reader = StreamReader(NAMES, 3, ReadOptions())
    records = [record for line in EQUIVALENT_FORMATS[format_name].splitlines() if (record := reader.parse_line(line))]
    np.testing.assert_array_equal([record.values for record in records], VALUES)
    assert [np.datetime64(record.time, "us").item() for record in records] == TIMES


@pytest.mark.parametrize(("line", "decimal"), [("1,234\t5\t6", "."), ("0,5;1.234;6", ",")])
def test_stream_rejects_ambiguous_thousands_separator(line, decimal):
    with pytest.raises(InvalidLineError, match="--decimal"):
        StreamReader(None, 3, ReadOptions()).parse_line(line)
    assert 1234 in StreamReader(None, 3, ReadOptions(decimal=decimal)).parse_line(line).values


@pytest.mark.parametrize("format_name", ["unix time", "serial dates", "%m/%d/%Y %I:%M:%S %p", "%Y%m%d_%H%M%S"])
def test_stream_and_file_parse_times_identically(read_text, format_name):
    text = EQUIVALENT_FORMATS[format_name]
    reader = StreamReader(NAMES, 3, ReadOptions(time=["Time"]))
    times = [
        np.datetime64(record.time, "us").item() for line in text.splitlines() if (record := reader.parse_line(line))
    ]
    assert times == read_text(text).times.local.tolist() == TIMES


@pytest.mark.parametrize("cell", ["-999.9", "-999.9000244140625", "inf", "Bad", "<0.5"])
def test_stream_and_file_share_missing_markers(read_text, cell):
    text, na_values = replace_cell(cell), ["-999.9", "<0.5"]
    reader = StreamReader(NAMES, 3, ReadOptions(na_values=na_values))
    values = [record.values for line in text.splitlines() if (record := reader.parse_line(line))]
    assert np.argwhere(np.isnan(values)).tolist() == [[3, 1]]
    np.testing.assert_array_equal(values, read_text(text, na_values=na_values).values)


@pytest.mark.parametrize("format_name", ["plain", "title", "logger", "tabs", "aligned with spaces"])
def test_stream_rejects_header_without_model_column(format_name):
    reader = StreamReader([*NAMES[:2], "absent"], 3, ReadOptions())
    with pytest.raises(ValueError, match=r"input lacks: absent$"):
        for line in EQUIVALENT_FORMATS[format_name].splitlines():
            reader.parse_line(line)


@pytest.mark.parametrize("title", ["Unit 7, daily export", "TOA5,site,CR1000,1"])
def test_stream_without_header_skips_title(title):
    reader = StreamReader(NAMES, 3, ReadOptions())
    lines = [title, *make_csv().splitlines()[1:]]
    np.testing.assert_array_equal([record.values for line in lines if (record := reader.parse_line(line))], VALUES)


def test_io_does_not_import_cli():
    paths = list(Path(cells.__file__).parent.glob("*.py"))
    assert paths
    assert [path.name for path in paths if "itnet.cli" in path.read_text("utf-8")] == []


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text("0123456789.,-+e ()", max_size=7), min_size=1, max_size=8), st.sampled_from(".,"))
def test_column_parser_matches_scalar_parser(texts, decimal):
    column = numbers.parse_numbers(pa.chunked_array([texts]), decimal).values
    np.testing.assert_array_equal(column, [cells.parse_number(text, decimal) for text in texts])
