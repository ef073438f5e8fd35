"""The embedding of scaled rows that preserves their distances along a neighbour graph."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from itcore.preprocessing.neighbours import find_neighbours
from itnet.training.network.reparameterization import select_evenly

MAX_GRAPH_ROWS = 1600
N_LANDMARKS = 20
CLUSTER_MARGIN = 1.7  # the radius that a cluster keeps clear, relative to its RMS radius
N_SEPARATION_STEPS = 20
MIN_CLUSTER_ROWS, MAX_CLUSTERS = 6, 30
MAX_SQUARED_DISTANCE = 1e6  # between rows with no column in common


class Isomap:
    """Landmark Isomap of the most complete rows of `X`. Every other row takes the position of its nearest one."""

    def __init__(
        self, X: np.ndarray, n_neighbours: int, is_mutual: bool, rng: np.random.Generator, n_threads: int
    ) -> None:
        members = select_most_complete(X, MAX_GRAPH_ROWS)
        n_neighbours = min(n_neighbours, 4 + len(members) // 50, len(members) - 1)
        graph, labels = _build_neighbour_graph(X[members], n_neighbours, is_mutual, n_threads)
        self.axes = _embed_graph(graph, rng)
        clusters = [
            np.flatnonzero(labels == label) for label in range(labels.max() + 1) if 0 < labels.max() < MAX_CLUSTERS
        ]
        self.clusters = [(rows, _embed_graph(graph[rows][:, rows], rng)) for rows in clusters]
        self.nearest_member = np.empty(len(X), np.intp)
        self.nearest_member[members] = np.arange(len(members))
        if len(others := np.setdiff1d(np.arange(len(X)), members, assume_unique=True)):
            self.nearest_member[others] = find_neighbours(X[others], X[members], 1, n_threads)[0][:, 0]

    def embed_rows(self, n_axes: int, rng: np.random.Generator) -> np.ndarray:
        """The distances between clusters set the leading axes, which may show a cluster edge-on or over another.

        So each cluster has its own embedding, rotated to match, and is moved clear of the others.
        """
        embedding = self.axes[:, :n_axes].copy()
        if self.clusters:
            centres = np.array([embedding[rows].mean(axis=0) for rows, _ in self.clusters])
            radii = np.array([np.linalg.norm(axes[:, :n_axes]) / np.sqrt(len(rows)) for rows, axes in self.clusters])
            for (rows, axes), centre in zip(self.clusters, _separate_spheres(centres, CLUSTER_MARGIN * radii)):
                left, _, right = np.linalg.svd(axes[:, :n_axes].T @ embedding[rows], full_matrices=False)
                embedding[rows] = centre + axes[:, :n_axes] @ left @ right
        embedding += 1e-3 * embedding.std() * rng.standard_normal(embedding.shape)  # no axis may be constant
        return embedding[self.nearest_member]


def _embed_graph(graph: sparse.csr_array, rng: np.random.Generator) -> np.ndarray:
    """Return centred coordinates (n_nodes, n_landmarks), in decreasing order of variance, for a connected graph."""
    landmarks = rng.choice(graph.shape[0], min(N_LANDMARKS, graph.shape[0]), replace=False)
    paths = csgraph.dijkstra(graph, indices=landmarks) ** 2
    paths -= paths[:, landmarks].mean(axis=1, keepdims=True)
    paths -= paths.mean(axis=0)
    eigenvalues, axes = np.linalg.eigh(paths[:, landmarks])
    coordinates = paths.T @ axes / np.sqrt(np.maximum(-2 * eigenvalues, -1e-2 * eigenvalues[0] + 1e-30))
    return coordinates - coordinates.mean(axis=0)


def _separate_spheres(centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return centres at which the spheres hardly overlap."""
    for _ in range(N_SEPARATION_STEPS):
        offsets = centres[:, None] - centres
        distances = np.linalg.norm(offsets, axis=2) + 1e-30
        overlaps = np.maximum(radii[:, None] + radii - distances, 0)
        centres = centres + np.einsum("ij,ijk->ik", 0.4 * overlaps / distances, offsets)
    return centres


def select_most_complete(X: np.ndarray, max_rows: int) -> np.ndarray:
    """Return at most `max_rows` evenly spaced indices, from the quarter or more with most observed values."""
    n_observed = X.shape[1] - np.count_nonzero(np.isnan(X), axis=1)
    min_observed = min(np.sort(n_observed)[3 * (len(X) - 1) // 4], 0.9 * n_observed.max()) if len(X) > 200 else 0
    selected = np.flatnonzero(n_observed >= min(min_observed, 20))
    return selected[select_evenly(len(selected), max_rows)]


def _build_neighbour_graph(
    X: np.ndarray, n_neighbours: int, is_mutual: bool, n_threads: int
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the neighbour graph, connected by the shortest edges, and each row's cluster without those edges.

    One-sided edges can be short cuts, and `is_mutual` drops them; but they also close a sparsely sampled loop.
    """

    def build_graph(sources: np.ndarray, targets: np.ndarray, distances: np.ndarray) -> sparse.csr_array:
        lengths = np.sqrt(distances.clip(1e-10, MAX_SQUARED_DISTANCE), dtype=float)
        return sparse.csr_array((lengths, (sources.astype(np.int32), targets.astype(np.int32))), (len(X), len(X)))

    nearest, distances = find_neighbours(X, X, n_neighbours + 1, n_threads)
    near = build_graph(np.repeat(np.arange(len(X)), n_neighbours + 1), nearest.ravel(), distances.ravel())
    graph, tree = near.minimum(near.T) if is_mutual else near, csgraph.minimum_spanning_tree(near).tocoo()
    labels = csgraph.connected_components(graph, directed=False)[1]
    is_fragment = np.bincount(labels)[labels] < MIN_CLUSTER_ROWS
    joins = is_fragment[tree.row] | is_fragment[tree.col]
    clusters = graph + build_graph(tree.row[joins], tree.col[joins], tree.data[joins])
    cluster_labels = csgraph.connected_components(clusters, directed=False)[1]
    graph = graph.maximum(tree)
    n_labels, labels = csgraph.connected_components(graph, directed=False)
    bridges = []
    for label in range(n_labels - 1):
        inside, others = np.flatnonzero(labels == label), np.flatnonzero(labels > label)
        nearest, distances = (result[:, 0] for result in find_neighbours(X[others], X[inside], 1, n_threads))
        order = np.argsort(distances)
        closest = order[np.unique(labels[others[order]], return_index=True)[1]]
        bridges.append((inside[nearest[closest]], others[closest], distances[closest]))
    if bridges:
        graph = graph.maximum(build_graph(*map(np.concatenate, zip(*bridges))))
    return graph.maximum(graph.T), cluster_labels
