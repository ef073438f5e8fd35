"""Long tables, one time column per tag, quality codes and repeated headers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tables import TAGS, assert_table_equal, read_source, read_stream, simulate_plant, stack_tags, write_repaired

from itnet.io import read_table, writer

PLANT = simulate_plant()
LONG = stack_tags(PLANT)


def mask_cell(table, row, column):
    mask = np.zeros(table.values.shape, bool)
    mask[row, column] = True
    return mask


def make_per_tag(offset=7, time_format=None, is_time_last=False):
    """Return a table in which each tag starts `offset` rows later and is shorter, and the readings in it."""
    expected, columns = PLANT * np.nan, []
    for position, tag in enumerate(TAGS):
        series = PLANT[tag].iloc[offset * position : 120 - 5 * position]
        expected[tag] = series
        times = time_format(series.index) if time_format else series.index
        pair = [pd.Series(times, name="Time"), series.reset_index(drop=True)]
        columns += pair[::-1] if is_time_last else pair
    return pd.concat(columns, axis=1), expected


LONG_TABLES = {
    "by time": LONG,
    "by tag": LONG.sort_values("tag", key=lambda tags: tags.map(TAGS.index), kind="stable"),
    "unusual names": LONG.set_axis(["Zeitpunkt", "Messstelle", "Messung"], axis=1),
    "tag first": LONG[["tag", "value", "time"]],
    "more columns": LONG.assign(unit=LONG.tag.str[0].map({"T": "degC", "F": "t/h"}), id=range(360), quality="Good"),
    "date and time": LONG.assign(time=LONG.time.dt.date, clock=LONG.time.dt.time)[["time", "clock", "tag", "value"]],
    "no header": LONG.to_csv(index=False, header=False),
    "decimal commas": LONG.to_csv(index=False, sep=";", decimal=","),
}


@pytest.mark.parametrize("layout", LONG_TABLES)
def test_long_table_is_pivoted(tmp_path, layout):
    assert_table_equal(read_source(tmp_path, LONG_TABLES[layout]), PLANT)


def test_long_table_options_name_tags(tmp_path):
    assert read_source(tmp_path, LONG, columns="TI*").names == TAGS[:2]
    assert read_source(tmp_path, LONG, ignore="TI102").names == ["TI101", "FI103"]
    assert_table_equal(read_source(tmp_path, LONG, model_columns=TAGS[::-1]), PLANT[TAGS[::-1]])
    assert read_source(tmp_path, LONG, tag="none").names == ["value"]
    numbered = LONG.assign(tag=LONG.tag.map(TAGS.index) + 7).rename(columns={"tag": "k"})
    assert read_source(tmp_path, numbered, tag="k").names == read_source(tmp_path, numbered).names == ["7", "8", "9"]


def test_rows_of_several_stations_become_separate_sensors(tmp_path):
    rows = pd.concat([PLANT.assign(station="north"), (PLANT + 1).assign(station="south")]).reset_index()
    table = read_source(tmp_path, rows)
    assert table.names == [f"{station} {tag}" for station in ("north", "south") for tag in TAGS]
    assert_allclose(table.values, np.hstack([PLANT, PLANT + 1]))
    assert read_source(tmp_path, rows, independent_rows=True).names == TAGS


@pytest.mark.parametrize("label", ["shift", "name"])
def test_labels_of_a_wide_table_are_not_tags(tmp_path, label):
    labelled = PLANT.reset_index().assign(**{label: ["A", "B", "C"] * 40})
    assert_table_equal(read_source(tmp_path, labelled), PLANT)
    daily = labelled.assign(time=pd.date_range("2023", periods=40).repeat(3))
    assert read_source(tmp_path, daily).names == TAGS


@pytest.mark.parametrize("phases", [(0, 0, 0), (0, 200, 300)])
def test_jittered_times_share_a_grid(tmp_path, phases):
    seconds = np.random.default_rng(1).uniform(-20, 20, len(LONG)) + np.tile(phases, len(PLANT))
    table = read_source(tmp_path, LONG.assign(time=LONG.time + pd.to_timedelta(seconds.round(3), unit="s")))
    assert_table_equal(table, PLANT)
    assert "grid of 10min" in " ".join(table.notes)


def test_irregular_readings_get_a_step_that_fills_most_cells(tmp_path):
    readings = stack_tags(simulate_plant(3000, "1min")).sample(900, random_state=0).sort_index()
    table = read_source(tmp_path, readings)
    assert np.isnan(table.values).mean() < 0.25
    assert len(table.values) >= 100


@pytest.mark.parametrize("source", [LONG, PLANT.reset_index()], ids=["long", "wide"])
def test_resample_averages_each_interval(tmp_path, source):
    table, expected = read_source(tmp_path, source, resample="1h"), PLANT.resample("1h").mean()
    assert_allclose(table.values, expected)
    assert_array_equal(table.times.local, expected.index)


def test_repair_of_an_interval_replaces_only_its_faulty_readings(tmp_path):
    source = LONG.copy()
    source.loc[22, "value"] = 80.0
    table = read_source(tmp_path, source, resample="1h")
    output = pd.read_csv(write_repaired(tmp_path / "out.csv", table, mask_cell(table, 1, 1), 17.0))
    assert np.flatnonzero(output.value != source.value).tolist() == [22]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
def test_long_table_is_written_back_in_its_layout(tmp_path, suffix):
    source = LONG.drop(index=10).sample(frac=1, random_state=0).astype({"value": object})
    source.loc[[4, 20], "value"] = ["Bad", "OFF"]
    table = read_source(tmp_path, source, model_columns=TAGS)
    assert np.argwhere(table.unfillable_mask).tolist() == [[3, 1], [6, 2]]
    output = read_table(write_repaired(tmp_path / f"out{suffix}", table, np.isnan(table.values)), model_columns=TAGS)
    assert_array_equal(output.values, np.where(mask_cell(table, 1, 1), 5.25, table.values))
    assert_array_equal(output.unfillable_mask, table.unfillable_mask)
    assert output.raw_table.columns[1].to_pylist() == source.tag.tolist()


def test_changes_name_the_source_row(tmp_path):
    table, no_repair = read_source(tmp_path, LONG), writer.Repair(np.array([], int), np.array([]))
    writer.write_changes(
        tmp_path / "c.csv", table, [no_repair, writer.Repair(np.array([2]), np.array([1.5])), no_repair]
    )
    assert pd.read_csv(tmp_path / "c.csv").to_numpy().tolist() == [
        [8, str(PLANT.index[2]), "TI102", "fault", PLANT.iloc[2, 1], 1.5]
    ]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"offset": 1},
        {"time_format": lambda times: times.as_unit("s").astype("int64")},
        {"is_time_last": True},
        {"time_format": lambda times: times.strftime("%d-%b-%y %H:%M:%S")},
        {"time_format": lambda times: (times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)},
    ],
)
def test_each_tag_is_dated_by_its_own_time_column(tmp_path, variant):
    source, expected = make_per_tag(**variant)
    table = read_source(tmp_path, source)
    assert_table_equal(table, expected)
    mask = mask_cell(table, 50, 2)
    for suffix in (".csv", ".parquet"):
        assert_table_equal(
            read_table(write_repaired(tmp_path / f"out{suffix}", table, mask)), expected.mask(mask, 5.25)
        )


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("TI101,,TI102,,FI103,\nTime,Value,Time,Value,Time,Value", "%Y-%m-%d %H:%M"),
        ("TI101,,TI102,,FI103,", "%Y-%m-%d %H:%M"),
        ("Date,Time,TI101,Date,Time,TI102,Date,Time,FI103", "%d/%m/%Y,%H:%M"),
    ],
)
def test_headers_of_per_tag_times(tmp_path, header, pattern):
    rows = [
        ",".join(f"{PLANT.index[row + 7 * k]:{pattern}},{PLANT.iloc[row + 7 * k, k]}" for k in range(3))
        for row in range(106)
    ]
    table = read_source(tmp_path, "\n".join([header, *rows]))
    assert_table_equal(table, pd.DataFrame({tag: PLANT[tag][7 * k :][:106] for k, tag in enumerate(TAGS)}))


def test_secondary_times_of_a_row_do_not_split_the_table(tmp_path):
    frame = PLANT.reset_index()
    frame.insert(2, "time of maximum", frame.time - pd.to_timedelta(np.arange(120) % 9, unit="min"))
    assert_table_equal(read_source(tmp_path, frame), PLANT)
    frame["time of maximum"] = frame.time + pd.Timedelta(hours=2)
    assert_table_equal(read_source(tmp_path, frame.rename(columns={"time of maximum": "UTC"})), PLANT)
    with pytest.raises(ValueError, match=r"two time zones.*--time"):
        read_source(tmp_path, frame)
    assert_table_equal(read_source(tmp_path, frame, time="time"), PLANT)
    assert len(read_source(tmp_path, frame, time="time*,time of*").values) == 132


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("{}_Q", 192, 0),
        ("{}Q", 192, 0),
        ("{}.Quality", 192, 24),
        ("Quality", "Good", "Bad"),
        ("{} status", "Good", "Bad_NotConnected"),
        ("{}_quality", 0, 0x80310000),
        ("flag_{}", 0, 1),
        ("{}_qc", 1, 4),
        ("Güte", 192, 0),
    ],
)
def test_quality_codes_mark_their_tags_readings(tmp_path, name, good, bad):
    is_bad = np.random.default_rng(0).random(PLANT.shape) < 0.05
    is_bad[0] = False  # a stream infers the convention from the codes so far
    columns = [PLANT.index.to_series()]
    for tag, rows in zip(TAGS, is_bad.T):
        columns += [PLANT[tag], pd.Series(np.where(rows, bad, good), PLANT.index, name=name.format(tag))]
    text = pd.concat(columns, axis=1).to_csv(index=False)
    table = read_source(tmp_path, text)
    assert_table_equal(table, PLANT.mask(is_bad))
    assert write_repaired(tmp_path / "out.csv", table, False).read_text() == text
    assert_array_equal(pd.read_parquet(write_repaired(tmp_path / "out.parquet", table, False))[TAGS], PLANT)
    assert_array_equal(read_stream(text, good_quality=good), table.values)
    if name != "flag_{}":
        assert_array_equal(read_stream(text), table.values)


def test_quality_of_a_long_table_applies_to_its_row(tmp_path):
    source = LONG.assign(quality=np.where(LONG.index == 7, "Bad", np.where(LONG.index == 9, "Over Range", "Good")))
    table = read_source(tmp_path, source)
    assert np.argwhere(np.isnan(table.values)).tolist() == [[2, 1], [3, 0]]
    assert np.argwhere(table.unfillable_mask).tolist() == [[3, 0]]
    assert_table_equal(read_source(tmp_path, source, ignore="quality"), PLANT)


@pytest.mark.parametrize(
    ("name", "codes"), [("TI101_QC", [0, 1, 2]), ("TI101_status", [1] * 11 + [0]), ("Quality", ["Good", "Good", "Bad"])]
)
def test_codes_of_unknown_meaning_mark_nothing_without_an_option(tmp_path, name, codes):
    source = PLANT.reset_index().assign(**{name: np.resize(codes, 120)})
    table = read_source(tmp_path, source)
    assert_table_equal(table, PLANT)
    assert "--good-quality" in " ".join(table.notes)
    table = read_source(tmp_path, source, good_quality=codes[0])
    assert_array_equal(np.isnan(table.values[:, 0]), source[name] != codes[0])


@pytest.mark.parametrize("has_times", [True, False])
def test_repeated_header_is_followed_by_name(tmp_path, has_times):
    frame = PLANT.reset_index(drop=not has_times)
    parts = [
        frame[:40],
        frame[40:70].iloc[:, ::-1].rename(columns=str.swapcase),
        frame[70:90],
        frame[90:].drop(columns="TI102"),
    ]
    text = "".join(part.to_csv(index=False) for part in parts)
    expected = PLANT.assign(TI102=PLANT.TI102[:90])
    table = read_source(tmp_path, text)
    assert_array_equal(table.values, expected)
    assert_array_equal(read_table(write_repaired(tmp_path / "out.csv", table, False)).values, expected)
    complete_text = "".join(part.to_csv(index=False) for part in parts[:3])
    assert_array_equal(read_stream(complete_text), PLANT[:90])
    assert_array_equal(read_stream(complete_text, names=None), PLANT[:90])


def test_repeated_header_with_a_new_name_is_refused(tmp_path):
    text = PLANT[:60].to_csv() + PLANT[60:].rename(columns={"TI102": "PI900"}).to_csv()
    with pytest.raises(ValueError, match=r"data row 61 is a header.*PI900"):
        read_source(tmp_path, text)
    with pytest.raises(ValueError, match="2 names, but the rows have 3 cells"):
        read_source(tmp_path, PLANT[TAGS[:2]].to_csv(index=False) + PLANT.to_csv(index=False))
    with pytest.raises(ValueError, match=r"data row 61 is a header.*Zeit"):
        read_source(tmp_path, PLANT[:60].to_csv() + PLANT[60:].to_csv(header=["a", "b", "c"], index_label="Zeit"))
