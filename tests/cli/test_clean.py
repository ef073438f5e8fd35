"""What ``itnet clean`` fills and repairs, and the options that control it."""

import base64
import json
import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import itnet
from itnet.cli.review import LabeledEvent

NAMES = ["007", "=A | <b>", *(f"TI-{number}" for number in range(2, 8))]
BIASED, BIASED_ROWS = NAMES[1], slice(300, 340)


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    """A monitor fitted on fault-free rows, later fault-free rows, and those rows with a bias."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("plant")
    values = 100 + 5 * np.sin(np.arange(1500)[:, None] / [17, 41]) @ rng.normal(size=(2, 8))
    values += rng.normal(0, 0.05, values.shape)
    frame = pd.DataFrame(values.round(2), pd.date_range("2024", periods=1500, freq="10min", name="Time"), NAMES)
    itnet.SensorMonitor(model="pca", n_components=2).fit(frame[:1000]).save(directory / "plant.itnet")
    biased = frame[1000:].copy()
    biased.iloc[BIASED_ROWS, 1] = (biased.iloc[BIASED_ROWS, 1] + 4).round(2)
    return SimpleNamespace(model=directory / "plant.itnet", truth=frame[1000:], biased=biased)


@pytest.fixture
def clean_frame(plant, run_cli):
    """Clean a frame with the plant's monitor; return the cleaned frame and the printed summary."""

    def clean_frame(frame, *options):
        frame.to_csv("input.csv")
        output = run_cli("clean", "input.csv", "--model", plant.model, "-o", "clean.csv", *options)
        return pd.read_csv("clean.csv", index_col=0).set_axis(frame.index).set_axis(NAMES, axis=1), output.out

    return clean_frame


def compute_max_error(actual, expected):
    return np.abs(actual.to_numpy(float) - expected.to_numpy(float)).max()


def test_fills_short_row_gaps_and_masks_confirmed_faults(plant, clean_frame):
    frame = plant.biased.copy()
    frame.iloc[50:53] = frame.iloc[100:160] = frame.iloc[310:330, 4] = frame.iloc[320, 1] = np.nan
    cleaned, summary = clean_frame(frame)
    is_empty = cleaned.isna().any(axis=1)
    assert np.flatnonzero(is_empty).tolist() == list(range(100, 160))
    assert compute_max_error(cleaned[~is_empty], plant.truth[~is_empty]) < 0.5
    assert "Filled 45 of 525 gaps" in summary
    assert re.search(r"Left empty, with no reliable estimate: .*TI-7 \(60\)", summary)


def test_never_fills_protected_columns_or_gaps_with_status_words(plant, clean_frame):
    frame = plant.truth.astype(object)
    frame.iloc[50:53] = frame.iloc[100:103, 2] = frame.iloc[200, 3:5] = np.nan
    frame.iloc[50:53, 0] = frame.iloc[101, 2] = "OFF"
    cleaned, _ = clean_frame(frame, "--protect", "TI-3")
    assert cleaned.iloc[50:53, 0].tolist() == ["OFF"] * 3
    assert cleaned.iloc[50:53, 1:].isna().all(axis=None)
    assert cleaned.iloc[100:103, 2].fillna("").tolist() == ["", "OFF", ""]
    assert np.isnan(cleaned.iloc[200, 3])
    assert cleaned.iloc[200, 4] == pytest.approx(plant.truth.iloc[200, 4], abs=0.3)


def test_never_fills_a_shutdown_with_running_values(plant, clean_frame):
    frame = plant.truth.copy()
    frame.iloc[200:260] = np.random.default_rng(0).normal(20, 0.05, (60, 8)).round(2)
    frame.iloc[200:260, 3] = np.nan
    pd.testing.assert_frame_equal(clean_frame(frame)[0][200:260], frame[200:260])


@pytest.mark.parametrize("row_count", [20, 200])
def test_monitor_fills_a_column_without_readings(plant, clean_frame, row_count):
    truth = plant.truth[:row_count]
    assert compute_max_error(clean_frame(truth.assign(**{"TI-3": np.nan}))[0], truth) < 0.5


def test_independent_rows_are_not_interpolated(plant, run_cli):
    frame = plant.truth.copy()
    frame.iloc[50] = frame.iloc[70, 3] = np.nan
    frame.to_csv("input.csv")
    run_cli("clean", "input.csv", "--independent-rows", "--components", 2, "-o", "clean.csv")
    cleaned = pd.read_csv("clean.csv", index_col=0)
    assert cleaned.iloc[50].isna().all()
    assert cleaned.iloc[70, 3] == pytest.approx(plant.truth.iloc[70, 3], abs=0.5)


@pytest.mark.parametrize(
    ("options", "is_repaired", "is_filled"),
    [
        ([], True, True),
        (["--repair", "gaps"], False, True),
        (["--repair", "none"], False, False),
        (["--protect", "=A*"], False, True),
        (["--protect", "TI-?"], True, False),
    ],
)
def test_repair_options_apply_to_a_fitted_model(plant, clean_frame, run_cli, options, is_repaired, is_filled):
    frame = plant.biased.copy()
    frame.iloc[70, 3] = np.nan
    cleaned, summary = clean_frame(frame, *options)
    expected = (plant.truth if is_repaired else plant.biased)[BIASED]
    assert compute_max_error(cleaned[BIASED], expected) <= (0.5 if is_repaired else 0)
    assert cleaned["TI-3"].notna().all() == is_filled
    assert summary.splitlines()[1].startswith("  repaired" if is_repaired else "  flagged only")
    assert ("not repaired: protected" in summary) != is_repaired
    lines = run_cli("watch", plant.model, *options, stdin=frame.to_csv()).out.splitlines()
    assert (BIASED in json.loads(lines[320])["rectified"]) == is_repaired
    assert ("TI-3" in json.loads(lines[70])["rectified"]) == is_filled


def test_valid_range_applies_to_a_fitted_model(plant, clean_frame, run_cli):
    readings = plant.truth["TI-3"]
    high = readings.nlargest(4).iloc[-1]
    cleaned, _ = clean_frame(plant.truth, "--valid-range", f"TI-3=:{high}")
    assert cleaned["TI-3"].max() <= high < readings.max()
    lines = run_cli("watch", plant.model, "--valid-range", f"TI-3=:{high}", stdin=plant.truth.to_csv()).out.splitlines()
    assert json.loads(lines[readings.argmax()])["rectified"]["TI-3"] <= high


def test_fit_stores_the_options_and_info_shows_them(plant, run_cli):
    plant.truth.assign(total=np.cumsum(plant.truth["TI-2"]).round(2)).to_csv("input.csv")
    options = "--repair", "gaps", "--protect", "TI-2", "--valid-range", "TI-*=-5:", "--components", 2
    run_cli("fit", "input.csv", "-o", "model.itnet", *options)
    metadata = json.loads(run_cli("info", "model.itnet", "--json").out)
    assert metadata["repair"] == "gaps"
    limit = pytest.approx(itnet.load("model.itnet").detection_limits_[2], rel=0.01)
    expected = {"role": "measurement", "detection_limit": limit, "protected": True, "valid_range": [-5, None]}
    assert metadata["sensors"][2] == {"name": "TI-2", **expected}
    text = run_cli("info", "model.itnet").out
    assert re.search(r"TI-2 +measurement +0\.\d+ +protected, valid range -5:\n", text)
    assert re.search(r"total +counter +not checked", text)
    rows = plant.truth[:60].assign(total=np.r_[1:51, -1, 52:61]).to_csv()
    assert '"total"' not in run_cli("watch", "model.itnet", stdin=rows).out
    assert '"total"' in run_cli("watch", "model.itnet", "--valid-range", "total=0:", stdin=rows).out


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("clean --protect TI-9", 1, "--protect: no column is named 'TI-9'"),
        ("clean --valid-range TI-9=0:1", 1, "--valid-range: no column is named 'TI-9'"),
        ("clean --valid-range TI-2=1:0", 2, "LOW < HIGH"),
        ("clean --valid-range TI-2=nan:1", 2, "LOW < HIGH"),
        ("clean --valid-range 0:1", 2, "NAME=LOW:HIGH"),
        ("clean --repair gaps --keep-gaps", 1, "--keep-gaps contradicts --repair gaps"),
        ("fit -o model.itnet --kind pca --protect TI-2", 1, "--protect does not apply"),
    ],
)
def test_invalid_repair_options_are_refused(plant, run_cli, arguments, code, message):
    plant.truth.to_csv("input.csv")
    command, *options = arguments.split()
    assert message in run_cli(command, "input.csv", *options, code=code).err


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
@pytest.mark.parametrize("has_events", [True, False])
def test_unedited_decisions_change_nothing(plant, clean_frame, suffix, has_events):
    frame = plant.biased[280:360] if has_events else plant.truth[:20]
    expected, _ = clean_frame(frame, "--events", f"events{suffix}")
    pd.testing.assert_frame_equal(clean_frame(frame, "--decisions", f"events{suffix}")[0], expected)


@pytest.mark.parametrize("step", [1, -1])
def test_decisions_survive_a_spreadsheet(plant, clean_frame, step):
    frame = plant.biased[280:325].copy()
    frame.iloc[3:8, 3] = np.nan
    frame = frame[::step]
    clean_frame(frame, "--events", "events.csv")
    events = pd.read_csv("events.csv")
    assert events.set_index("kind").decision[["missing", "bias"]].tolist() == ["repair", "repair"]
    events = events.assign(decision=" Keep", sensors=events.sensors.str.removeprefix("'"))
    added = pd.DataFrame([{"sensors": "7", "first_row": 11.0, "last_row": 15.0, "decision": "REPAIR"}])
    events = pd.concat([events, added])
    events.iloc[::-1, ::-1].to_csv("edited.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    cleaned, summary = clean_frame(frame, "--decisions", "edited.csv", "--events", "taken.csv")
    expected = frame.copy()
    expected.iloc[10:15, 0] = itnet.load(plant.model).check(frame, hindsight=True).expected.iloc[10:15, 0].round(2)
    assert not expected.equals(frame)
    pd.testing.assert_frame_equal(cleaned, expected)
    assert "not repaired: kept by --decisions" in summary
    assert set(pd.read_csv("taken.csv").decision) == {"keep"}


def test_decision_repairs_a_flagged_event(plant, clean_frame):
    clean_frame(plant.biased, "--repair", "none", "--events", "events.csv")
    events = pd.read_csv("events.csv")
    assert set(events.decision) == {"keep"}
    events[events.kind == "bias"].assign(decision="repair").to_csv("edited.csv", index=False)
    cleaned, _ = clean_frame(plant.biased, "--repair", "none", "--decisions", "edited.csv")
    assert compute_max_error(cleaned, plant.truth) < 0.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("TI-9,1,2,keep", "no sensor is named 'TI-9'"),
        ("TI-2,1,21,keep", "last_row is 21"),
        ("TI-2,1.5,2,keep", "first_row is '1.5'"),
        ("TI-2,1,2,fix", "decision is 'fix'"),
        ("TI-2,1,2,", "decision is ''"),
        ("TI-2 | TI-4,1,2,repair", "sensors is 'TI-2 | TI-4'; 'repair' requires exactly one"),
        ("TI-3,1,2,repair", "cannot repair 'TI-3', which is a protected column"),
    ],
)
def test_invalid_decision_names_its_line(plant, run_cli, line, message):
    plant.truth[:20].to_csv("input.csv")
    Path("edited.csv").write_text(f"sensors,first_row,last_row,decision\nTI-2,1,2,keep\n,,,\n\n{line}\n")
    options = "--model", plant.model, "-o", "clean.csv", "--protect", "TI-3", "--decisions", "edited.csv"
    assert f"edited.csv, line 5: {message}" in run_cli("clean", "input.csv", *options, code=1).err
    assert not Path("clean.csv").exists()


def test_report_separates_repaired_and_flagged_faults(plant, clean_frame):
    frame = plant.biased.copy()
    frame.iloc[100:130, 4] += 4
    _, summary = clean_frame(frame, "--protect", "TI-4", "--report", "report.html")
    assert summary.startswith("1 of 8 sensors had bad readings, and 1 more had suspect ones.")
    page = Path("report.html").read_text(encoding="utf-8")
    sections = dict(part.split("</h2>") for part in page.split("<h2>")[1:])
    assert "=A | &lt;b&gt;" in sections["Repaired"]
    assert "TI-4" not in sections["Repaired"] + sections["Largest repairs"]
    assert re.search(r"(?s)<td>TI-4</td>.*<td>protected</td>", sections["Flagged, left as measured"])
    assert re.search(r"measurement, ±0\.\d+, protected", sections["Sensor health"])
    figure = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]*)', sections["Largest repairs"])[1]))
    assert {BIASED, "before", "after"} <= set(figure.itertext())


def test_a_shared_sentinel_is_filled_only_when_it_is_declared(plant, clean_frame):
    frame = plant.truth.copy()
    frame.iloc[[20, 90, 91], :3] = frame.iloc[200:230, 5] = -200
    cleaned, summary = clean_frame(frame)
    assert compute_max_error(cleaned, frame) == 0 and "possible sentinels (39)" in summary
    assert compute_max_error(clean_frame(frame, "--na-values=-200")[0], plant.truth) < 0.5


def test_a_sensor_that_cannot_be_checked_is_listed_last(plant, run_cli):
    rng = np.random.default_rng(0)
    frame = plant.truth.assign(rain=np.where(np.arange(500) == 250, 40.0, 0.2 * (rng.random(500) < 0.02)))
    frame.iloc[100, 2] += 1
    frame.to_csv("input.csv")
    sensors = json.loads(run_cli("clean", "input.csv", "--components", 2, "--json").out)["sensors"]
    names = [sensor["name"] for sensor in sensors if sensor["events"]]
    assert (names[0], names[-1]) == (NAMES[2], "rain")


def test_an_ambiguous_event_gives_its_size_only_for_the_first_sensor():
    event = itnet.runtime.Event(("T", "RH"), "bias", 3, 9, 3, 9, 5.0, 2.0, "cannot be told apart", False)
    labeled_event = LabeledEvent(event, ["T", "RH"], "row 4", "row 10", 4, 10, [0, 1], "keep", "", True)
    assert labeled_event.describe("T") == "read 5 too high from row 4 to 10"
    assert labeled_event.describe("RH") == "disagreed with T from row 4 to 10"


def test_watch_labels_the_unnamed_sensors_of_events(plant, run_cli):
    itnet.SensorMonitor(model="pca", n_components=2).fit(plant.truth.to_numpy()).save("unnamed.itnet")
    output = run_cli("watch", "unnamed.itnet", "--events-only", stdin=plant.biased.to_csv(header=False, index=False))
    assert ["column 2"] in [
        event["sensors"] for line in output.out.splitlines() for event in json.loads(line)["events"]
    ]
