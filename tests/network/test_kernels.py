"""The network's kernels against NumPy, finite differences and dense solves."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import add_missing_values, compute_numerical_jacobian, compute_residuals, create_random_net, decode
from scipy.optimize import least_squares

from itcore import tiles
from itcore.linalg import dense
from itcore.network.projection import Projector
from itcore.network.regression import compute_normal_equations
from itcore.network.training_kernel import TrainingKernel
from itcore.optimize import first_order
from itcore.preprocessing import sampling
from itcore.preprocessing.cooccurrence import find_linked_rows
from itcore.preprocessing.neighbours import find_neighbours
from itnet.runtime.scaling import Scaling
from itnet.training.network.marquardt import LevenbergMarquardt
from itnet.training.network.shard import NetworkShard
from itnet.training.network.subspace import Subspace
from itnet.training.preprocessing.splits import sample_strata
from itnet.training.solvers import Lbfgs

few_examples = settings(max_examples=25, deadline=None, derandomize=True, database=None)
hidden_sizes, output_sizes = st.sampled_from([0, 1, 5, 17]), st.integers(6, 20)
circular_sets = st.sampled_from([(0,), (1,), (0, 1)])
nets = st.tuples(st.integers(1, 4), hidden_sizes, output_sizes, st.booleans(), st.booleans()) | st.tuples(
    st.integers(2, 3), hidden_sizes, output_sizes, st.just(False), st.booleans(), circular_sets
)


class Problem:
    def __init__(self, sizes, rows, missing_fraction=0.2, weighted=True, prior=0.05, threads=0):
        rng = np.random.default_rng(rows)
        self.net, self.prior = create_random_net(rng, *sizes), prior
        self.x = rng.standard_normal((rows, sizes[0]))
        self.targets = add_missing_values(
            decode(self.net, self.x) + 0.05 * rng.standard_normal((rows, sizes[2])), missing_fraction
        )
        self.targets = np.round(self.targets * 4096) / 4096  # as shards round them
        self.row_weights = 0.5 + rng.random(rows) if weighted else np.ones(rows)
        self.latent = tiles.pack(self.x, padding=0)
        packed_weights = tiles.pack(self.row_weights[:, None], padding=0) if weighted else None
        self.kernel = TrainingKernel(
            self.net.shape, rows, tiles.pack(self.targets), self.latent, packed_weights, prior, threads
        )

    def compute_gradient(self):
        """A step of zero leaves the latent gradient as the first gradient difference."""
        state = np.concatenate([self.latent, *[0 * self.latent] * 3], axis=1)
        *evaluation, _ = self.kernel.try_step(self.net.weights, (np.zeros(3, np.float32), 0, -1), state, 1)
        return *evaluation, np.split(state, 4, axis=1)[2]

    def compute_residuals(self, point):
        weights, x = np.split(point, [len(self.net.weights)])
        return compute_residuals(self.net, weights, x.reshape(self.x.shape), self.targets, self.row_weights, self.prior)

    def linearize(self, x):
        point = np.append(self.net.weights, x)
        return self.compute_residuals(point), compute_numerical_jacobian(self.compute_residuals, point)


@few_examples
@given(nets, st.integers(1, 60), st.booleans())
def test_gradient_matches_finite_differences(sizes, rows, weighted):
    problem = Problem(sizes, rows, weighted=weighted)
    _, loss, gradient, latent_gradient = problem.compute_gradient()
    errors, jacobian = problem.linearize(problem.x)
    assert loss == pytest.approx(errors @ errors, rel=1e-4)
    assert_allclose(np.append(gradient, tiles.unpack(latent_gradient, rows)), errors @ jacobian, atol=2e-4)


def test_descent_and_rprop_move_latent_against_the_gradient():
    problem = Problem((2, 5, 9), 70, weighted=False)
    latent_gradient, start = problem.compute_gradient()[3], problem.latent.copy()
    problem.kernel.apply_gradient_step(problem.net.weights, 0.1)
    assert_allclose(problem.latent, start - 0.1 * latent_gradient, atol=1e-6)
    problem.latent[:] = start
    state = tiles.allocate(70, 4)
    state[:, :2] = 0.01
    problem.kernel.apply_rprop_step(problem.net.weights, state)
    assert_allclose(problem.latent, start - 0.01 * np.sign(latent_gradient), atol=1e-6)


def test_rprop_steps_grow_halve_and_skip():
    rule, weights, path = first_order.RpropSteps(1, 0.1), np.zeros(1), []
    for gradient in (1.0, 2.0, -1.0, -1.0):
        rule.update_weights(weights, np.array([gradient]))
        path.append(weights[0])
    assert_allclose(path, [-0.1, -0.22, -0.22, -0.16], rtol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_lbfgs_follows_dense_bfgs_updates_of_weights_and_latent_together(weighted):
    problem, history, backtracked = Problem((2, 5, 9), 53, weighted=weighted), [], False
    rows = NetworkShard(problem.targets, problem.row_weights)
    rows.set_scaling(Scaling(np.zeros(9), np.ones(9)))
    rows.set_latent(problem.net, problem.x + 1, np.arange(53))
    rows.set_prior(problem.prior)
    rows.prepare_lbfgs(1)
    solver, point = Lbfgs(rows, problem.net.weights), np.append(problem.net.weights, problem.x + 1)
    for _ in range(30):
        errors = problem.compute_residuals(point)
        gradient = errors @ compute_numerical_jacobian(problem.compute_residuals, point)
        history.append([point, gradient])
        pairs = np.diff(history, axis=0)[-Lbfgs.MEMORY :]
        s, y = pairs[-1] if len(pairs) else (0.1 * gradient / np.linalg.norm(gradient), gradient)
        inverse = np.eye(len(point)) * (s @ y) / (y @ y)
        for s, y in pairs:
            side = np.eye(len(point)) - np.outer(s, y) / (s @ y)
            inverse = side @ inverse @ side.T + np.outer(s, s) / (s @ y)
        step = -inverse @ gradient
        while np.sum(problem.compute_residuals(point + step) ** 2) > errors @ errors:
            step, backtracked = Lbfgs.BACKTRACK_FACTOR * step, True
        solver.step()
        expected, point = point + step, np.append(solver.weights, rows.unpack_latent())
        assert_allclose(point, expected, atol=2e-3 * np.abs(step).max())
    assert backtracked


def test_diverged_weights_are_not_treated_as_missing_values():
    problem = Problem((2, 5, 9), 20)
    assert np.isnan(problem.kernel.apply_gradient_step(problem.net.weights * np.nan, 0)[1])


def test_passes_do_not_depend_on_the_thread_count():
    def results(threads):
        problem = Problem((3, 11, 20), 9000, threads=threads)
        return problem.kernel.optimize_latent(problem.net.weights, np.zeros_like(problem.latent), 3, 1.0)

    for one, three in zip(results(1), results(3)):
        assert_array_equal(one, three)


@pytest.mark.parametrize("sizes", [(2, 4, 7), (1, 0, 5), (2, 3, 8, True, True), (2, 4, 7, False, False, (1,))])
def test_marquardt_step_matches_a_dense_solve_with_missing_values_and_weights(sizes):
    problem = Problem(sizes, 50)
    net, size = problem.net, len(problem.net.weights)
    rows = NetworkShard(problem.targets, problem.row_weights)
    rows.set_scaling(Scaling(np.zeros(sizes[2]), np.ones(sizes[2])))
    rows.set_latent(net, problem.x, np.arange(50))
    solver = LevenbergMarquardt(rows, net, 50, np.full(sizes[2], 0.8), damping=1e-3)
    solver.cg_tolerance, solver.max_cg_iterations = 0, 80
    solver.set_penalties(problem.prior, np.full(size, 0.01))
    solver.evaluate_trial(net.weights, 1.0)
    solver.preconditioner.update_matrix(net.weights, problem.x, 50, problem.prior)
    step, _ = solver.compute_step()

    errors, jacobian = problem.linearize(rows.unpack_latent())
    normal, gradient = jacobian.T @ jacobian, errors @ jacobian
    normal[:size, :size] += (0.01 + 50e-3) * np.eye(size)
    gradient[:size] += 0.01 * net.weights
    assert_allclose(step, -np.linalg.solve(normal, gradient)[:size], atol=2e-3 * np.abs(step).max())


@pytest.mark.parametrize("sizes", [(2, 4, 30), (2, 0, 30), (2, 3, 30, True)])
@pytest.mark.parametrize(("missing_fraction", "tolerance"), [(0, 1e-3), (0.03, 0.03)])
def test_passes_in_the_span_of_the_output_weights_match_the_dense_system(sizes, missing_fraction, tolerance):
    problem = Problem(sizes, 48, missing_fraction)
    weights, size = problem.net.weights, len(problem.net.weights)
    for _ in range(6):
        _, loss, gradient, _ = problem.kernel.optimize_latent(weights, optimized := np.zeros_like(problem.latent), 3, 1)
        problem.latent[:] = optimized
    errors, jacobian = problem.linearize(tiles.unpack(problem.latent, 48))
    normal, full_gradient = jacobian.T @ jacobian, errors @ jacobian
    assert loss == pytest.approx(errors @ errors, rel=1e-4)
    elimination = np.linalg.solve(normal[size:, size:], normal[size:, :size]).T
    assert full_gradient[size:] @ np.linalg.solve(normal[size:, size:], full_gradient[size:]) < 1e-2 * loss
    expected = full_gradient[:size] - elimination @ full_gradient[size:]
    assert_allclose(gradient, expected, atol=tolerance * np.abs(expected).max())

    expected = normal[:size, :size] - elimination @ normal[size:, :size]
    schur = np.array([problem.kernel.apply_schur_complement(weights, direction) for direction in np.eye(size)])
    assert_allclose(schur, expected, atol=tolerance * np.abs(expected).max())
    assert_allclose(schur, schur.T, atol=1e-4 * np.abs(expected).max())
    assert np.linalg.eigvalsh(schur - expected)[0] > -1e-4 * np.abs(expected).max()  # an upper bound


@pytest.mark.parametrize("sizes", [(2, 5, 12), (3, 7, 5), (2, 0, 6), (2, 5, 12, False, False, (0,))])
def test_preconditioner_inverts_the_reduced_matrix_of_complete_rows(sizes):
    problem = Problem(sizes, 100, missing_fraction=0, weighted=False)
    net, size = problem.net, len(problem.net.weights)
    jacobian = problem.linearize(problem.x)[1]
    normal = jacobian.T @ jacobian
    normal[:size, :size] += 0.1 * np.eye(size)
    preconditioner = LevenbergMarquardt(mock.Mock(), net, 100, np.ones(sizes[2])).preconditioner
    preconditioner.update_matrix(net.weights, problem.x, 100, problem.prior)
    preconditioner.factorize(np.full(size, 0.1))
    vector = np.random.default_rng(1).standard_normal(size)
    expected = np.linalg.inv(normal)[:size, :size] @ vector
    assert_allclose(preconditioner.solve(vector), expected, atol=0.02 * np.abs(expected).max())


@few_examples
@given(nets, st.integers(1, 110))
def test_decoding_and_its_jacobian(sizes, rows):
    rng = np.random.default_rng(rows)
    net, x = create_random_net(rng, *sizes), rng.standard_normal((rows, sizes[0]))
    assert_allclose(net.decode(x), decode(net, x), atol=1e-5)
    assert_allclose(
        net.jacobian(x), compute_numerical_jacobian(lambda shift: decode(net, x + shift), np.zeros(sizes[0])), atol=1e-5
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("sizes", [(2, 8, 25), (3, 0, 12), (2, 12, 12), (1, 6, 14, False, True)])
def test_projection_matches_scipy(sizes, missing_fraction):
    problem = Problem(sizes, 30, missing_fraction)
    net = problem.net

    middle, width = (net.codebook.min(axis=0) + net.codebook.max(axis=0)) / 2, np.ptp(net.codebook, axis=0)
    bounds = (middle - width, middle + width) if net.n_hidden else (-np.inf, np.inf)

    def compute_errors(x, row):
        return np.nan_to_num(decode(net, x[None])[0] - row)

    for found, truth, row in zip(net.project(problem.targets), problem.x, problem.targets):
        best = least_squares(compute_errors, truth.clip(*bounds), args=(row,), bounds=bounds)
        assert np.sum(compute_errors(found, row) ** 2) <= 2 * best.cost * 1.002


@few_examples
@given(nets, st.sampled_from([0, 0.02, 0.4]))
def test_a_row_projects_the_same_alone_and_in_any_batch(sizes, missing_fraction):
    problem = Problem(sizes, 130, missing_fraction)
    project, rows = problem.net.project, problem.targets
    assert_array_equal(project(rows)[::9], np.vstack([project(row[None]) for row in rows[::9]]))
    assert_array_equal(project(rows)[::-1], project(np.asfortranarray(rows[::-1])))


@pytest.mark.parametrize("missing_fraction", [0, 0.1, 0.7])
@pytest.mark.parametrize(("outputs", "codebook_size"), [(6, 37), (60, 256)])
def test_a_search_starts_at_the_codebook_vector_nearest_in_observed_columns(outputs, codebook_size, missing_fraction):
    problem = Problem((2, 7, outputs), 100, missing_fraction)
    net, codebook = problem.net, np.random.default_rng(1).standard_normal((codebook_size, 2))
    projector = Projector(
        net.shape, net.weights, codebook, np.zeros(outputs), np.ones(outputs), net.non_constant, 1e-12
    )
    rows = problem.targets[np.isfinite(problem.targets).sum(axis=1) >= 2]
    found = np.nansum((decode(net, projector.project(rows, np.empty((len(rows), 2)))) - rows) ** 2, axis=1)
    nearest = np.nansum((decode(net, codebook) - rows[:, None]) ** 2, axis=2).min(axis=1)
    assert_allclose(found, nearest, atol=1e-4 * np.nansum(rows**2, axis=1).max())


def test_holdout_errors_are_those_of_projecting_without_each_fold():
    problem = Problem((2, 6, 17), 60)
    net, rows = problem.net, problem.targets
    errors = net.compute_holdout_errors(rows)
    for hidden in net.output_folds == np.unique(net.output_folds)[:, None]:
        assert_allclose(
            errors[:, hidden], (net.reconstruct(np.where(hidden, np.nan, rows)) - rows)[:, hidden], atol=1e-6
        )


@few_examples
@given(nets, st.sampled_from([0, 0.2]))
def test_float64_projection_is_a_stationary_point_to_rounding(sizes, missing_fraction):
    problem = Problem((*sizes[:2], sizes[2] + 10, *sizes[3:]), 21, missing_fraction)
    net, rows = problem.net, problem.targets
    projector, start = net.create_float64_projector(net.compiled), net.project(rows)
    start = start if net.bounds is None else start.clip(*net.bounds)
    latent = projector.project(rows, np.empty_like(start))
    outputs = projector.decode(latent, np.empty_like(rows))
    assert_allclose(outputs, decode(net, latent), atol=1e-12)
    assert (np.nansum((outputs - rows) ** 2 - (decode(net, start) - rows) ** 2, axis=1) < 1e-12).all()
    assert_array_equal(latent[::5], np.vstack([projector.project(rows[[i]], start[[i]]) for i in range(0, 21, 5)]))
    if not 0 < net.n_hidden < 5 + net.n_inputs:  # otherwise many rows are undetermined, or end at a bound
        jacobian = compute_numerical_jacobian(lambda shift: decode(net, latent + shift), np.zeros(net.n_inputs), 1e-5)
        assert np.median(np.abs(np.einsum("pk,pki->pi", np.nan_to_num(outputs - rows), jacobian))) < 1e-9


def test_float64_projection_of_distant_rows_is_stationary_within_the_bounds():
    rng = np.random.default_rng(0)
    net = create_random_net(rng, 3, 8, 12)
    rows = add_missing_values(decode(net, 2 * rng.standard_normal((3000, 3))) + rng.standard_normal((3000, 12)), 0.05)
    latent = net.create_float64_projector(net.compiled).project(rows, np.empty((len(rows), 3)))
    jacobian = compute_numerical_jacobian(lambda shift: decode(net, latent + shift), np.zeros(3), 1e-5)
    gradient = np.einsum("pk,pki->pi", np.nan_to_num(decode(net, latent) - rows), jacobian)
    assert np.isclose(latent, net.bounds[0]).any()
    assert_allclose(np.clip(latent - gradient, *net.bounds), latent, rtol=0, atol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_subspace_loss_is_that_of_the_expanded_weights(weighted):
    problem = Problem((2, 4, 19), 70, missing_fraction=0, weighted=weighted)
    subspace = Subspace(np.linalg.qr(np.random.default_rng(0).standard_normal((19, 5)))[0], problem.net)
    compressed = subspace.compress_net()
    kernel = problem.kernel.compress_outputs(compressed.shape, problem.net.weights, subspace.basis)
    errors = problem.compute_residuals(np.append(subspace.expand_weights(compressed.weights), problem.x))
    assert kernel.apply_gradient_step(compressed.weights, 0)[1] == pytest.approx(errors @ errors, rel=1e-4)


def test_anchored_rows_are_neither_moved_nor_eliminated():
    problem = Problem((2, 3, 7), 60)
    weights, size, problem.kernel.n_anchored = problem.net.weights, len(problem.net.weights), 50
    problem.kernel.optimize_latent(weights, optimized := np.zeros_like(problem.latent), 3, 1)
    assert (optimized != problem.latent).any(axis=(1, 2)).tolist() == [False, True]
    jacobian = np.delete(problem.linearize(problem.x)[1], np.s_[size : size + 2 * tiles.TILE_ROWS], axis=1)
    normal = jacobian.T @ jacobian
    expected = normal[:size, :size] - normal[:size, size:] @ np.linalg.solve(normal[size:, size:], normal[size:, :size])
    schur = [problem.kernel.apply_schur_complement(weights, direction) for direction in np.eye(size)]
    assert_allclose(schur, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("size", [1, 7, 37])
def test_dense_factorizations_match_numpy(size):
    matrix = np.random.default_rng(size).standard_normal((2 * size + 1, size))
    gram, basis = matrix.T @ matrix, dense.compute_orthonormal_basis(np.c_[matrix, 2 * matrix[:, 0]])
    assert_allclose(dense.invert_gram(gram, np.full(size, 0.1)), np.linalg.inv(gram + 0.1 * np.eye(size)), atol=1e-12)
    assert_allclose(np.abs(basis), np.c_[np.abs(np.linalg.qr(matrix)[0]), np.zeros(len(matrix))], atol=1e-12)
    assert not dense.invert_gram(-gram, np.zeros(size)).any()


def test_linked_rows_match_dense_counts():
    flags = np.random.default_rng(0).random((400, 9)) < 0.04
    flags[::25, [2, 6]] = True
    shared = flags.T.astype(int) @ flags
    counts = shared.diagonal()
    links = (shared >= 4) & (4 * shared >= np.minimum.outer(counts, counts)) & ~np.eye(9, dtype=bool)
    expected = np.flatnonzero(((flags @ links) & flags).any(axis=1))
    assert len(expected) >= 16
    assert_array_equal(find_linked_rows(*np.array(np.nonzero(flags)), 9), expected)


@pytest.mark.parametrize("fraction", [0.013, 0.3, 0.9])
def test_a_stratified_sample_does_not_depend_on_the_blocks(fraction):
    whole = sample_strata(0, 1000, fraction, seed=3)
    blocks = [
        start + sample_strata(start, stop - start, fraction, 3) for start, stop in [(0, 7), (7, 431), (431, 1000)]
    ]
    assert_array_equal(np.concatenate(blocks), whole)
    assert abs(len(whole) - 1000 * fraction) <= 1
    assert 0 < np.diff(whole).min() <= np.diff(whole).max() <= 2 / fraction + 1


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_column_statistics(layout):
    rng = np.random.default_rng(0)
    values, weights, shift = layout(add_missing_values(rng.random((50, 7)), 0.2)), rng.random(50), rng.random(7)
    sums = [np.nansum(weights[:, None] * (values - shift) ** power + 0 * values, axis=0) for power in range(3)]
    expected = [*sums, np.nanmin(values, axis=0), np.nanmax(values, axis=0)]
    assert_allclose(sampling.compute_column_statistics(values, shift, weights), expected)


@few_examples
@given(nets)
def test_features_reproduce_the_reference_outputs(sizes):
    rng = np.random.default_rng(0)
    net, x = create_random_net(rng, *sizes[:4], False, *sizes[5:]), rng.standard_normal((60, sizes[0]))
    output_layer = net.split_weights()[1]
    assert_allclose(net.compute_features(x) @ output_layer[:, :-1].T + output_layer[:, -1], decode(net, x), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal_equations_match_numpy(dtype):
    rng = np.random.default_rng(0)
    X = np.asfortranarray(add_missing_values(rng.random((500, 6)), 0.3), dtype)
    X[:, 2] = np.nan
    latent, weights, (centre, inverse_scale) = rng.random((500, 3), np.float32), rng.random(500), rng.random((2, 6))
    grams, right_sides = compute_normal_equations(X, centre, inverse_scale, latent, weights)
    design = np.column_stack([latent, np.ones(500)])
    assert_allclose(grams, np.einsum("p,pc,pi,pj->cij", weights, ~np.isnan(X), design, design))
    assert_allclose(right_sides, np.nan_to_num((X - centre) * inverse_scale).T @ (weights[:, None] * design))


@pytest.mark.parametrize("missing_fractions", [(0, 0), (0.2, 0), (0.2, 0.2)])
def test_neighbours_match_brute_force(missing_fractions):
    rng = np.random.default_rng(0)
    queries, references = map(add_missing_values, (rng.random((9, 12)), rng.random((130, 12))), missing_fractions)
    table = np.nanmean((queries[:, None] - references) ** 2, axis=2)
    indices, distances = find_neighbours(queries, references, 5)
    assert_allclose(distances, np.sort(table)[:, :5], rtol=1e-4)
    assert_allclose(np.take_along_axis(table, indices, axis=1), distances, rtol=1e-4)


def test_farthest_points():
    assert sampling.sample_farthest_points(np.array([[0.0], [1], [10], [4], [10]]), 9).tolist() == [0, 2, 3, 1]
