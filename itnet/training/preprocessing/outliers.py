"""Outlier detection: separates spikes, which would bias a least-squares fit, from rare operating states.

Three detectors propose candidates, in the order in which a fit can run them: per-column thresholds before scaling,
linear regression before there is a network, and then the network's residuals. A candidate is a spike only if it is
brief and independent of other columns' candidates. `cells` are sorted flat indices into an (n_rows, n_columns) matrix.
"""

from typing import NamedTuple

import numpy as np

from itcore.parallel import default_threads
from itcore.preprocessing.cooccurrence import find_linked_rows
from itcore.preprocessing.sentinels import classify_sentinels, match_known_sentinels
from itnet.runtime.network.net import Net
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import iter_row_blocks
from itnet.runtime.threads import TASK_CELLS, map_in_threads
from itnet.training.preprocessing.scaling import compute_quantiles

MIN_ROWS = 40  # for detecting outliers at all
MIN_RUN_LENGTH = 3  # consecutive rows that make an excursion persistent
MAX_SCALED_VALUE = 1e4  # values are clipped to this for projection
# In widths of the central 95%: the limit for any value, and for a persistent excursion of many columns.
MAX_DISTANCE, MAX_PLANT_STATE_DISTANCE = 100, 1e6
MAX_REGRESSION_ITERATIONS, MAX_MASKING_ITERATIONS = 8, 6
MAX_GROUP_SIZE = 64  # columns regressed on each other, which keeps the cost linear in n_columns
MAX_PROBE_ROWS = 1000  # that show whether spikes may be frequent
MIN_SPIKE_FRACTION = 0.005  # of a column's values; fewer spikes do not affect model selection
MIN_SPIKE_SIZE, MIN_SPIKE_Z_SCORE = 1.5, 4  # in standard deviations of the column, and of its residuals


class OutlierThresholds(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    width: np.ndarray  # of the central 95%


class RobustProjection(NamedTuple):
    latent: np.ndarray  # (n_rows, n_latent)
    errors: np.ndarray  # (n_rows,) squared errors, excluding outliers
    outlier_cells: np.ndarray


def compute_thresholds(values: np.ndarray) -> OutlierThresholds:
    """Extend each column's central 95% by its width on each side, which is six standard deviations of a Gaussian.

    The central 70% caps the thresholds, in case spikes are frequent enough to widen the central 95%.
    """
    values_without_sentinels = np.where(match_known_sentinels(values), np.nan, values)
    low, inner_low, inner_high, high = compute_quantiles(values_without_sentinels, 0.025, 0.15, 0.85, 0.975)
    width, margin = high - low, np.where(inner_high > inner_low, 4 * (inner_high - inner_low), np.inf)
    # An almost constant column, such as a closed valve, has no range from which to set thresholds.
    is_testable = (width > 0) & ((~np.isnan(values)).sum(axis=0) >= MIN_ROWS)
    low, high = np.maximum(low - width, inner_low - margin), np.minimum(high + width, inner_high + margin)
    return OutlierThresholds(np.where(is_testable, low, -np.inf), np.where(is_testable, high, np.inf), width)


def find_extreme_cells(values: np.ndarray, thresholds: OutlierThresholds, n_threads: int) -> np.ndarray:
    """Return the cells of the spikes and sentinels that are outside the thresholds."""
    n_columns = values.shape[1]

    def search_block(block: slice) -> np.ndarray:
        rows = values[block]
        return block.start * n_columns + np.flatnonzero((rows < thresholds.low) | (rows > thresholds.high))

    blocks = list(iter_row_blocks(len(values), n_columns, TASK_CELLS))
    cells = np.concatenate(map_in_threads(search_block, blocks, n_threads))
    rows, columns = np.divmod(cells, n_columns)
    midpoint = (thresholds.low[columns] + thresholds.high[columns]) / 2
    distance = np.abs(values[rows, columns] - midpoint) / thresholds.width[columns]
    is_independent, is_brief = _are_independent(cells, *values.shape), ~_are_persistent(values, cells, midpoint)
    is_too_far = distance > np.where(is_independent | is_brief, MAX_DISTANCE, MAX_PLANT_STATE_DISTANCE)
    return cells[(is_independent & is_brief) | is_too_far | classify_sentinels(rows, values[rows, columns])]


def find_frequent_spikes(values: np.ndarray, is_tested: np.ndarray) -> np.ndarray:
    """Return the cells of the spikes that linear regression finds, provided that most tested columns have many.

    Candidates in only a few columns are more often the heavy tail of a real process, which the model should fit.
    """
    n_rows, n_columns = values.shape
    low, median, high = compute_quantiles(values[:: 1 + n_rows // 500], 0.15, 0.5, 0.85).astype(np.float32)
    columns, std = np.flatnonzero(is_tested & (high > low)), (high - low) / 2
    n_groups = -(-len(columns) // MAX_GROUP_SIZE)
    groups = [columns[first::n_groups] for first in range(n_groups)]

    def flag_candidates(rows: np.ndarray, group: np.ndarray, max_iter: int) -> np.ndarray:
        return _flag_regression_outliers((rows[:, group] - median[group]) / std[group], max_iter)

    probes = values[:: 1 + n_rows // MAX_PROBE_ROWS]
    if not groups or np.median(flag_candidates(probes, groups[0], 1).mean(axis=0)) < MIN_SPIKE_FRACTION / 2:
        return np.empty(0, np.intp)
    is_candidate = np.zeros(values.shape, bool)
    for group in groups:
        is_candidate[:, group] = flag_candidates(values, group, MAX_REGRESSION_ITERATIONS)
    cells = np.flatnonzero(is_candidate)
    cells = cells[_are_spikes(values, cells, median[cells % n_columns])]
    counts = np.bincount(cells % n_columns, minlength=n_columns)[columns]
    return cells if np.median(counts) >= max(MIN_SPIKE_FRACTION * n_rows, 3) else cells[:0]


def _flag_regression_outliers(scaled: np.ndarray, max_iter: int) -> np.ndarray:
    """Alternate between ridge regression of each column on the others and replacement of the outlying values."""
    is_missing, identity = np.isnan(scaled), np.eye(scaled.shape[1], dtype=np.float32)
    imputed = np.where(is_missing, 0, scaled.clip(-3, 3))
    for _ in range(max_iter):
        precision = np.linalg.inv(imputed.T @ imputed / len(scaled) + identity)
        weighted_residuals = imputed @ precision
        errors = np.abs(scaled - imputed + weighted_residuals / precision.diagonal())
        error_std = 1.48 * compute_quantiles(errors[:: 1 + len(scaled) // 500], 0.5)[0]
        is_outlier = errors > np.maximum(MIN_SPIKE_Z_SCORE * error_std, MIN_SPIKE_SIZE).astype(np.float32)
        if np.count_nonzero(is_outlier) < MIN_SPIKE_FRACTION / 2 * scaled.size:
            break
        imputed = np.where(is_outlier | is_missing, imputed - weighted_residuals, scaled)
    return is_outlier


def compute_residual_limits(residuals: np.ndarray, column_std: np.ndarray) -> np.ndarray:
    """Return each column's residual limit: six standard deviations of its residuals, and at least column_std / 2."""
    q75, q95 = np.nan_to_num(compute_quantiles(np.abs(residuals), 0.75, 0.95))
    return np.maximum(np.minimum(3 * q95, 12 * q75), 0.5 * column_std)  # q95 is itself a spike if 5% of cells are


def project_robustly(
    values: np.ndarray, suspects: np.ndarray, net: Net, scaling: Scaling, limits: np.ndarray | None, n_threads: int
) -> RobustProjection:
    """Project all rows with their outliers masked.

    With residual `limits`, outliers are detected anew, starting from `suspects`; without, `suspects` are the outliers.
    """
    (n_rows, n_columns), n_latent = values.shape, net.n_inputs
    projector = net.create_projector(scaling.centre, scaling.scale)
    inverse_limits = np.zeros(n_columns, np.float32) if limits is None else (1 / limits).astype(np.float32)
    results = np.empty((n_rows, n_latent + 2), np.float32)  # latent variables, squared error, max(residual / limit)
    has_suspect = np.zeros(n_rows, bool)
    has_suspect[suspects // n_columns] = True
    blocks = list(iter_row_blocks(n_rows, n_columns, TASK_CELLS))
    # Threads that take whole blocks also share the NumPy work, but need several blocks each to stay balanced.
    n_threads = n_threads or default_threads()
    n_block_threads, n_kernel_threads = (n_threads, 1) if len(blocks) >= 4 * n_threads else (1, n_threads)

    def project_block(block: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidate cells, and the network's values for them."""
        indices = np.arange(block.start, block.stop)
        masked = mask_cells(np.array(values[block]), indices, suspects) if has_suspect[block].any() else values[block]
        projector.project_with_errors(masked, inverse_limits, results[block], n_kernel_threads)
        indices = indices[(results[block, -1] > 1) | has_suspect[block]]
        if limits is None or not len(indices):
            return np.empty(0, np.intp), np.empty(0)
        scaled = np.clip(scaling.transform(values[indices]), -MAX_SCALED_VALUE, MAX_SCALED_VALUE).astype(np.float32)
        masked = mask_cells(scaled.copy(), indices, suspects)
        is_candidate, estimates = _flag_network_outliers(scaled, masked, net, limits, n_kernel_threads)
        rows, columns = np.nonzero(is_candidate)
        return indices[rows] * n_columns + columns, scaling.inverse_transform(estimates)[rows, columns]

    candidates, expected = zip(*map_in_threads(project_block, blocks, n_block_threads))
    cells = suspects
    if limits is not None:
        cells = np.concatenate(candidates)
        cells = cells[_are_spikes(values, cells, np.concatenate(expected)) | np.isin(cells, suspects)]
        changed_rows = np.unique(np.setxor1d(cells, suspects) // n_columns)
        for block in iter_row_blocks(len(changed_rows), n_columns):
            indices = changed_rows[block]
            masked = mask_cells(np.asarray(values[indices]), indices, cells)
            results[indices] = projector.project_with_errors(
                masked, inverse_limits, np.empty((len(indices), n_latent + 2)), n_threads
            )
    return RobustProjection(results[:, :n_latent], np.nan_to_num(results[:, n_latent]), cells)


def _flag_network_outliers(
    scaled: np.ndarray, masked: np.ndarray, net: Net, limits: np.ndarray, n_threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Mask each row's largest residuals in `masked` until the others are within `limits`.

    Returns which masked values of `scaled` then exceed their limits, and the reconstruction.
    """
    estimates, active = np.empty_like(scaled), np.arange(len(scaled))
    inverse_limits = (1 / limits).astype(np.float32)
    for _ in range(MAX_MASKING_ITERATIONS):
        estimates[active] = reconstruction = net.reconstruct(masked[active], n_threads)
        ratios = np.abs(reconstruction - masked[active]) * inverse_limits
        max_ratio = np.fmax.reduce(ratios, axis=1)
        active, ratios, max_ratio = active[max_ratio > 1], ratios[max_ratio > 1], max_ratio[max_ratio > 1]
        if not len(active):
            break
        rows, columns = np.nonzero(ratios >= np.maximum(0.8 * max_ratio, 1)[:, None])
        masked[active[rows], columns] = np.nan
    return np.isnan(masked) & ~np.isnan(scaled) & ~(np.abs(estimates - scaled) <= limits), estimates


def mask_cells(block: np.ndarray, row_indices: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Set `cells` to NaN in place in `block`, which holds the matrix's rows `row_indices` (sorted), and return it."""
    if len(cells) and len(row_indices):
        n_columns = block.shape[1]
        start, stop = np.searchsorted(cells, [row_indices[0] * n_columns, (row_indices[-1] + 1) * n_columns])
        rows, columns = np.divmod(cells[start:stop], n_columns)
        block_rows = np.searchsorted(row_indices, rows)
        is_in_block = row_indices[block_rows] == rows
        block[block_rows[is_in_block], columns[is_in_block]] = np.nan
    return block


def _are_spikes(values: np.ndarray, cells: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return which candidate cells are brief and independent."""
    has_neighbour = np.isin(cells - values.shape[1], cells) | np.isin(cells + values.shape[1], cells)
    return _are_independent(cells, *values.shape) & ~(_are_persistent(values, cells, expected) & has_neighbour)


def _are_persistent(values: np.ndarray, cells: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return which cells are in a run of MIN_RUN_LENGTH rows with similar deviations from `expected`."""
    rows, columns = np.divmod(cells, values.shape[1])
    window = rows + np.arange(1 - MIN_RUN_LENGTH, MIN_RUN_LENGTH)[:, None]
    with np.errstate(all="ignore"):
        ratios = (values[np.clip(window, 0, len(values) - 1), columns] - expected) / (values[rows, columns] - expected)
    is_similar = (ratios > 0.4) & (ratios < 2.5) & (window >= 0) & (window < len(values))
    return np.any([is_similar[start : start + MIN_RUN_LENGTH].all(axis=0) for start in range(MIN_RUN_LENGTH)], axis=0)


def _are_independent(cells: np.ndarray, n_rows: int, n_columns: int) -> np.ndarray:
    """Return False for rows with more cells than a Poisson count allows, or with columns that often occur together."""
    if not len(cells):
        return np.zeros(0, bool)
    _, rows, row_counts = np.unique(cells // n_columns, return_inverse=True, return_counts=True)
    poisson_mean = np.clip(-np.log(1.001 - len(row_counts) / n_rows), 0.02 * n_columns, 0.08 * n_columns)
    is_plausible = row_counts <= min(n_columns - 1, 1.5 + poisson_mean + 3.5 * np.sqrt(poisson_mean))
    is_kept = is_plausible[rows]
    is_plausible[find_linked_rows(rows[is_kept], cells[is_kept] % n_columns, n_columns)] = False
    return is_plausible[rows]
