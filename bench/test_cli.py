"""The command line, timed as whole processes: start-up, reading and writing included."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

PANDAS = "import sys, pandas; pandas.read_csv(sys.argv[1], engine='pyarrow').to_csv(sys.argv[2], index=False)"
READ = (
    "import sys, time, itnet.io, pyarrow.csv; read = {}; "
    "start = time.perf_counter(); table = read(sys.argv[1]); print(time.perf_counter() - start)"
)
MAX_STREAMED_ROWS = 50_000


def time_process(*arguments, stdin=None):
    """A Python process's seconds and standard output."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, arguments)], input=stdin, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    return time.perf_counter() - start_time, process.stdout


def time_itnet(*arguments, stdin=None):
    return time_process("-m", "itnet", *arguments, stdin=stdin)[0]


def time_pandas(path):
    return time_process("-c", PANDAS, path, path.with_name("copy.csv"))[0]


def write_plant(path: Path, n_rows, n_sensors):
    """Minute readings with three decimals, driven by three slow variables; the last sensor has gaps and a bias."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(3, n_sensors))
    state = np.sin(np.arange(n_rows)[:, None] / [7.1, 19.3, 47.7])
    values = 100 + 20 * np.tanh(state @ mixing) + rng.normal(0, 0.1, (n_rows, n_sensors))
    values[n_rows // 2 : n_rows // 2 + n_rows // 50, -1] += 5
    values[:, 3:][rng.random((n_rows, n_sensors - 3)) < 0.002] = np.nan
    columns = {f"tag{number}": pa.array(column, from_pandas=True) for number, column in enumerate(values.round(3).T)}
    times = np.datetime64("2024-01-01", "s") + np.timedelta64(60, "s") * np.arange(n_rows)
    pyarrow.csv.write_csv(pa.table({"time": times, **columns}), path)
    return path


def measure_clean(path, name):
    report = path.with_name("report.html")
    seconds, stdout = time_process(
        "-m", "itnet", "clean", path, "-o", path.with_name("clean.csv"), "--report", report, "--json"
    )
    result, baseline = json.loads(stdout), time_pandas(path)
    return {
        "file": f"{name}, {result['input']['rows']:,} x {len(result['sensors'])}",
        "itnet clean, s": seconds,
        "pandas, s": baseline,
        "itnet / pandas": seconds / baseline,
        "report, MB": report.stat().st_size / 1e6,
        "worst sensors": ", ".join(sensor["name"] for sensor in result["sensors"][:6] if sensor["events"]),
    }


def test_clean_simulated(tmp_path, full, record):
    """`itnet clean FILE.csv -o clean.csv --report report.html` as one process, which fits on the file itself.

    pandas only reads the same file (with its fastest engine, pyarrow) and writes it again.
    The simulated file's fault is in tag49.
    """
    path = write_plant(tmp_path / "plant.csv", 1_000_000 if full else 20_000, 50)
    record("From an export to a cleaned table and a report", **measure_clean(path, "simulated"))


def test_clean_real(tmp_path, data, full, record):
    for name in ["met_mast", "petrobras", "air_quality"] if full else ["air_quality"]:
        with np.load(data / "sensors" / f"{name}.npz") as arrays:
            frame = pd.DataFrame(arrays["X"], pd.Index(arrays["time"], name="time"), arrays["columns"])
        frame.to_csv(path := tmp_path / f"{name}.csv")
        record("From an export to a cleaned table and a report", **measure_clean(path, name))


def test_read_speed(tmp_path, full, record):
    """`itnet.io.read_table` on a clean CSV file of 50 sensors, beside `pyarrow.csv.read_csv` with its defaults.

    Each figure is the best of three fresh processes, with the file in the page cache. Imports are not timed, except
    that of pandas, which pyarrow triggers during `read_table`.
    """
    path = write_plant(tmp_path / "plant.csv", 2_500_000 if full else 250_000, 50)
    seconds = {
        name: min(float(time_process("-c", READ.format(function), path)[1]) for _ in range(3))
        for name, function in {"itnet": "itnet.io.read_table", "pyarrow": "pyarrow.csv.read_csv"}.items()
    }
    figures = {f"{name}, s": value for name, value in seconds.items()}
    figures |= {"itnet / pyarrow": seconds["itnet"] / seconds["pyarrow"]}
    record("Reading a CSV file", **{"file, MB": path.stat().st_size / 1e6}, **figures)


def test_watch_speed(tmp_path, full, record):
    """Lines that `itnet watch` answers per second for 44 sensors, as one process with its start-up."""
    model, n_rows = tmp_path / "plant.itnet", 500_000 if full else 50_000
    time_itnet("fit", write_plant(tmp_path / "history.csv", 3_000, 44), "-o", model)
    path = write_plant(tmp_path / "plant.csv", n_rows, 44)
    feeds = {"CSV": path.read_bytes(), "JSON lines": pd.read_csv(path).to_json(orient="records", lines=True).encode()}
    for name, feed in feeds.items():
        record("Watching a feed", feed=name, **{"lines/s": n_rows / time_itnet("watch", model, stdin=feed)})


def test_start_up(measure_seconds, record):
    """The best of several runs of each whole process."""
    for name, arguments in {"python, doing nothing": ["-c", ""], "itnet --help": ["-m", "itnet", "--help"]}.items():
        record("Command-line start-up", command=name, seconds=measure_seconds(lambda: time_process(*arguments), 0.5))  # noqa: B023


def test_every_command(tmp_path, full, record):
    """Seconds for each whole process on a simulated CSV file, beside pandas reading and writing that file.

    `clean`, `reduce` and `watch` use the monitor that `fit` made; one row gets the models of 1,000 rows. The surrogate
    predicts all columns from the first three, and is fitted once for each width up to 44, on 1,000 rows.
    `watch` is given at most 50,000 rows.
    """
    sizes = {5: [1_000, 1, 1_000_000], 44: [1_000, 1, 1_000_000], 1_000: [1_000, 1]} if full else {44: [1_000, 1]}
    model, surrogate, output = tmp_path / "plant.itnet", tmp_path / "surrogate.itnet", tmp_path / "out.csv"
    for n_sensors, lengths in sizes.items():
        for n_rows in lengths:
            path = write_plant(tmp_path / "plant.csv", n_rows, n_sensors)
            with path.open("rb") as file:
                stdin_bytes = b"".join(line for _, line in zip(range(MAX_STREAMED_ROWS + 1), file))
            has_surrogate = n_sensors <= 44
            fit_arguments = ["surrogate", "fit", path, "--inputs", "tag0,tag1,tag2", "-o", surrogate]
            seconds = {
                "pandas": time_pandas(path),
                "info": time_itnet("info", path),
                "fit": time_itnet("fit", path, "-o", model) if n_rows > 1 else None,
                "clean": time_itnet("clean", path, "--model", model, "-o", output),
                "reduce": time_itnet("reduce", path, "--model", model, "-o", output),
                "watch": time_itnet("watch", model, stdin=stdin_bytes),
                "surrogate fit": time_itnet(*fit_arguments) if has_surrogate and n_rows == 1_000 else None,
                "surrogate predict": time_itnet("surrogate", "predict", surrogate, path, "-o", output)
                if has_surrogate
                else None,
            }
            record("Every command, by size", rows=n_rows, sensors=n_sensors, **seconds)
