"""The benchmarks' fixtures. Each test adds rows to tables, and the tables go to one results file."""

import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from bench import results

TABLES = pytest.StashKey[dict[str, Any]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="the full sizes, not the quick ones")
    parser.addoption("--data", type=Path, help="a directory with sensors/*.npz and simulators/*.npz")
    parser.addoption("--table", type=Path, help="your own sensor table")
    parser.addoption("--release", type=Path, help="a built copy of the release")
    parser.addoption("--results", type=Path, help="the results file whose tables to add or replace")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[TABLES] = {}


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    tables = config.stash[TABLES]
    for title, table in tables.items():
        terminalreporter.write_line(f"\n{title}\n\n{results.format_markdown(table['rows'])}")
    if tables and config.getoption("results"):
        results.update_results(config.getoption("results"), tables)


@pytest.fixture(scope="session")
def full(request: pytest.FixtureRequest) -> bool:
    return request.config.getoption("full")


@pytest.fixture(scope="session")
def data(request: pytest.FixtureRequest) -> Path:
    return request.config.getoption("data") or pytest.skip("needs --data")


@pytest.fixture(scope="session")
def measure_seconds() -> Callable[..., float]:
    def measure_best_seconds(function: Callable[[], Any], budget: float = 0.3) -> float:
        """The best of as many runs as fit in `budget` seconds; of one run, if it takes longer than that."""
        best, deadline = float("inf"), time.perf_counter() + budget
        while (start_time := time.perf_counter()) < deadline or best == float("inf"):
            function()
            best = min(best, time.perf_counter() - start_time)
        return best

    return measure_best_seconds


@pytest.fixture
def record(request: pytest.FixtureRequest, full: bool) -> Callable[..., None]:
    def add_row(title: str, method: str | None = None, /, **columns: Any) -> None:
        metadata = {
            "topic": request.path.stem.removeprefix("test_"),
            "method": method or inspect.getdoc(request.function) or "",
            "size": "full" if full else "quick",
        }
        table = request.config.stash[TABLES].setdefault(title, {**metadata, "rows": []})
        table["rows"].append(
            {name: value.item() if hasattr(value, "item") else value for name, value in columns.items()}
        )

    return add_row
