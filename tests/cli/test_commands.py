"""The commands, run as users run them, on a simulated plant with known faults."""

import base64
import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import itnet
from itnet.cli import main

MARKUP = "<script>$x^$&"
NAMES = ["TI-100", MARKUP, "=TI-102", *(f"TI-{number}" for number in range(103, 112))]
BIASED_ROWS, MISSING_ROWS = slice(600, 660), slice(100, 110)
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(itnet.__file__).parents[1])}


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    """Fault-free training data with its monitor, and an export with a bias and missing values."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("plant")
    state = np.sin(np.arange(2000)[:, None] / [17, 41])
    values = 100 + 10 * np.tanh(state @ rng.normal(size=(2, 12))) + rng.normal(0, 0.1, (2000, 12))
    frame = pd.DataFrame(values.round(2), pd.date_range("2024-01-01", periods=2000, freq="10min", name="Time"), NAMES)
    frame[:1000].to_csv(directory / "history.csv")
    truth = frame[1000:]
    export = truth.astype(object).assign(Shift="night, B")
    export.iloc[BIASED_ROWS, 1] = (truth.iloc[BIASED_ROWS, 1] + 4).round(2)
    export.iloc[MISSING_ROWS, 5] = "Bad"
    export.to_csv(directory / "export.csv")
    assert (
        main(["fit", str(directory / "history.csv"), "-o", str(directory / "plant.itnet"), "--components", "2", "-q"])
        == 0
    )
    return SimpleNamespace(
        directory=directory, truth=truth, export=export, file=directory / "export.csv", model=directory / "plant.itnet"
    )


def test_clean_needs_no_options_and_changes_only_what_it_lists(plant, run_cli):
    output = run_cli("clean", plant.file, "-o", "clean.csv", "--changes", "changes.csv", "--events", "events.csv")
    assert "1,000 rows x 12 sensors" in output.err
    assert "10 'Bad'" in output.err
    assert re.search(rf"{re.escape(MARKUP)} .* too high from 2024-01-12 02:[45]0", output.out.splitlines()[2])
    before, after = (pd.read_csv(path, dtype=str).to_numpy() for path in (plant.file, "clean.csv"))
    changes = pd.read_csv("changes.csv")
    columns = [1 + NAMES.index(name.removeprefix("'")) for name in changes.sensor]
    np.testing.assert_array_equal(after[changes.row - 1, columns].astype(float), changes.new)
    assert np.abs(after[:, 1:13].astype(float) - plant.truth.to_numpy()).max() < 1
    after[changes.row - 1, columns] = before[changes.row - 1, columns]
    np.testing.assert_array_equal(after, before)
    assert len(changes) < 70 + 0.005 * plant.truth.size
    events = pd.read_csv("events.csv").set_index("kind")
    assert events.loc["missing", ["sensors", "first_row", "last_row"]].tolist() == ["TI-105", 101, 110]


def test_json_and_exit_codes(plant, run_cli):
    result = json.loads(run_cli("clean", plant.file, "--model", plant.model, "--json", "--fail-on-fault", code=3).out)
    assert result["sensors"][0]["name"] == MARKUP
    assert result["gaps"] == result["filled"] == 10
    assert run_cli("clean", plant.file, "--model", plant.model, "-q") == ("", "")


def test_keep_gaps(plant, run_cli):
    run_cli("clean", plant.file, "--model", plant.model, "-o", "clean.csv", "--keep-gaps")
    cleaned = pd.read_csv("clean.csv")
    assert (cleaned["TI-105"][MISSING_ROWS] == "Bad").all()
    assert np.abs(cleaned[MARKUP] - plant.truth[MARKUP].to_numpy()).max() < 1


def test_sparse_uncorrelated_column_is_not_imputed(plant, run_cli):
    lab = np.full((2, len(plant.truth)), np.nan)
    lab[0, 5], lab[1, ::100] = 3.0, np.random.default_rng(0).random(10)
    plant.truth.assign(once=lab[0], lab=lab[1]).to_csv("lab.csv")
    run_cli("clean", "lab.csv", "--components", "2", "-o", "clean.csv")
    assert pd.read_csv("clean.csv")[["once", "lab"]].count().tolist() == [1, 10]


def test_the_order_of_rows_and_columns_does_not_change_the_repairs(plant, run_cli):
    plant.export.iloc[::-1, ::-1].to_csv("reversed.csv")
    for source, target in [(plant.file, "a.parquet"), ("reversed.csv", "b.parquet")]:
        run_cli("clean", source, "--model", plant.model, "-o", target)
    forward, backward = (pd.read_parquet(path).set_index("Time") for path in ("a.parquet", "b.parquet"))
    pd.testing.assert_frame_equal(backward.iloc[::-1, ::-1], forward)


def test_report_is_self_contained_and_escapes_names(plant, run_cli):
    run_cli("clean", plant.file, "--model", plant.model, "--report", "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert re.search(r"<li>.*?<b>(.*?)</b>", page)[1] == "&lt;script&gt;$x^$&amp;"
    figures = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]*)', page)]
    labels = {text for figure in figures for text in figure.itertext()}
    assert {MARKUP, "alarm limit", "component 2", "all sensors"} <= labels


@pytest.mark.parametrize("n_rows", [1, 3])
def test_a_report_on_very_few_rows(plant, run_cli, n_rows):
    plant.truth[:n_rows].to_csv("few.csv")
    assert "warning" not in run_cli("clean", "few.csv", "--model", plant.model, "--report", "report.html").err
    assert "No faults were found in 12 sensors" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", ["net", "pca"])
def test_reduce_writes_labels_and_latent_variables(plant, run_cli, kind):
    run_cli("fit", plant.directory / "history.csv", "--kind", kind, "--components", 2, "-o", "model.itnet")
    run_cli("reduce", plant.file, "--model", "model.itnet", "-o", "map.csv")
    table = pd.read_csv("map.csv")
    assert list(table) == ["Time", "Shift", "component_1", "component_2"]
    expected = itnet.load("model.itnet").transform(plant.truth[:100])
    np.testing.assert_allclose(table.iloc[:100, 2:], expected, atol=1e-5)
    assert json.loads(run_cli("info", "model.itnet", "--json").out)["columns"] == NAMES


def test_array_columns_match_by_index(plant, run_cli):
    np.save("x.npy", plant.truth.to_numpy())
    run_cli("reduce", "x.npy", "--components", 2, "-o", "z.npy")
    assert np.load("z.npy").shape == (1000, 2)
    run_cli("clean", "x.npy", "--model", plant.model, "-o", "clean.npy")
    assert np.mean(np.load("clean.npy") == np.load("x.npy")) > 0.995


STREAM_FORMATS = {
    "csv": lambda frame: frame.to_csv(),
    "european": lambda frame: (
        "Unit 7\n"
        + frame.to_csv(sep=";", date_format="%d.%m.%Y %H:%M").replace(".", ",").replace(",01,2024", ".01.2024")
    ),
    "no names": lambda frame: frame.to_csv(header=False),
    "json": lambda frame: frame.reset_index().to_json(orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("format_name", STREAM_FORMATS)
def test_watch_matches_batch_check(plant, run_cli, format_name):
    responses = [
        *map(
            json.loads, run_cli("watch", plant.model, stdin=STREAM_FORMATS[format_name](plant.export)).out.splitlines()
        )
    ]
    findings = itnet.runtime.load(plant.model).check(plant.export[NAMES].apply(pd.to_numeric, errors="coerce"))
    assert [response["alarm"] for response in responses] == findings.alarm.tolist()
    assert responses[630]["rectified"] == {MARKUP: pytest.approx(findings.rectified[MARKUP].iloc[630])}
    assert responses[100]["missing"] == ["TI-105"]


def test_watch_resumes_from_its_state(plant, run_cli):
    def get_scores(frame, *options):
        output = run_cli("watch", plant.model, *options, stdin=frame.to_csv())
        return [json.loads(line)["score"] for line in output.out.splitlines()]

    halves = [get_scores(part, "--state", "state") for part in (plant.export[:620], plant.export[620:])]
    assert halves[0] + halves[1] == get_scores(plant.export)


def test_watch_reports_invalid_line_and_continues(plant, run_cli):
    header, first, second = plant.export[:2].to_csv().splitlines(keepends=True)
    output = run_cli("watch", plant.model, stdin=header + first + "1,2\n" + second, code=1)
    responses = [*map(json.loads, output.out.splitlines())]
    assert [(response["line"], "error" in response) for response in responses] == [(2, False), (3, True), (4, False)]
    assert "TI-100" in run_cli("watch", plant.model, stdin=header.replace("TI-100", "x") + first, code=1).err


@pytest.mark.parametrize("format_name", ["Unix milliseconds", "limits row"])
def test_watch_reads_times_and_captions_as_a_file_does(plant, run_cli, format_name):
    def get_responses(text):
        output = run_cli("watch", plant.model, stdin=text).out.splitlines()
        return [(response["score"], response["events"]) for response in map(json.loads, output)]

    export = plant.export[NAMES].rename_axis("Time")
    header, *rows = export.to_csv().splitlines(keepends=True)
    if format_name == "limits row":
        variant = header + "High limit" + ",500" * len(NAMES) + "\n" + "".join(rows)
    else:
        counts = pd.to_datetime(export.index).as_unit("ms").astype("int64")
        variant = export.assign(Time=counts).to_json(orient="records", lines=True, date_format="iso")
    expected = get_responses(header + "".join(rows))
    assert any(events for _, events in expected)
    assert get_responses(variant) == expected


def test_row_of_sentinels_is_missing_live_and_filled_in_hindsight(plant, run_cli):
    export = plant.export[NAMES].apply(pd.to_numeric, errors="coerce")[:300]
    export.iloc[200] = -9999
    response = run_cli("watch", plant.model, stdin=export.to_csv()).out.splitlines()[200]
    assert json.loads(response)["rectified"] == dict.fromkeys(NAMES)
    export.to_csv("coded.csv")
    export.fillna(0).astype(int).to_parquet("coded.parquet")
    for name in ("coded.csv", "coded.parquet"):
        run_cli("clean", name, "--model", plant.model, "-o", f"clean-{name}", "--report", f"{name}.html")
    low, high = export.drop(export.index[200]).mask(export < -999).quantile([0.01, 0.99]).to_numpy()
    for cleaned in (pd.read_csv("clean-coded.csv", index_col=0), pd.read_parquet("clean-coded.parquet")):
        estimates = cleaned.select_dtypes("number").iloc[200].to_numpy(float)
        assert np.all((low - 1 < estimates) & (estimates < high + 1))


def test_watch_flushes_each_response(plant):
    command = [sys.executable, "-m", "itnet", "watch", plant.model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        process.stdin.write(plant.export[:1].to_csv().encode())
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["time"] == "2024-01-07 22:40:00"
        process.stdin.close()
    assert process.returncode == 0


def test_surrogate(run_cli):
    runs = pd.DataFrame({"time": np.tile(np.arange(20), 4), "depth": np.random.default_rng(0).random(80)})
    runs = runs.assign(y1=np.sin(runs.time / 9) + runs.depth, y2=runs.depth**2)
    runs.to_csv("runs.csv")
    fitted = json.loads(run_cli("surrogate", "fit", "runs.csv", "--outputs", "y*", "-o", "s.itnet", "--json").out)
    assert fitted["model"]["inputs"] == ["time", "depth"]
    result = json.loads(run_cli("surrogate", "predict", "s.itnet", "runs.csv", "-o", "y.csv", "--json").out)
    errors = pd.read_csv("y.csv")[["y1", "y2"]] - runs[["y1", "y2"]]
    assert result["rms_error"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert result["rms_error"] < 0.02
    Path("far.csv").write_text("depth,time\n7,3\n")
    assert (
        "outside the training range of depth"
        in run_cli("surrogate", "predict", "s.itnet", "far.csv", "-o", "y.npy").err
    )
    Path("gap.csv").write_text("depth,time\n0.5,3\n,4\n")
    assert "'depth', data row 2" in run_cli("surrogate", "predict", "s.itnet", "gap.csv", "-o", "y.npy", code=1).err


@pytest.mark.parametrize(
    ("arguments", "message", "code"),
    [
        ("clean absent.csv", "absent.csv: No such file", 1),
        ("clean in.csv -o in.csv", "never overwritten", 1),
        ("clean in.csv --report link.csv", "never overwritten", 1),
        ("clean in.csv -o a.csv --events ./a.csv", "two outputs", 1),
        ("clean in.csv -o absent/a.csv", "directory does not exist", 1),
        ("clean in.csv -o a.docx", "unsupported suffix '.docx'", 1),
        ("clean in.csv --model in.csv", "not a whole itnet model", 1),
        ("clean in.csv --model MODEL", "requires columns that the table lacks: TI-100", 1),
        ("clean in.csv --model MODEL --hidden 3", "--hidden applies to fitting", 1),
        ("clean in.csv --ignore b", "name the column of tags with --tag", 1),
        ("clean in.csv --ignore c", "no column is named 'c'", 1),
        ("fit in.csv -o m --kind pca --hidden 3", "--hidden does not apply", 1),
        ("surrogate predict MODEL in.csv -o y.csv", "holds a monitor, but this command needs a surrogate", 1),
        ("surrogate fit in.csv -o m", "--inputs or --outputs", 1),
        ("clean in.csv --components 0", "positive integer", 2),
        ("", "COMMAND", 2),
    ],
)
def test_errors_take_one_line_and_write_nothing(plant, run_cli, arguments, message, code):
    Path("in.csv").write_text(text := "a,b\n1.5,2.5\n3.5,1.5\n")
    os.link("in.csv", "link.csv")
    output = run_cli(*(plant.model if word == "MODEL" else word for word in arguments.split()), code=code)
    assert output.err.splitlines()[-1].startswith("itnet: error: ")
    assert message in output.err.splitlines()[-1]
    assert sorted(os.listdir()) == ["in.csv", "link.csv"]
    assert Path("in.csv").read_text() == text


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".npy"])
@pytest.mark.parametrize(("failure", "code"), [(OSError(errno.ENOSPC, "No space left"), 1), (KeyboardInterrupt, 130)])
def test_write_failure_or_interrupt_preserves_existing_file(plant, run_cli, monkeypatch, suffix, failure, code):
    def raise_failure(_):
        raise failure

    (old := Path(f"clean{suffix}")).write_text("old")
    monkeypatch.setattr(os, "fsync", raise_failure)
    output = run_cli("clean", plant.file, "--model", plant.model, "-o", old, code=code)
    assert os.listdir() == [old.name]
    assert old.read_text() == "old"
    assert code == 130 or f"{old}: No space left" in output.err


def test_demo_runs_the_selected_paper(run_cli, monkeypatch):
    calls = []
    for paper in ("input_training", "rotation"):
        module = SimpleNamespace(run_demo=lambda *arguments, paper=paper: calls.append((paper, *arguments)))
        monkeypatch.setattr(f"itnet.cli.commands.demo.{paper}", module)
    run_cli("demo")
    run_cli("demo", "--paper", "rotation", "--full", "-o", "figures")
    assert calls == [("input_training", Path("itnet-demo")), ("rotation", Path("figures"), True)]


def test_help_info_and_watch_work_without_cli_extra(plant):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["pandas", "pyarrow", "matplotlib"]))
from itnet.cli import main
from itnet.cli.arguments import build_parser
build_parser().format_help()
assert "numpy" not in sys.modules
assert main(["info"]) == main(["info", {str(plant.model)!r}]) == main(["watch", {str(plant.model)!r}]) == 0
assert "sklearn" not in sys.modules
sys.exit(main(["clean", "plant.csv"]))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], input=plant.export[:2].to_csv(), capture_output=True, text=True, env=ENVIRONMENT
    )
    assert process.stderr == "itnet: error: this command needs pyarrow; install it with: pip install 'itnet[cli]'\n"
    assert process.returncode == 1
