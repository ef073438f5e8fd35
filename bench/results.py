"""The results file: the machine, the versions, and tables of rows."""

import json
import os
from importlib import metadata
from pathlib import Path
from typing import Any

lazy import cpuinfo
lazy from threadpoolctl import threadpool_info

lazy from itnet.config import get_config

LIBRARIES = ("jax", "optax", "torch", "pandas", "dask", "process-improve")


def describe_machine() -> dict[str, str]:
    installed = {package.name: package.version for package in metadata.distributions()}
    kernels = {pool.get("architecture", "") for pool in threadpool_info() if pool["user_api"] == "blas"}
    info = cpuinfo.get_cpu_info()
    return {
        "processor": f"{info.get('brand_raw')} (family {info.get('family')}), {os.cpu_count()} cores",
        **get_config(),
        "BLAS kernel": ", ".join(sorted(kernels - {""})),
        **{name: installed[name] for name in LIBRARIES if name in installed},
    }


def read_results(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8"))


def update_results(path: Path, tables: dict[str, Any]) -> None:
    previous_tables = read_results(path)["tables"] if path.exists() else {}
    path.write_text(
        json.dumps({"machine": describe_machine(), "tables": previous_tables | tables}, indent=1) + "\n", "utf-8"
    )


def format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return (
            "" if value != value else f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
        )
    return "" if value is None else str(value).replace("|", r"\|")


def format_markdown(rows: list[dict[str, Any]]) -> str:
    """Columns that hold lists are curves for plots, and are left out."""
    names = list({name: None for row in rows for name, value in row.items() if not isinstance(value, list)})
    lines = [[name if " " in name else name.replace("_", " ") for name in names], ["---"] * len(names)]
    lines += [[format_cell(row.get(name)) for name in names] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def diff_rows(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows side by side, with both values wherever they differ."""

    def format_change(before: Any, after: Any) -> Any:
        return (
            after
            if isinstance(after, list) or format_cell(before) == format_cell(after)
            else f"{format_cell(before)} -> {format_cell(after)}"
        )

    return [
        {name: format_change(old_row.get(name), value) for name, value in row.items()} for old_row, row in zip(old, new)
    ]
