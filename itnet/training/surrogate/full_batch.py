"""Train an emulator's nets by full-batch steps on all rows."""

from typing import Any

import numpy as np

from itnet.runtime.surrogate.emulator import Emulator
from itnet.training.solvers import GradientDescent, Lbfgs, Rprop, Solver
from itnet.training.surrogate.ensemble import create_weight_mask, initialize_weights
from itnet.training.surrogate.problem import Problem
from itnet.training.surrogate.shard import FoldSplit


def fit_full_batch(problem: Problem) -> Emulator:
    options, session = problem.options, problem.session
    with session.phase("train"):
        problem.rows.encode_rows(problem.transform, problem.network, FoldSplit(1, 0), [None])
        n_nets = 1 if options.n_nets == "auto" else options.n_nets
        initial_nets = np.array([initialize_weights(problem.network, problem.rng) for _ in range(n_nets)])
        nets = problem.saved_state.get("nets", initial_nets).copy()
        net_index, n_epochs = problem.saved_state.get("net", 0), problem.saved_state.get("done", 0)

        def get_state() -> dict[str, Any]:
            nets[net_index] = solver.weights
            return {"nets": nets, "net": net_index, "done": n_epochs + session.report.n_iter}

        while net_index < n_nets and not session.cancelled:
            solver = _create_solver(problem, nets[net_index])
            max_iter = (options.max_iter or solver.default_max_iter) - n_epochs
            session.train(
                solver, problem.n_rows, max_iter, options.tol or 0, lambda: problem.save_checkpoint(get_state)
            )
            nets[net_index], net_index, n_epochs = solver.weights, net_index + 1, 0
        return problem.create_emulator(nets[:net_index])


def _create_solver(problem: Problem, weights: np.ndarray) -> Solver:
    name, penalty = problem.options.solver, problem.options.penalty
    decay = None if penalty in ("auto", 0) else penalty * problem.n_rows * create_weight_mask(problem.network.sizes)
    if name == "gradient":
        return GradientDescent(problem.rows, weights, decay, unit=0.1 / problem.n_rows)
    return Rprop(problem.rows, weights, decay) if name == "rprop" else Lbfgs(problem.rows, weights, decay, memory=20)
