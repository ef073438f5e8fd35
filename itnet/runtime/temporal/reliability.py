"""Detection of gaps that are better left empty than filled."""

import numpy as np

MAX_STD_RATIO = 0.8  # of a gap's root-mean-square standard deviation to its column's
CONSTANT_STD = 1e-15  # above the standard deviation that the gate gives a constant column
MAX_EMPTY_ROWS = 12
N_COMPONENTS, MAX_SAMPLE_ROWS, MAX_SCORE = 4, 2000, 30.0
MIN_SUPPORT_ROWS = 5  # a column must have this many readings in an operating state to know it
RANGE_MARGIN = 0.25  # as a fraction of the range


def find_unreliable_cells(
    values: np.ndarray, filled: np.ndarray, std: np.ndarray, column_std: np.ndarray
) -> np.ndarray:
    """Return which missing cells of `values` have an unreliable estimate in `filled`. There are three causes.

    - The gap's estimates are on average little better than the column's mean.
    - No sensor has a reading for over MAX_EMPTY_ROWS rows, so the plant may have been shut down in between.
    - The other sensors show an operating state, such as a shutdown, in which this sensor has no readings.
    """
    is_missing = np.isnan(values)
    is_empty_row = is_missing.all(axis=1)
    labels = _label_runs(is_empty_row)
    is_unreliable = np.zeros(values.shape, bool)
    is_unreliable[is_empty_row] = (np.bincount(labels)[labels] > MAX_EMPTY_ROWS)[:, None]
    scores = _compute_state_scores(filled, column_std)
    order = np.argsort(scores, axis=1)
    for column in np.flatnonzero(is_missing.any(axis=0)):
        is_gap = np.ascontiguousarray(is_missing[:, column])
        labels = _label_runs(is_gap)
        variances = np.bincount(labels, std[is_gap, column] ** 2) / np.bincount(labels)
        is_uninformative = variances[labels] > max(MAX_STD_RATIO * column_std[column], CONSTANT_STD) ** 2
        is_unreliable[is_gap, column] |= is_uninformative | _find_unseen_states(scores, order, is_gap)
    return is_unreliable


def _label_runs(mask: np.ndarray) -> np.ndarray:
    """Return the index of the run of each True element."""
    return np.cumsum(np.diff(np.flatnonzero(mask), prepend=-2) > 1) - 1


def _compute_state_scores(filled: np.ndarray, column_std: np.ndarray) -> np.ndarray:
    """Return the leading principal component scores, (n_components, n_rows)."""
    step, is_varying = -(-len(filled) // MAX_SAMPLE_ROWS), column_std > 0
    scaled = filled[:, is_varying] / column_std[is_varying]
    scaled = (scaled - np.median(scaled[::step], axis=0)).clip(-MAX_SCORE, MAX_SCORE)
    sample = scaled[::step] - scaled[::step].mean(axis=0)
    return np.linalg.eigh(sample.T @ sample)[1][:, -N_COMPONENTS:].T @ scaled.T


def _find_unseen_states(scores: np.ndarray, order: np.ndarray, is_gap: np.ndarray) -> np.ndarray:
    """Return, for the rows in gaps, whether a score is far outside its range in the rows with readings.

    `order` sorts each row of `scores`.
    """
    observed = order[~is_gap[order]].reshape(len(order), np.count_nonzero(~is_gap))
    if observed.shape[1] < 4 * MIN_SUPPORT_ROWS:  # too few to define a range; the model may know the column
        return np.zeros(is_gap.sum(), bool)
    ranks = [MIN_SUPPORT_ROWS - 1, -MIN_SUPPORT_ROWS]
    low, high = np.take_along_axis(scores, observed[:, ranks], axis=1).T[:, :, None]
    # The range of few readings falls short of the whole range.
    margin = (RANGE_MARGIN + 4 * MIN_SUPPORT_ROWS / observed.shape[1]) * (high - low)
    return ((scores[:, is_gap] < low - margin) | (scores[:, is_gap] > high + margin)).any(axis=0)
