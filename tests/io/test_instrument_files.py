"""Time notations, preambles, column roles, sentinels, status words, containers, and inapplicable options."""

import bz2
import gzip
import io
import lzma
import os
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from tables import TAGS, assert_table_equal, read_source, read_stream, simulate_plant, write_repaired

from itnet.io import compression, loaders, output_formats, read_table, writer

PLANT = simulate_plant()


def format_with_times(header, pattern, frame=PLANT, separator=","):
    lines = [f"{time:{pattern}}{separator}{separator.join(map(str, row))}\n" for time, *row in frame.itertuples()]
    return (separator.join([header, *TAGS]) + "\n") * bool(header) + "".join(lines)


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("Year,DOY,HHMM", "%Y,%j,%H%M"),
        ("yr,Julian day,Time", "%y,%j,%H%M"),
        ("Year,DoY,Hour,Minute", "%Y,%j,%H,%M"),
        ("DD,MM,YYYY,hh,mm", "%d,%m,%Y,%H,%M"),
        ("Year,Month,Day,Time", "%Y,%m,%d,%H:%M"),
        ("Date,Time", "%Y%m%d,%H%M%S"),
        ("Date,HrMn", "%Y-%m-%d,%H%M"),
        ("TIMESTAMP_START", "%Y%m%d%H%M"),
        ("logged", "%Y%m%d%H%M%S"),
        ("Time,Date", "%H.%M.%S,%d.%m.%Y"),
        ("Date/Time", " %m/%d  %H:%M:%S"),
        ("Time", "%b %d %H:%M:%S"),
        ("Time", "%d-%b %H:%M"),
        ("Time", "%d.%m. %H:%M"),
        ("Date,Time", "%m/%d,%H:%M"),
        ("Month,Day,Hour,Minute", "%m,%d,%H,%M"),
        ("DOY,HHMM", "%j,%H%M"),
    ],
)
def test_time_notations_agree_in_files_and_streams(tmp_path, header, pattern):
    text = format_with_times(header, pattern)
    assert_table_equal(read_source(tmp_path, text, year=2023), PLANT)
    assert_array_equal(read_stream(text, year=2023).index, PLANT.index)
    assert_table_equal(read_source(tmp_path, text, year=2023, time=header), PLANT)


@pytest.mark.parametrize("pattern", ["%Y,%m,%d,%H,%M", "%Y,%j,%H%M"])
def test_unnamed_calendar_columns_are_found_by_their_contents(tmp_path, pattern):
    table = read_source(tmp_path, format_with_times("", pattern))
    assert_array_equal(table.values, PLANT)
    assert_array_equal(table.times.local, PLANT.index)
    header = ",".join("abcde"[: pattern.count(",") + 1])
    assert_array_equal(read_stream(format_with_times(header, pattern), time=header).index, PLANT.index)


@pytest.mark.parametrize("scale", [1, 10**3, 10**6, 10**9])
def test_unix_times_of_any_unit(tmp_path, scale):
    source = PLANT.reset_index().assign(time=PLANT.index.as_unit("s").astype("int64") * scale)
    assert_table_equal(read_source(tmp_path, source), PLANT)


@pytest.mark.parametrize("start", ["2022-12-31 12:00", "2023-02-28 12:00", "2024-02-28 12:00"])
@pytest.mark.parametrize("direction", [1, -1])
def test_times_without_a_year_keep_their_steps_and_their_text(tmp_path, start, direction):
    table = read_source(tmp_path, format_with_times("Time", "%b %d %H:%M", simulate_plant(60, "h", start)[::direction]))
    assert set(np.diff(table.times.local)) == {direction * np.timedelta64(1, "h")}
    assert pd.read_parquet(write_repaired(tmp_path / "out.parquet", table, False)).Time[0][:3].isalpha()


def test_time_option_accepts_elapsed_times_and_times_of_day(tmp_path):
    elapsed = PLANT.set_axis(pd.Index(10 * np.arange(120), name="t (min)")).to_csv()
    for text, name in [(elapsed, "t (min)"), (format_with_times("clock", "%H:%M"), "clock")]:
        table = read_source(tmp_path, text, time=name)
        assert (table.names, set(np.diff(table.times.local))) == (TAGS, {np.timedelta64(10, "m")})
        assert_array_equal(read_stream(text, time=name).index, table.times.local)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": ["time", "TI101"]}, "--time: column 'TI101' is not a part of the time"),
        ({"time": "note"}, "--time: column 'note' contains no parsable dates"),
        ({"time": "none", "resample": "1h"}, "--resample needs times"),
        ({"resample": "often"}, "--resample expects"),
        ({"sheet": "Data"}, "--sheet does not apply"),
        ({"good_quality": "192"}, "--good-quality: no column"),
        ({"columns": "TI*", "model_columns": TAGS}, "needs FI103 as readings"),
    ],
)
def test_option_that_cannot_be_obeyed_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        read_source(tmp_path, PLANT.reset_index().assign(note="x"), **options)


PREAMBLES = {
    "long": "".join(f"Channel {index},gain,{index / 7:.3f}\n" for index in range(3000)) + PLANT.to_csv(),
    "commented header": "# Site: a mast, with three booms, north, east, west\n#" + PLANT.to_csv(),
    "commented units": "# Readings of the mast on the hill above the harbour wall\n"
    + format_with_times("#YY MM DD hh mm", "%Y %m %d %H %M", separator=" ").replace(
        "\n", "\n#yr mo dy hr mn degC degC t/h\n", 1
    ),
    "timestamps split by spaces": format_with_times("time", "%Y-%m-%d %H:%M", separator=" "),
}


@pytest.mark.parametrize("kind", PREAMBLES)
def test_preambles_are_skipped_in_files_and_streams(tmp_path, kind):
    assert_table_equal(read_source(tmp_path, PREAMBLES[kind]), PLANT)
    records = read_stream(PREAMBLES[kind])
    assert_array_equal(records, PLANT)
    assert_array_equal(records.index, PLANT.index)


def test_numeric_preamble_and_leading_status_rows_without_times(tmp_path):
    preamble = "12, 1001\n2023, 03, 13, 2023, 04, 01\n1, 1\n"
    table = read_source(tmp_path, preamble + PLANT.to_csv(index=False).replace("\n", "\nOFF,OFF,OFF\n", 1))
    assert table.names == TAGS
    assert_array_equal(table.values, [[np.nan] * 3, *PLANT.to_numpy()])


def test_fortran_exponents_are_read_and_written_back_unchanged(tmp_path):
    text = "a,b\n1.5D+02,-2.5d-1\n0.25-102,-1D+3\n3.5D0,1.5\n"
    table = read_source(tmp_path, text)
    assert table.values.tolist() == [[150, -0.25], [0.25e-102, -1000], [3.5, 1.5]]
    assert read_stream(text, ["a", "b"]).to_numpy().tolist() == table.values.tolist()
    assert write_repaired(tmp_path / "out.csv", table, False).read_text() == text


def test_roles_follow_from_contents(tmp_path):
    smooth = (30 * PLANT.TI101).round().astype(int)
    sensors = {"TS": PLANT.TI102, "Air quality": smooth, "UV index": smooth, "Year": PLANT.FI103, "Q": smooth}
    sensors["mostly off"] = ["Aus"] * 100 + PLANT.TI101[:20].tolist()
    labels = {"sample id": np.random.default_rng(0).permutation(120), "hour": PLANT.index.hour, "station": 260}
    labels |= {"interval end": PLANT.index.strftime("%Y%m%d%H%M"), "dead": -9999, "absent": 99.0}
    assert read_source(tmp_path, PLANT.assign(**sensors, **labels).reset_index()).names == [*TAGS, *sensors]


def test_sparse_column_has_its_own_decimal_mark(tmp_path):
    frame = simulate_plant(6000).round().astype(int).assign(lab="")
    frame.iloc[[1001, 4001], 3] = ["1,25", "1,375"]
    assert np.nansum(read_source(tmp_path, frame.to_csv(sep="\t")).values[:, 3]) == 2.625


@pytest.mark.parametrize("code", [-9999, -999.9, 99.0, 999, 99999, -6999])
@pytest.mark.parametrize("fraction", [0.02, 0.85])
def test_common_sentinels_are_missing_however_frequent(tmp_path, code, fraction):
    is_missing = np.random.default_rng(0).random(PLANT.shape) < fraction
    assert_table_equal(read_source(tmp_path, PLANT.mask(is_missing, code).reset_index()), PLANT.mask(is_missing))


@pytest.mark.parametrize("readings", [np.linspace(40, 99, 30), np.linspace(990, 999, 30), [0, 99, 99], [992, 993, 999]])
def test_reading_that_resembles_a_sentinel_is_kept(tmp_path, readings):
    frame = PLANT.assign(x=np.random.default_rng(0).permutation(np.resize(readings, 120)).round(1))
    assert_table_equal(read_source(tmp_path, frame.reset_index()), frame)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_status_words_are_never_replaced(tmp_path, suffix):
    states, gaps = (
        ["OFF", "Shutdown", "Over Range", "Bad - Under Range", "Außer Betrieb"],
        ["Bad", "No Data", "lost", ""],
    )
    source = PLANT.astype(object)
    source.iloc[:9, 1] = states + gaps
    table = read_source(tmp_path, source.reset_index(), na_values="lost")
    assert np.argwhere(table.unfillable_mask).tolist() == [[row, 1] for row in range(5)]
    output = read_table(write_repaired(tmp_path / f"out{suffix}", table, np.isnan(table.values)))
    assert output.names == TAGS
    assert_array_equal(output.values[:9, 1], [np.nan] * 5 + [5.25] * 4)
    assert output.raw_table.columns[-1 if suffix == ".parquet" else 2][:5].to_pylist() == states


def zip_members(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(f"{name}.csv", data)
    return content.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zip", lambda data: zip_members(a=data)),
    ],
)
def test_compressed_files_are_read_and_written(tmp_path, suffix, compress):
    content = compress(PLANT.to_csv().encode("utf-16"))
    table = read_source(tmp_path, content, f"in.csv{suffix}")
    assert_table_equal(table, PLANT)
    writer.check_format(path := tmp_path / f"out.csv{suffix}")
    assert_table_equal(read_table(write_repaired(path, table, False)), PLANT)
    with pytest.raises(ValueError, match=f"not a readable \\{suffix} file"):
        read_source(tmp_path, content[:-30], f"in.csv{suffix}")


def test_archive_of_several_files_and_decompression_bomb_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"2 files \(a.csv, b.csv\)"):
        read_source(tmp_path, zip_members(a="", b=""), "in.zip")
    monkeypatch.setattr(compression, "MAX_UNCHECKED_BYTES", 1000)
    with pytest.raises(ValueError, match="expands to over 200 times"):
        read_source(tmp_path, gzip.compress(b"1,2\n" * 100_000), "in.csv.gz")


def test_blocks_end_outside_quotes_and_report_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(loaders, "_CHUNK_BYTES", 1001)
    monkeypatch.setattr("itnet.io.delimited._SAMPLE_CHARACTERS", 3000)
    monkeypatch.setattr("itnet.io.delimited._BLOCK_CHARACTERS_PER_COLUMN", 1)
    positions, source = [], PLANT.assign(note='é\n\n"x"\n').to_csv(lineterminator="\r\n").encode()
    table = read_source(tmp_path, source, on_progress=lambda *position: positions.append(position))
    assert_table_equal(table, PLANT)
    assert table.raw_table.columns[0].num_chunks > 1
    assert write_repaired(tmp_path / "out.csv", table, False).read_bytes() == source
    assert (positions[0], positions[-1]) == ((1001, len(source)), (len(source), len(source)))


def test_line_longer_than_the_csv_modules_field_limit(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((3, 300)), columns=[f"{k:x>500}" for k in range(300)])
    assert_array_equal(read_source(tmp_path, frame).values, frame)


def test_json_lines_file(tmp_path):
    text = PLANT.reset_index().to_json(orient="records", lines=True, date_format="iso")
    assert_table_equal(read_source(tmp_path, text, "in.jsonl"), PLANT)


@pytest.mark.parametrize("text_type", [pa.dictionary(pa.int32(), pa.string()), pa.string_view(), pa.large_string()])
def test_parquet_text_keeps_its_encoding(tmp_path, text_type):
    columns = {name: pa.array(column.astype(str).tolist(), text_type) for name, column in PLANT.reset_index().items()}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    table = read_table(tmp_path / "in.parquet")
    assert_table_equal(table, PLANT)
    assert set(pq.read_schema(write_repaired(tmp_path / "out.parquet", table, table.values > 23)).types) == {text_type}


def test_parquet_directory_has_the_columns_of_all_its_files(tmp_path):
    for day, frame in PLANT.reset_index().groupby(PLANT.index.day):
        (directory := tmp_path / "plant" / f"day={day}").mkdir(parents=True)
        frame.iloc[:, : day - 10].to_parquet(directory / "part.parquet", index=False)
    assert_table_equal(read_table(tmp_path / "plant"), PLANT.assign(FI103=PLANT.FI103["2023-03-14":]))


def test_workbook_keeps_its_other_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "in.xlsx", engine="xlsxwriter") as workbook:
        (2 * PLANT).to_excel(workbook, sheet_name="Old")
        PLANT.to_excel(workbook, sheet_name="Data")
        pd.DataFrame({"tag": TAGS, "checked": PLANT.index[:3]}).to_excel(workbook, sheet_name="Notes", index=False)
        workbook.sheets["Data"].activate()
        workbook.sheets["Old"].hide()
    output = write_repaired(tmp_path / "out.xlsx", read_table(tmp_path / "in.xlsx"), False)
    assert_table_equal(read_table(output), PLANT)
    before, after = (pd.read_excel(path, None, engine="calamine") for path in (tmp_path / "in.xlsx", output))
    assert list(after) == ["Old", "Data", "Notes"]
    for title in before:
        pd.testing.assert_frame_equal(after[title], before[title])


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_typed_outputs_keep_blank_and_subsecond_times(tmp_path, suffix):
    frame = simulate_plant(frequency="250ms").reset_index()
    frame.loc[[0, 40], "time"] = pd.NaT
    days = (frame.time - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    table = read_source(tmp_path, frame.assign(time=days).to_csv(index=False) + "Total,1,2,3\n")
    path = write_repaired(tmp_path / f"out{suffix}", table, False)
    output = pd.read_parquet(path) if suffix == ".parquet" else pd.read_excel(path, engine="calamine")
    pd.testing.assert_frame_equal(output, frame, check_dtype=False)


def test_scratch_directory_of_a_killed_workbook_writer_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name in ("itnet-xlsx-old", "itnet-xlsx-running"):
        (tmp_path / name).mkdir()
    os.utime(tmp_path / "itnet-xlsx-old", (1e9, 1e9))
    write_repaired(tmp_path / "out.xlsx", read_source(tmp_path, PLANT), False)
    assert [path.name for path in tmp_path.glob("itnet-*")] == ["itnet-xlsx-running"]


def test_sheet_limits_are_checked_without_writing(tmp_path, monkeypatch):
    table = read_source(tmp_path, PLANT.reset_index().assign(note=["x" * 40_000] + [""] * 119))
    writer.check_capacity(tmp_path / "out.csv", table)
    with pytest.raises(ValueError, match="column 'note' has a cell of 40,000 characters"):
        writer.check_capacity(tmp_path / "out.xlsx", table)
    monkeypatch.setattr(output_formats, "MAX_SHEET_ROWS", 120)
    with pytest.raises(ValueError, match="not 121 x 5"):
        writer.check_capacity(tmp_path / "out.xlsx", table)


def test_to_frame_is_in_time_order_with_its_zone(tmp_path):
    frame = simulate_plant(frequency="h", start="2023-10-27").tz_localize("UTC")
    actual = read_source(tmp_path, frame.tz_convert("Europe/Oslo")[::-1].to_csv()).to_frame()
    pd.testing.assert_frame_equal(actual, frame, check_freq=False)


@pytest.mark.parametrize(
    ("value", "options", "expected"), [(-200, {}, 1), (-9999, {}, 0), (-200, {"na_values": ["-200"]}, 0)]
)
def test_shared_negative_minimum_gets_a_note_unless_it_is_missing(tmp_path, value, options, expected):
    frame = simulate_plant(30)
    frame.iloc[[3, 9], :2] = value
    table = read_source(tmp_path, frame.to_csv(), **options)
    assert sum(f"--na-values {value}" in note for note in table.notes) == expected


def test_an_uncommon_shared_sentinel_is_neither_used_nor_changed(tmp_path):
    frame = simulate_plant(30)
    frame.iloc[[3, 9], :2] = -200
    table = read_source(tmp_path, frame.to_csv())
    assert_array_equal(table.values, frame.mask(frame == -200))
    assert write_repaired(tmp_path / "out.csv", table, np.isnan(table.values)).read_text() == frame.to_csv()
    assert_array_equal(read_source(tmp_path, frame.to_csv(), keep_sentinels=True).values, frame)
    # A minimum that is near the other readings is a reading.
    frame = (frame - 213).clip(lower=-200).round(2)
    assert_array_equal(read_source(tmp_path, frame.to_csv()).values, frame)


@pytest.mark.parametrize("columns", [(), [*TAGS, "meter"]])
@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
def test_integers_beyond_float64_keep_their_digits(tmp_path, source, columns):
    frame = PLANT.assign(meter=2**60 + np.random.default_rng(0).integers(1, 99, len(PLANT)).cumsum())
    frame.to_csv(tmp_path / "in.csv")
    frame.to_parquet(tmp_path / "in.parquet")
    table = read_table(tmp_path / source, columns=columns)
    assert table.names == (columns or TAGS)
    for name in ("out.csv", "out.parquet", "out.xlsx"):
        output = read_table(write_repaired(tmp_path / name, table, np.arange(len(table.names)) == 0)).raw_table
        assert list(map(int, output.columns[output.names.index("meter")].to_pylist())) == frame["meter"].tolist()


@pytest.mark.parametrize("name", ["meter", "turbine", "signal"])
def test_integer_readings_under_the_name_of_a_tag_column_are_a_sensor(tmp_path, name):
    for readings in ((10 * PLANT["TI101"]).round(), PLANT["TI101"].cumsum().round()):
        frame = PLANT.assign(**{name: readings.astype(int)})
        assert_table_equal(read_source(tmp_path, frame.to_csv()), frame)
