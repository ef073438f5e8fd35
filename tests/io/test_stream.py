"""A feed survives keep-alive, truncated and oversized lines, and `watch` saves its state while it waits."""

import io
import json
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tables import TAGS, read_stream, simulate_plant

import itnet
from itnet.cli import main
from itnet.cli.commands import watch
from itnet.io.options import ReadOptions
from itnet.io.stream import MAX_LINE_CHARACTERS, InvalidLineError, StreamReader, split_lines

PLANT = simulate_plant(20)
FEEDS = {
    "csv": PLANT.to_csv().splitlines(),
    "no header": PLANT.to_csv(header=False).splitlines(),
    "json": PLANT.reset_index().to_json(orient="records", lines=True, date_format="iso").splitlines(),
}
FEEDS["server-sent events"] = [f"data: {line}" for line in FEEDS["json"]]


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("line", ["", ": keep-alive", "# still here", "{}", "PING", '{"type": "heartbeat"}'])
def test_keep_alive_lines_are_skipped(monkeypatch, feed, line):
    monkeypatch.setattr("itnet.io.stream.MAX_PREAMBLE_ROWS", 2)
    assert_array_equal(read_stream("".join(f"{line}\n" * 3 + f"{row}\n" for row in FEEDS[feed])), PLANT)


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize(("row", "kept"), [(0, slice(-8)), (5, slice(-8)), (5, slice(15))])
def test_truncated_line_is_an_error_of_its_own(feed, row, kept):
    reader, lines, values = StreamReader(TAGS, 3, ReadOptions()), FEEDS[feed], []
    for index, line in enumerate(lines, len(PLANT) - len(lines)):
        if index == row:
            with pytest.raises(InvalidLineError):
                reader.parse_line(line[kept])
        elif record := reader.parse_line(line):
            values.append(record.values)
    assert_array_equal(values, PLANT.drop(index=PLANT.index[row]))


def test_oversized_line_is_dropped_without_being_stored():
    pieces = ["a\r", "\nb\n", *["9" * MAX_LINE_CHARACTERS] * 3, "\nc"]
    lines = [line for block in split_lines(pieces) for line in block]
    assert [line[:2] for line in lines] == ["a", "b", "99", "c"]
    assert len(lines[2]) == MAX_LINE_CHARACTERS + 1
    with pytest.raises(InvalidLineError, match="exceeds the limit of 1,000,000 characters"):
        StreamReader(TAGS, 3, ReadOptions()).parse_line(lines[2])


def test_header_without_a_sensor_makes_it_a_gap():
    reader = StreamReader(TAGS, 3, ReadOptions())
    assert [reader.parse_line(line) is None for line in FEEDS["csv"][:2]] == [True, False]
    with pytest.raises(InvalidLineError, match="lacks TI102"):
        reader.parse_line("time,FI103,TI101")
    assert_array_equal(reader.parse_line("2023-03-14 00:00,3,1").values, [1, np.nan, 3])


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    frame, path = simulate_plant(400), tmp_path_factory.mktemp("model") / "plant.itnet"
    frame[:] = frame[["TI101"]].to_numpy() + np.random.default_rng(0).normal([0, 5, 9], 0.02, frame.shape)
    itnet.SensorMonitor(n_components=1).fit(frame).save(path)
    return SimpleNamespace(frame=frame.round(3), model=str(path))


def run_watch(monkeypatch, capsys, chunks, *arguments):
    chunks = iter(chunks)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=SimpleNamespace(read1=lambda _: next(chunks, b""))))
    main(["watch", *arguments])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_responses_do_not_depend_on_how_lines_arrive(plant, monkeypatch, capsys):
    frame = plant.frame[:120].astype(object)
    frame.iloc[40:70, 1] += 5
    frame.iloc[[90, 91], 2] = ["OFF", "Bad"]
    content = frame.to_csv().encode().replace(b"2023-03-13 20:00:00", b"soon")
    responses = run_watch(monkeypatch, capsys, io.BytesIO(content), plant.model)
    assert any(response.get("events") for response in responses)
    assert [response["line"] for response in responses if "error" in response] == [14]
    assert [(response["missing"], list(response["rectified"])) for response in responses[90:92]] == [
        (["FI103"], []),
        (["FI103"], ["FI103"]),
    ]
    chunks = [content[start : start + 1000] for start in range(0, len(content), 1000)]
    assert run_watch(monkeypatch, capsys, chunks, plant.model) == responses


def test_state_is_saved_while_the_input_is_idle(plant, monkeypatch, capsys, tmp_path):
    header, *lines = plant.frame[:40].to_csv().encode().splitlines(keepends=True)
    expected = run_watch(monkeypatch, capsys, [header, *lines], plant.model)
    state, snapshot, save_state, is_saved = (
        tmp_path / "state",
        tmp_path / "snapshot",
        watch._BlockChecker.save_state,
        threading.Event(),
    )

    def save_and_signal(checker, path):
        save_state(checker, path)
        if path.exists():
            is_saved.set()

    def generate_chunks():
        yield header + b"".join(lines[:30])
        assert is_saved.wait(60)
        snapshot.write_bytes(state.read_bytes())

    monkeypatch.setattr(watch, "SAVE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(watch._BlockChecker, "save_state", save_and_signal)
    run_watch(monkeypatch, capsys, generate_chunks(), plant.model, "--state", str(state))
    resumed = run_watch(monkeypatch, capsys, [header, *lines[30:]], plant.model, "--state", str(snapshot))
    assert [response["score"] for response in resumed] == [response["score"] for response in expected[30:]]
