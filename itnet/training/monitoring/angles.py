"""Finds the columns that are angles, and unwraps them as `itcore.monitoring.residuals` does."""

from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from itnet.runtime.angles import NO_ANGLES, Angles
from itnet.runtime.table import Columns
from itnet.training.preprocessing.angles import DEGREES_PER_TURN, parse_angles

END_MARGIN = 10  # degrees within which an angle's extremes span a full turn
MIN_AGREEMENT = 0.7  # the mean resultant length of the difference between two angles that turn together


def find_angles(angles: Any, columns: Columns, values: np.ndarray, is_contiguous: np.ndarray) -> Angles:
    """Return the named angles, or for "auto" the columns that span 360 and step from one end to the other."""
    if isinstance(angles, str) and angles == "auto":
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        has_start = (np.abs(low) < END_MARGIN) | (np.abs(low + DEGREES_PER_TURN / 2) < END_MARGIN)
        spanning = np.flatnonzero(has_start & (np.abs(high - low - DEGREES_PER_TURN) < END_MARGIN))
        steps = np.abs(np.diff(values[:, spanning], axis=0))[is_contiguous[1:]]
        n_wraps, n_halfway = (
            (steps > DEGREES_PER_TURN - 40).sum(axis=0),
            (np.abs(steps - DEGREES_PER_TURN / 2) < 20).sum(axis=0),
        )
        n_small = ((steps > 1) & (steps < 40)).sum(axis=0)  # few, in a signal that only switches between its ends
        angles = spanning[(n_wraps > 2 * n_halfway + 3) & (n_small > n_wraps)].tolist()
    return NO_ANGLES if angles is None else parse_angles(angles, columns, values)


def group_angles(values: np.ndarray, angles: Angles) -> tuple[np.ndarray, np.ndarray]:
    """Return each angle's group, and its mean direction, taken so that it is centred like the rest of its group."""
    points = _to_unit_circle(values[:, angles.columns] / angles.periods)
    products, counts = points.T @ points.conj(), np.abs(points).T @ np.abs(points)
    groups = connected_components(np.abs(products) > MIN_AGREEMENT * counts)[1].astype(np.int64)
    sums = points.sum(axis=0)
    for group in set(groups):
        members = np.flatnonzero(groups == group)
        offsets = np.linalg.eigh(products[np.ix_(members, members)])[1][:, -1]
        sums[members] = offsets * (offsets.conj() @ sums[members])
    return groups, np.angle(sums) / (2 * np.pi) * angles.periods


def unwrap_angles(values: np.ndarray, angles: Angles, groups: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return `values` with each angle shifted by whole turns to the mean direction of its group in that row."""
    if not len(angles):
        return values
    turns = (values[:, angles.columns] - directions) / angles.periods
    reference = np.angle(_to_unit_circle(turns) @ (groups[:, None] == groups)) / (2 * np.pi)
    unwrapped = values.copy()
    unwrapped[:, angles.columns] -= np.rint(turns - reference) * angles.periods
    return unwrapped


def _to_unit_circle(turns: np.ndarray) -> np.ndarray:
    """A missing value becomes zero."""
    return np.exp(2j * np.pi * np.nan_to_num(turns)) * (turns == turns)
