"""A small simulated plant, and functions that save it as users' systems do."""

import numpy as np
import pandas as pd

from itnet.io import read_table, writer
from itnet.io.options import ReadOptions
from itnet.io.stream import StreamReader

TAGS = ["TI101", "TI102", "FI103"]


def simulate_plant(row_count=120, frequency="10min", start="2023-03-13 18:00"):
    steps = np.random.default_rng(0).normal(0, 0.4, (row_count, len(TAGS)))
    index = pd.date_range(start, periods=row_count, freq=frequency, name="time", unit="us")
    return pd.DataFrame((np.array([12, 17, 23]) + steps.cumsum(axis=0) / 3).round(2), index, TAGS)


def stack_tags(frame):
    return frame.rename_axis(columns="tag").stack().rename("value").reset_index()


def read_source(directory, source, name="in.csv", **options):
    """Save text, bytes or a DataFrame without its index, and read it."""
    source = source.to_csv(index=False) if isinstance(source, pd.DataFrame) else source
    (directory / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    return read_table(directory / name, **options)


def assert_table_equal(table, frame):
    assert table.names == list(frame.columns)
    np.testing.assert_array_equal(table.values, frame)
    np.testing.assert_array_equal(table.times.local, frame.index)


def write_repaired(path, table, mask, value=5.25):
    """Replace the cells in `mask`, whether or not they are fillable."""
    all_rows = [np.flatnonzero(column) for column in np.broadcast_to(mask, table.values.shape).T]
    writer.write_cleaned(path, table, [writer.Repair(rows, np.full(len(rows), value)) for rows in all_rows])
    return path


def read_stream(text, names=TAGS, **options):
    """Return the records of `text` as a DataFrame."""
    reader = StreamReader(names, len(names or TAGS), ReadOptions(**options))
    records = [record for line in text.splitlines() if (record := reader.parse_line(line))]
    times = np.array([record.time for record in records], "datetime64[us]")
    return pd.DataFrame([record.values for record in records], times, names or TAGS)
