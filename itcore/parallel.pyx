"""The one parallel region. Tasks receive ranges of rows and are independent of the thread count.

The ranges depend on the job's size alone, and their sums are added in order, so threads never change a result.
"""

import functools
import math
import os

from cython.parallel cimport parallel, threadid
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from itcore.simd.memory cimport CACHE_LINE_BYTES
from itcore.tiles cimport TILE

cdef extern from *:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define HAS_OPENMP 1
    #else
    #define HAS_OPENMP 0
    #define omp_get_max_threads() 1
    #define omp_get_num_procs() 1
    #define omp_get_wtime() 0.0
    #define omp_get_num_threads() 1
    #endif
    #if defined(_OPENMP) && __GNUC__ >= 9 && !defined(__clang__)
    #define end_threads() omp_pause_resource_all(omp_pause_soft)
    #else
    #define end_threads() 0
    #endif
    """
    const bint HAS_OPENMP, ITCORE_CHECKED
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_num_threads() nogil
    double omp_get_wtime() nogil
    int end_threads()

cdef enum:
    MAX_RANGES = 128
    MAX_PARTIAL_SUMS = 2097152   # fewer ranges when each has many sums
    WORK_PER_RANGE = 600000       # multiply-adds: several microseconds, which amortizes a thread's overhead
    MAX_SERIAL_WORK = 1000000000  # about 15 ms
    GUARD = 0xFF                  # a checked build fills scratch with this NaN pattern

cdef struct Work:
    Task task
    const void* job
    Py_ssize_t rows, n_ranges
    char* scratch
    char* sums
    Py_ssize_t scratch_size, sums_size

cdef double serial_until = -1

OPENMP = HAS_OPENMP
CHECKED = ITCORE_CHECKED


@functools.cache
def read_cpu_quota(root="/"):
    """Return the lowest CPU quota, in processors, of this process's cgroup and its ancestors, in cgroup v2 or v1."""
    groups = ["/"]
    for line in _read_file(root, "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups.append(group)
    quota = math.inf
    for group in groups:
        parts = group.strip("/").split("/")
        for depth in range(len(parts) + 1):
            fields = _read_file(root, "sys/fs/cgroup", *parts[:depth], "cpu.max").split()
            for name in () if fields else ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
                fields += _read_file(root, "sys/fs/cgroup/cpu", *parts[:depth], name).split()
            if len(fields) == 2:
                quota = min(quota, processors_in_quota(*fields))
    return quota


def _read_file(*parts):
    """Return the text of a file, or "" if it cannot be read."""
    try:
        with open(os.path.join(*parts), encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def processors_in_quota(quota, period):
    return math.inf if quota in ("max", "-1") else math.ceil(int(quota) / int(period))


def default_threads():
    """Return the largest thread count that OpenMP, threadpoolctl, the affinity mask and the CPU quota allow."""
    return min(omp_get_max_threads(), omp_get_num_procs(), read_cpu_quota())


def _end_threads():
    end_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_threads)  # libgomp would wait for the parent's threads in the child


cdef void share_out(Share share, const void* job, int threads, double work) noexcept nogil:
    """Call `share` once on each thread. `work` is the job's rough multiply-adds.

    On a busy machine a region can wait milliseconds for a preempted thread. Waking a thread can take as long,
    but only once. After a second such wait, short jobs run serially for up to half a second.
    """
    global serial_until
    cdef double start_time = omp_get_wtime() if threads > 1 else 0, wait_time
    cdef double busy_time[1]
    if threads == 1 or (work < MAX_SERIAL_WORK and start_time < serial_until):
        share(job, 0, 1)
        return
    with parallel(num_threads=threads):  # a prange would add a barrier, which slows small passes
        run_timed(share, job, threadid(), omp_get_num_threads(), busy_time)
    wait_time = omp_get_wtime() - start_time - 2 * busy_time[0]
    if wait_time > 1e-3:
        serial_until = start_time + wait_time + (min(20 * wait_time, 0.5) if start_time < serial_until + 0.1 else 0)


cdef inline void run_timed(Share share, const void* job, int thread, int threads, double* busy_time) noexcept nogil:
    cdef double start_time = omp_get_wtime()
    share(job, thread, threads)
    if thread == 0:
        busy_time[0] = omp_get_wtime() - start_time


cdef inline Py_ssize_t align_size(Py_ssize_t size) noexcept:
    return (size + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES * CACHE_LINE_BYTES


cdef Py_ssize_t count_ranges(Plan plan, Py_ssize_t n_tiles) noexcept:
    """Return a power of two, which divides evenly among threads."""
    cdef double useful_ranges = plan.rows * plan.work / max(<double>WORK_PER_RANGE, 200.0 * plan.sums)
    cdef Py_ssize_t max_ranges = min(n_tiles, MAX_RANGES, max(4, MAX_PARTIAL_SUMS // (plan.sums + 1))), n_ranges = 1
    while 2 * n_ranges <= min(max_ranges, useful_ranges):
        n_ranges *= 2
    return n_ranges


cdef int run(Task task, const void* job, Plan plan, double* total) except -1:
    """Run `task` over all rows without the GIL, and set `total` to its sums."""
    cdef Py_ssize_t n_tiles = (plan.rows + TILE - 1) // TILE, n_ranges = count_ranges(plan, n_tiles), index, i
    cdef int threads = min(n_ranges, plan.threads or default_threads()) if n_ranges > 1 else 1
    cdef Py_ssize_t scratch_size = align_size(plan.scratch * sizeof(float)) + CACHE_LINE_BYTES
    cdef Py_ssize_t sums_size = align_size(plan.sums * sizeof(double))
    cdef Py_ssize_t n_bytes = threads * scratch_size + n_ranges * sums_size + CACHE_LINE_BYTES
    cdef char* memory = <char*>malloc(n_bytes)
    if memory == NULL:
        raise MemoryError(f"cannot allocate {n_bytes} bytes of scratch memory")
    cdef char* scratch = <char*>align_size(<Py_ssize_t>memory)
    cdef char* sums = scratch + threads * scratch_size
    cdef Work work = Work(task, job, plan.rows, n_ranges, scratch, sums, scratch_size, sums_size)
    cdef bint has_overflow = False
    with nogil:
        if ITCORE_CHECKED:
            memset(scratch, GUARD, threads * scratch_size)
        share_out(run_share, &work, threads, plan.rows * plan.work)
        for i in range(plan.sums):
            total[i] = 0
        for index in range(n_ranges):
            for i in range(plan.sums):
                total[i] += (<double*>(sums + index * sums_size))[i]
        if ITCORE_CHECKED:
            for index in range(threads):
                for i in range(plan.scratch * <Py_ssize_t>sizeof(float), scratch_size):
                    has_overflow |= <unsigned char>scratch[index * scratch_size + i] != GUARD
    free(memory)
    if has_overflow:
        raise IndexError("a kernel wrote past its scratch memory")
    return 0


cdef void run_share(const void* context, Py_ssize_t thread, Py_ssize_t threads) noexcept nogil:
    cdef const Work* work = <const Work*>context
    cdef Py_ssize_t n_tiles = (work.rows + TILE - 1) // TILE, index, first, last
    for index in range(work.n_ranges * thread // threads, work.n_ranges * (thread + 1) // threads):
        first = n_tiles * index // work.n_ranges * TILE
        last = min(work.rows, n_tiles * (index + 1) // work.n_ranges * TILE)
        memset(work.sums + index * work.sums_size, 0, work.sums_size)
        work.task(work.job, first, last, <float*>(work.scratch + thread * work.scratch_size),
                  <double*>(work.sums + index * work.sums_size))
