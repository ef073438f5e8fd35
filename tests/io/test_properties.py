"""Reading what was written is the identity, and damaged input gives a result or a ValueError in bounded memory.

The environment variable ITNET_FUZZ_CASES sets the number of damaged inputs.
"""

import contextlib
import faulthandler
import opcode
import os
import random
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from tables import TAGS, read_source, simulate_plant, stack_tags, write_repaired

from itnet.io import read_table
from itnet.io.options import ReadOptions
from itnet.io.stream import InvalidLineError, StreamReader

CASE_COUNT = int(os.environ.get("ITNET_FUZZ_CASES", 120))
MAX_CASE_SECONDS, MAX_EXTRA_BYTES = 120, 4 << 30
PLANT = simulate_plant(12)
SOURCES = [
    PLANT.to_csv(),
    PLANT.to_csv(header=False, index=False, sep=" "),
    "Unit 7\n\n" + PLANT.assign(note='a;"b"').to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    stack_tags(PLANT).assign(quality=192).to_csv(index=False),
    PLANT.assign(t2=PLANT.index + pd.Timedelta("35min"), x=PLANT.TI101, x_Q="Good").to_csv(),
    PLANT.set_axis(PLANT.index.strftime("%Y,%j,%H%M")).to_csv(index_label="Year,DOY,HHMM").replace('"', ""),
    PLANT.to_csv(date_format="%m/%d %H:%M") + PLANT.iloc[:, ::-1].to_csv(date_format="%m/%d %H:%M"),
    PLANT.set_axis(pd.Index(45_000 + np.arange(12) / 24, name="Time")).to_csv(),
    PLANT.reset_index().to_json(orient="records", lines=True, date_format="iso"),
]
TOKENS = [
    *'",;\t \n\r\0#-.:{}[]\ufeff²٣é',
    *["", "OFF", "nan", "1e999", "-9999", "9" * 30, "null", "Total", "time", "TI101", "24:00", "9999-12-31", "\n\n"],
]
OPTIONS = [{}] * 6 + [{"resample": "1h"}, {"time": "none"}, {"time": "*i*"}, {"header": 2}, {"tag": "tag"}]


@pytest.mark.parametrize("seed", range(40))
def test_reading_what_was_written_is_the_identity(tmp_path, seed):
    rng = random.Random(seed)
    frame = simulate_plant(rng.randint(8, 40), rng.choice(["250ms", "7s", "10min", "1h", "1D"]))
    scale = rng.choice([1e-7, -1, 1e9])
    estimate = 5.0 if scale == 1e9 else 5.25  # an estimate is rounded to the decimals of its sensor's readings
    frame = (frame * scale).map(lambda value: float(f"{value:.5g}"))
    frame.columns = rng.sample(["a b", "ΔP [bar]", 'say "x"', "=TI-1", "p;q", "x,y", "#7"], 3)
    is_missing = np.random.default_rng(seed).random(frame.shape) < 0.1
    source = frame.astype(object).mask(is_missing, rng.choice(["", "Bad", "#N/A"])).map(str)
    source.iloc[5, 1], is_missing[5, 1] = "OFF", False
    separator, decimal = rng.choice([",.", ";,", "\t.", "|."])
    source = source.map(lambda text: text.replace(".", decimal))
    source = stack_tags(source) if rng.random() < 0.4 else source.reset_index()
    text = source.to_csv(index=False, sep=separator, lineterminator=rng.choice(["\n", "\r\n"]))
    table = read_source(tmp_path, text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])), decimal=decimal)
    expected = frame.mask(is_missing, estimate).to_numpy(copy=True)
    expected[5, 1] = np.nan
    for index, suffix in enumerate(rng.choices([".csv", ".tsv", ".csv.gz", ".parquet", ".xlsx"], k=2)):
        table = read_table(write_repaired(tmp_path / f"{index}{suffix}", table, np.isnan(table.values), estimate))
        assert table.names == list(frame.columns)
        assert_array_equal(table.values, expected)
        assert_array_equal(table.times.local, frame.index)


def damage_text(rng, text):
    pieces = re.split(r"([,;\n:])", text)
    for _ in range(rng.choice([1, 1, 1, 1, 2, 5, 30])):
        start = rng.randrange(len(pieces) if rng.random() < 0.6 else min(len(pieces), 30))
        stop = start + rng.choice([0, 1, 1, 1, 2, 20, len(pieces)] if rng.random() < 0.3 else [1])
        copied = "".join(pieces[rng.randrange(len(pieces)) :][:20])
        start += start % 2 * (rng.random() < 0.7)  # most damage leaves the separators intact
        pieces[start : max(stop, start + 1)] = [rng.choice([*TOKENS, copied]) * rng.choice([1, 1, 1, 1, 1, 2, 300])]
    return "".join(pieces)


@pytest.fixture
def resource_limits():
    """Turn a runaway allocation into MemoryError. Each case sets a timeout, which ends the process."""
    with contextlib.ExitStack() as stack:
        stack.callback(faulthandler.cancel_dump_traceback_later)
        if sys.platform == "linux":
            import resource

            limits = resource.getrlimit(resource.RLIMIT_DATA)
            used_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            stack.callback(resource.setrlimit, resource.RLIMIT_DATA, limits)
            resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + MAX_EXTRA_BYTES, limits[1]))
        yield


def generate_cases():
    for seed in range(CASE_COUNT):
        faulthandler.dump_traceback_later(MAX_CASE_SECONDS, exit=True, file=sys.__stderr__)
        rng = random.Random(seed)
        yield rng, damage_text(rng, rng.choice(SOURCES)), rng.choice(OPTIONS)


def is_clear_error(error):
    """Return whether this package raised the error on purpose, rather than a library that it called."""
    while error.__cause__:
        error = error.__cause__
    traceback = error.__traceback__
    while traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    is_raise = "RAISE" in opcode.opname[frame.f_code.co_code[traceback.tb_lasti]]
    return is_raise and frame.f_globals["__name__"].startswith("itnet.io")


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("resource_limits")
def test_damaged_file_gives_a_table_or_a_clear_error(tmp_path):
    table_count = 0
    for rng, text, options in generate_cases():
        try:
            table = read_source(tmp_path, text, "in.jsonl" if text.startswith('{"') else "in.csv", threads=1, **options)
        except ValueError as error:
            assert is_clear_error(error), (text, options)
            continue
        table_count += 1
        assert not np.isinf(table.values).any()
        assert table.values.shape == (len(table.to_frame()), len(table.names))
        assert table.format_summary()
        write_repaired(tmp_path / rng.choice(["out.csv", "out.parquet"]), table, np.isnan(table.values))
    assert table_count > CASE_COUNT / 4


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("resource_limits")
def test_damaged_feed_gives_records_or_a_clear_error():
    record_count = 0
    for rng, text, options in generate_cases():
        reader = StreamReader(rng.choice([TAGS, TAGS, None]), 3, ReadOptions(**options))
        for line in text.split("\n"):
            try:
                record = reader.parse_line(line)
            except InvalidLineError:
                continue
            except ValueError as error:
                assert is_clear_error(error), (text, options)
                break
            record_count += record is not None
            assert record is None or (len(record.values) == 3 and not np.isinf(record.values).any())
    assert record_count > CASE_COUNT
