"""Initial latent variables for a sample of scaled rows."""

import functools
import threading

import numpy as np

from itcore.linalg.dense import compute_orthonormal_basis
from itcore.preprocessing.neighbours import find_neighbours
from itnet.training.network.angle_extraction import extract_angles
from itnet.training.network.graph import MAX_GRAPH_ROWS, Isomap, select_most_complete
from itnet.training.preprocessing.scaling import fit_standard_scaling

MANY_NEIGHBOURS, FEW_NEIGHBOURS = 16, 8
MAX_GRAPH_INPUTS = 4  # the subsample has too few rows to resolve a manifold of more dimensions
N_PROBES, N_PROBE_NEIGHBOURS = 100, 4
MAX_COORDINATES = 12
MAX_SHARED_MISSING_FRACTION = 0.05


class Embedder:
    """Embeds `rows` (n_samples, n_outputs). `circular` lists the latent variables that are angles.

    Threads may share it: each cached result has a random generator of its own, so their order does not matter.
    """

    def __init__(self, rows: np.ndarray, circular: tuple[int, ...], seed: int, n_threads: int) -> None:
        self.rows, self.circular, self.seed, self.n_threads = rows, circular, seed, n_threads
        self._scores: dict[int, np.ndarray] = {}
        self._isomaps: dict[int, Isomap] = {}
        self._isomap_lock = threading.Lock()

    def embed_rows(
        self, method: str, n_inputs: int, rng: np.random.Generator, n_neighbours: int = MANY_NEIGHBOURS
    ) -> np.ndarray:
        """Return latent variables (n_samples, n_inputs) by the method "pca", "graph" or "random"."""
        # An angle takes two coordinates, which may come after an extra one that bends its circle.
        n_axes = n_inputs + 2 * len(self.circular)
        if method == "graph":
            axes = self._get_isomap(n_neighbours).embed_rows(n_axes, rng)
        elif method == "random":
            axes = np.nan_to_num(self.rows) @ rng.standard_normal((self.rows.shape[1], n_axes))
        else:
            axes = self.get_pca_scores(n_axes)
        return standardize_latent(extract_angles(axes, n_inputs, self.circular), self.circular)

    def _get_isomap(self, n_neighbours: int) -> Isomap:
        with self._isomap_lock:
            if n_neighbours not in self._isomaps:
                arguments = n_neighbours, not self.circular, np.random.default_rng(self.seed), self.n_threads
                self._isomaps[n_neighbours] = Isomap(self._coordinates, *arguments)
            return self._isomaps[n_neighbours]

    def measure_folding(self, latent: np.ndarray) -> float:
        """Return the squared distance in the data between neighbours in `latent`, over that between true ones."""
        selected, true_distance = self._true_neighbours
        if self.circular:
            angles = latent[:, self.circular]
            latent = np.hstack([np.delete(latent, self.circular, axis=1), np.cos(angles), np.sin(angles)])
        return self._sum_neighbour_distances(latent, selected) / max(true_distance, 1e-30)

    @functools.cached_property
    def _coordinates(self) -> np.ndarray:
        """The rows, or their leading PCA scores, which have about the same neighbours."""
        is_wide = self.rows.shape[1] > 1.5 * MAX_COORDINATES
        return self.get_pca_scores(MAX_COORDINATES) if is_wide else self.rows

    @functools.cached_property
    def _true_neighbours(self) -> tuple[np.ndarray, float]:
        selected = select_most_complete(self.rows, MAX_GRAPH_ROWS)
        return selected, self._sum_neighbour_distances(self._coordinates, selected)

    def _sum_neighbour_distances(self, coordinates: np.ndarray, selected: np.ndarray) -> float:
        """Sum the squared distances from some of the rows `selected` to their neighbours by `coordinates`."""
        probes = selected[:: max(1, len(selected) // N_PROBES)]
        n_neighbours = min(N_PROBE_NEIGHBOURS + 1, len(selected))
        nearest = find_neighbours(coordinates[probes], coordinates[selected], n_neighbours, self.n_threads)[0][:, 1:]
        return float(np.nansum((self.rows[selected[nearest]] - self.rows[probes, None]) ** 2))

    def get_pca_scores(self, n_axes: int) -> np.ndarray:
        """All sizes share the scores of nearly complete rows. Many missing values call for the lowest rank."""
        is_shared = np.count_nonzero(np.isnan(self.rows)) < MAX_SHARED_MISSING_FRACTION * self.rows.size
        rank = max(n_axes, min(MAX_COORDINATES, self.rows.shape[1] // 2)) if is_shared else n_axes
        if rank not in self._scores:
            self._scores[rank] = compute_pca_scores(self.rows, rank, np.random.default_rng(self.seed))
        return self._scores[rank][:, :n_axes]


def standardize_latent(latent: np.ndarray, circular: tuple[int, ...] = ()) -> np.ndarray:
    standardized = fit_standard_scaling(latent).transform(latent).astype(np.float32)
    standardized[:, circular] = latent[:, circular]
    return standardized


def compute_pca_scores(X: np.ndarray, n_components: int, rng: np.random.Generator) -> np.ndarray:
    """Return leading PCA scores by subspace iteration, in linear time. Each iteration re-imputes missing values."""
    missing = np.flatnonzero(np.isnan(X))
    filled = X.copy()
    filled.put(missing, 0)
    basis = rng.standard_normal((X.shape[1], min(max(n_components + 2, 9), X.shape[1])), np.float32)
    scores = filled @ basis
    for _ in range(3 + min(3, 20 * len(missing) // X.size)):
        basis = compute_orthonormal_basis((filled.T @ scores).astype(float)).astype(np.float32)
        scores = filled @ basis
        axes = np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :n_components]
        if len(missing):
            filled.put(missing, (scores @ axes @ (basis @ axes).T).take(missing))
    return scores @ axes
