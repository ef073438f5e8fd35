"""The outer loop of every fit: stopping, progress, callbacks and the report."""

import dataclasses
import functools
import importlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController
from tqdm import tqdm

import itcore
from itcore import parallel
from itnet.training.solvers import Solver

CALLBACK_INTERVAL_SECONDS = 0.5
type StepHook = Callable[[], Any] | None


class DivergenceError(FloatingPointError):
    """The loss became non-finite or grew without bound."""


class Progress(NamedTuple):
    """The argument of a callback, which returns True to stop the fit.

    Attributes
    ----------
    iteration : int
        The iteration of the main run, or 0 before it.
    loss : float
        The latest loss.
    phase : str
        The name of the current part of the fit.

    Examples
    --------
    >>> import itnet
    >>> X = itnet.datasets.air_heater(200)
    >>> net = itnet.ITNet(3, 5, solver="rprop", callback=lambda progress: progress.iteration >= 10).fit(X)
    >>> net.report_.stop_reason
    'callback'
    """

    iteration: int
    loss: float
    phase: str


@dataclasses.dataclass
class Report:
    """The summary of a fit: an estimator's `report_`.

    Attributes
    ----------
    solver : str
        The solver that ran.
    stop_reason : str
        Why it stopped, such as "converged" or "callback".
    loss : list of float
        The mean per observed value, at each iteration on all rows.
    seconds : dict
        The duration of each phase.
    n_threads : int
        The thread count.
    instruction_set : str
        The kernels' instruction set, such as "avx2".
    start : str
        The initialization of the latent variables.

    Examples
    --------
    >>> import itnet
    >>> report = itnet.ITNet(3, 5, solver="rprop", tol=0, max_iter=10).fit(itnet.datasets.air_heater(200)).report_
    >>> report.solver, len(report.loss)
    ('rprop', 10)
    """

    solver: str = ""
    stop_reason: str = ""
    loss: list[float] = dataclasses.field(default_factory=list, repr=False)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    n_threads: int = 1
    instruction_set: str = itcore.INSTRUCTION_SET
    start: str = ""

    @property
    def n_iter(self) -> int:
        return len(self.loss)


class Session:
    """State shared by the phases of one fit: thread count, callback, progress bar and report."""

    def __init__(self, n_threads: int = 0, callback: Callable[[Progress], Any] | None = None, verbose: int = 0) -> None:
        self.n_threads = (n_threads or parallel.default_threads()) if parallel.OPENMP else 1
        self.callback, self.verbose = callback, verbose
        self.report = Report(n_threads=self.n_threads)
        self.cancelled = False
        self._phase, self._next_callback_time = "train", time.monotonic() + CALLBACK_INTERVAL_SECONDS
        self._progress_bar: tqdm | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a part of the fit, with a progress bar if `verbose` is set. Phases do not nest."""
        start_time = time.perf_counter()
        self._phase, self._progress_bar = name, tqdm(desc=name, leave=False) if self.verbose else None
        try:
            with limit_blas_threads(), np.errstate(under="ignore"):
                yield
        finally:
            if self._progress_bar is not None:
                self._progress_bar.close()
            self.report.seconds[name] = self.report.seconds.get(name, 0.0) + time.perf_counter() - start_time

    def train(
        self, solver: Solver, n_observed: float, max_iter: int | None, tol: float, after_step: StepHook = None
    ) -> Solver:
        """Run `solver` on all rows, and pass each iteration's loss / `n_observed` to the report and the callback."""
        report, callback = self.report, self.callback
        report.solver, report.stop_reason, report.loss = solver.name, "max_iter", []
        for loss, converged in self._run_iterations(solver, n_observed, max_iter, tol):
            report.loss.append(loss)
            if self.cancelled or (callback and callback(Progress(len(report.loss), loss, "train"))):
                self.cancelled, report.stop_reason = True, "callback"
                break
            if after_step:
                after_step()
            if converged:
                report.stop_reason = "converged"
        return solver

    def fit_subsample(
        self, solver: Solver, n_observed: float, max_iter: int | None, tol: float, after_step: StepHook = None
    ) -> Solver:
        """Run `solver` on a subsample, without reporting. The callback is polled periodically so that it can cancel."""
        for loss, _ in self._run_iterations(solver, n_observed, max_iter, tol):
            if after_step:
                after_step()
            if self.callback and not self.cancelled and time.monotonic() > self._next_callback_time:
                self.cancelled = bool(self.callback(Progress(0, loss, self._phase)))
                self._next_callback_time = time.monotonic() + CALLBACK_INTERVAL_SECONDS
            if self.cancelled:
                break
        return solver

    def _run_iterations(
        self, solver: Solver, n_observed: float, max_iter: int | None, tol: float
    ) -> Iterator[tuple[float, bool]]:
        """Yield (loss, converged) until the loss varies by at most `tol`, relatively, over the convergence window."""
        max_iter, bar = solver.default_max_iter if max_iter is None else max_iter, self._progress_bar
        recent_losses: deque[float] = deque(maxlen=solver.convergence_window + 1)
        divergence_threshold = sys.float_info.max
        if bar is not None:
            bar.reset(max_iter)
        for iteration in range(max_iter):
            loss = solver.step() / n_observed
            if not loss <= divergence_threshold:
                raise DivergenceError(f"training diverged at iteration {iteration + 1}: lower learning_rate")
            if not iteration:
                divergence_threshold = 1e4 * max(loss, 1)
            if bar is not None:
                bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
                bar.update()
            recent_losses.append(loss)
            may_have_plateaued = iteration >= solver.convergence_window and recent_losses[0] - loss <= tol * loss
            has_plateaued = may_have_plateaued and max(recent_losses) - min(recent_losses) <= tol * loss
            converged = tol > 0 and (has_plateaued or solver.has_converged)
            yield loss, converged
            if converged:
                return


_blas_lock = threading.Lock()
_blas_counts: list[list[int]] = []  # per active phase, on any thread: the counts from before the first one


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    importlib.import_module("scipy.linalg")  # threadpoolctl finds only the libraries that are loaded
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the BLAS to one thread, because idle BLAS and OpenMP threads busy-wait and compete for cores."""
    libraries = _get_blas_controller().lib_controllers
    with _blas_lock:
        own_counts = [library.get_num_threads() for library in libraries]
        _blas_counts.append(_blas_counts[0] if _blas_counts else own_counts)
        _set_blas_threads([(library, 1) for library in libraries])
    try:
        yield
    finally:
        with _blas_lock:
            # A limit per thread is restored by each phase; a process-wide one by the last phase to end.
            _set_blas_threads(
                [
                    (library, own_count if _has_limit_per_thread(library) else original_count)
                    for library, own_count, original_count in zip(libraries, own_counts, _blas_counts.pop())
                    if _has_limit_per_thread(library) or not _blas_counts
                ]
            )


def _has_limit_per_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or (library.internal_api == "openblas" and library.threading_layer == "openmp")


def _set_blas_threads(counts: list[tuple[Any, int]]) -> None:
    for library, count in counts:
        library.set_num_threads(count)
    # Otherwise threadpoolctl ignores every other thread, including the one that must restore the counts.
    OpenBLASController.clear_controlling_thread()
