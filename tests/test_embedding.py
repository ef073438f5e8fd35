"""Embedding in a host application: imports, global state, threads, processes, signals and memory."""

import gc
import importlib.resources
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import joblib
import numpy as np
import pytest
from models import INCOMPLETE_ROWS, KINDS, ROWS, compute_output, fit_model
from numpy.testing import assert_array_equal
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_info, threadpool_limits

import itcore.parallel
import itnet
from itnet.training.loop import limit_blas_threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")
processes = pytest.mark.processes
TESTS_DIRECTORY = Path(__file__).parent


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@processes
def test_the_runtime_needs_only_numpy_and_changes_nothing(tmp_path):
    for kind, (_, method, rows) in KINDS.items():
        fit_model(kind).save(tmp_path / f"{kind}.{method}.itnet")
        np.save(tmp_path / f"{kind}.npy", np.tile(rows, (20, 1)))
    code = """
import logging, os, pathlib, signal, sys, warnings
import numpy as np
from threadpoolctl import threadpool_info

def get_state():
    tiny = np.float32(1e-38) / np.float32(100)  # zero if subnormals are flushed
    blas = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
    logs = logging.root.level, logging.root.handlers[:]
    return dict(os.environ), float(tiny), np.geterr(), blas, warnings.filters[:], logs, signal.getsignal(signal.SIGINT)

before, initial_modules = get_state(), set(sys.modules)
import itnet.runtime
for path in pathlib.Path(sys.argv[1]).glob("*.itnet"):
    kind, method, _ = path.name.split(".")
    getattr(itnet.runtime.load(path), method)(np.load(path.with_name(kind + ".npy")))
assert get_state() == before
print(*{name.partition(".")[0] for name in set(sys.modules) - initial_modules} - sys.stdlib_module_names)
"""
    imported = {name for name in run_python(code, tmp_path).split() if "cython" not in name}
    assert imported <= {"itnet", "itcore", "numpy"}


@linux_only
@processes
def test_each_file_opens_as_the_first_of_its_process(tmp_path):
    for kind in KINDS:
        fit_model(kind).save(tmp_path / f"{kind}.itnet")
    code = """
import os, sys, numpy, itnet.runtime
for path in sys.argv[1:]:
    if not os.fork():
        model = itnet.runtime.load(path)
        os._exit(isinstance(model, itnet.runtime.Reducer) and "format-1" not in path and "Emulator" in model.classes)
    assert os.wait()[1] == 0, path
"""
    run_python(code, *tmp_path.glob("*.itnet"), *TESTS_DIRECTORY.glob("format-1/*.itnet"))


@processes
def test_the_first_fit_obeys_threadpool_limits():
    code = """
import threadpoolctl, itnet
with threadpoolctl.threadpool_limits(1):
    import itcore.parallel
    print(itcore.parallel.default_threads())
"""
    assert run_python(code, env=os.environ | {"OMP_NUM_THREADS": "2"}).split() == ["1"]


def test_overlapping_fits_restore_the_blas_limits():
    """Two live threads start and end in the same order, so the second must undo the first one's limit."""
    with limit_blas_threads():
        blas = ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=2), ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        OpenBLASController.clear_controlling_thread()
        before, first, second = blas.info(), limit_blas_threads(), limit_blas_threads()
        first_thread.submit(first.__enter__).result()
        second_thread.submit(second.__enter__).result()
        first_thread.submit(first.__exit__, None, None, None).result()
        assert {library["num_threads"] for library in second_thread.submit(blas.info).result()} == {1}
        second_thread.submit(second.__exit__, None, None, None).result()
        assert blas.info() == before


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"cpu.max": "800000 100000", "a/b/cpu.max": "100000 100000", "c/cpu.max": "1 1"}, 1),
        ("0::/outside/the/container", {"cpu.max": "200000 100000"}, 2),
        ("4:cpu,cpuacct:/a\n3:memory:/b", {"cpu/a/cpu.cfs_quota_us": "400", "cpu/a/cpu.cfs_period_us": "100"}, 4),
        ("0::/a", {"c/cpu.max": "1 1"}, np.inf),
    ],
)
def test_the_lowest_quota_of_nested_cgroups_applies(tmp_path, groups, files, expected):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert itcore.parallel.read_cpu_quota(str(tmp_path)) == expected


def test_fitting_restores_the_blas_limits():
    def get_limits():
        return [pool["num_threads"] for pool in threadpool_info()]

    with threadpool_limits(2), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: itnet.ITNet(3, 5).fit(ROWS), range(6)))
        assert set(get_limits()) == {2}


@pytest.mark.parametrize("kind", KINDS)
def test_one_model_serves_many_threads(kind):
    model, expected = pickle.loads(pickle.dumps(fit_model(kind).model_)), compute_output(kind, fit_model(kind), 5)
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(lambda _: compute_output(kind, model, 5), range(16)):
            assert_array_equal(result, expected)


def test_kernels_release_the_gil():
    """Another thread sees the output half written, which it could not while the kernel held the GIL."""
    net, rows = fit_model("ITNet").model_.net, np.tile(np.sin(ROWS), (1000, 1))
    out, saw_partial_output = np.full((len(rows), 3), np.inf), False
    worker = threading.Thread(target=net.compiled.project, args=(rows, out, 1))
    worker.start()
    while worker.is_alive():
        saw_partial_output |= bool(out[0, 0] < np.inf and out[-1, 0] == np.inf)
    assert saw_partial_output


@processes
@linux_only
def test_a_child_forked_after_parallel_work_can_run_parallel_kernels():
    code = """
import os, signal, numpy as np
from itcore.layers import weight_gradient
x = np.ones((50_000, 40), np.float32)
weight_gradient(x, x, 2)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(int(weight_gradient(x, x, 2)[0, 0] != 50_000))
print(os.waitpid(child, 0)[1], weight_gradient(x, x, 2)[0, 0])
"""
    assert run_python(code).split() == ["0", "50000.0"]


@processes
def test_models_work_under_multiprocessing_and_joblib():
    model = fit_model("ITNet").model_
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        results = [pool.submit(model.transform, INCOMPLETE_ROWS).result()]
    results += joblib.Parallel(2)(joblib.delayed(model.transform)(INCOMPLETE_ROWS) for _ in range(2))
    for result in results:
        assert_array_equal(result, model.transform(INCOMPLETE_ROWS))


@linux_only
def test_default_threads_respect_affinity_quotas_and_threadpoolctl():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert itcore.parallel.default_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)
    with threadpool_limits(1, "openmp"):
        assert itnet.MaskedPCA().fit(ROWS).report_.n_threads == 1
    quotas = [("max", "100000"), ("-1", "100000"), ("150000", "100000"), ("20000", "100000")]
    assert [itcore.parallel.processors_in_quota(*quota) for quota in quotas] == [np.inf, np.inf, 2, 1]


def create_unbounded_model(**options):
    return itnet.ITNet(3, 8, solver="rprop", tol=0, max_iter=10**9, **options)


@linux_only
def test_ctrl_c_stops_a_fit_and_keeps_the_previous_model():
    model = create_unbounded_model(callback=lambda _: True).fit(ROWS)
    previous_model, started = model.model_, threading.Event()
    threading.Thread(target=lambda: started.wait() and os.kill(os.getpid(), signal.SIGINT)).start()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callback=lambda _: started.set()).fit(ROWS)
    signal.signal(signal.SIGINT, previous_handler)
    assert model.model_ is previous_model


def test_a_callback_cancels_a_fit_on_another_thread():
    started, stop = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(create_unbounded_model(callback=lambda _: started.set() or stop.is_set()).fit, ROWS)
        started.wait()
        stop.set()
        assert fit.result().report_.stop_reason == "callback"


@processes
@linux_only
def test_a_killed_fit_resumes_from_its_checkpoint(tmp_path):
    options = {"solver": "rprop", "tol": 0, "max_iter": 400, "checkpoint": str(tmp_path / "fit.checkpoint")}
    code = f"""
import os, itnet, itnet.training.checkpoint
itnet.training.checkpoint.SAVE_INTERVAL_SECONDS = 0
kill_process = lambda progress: progress.iteration == 300 and os.kill(os.getpid(), 9)
itnet.ITNet(3, 8, callback=kill_process, **{options}).fit(itnet.datasets.air_heater(300)[:, ::5])
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match=r"fit\.checkpoint is for other data"):
        itnet.ITNet(3, 8, **options).fit(ROWS[:200])
    resumed = itnet.ITNet(3, 8, **options).fit(ROWS)
    assert (resumed.report_.start, resumed.n_iter_) == ("checkpoint", 101)
    assert not list(tmp_path.iterdir())
    uninterrupted = itnet.ITNet(3, 8, **options).fit(ROWS)
    assert resumed.report_.loss[0] < 1.1 * uninterrupted.report_.loss[299] < 0.5 * uninterrupted.report_.loss[0]


@pytest.mark.parametrize(("solver", "max_iter", "n_nets"), [("auto", 12, 1), ("lbfgs", 200, 2)])
def test_a_surrogate_resumes_from_its_checkpoint(solver, max_iter, n_nets, tmp_path, monkeypatch):
    def fit(y=ROWS, **overrides):
        options = {"solver": solver, "max_iter": max_iter, "n_nets": n_nets, "gaussian_process": False}
        return itnet.Surrogate(8, rotation="random", checkpoint=tmp_path / "fit", **options, **overrides).fit(
            ROWS[:, :3], y
        )

    def interrupt_fit(progress):
        if next(calls) == max_iter * n_nets - 4:
            raise KeyboardInterrupt

    monkeypatch.setattr("itnet.training.checkpoint.SAVE_INTERVAL_SECONDS", 0)
    uninterrupted, calls = fit(), itertools.count()
    with pytest.raises(KeyboardInterrupt):
        fit(callback=interrupt_fit)
    with pytest.raises(ValueError, match="other data"):
        fit(ROWS + 1)
    resumed = fit()
    assert (resumed.report_.start, resumed.n_iter_) == ("checkpoint", 4)
    assert resumed.errors(ROWS[:, :3], ROWS).data < 1.1 * uninterrupted.errors(ROWS[:, :3], ROWS).data
    assert not list(tmp_path.iterdir())


@processes
@linux_only
def test_running_out_of_memory_is_a_memory_error():
    code = """
import resource, numpy as np
from itcore.layers import weight_gradient
x = np.ones((2, 6000), np.float32)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 600_000_000,) * 2)  # room for NumPy's arrays, but not the scratch
try:
    weight_gradient(x, x)
except MemoryError as error:
    print(error)
"""
    assert "scratch" in run_python(code)


@processes
@linux_only
def test_a_million_calls_leak_nothing(tmp_path):
    """Runs in a subprocess, because pytest's own heap grows."""
    fit_model("ITNet").save(tmp_path / "net")
    code = """
import os, sys, numpy as np, itnet.runtime
model = itnet.runtime.load(sys.argv[1])
row = model.scaling.centre[None].copy()
for calls in (10_000, 1_000_000):
    for _ in range(calls):
        model.transform(row)
    print(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE"), sys.getrefcount(row))
"""
    before, references, after, references_after = map(int, run_python(code, tmp_path / "net").split())
    assert after - before < 2_000_000
    assert references_after == references


@pytest.mark.parametrize("kind", KINDS)
def test_repeated_use_keeps_no_python_objects(kind):
    model = fit_model(kind).model_
    compute_output(kind, model)
    tracemalloc.start()
    for _ in range(100):
        compute_output(kind, model)
    gc.collect()
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 50_000


@processes
def test_arrays_of_more_than_two_to_the_31_cells():
    """Untouched zeros take no memory."""
    from itcore.layers import sigmoid_layer

    rows = np.zeros((2**31 // 2048 + 50, 2048), np.float32)
    rows[-1] = 1
    out = sigmoid_layer(rows, np.full((1, 2049), 1 / 2049, np.float32))
    assert out[[0, -2, -1], 0] == pytest.approx([0.5, 0.5, 1 / (1 + np.exp(-1))], abs=1e-3)


def test_type_information_ships():
    core = importlib.resources.files("itcore")
    assert (importlib.resources.files("itnet") / "py.typed").is_file()
    for source in (TESTS_DIRECTORY.parent / "itcore").rglob("*.pyx"):
        has_python_names = "\ndef " in (text := source.read_text("utf-8")) or "\ncdef class " in text
        assert (
            not has_python_names
            or core.joinpath(source.relative_to(TESTS_DIRECTORY.parent / "itcore").with_suffix(".pyi")).is_file()
        ), source
    assert core.joinpath("py.typed").is_file()


@processes
def test_other_cython_code_can_cimport_the_layers(tmp_path):
    pytest.importorskip("Cython")
    shutil.copy(TESTS_DIRECTORY / "guest_kernel.pyx", tmp_path)
    code = """
import sys
package_root = sys.argv[1]
sys.path[:0] = [".", package_root]
from Cython.Build import cythonize
from setuptools import Extension, setup
module = Extension("guest_kernel", ["guest_kernel.pyx"], extra_compile_args=["-O0"])
setup(ext_modules=cythonize(module, include_path=[package_root]), script_args=["-q", "build_ext", "--inplace"])

import numpy as np, guest_kernel
out = np.empty((1, 48), np.float32)
guest_kernel.activate(np.array([[2, -1]], np.float32), np.ones((2, 48), np.float32), out, 48)
print(out[0, 47])
"""
    printed = run_python(code, Path(itcore.__file__).parent.parent.resolve(), cwd=tmp_path)
    assert float(printed.split()[-1]) == pytest.approx(1 / (1 + np.exp(-1)))


@processes
@pytest.mark.parametrize("instruction_set", sorted(set(itcore.INSTRUCTION_SETS) - {itcore.INSTRUCTION_SET}))
def test_the_kernels_pass_on_every_instruction_set(instruction_set):
    code = "import itcore, pytest, sys; print(itcore.INSTRUCTION_SET); sys.exit(pytest.main(sys.argv[1:]))"
    environment = os.environ | {"ITCORE_ISA": instruction_set}
    assert run_python(code, "-q", "-m", "kernels", TESTS_DIRECTORY, env=environment).startswith(instruction_set)
