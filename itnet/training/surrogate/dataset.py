"""Read a user's runs: categorical inputs, weights and groups; and merge repeated runs."""

from typing import Any

import numpy as np

from itnet.runtime.surrogate.inputs import Categories, InputCells, format_category
from itnet.runtime.surrogate.runs import Runs
from itnet.runtime.table import describe_column
from itnet.training.cluster import is_dask_collection
from itnet.training.surrogate.shard import create_annotations

MAX_CATEGORIES = 100
MAX_MERGED_ROWS = 2000


def find_categories(X: Any) -> Categories:
    """Return the labels of each column of X that has a categorical dtype or is mostly text, and () for the others.

    The result is empty if no column is categorical.
    """
    is_frame = hasattr(X, "columns") and not is_dask_collection(X)
    if not (is_frame or isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype.kind in "OU")):
        return ()
    source = InputCells(X)
    categories: list[tuple[str, ...]] = []
    for index, dtype_name in enumerate(source.get_dtype_names()):
        is_declared = dtype_name.startswith(("categor", "enum", "dictionary"))
        cells = source.get_column(index) if is_declared or "str" in dtype_name or dtype_name == "object" else []
        if not is_declared and 2 * sum(map(_is_text, cells)) <= len(cells):
            categories.append(())
            continue
        column, labels = describe_column(source.names, index), _list_labels(source, index)
        if len(labels) > MAX_CATEGORIES or (len(labels) == len(cells) > 2):
            raise ValueError(
                f"{column} of X holds text with {len(labels):,} categories in {len(cells):,} runs. A categorical input "
                f"needs repeated values, and at most {MAX_CATEGORIES} categories: if it labels the runs, drop it"
            )
        categories.append(tuple(labels))
    return categories if any(categories) else ()


def extend_categories(X: Any, categories: Categories) -> Categories:
    """Append the labels in X that `categories` lacks, so that the earlier codes stay valid."""
    if not any(categories) or (source := InputCells(X)).source.shape[1:] != (len(categories),):
        return categories
    extended = [
        (*labels, *sorted(set(_list_labels(source, index)) - set(labels))) if labels else ()
        for index, labels in enumerate(categories)
    ]
    if max(map(len, extended)) > MAX_CATEGORIES:
        raise ValueError(f"X would give a categorical input more than {MAX_CATEGORIES} categories")
    return extended


def _list_labels(source: InputCells, index: int) -> list[str]:
    cells = source.get_column(index)
    for row in [row for row, cell in enumerate(cells) if _is_missing(cell)][:1]:
        column = describe_column(source.names, index)
        raise ValueError(f"{column} of X has no category in row {row}: inputs must not be missing")
    return sorted(set(map(format_category, cells)))


def _is_text(cell: Any) -> bool:
    if not isinstance(cell, str):
        return False
    try:
        float(cell)
    except ValueError:
        return True
    return False


def _is_missing(cell: Any) -> bool:
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>")


def validate_sample_weight(sample_weight: Any, n_rows: int) -> np.ndarray:
    weights = np.ones(n_rows) if sample_weight is None else np.asarray(sample_weight, float)
    weights = np.full(n_rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}; expected one weight for each of {n_rows} runs")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and non-negative")
    if not weights.any():
        raise ValueError("sample_weight must contain at least one non-zero weight")
    return weights


def encode_groups(groups: Any, n_rows: int) -> tuple[np.ndarray | None, np.ndarray]:
    """Return each row's code, or None without `groups`, and the label of each code."""
    if groups is None:
        return None, np.empty(0)
    labels = np.asarray(groups)
    if labels.shape != (n_rows,):
        raise ValueError(f"groups has shape {labels.shape}; expected one label for each of {n_rows} runs")
    distinct, codes = np.unique(labels.astype(str) if labels.dtype == object else labels, return_inverse=True)
    return codes, distinct


def append_runs(earlier: Runs, later: Runs) -> Runs:
    """Groups with equal labels are merged. If only one part has groups, each row of the other is a group."""
    names = "inputs", "outputs", "weights"
    inputs, outputs, weights = (np.concatenate([getattr(earlier, name), getattr(later, name)]) for name in names)
    if earlier.groups is None and later.groups is None:
        return Runs(inputs, outputs, weights, None)
    first, second = (np.arange(len(runs.inputs)) if runs.groups is None else runs.groups for runs in (earlier, later))
    labels = [*earlier.group_labels, *[""] * (first.max() + 1 - len(earlier.group_labels))]
    code_by_label, codes = {label: code for code, label in enumerate(labels) if label}, []
    for label in later.group_labels or [""] * len(second):
        codes.append(code_by_label.get(label, len(labels)))
        if label not in code_by_label:
            labels.append(label)
    return Runs(inputs, outputs, weights, np.r_[first, np.array(codes)[second]], tuple(labels))


def annotate_runs(
    weights: np.ndarray, groups: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, int | None]:
    """Return a shard's annotations, with weights of mean 1 and shuffled group codes, and the group count."""
    annotations, is_used = create_annotations(len(weights)), weights > 0
    annotations[:, 1] = weights / weights.max()
    annotations[:, 1] /= annotations[is_used, 1].mean()
    if groups is None:
        return annotations, None
    labels, codes = np.unique(groups[is_used], return_inverse=True)
    if len(labels) < 2:
        raise ValueError("groups must have at least 2 distinct labels, since validation holds out whole groups")
    annotations[is_used, 2] = rng.permutation(len(labels))[codes]
    return annotations, len(labels)


def merge_repeated_runs(
    X: np.ndarray, Y: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the indices of the distinct runs in an order that depends only on their values, their weights and groups.

    Without `groups`, runs with equal inputs form a group: validation must not predict one from another.
    """
    weight_by_row: dict[int, float] = {}
    row_by_key: dict[tuple[bytes, bytes, int], int] = {}
    for row in np.flatnonzero(weights).tolist():
        label = row if np.isnan(Y[row]).all() else -1 if groups is None else groups[row]  # each failure is reported
        first_row = row_by_key.setdefault((X[row].tobytes(), Y[row].tobytes(), label), row)
        weight_by_row[first_row] = weight_by_row.get(first_row, 0) + weights[row]
    rows = np.array(list(weight_by_row))
    input_codes = np.unique(X[rows], axis=0, return_inverse=True)[1]
    order = np.lexsort((Y[rows, 0], input_codes))
    merged_weights = np.array(list(weight_by_row.values()))[order]
    is_successful = ~np.isnan(Y[rows]).all(axis=1)
    codes = input_codes if groups is None else groups[rows]
    if groups is None and not 2 <= len(np.unique(codes[is_successful])) < is_successful.sum():
        return rows[order], merged_weights, None
    # A group of failed runs alone would leave a fold short, so they join another.
    return rows[order], merged_weights, np.where(is_successful, codes, codes[is_successful.argmax()])[order]
