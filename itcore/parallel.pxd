# Works on rows first..last of a job, adding to `sums`. `first` is a multiple of the tile height.
ctypedef void (*Task)(const void* job, Py_ssize_t first, Py_ssize_t last, float* scratch, double* sums) noexcept nogil

cdef struct Plan:
    Py_ssize_t rows
    Py_ssize_t scratch  # floats for each thread; not cleared, and reused from one range to the next
    Py_ssize_t sums     # doubles to add up
    double work         # rough multiply-adds a row, so that small jobs stay serial
    int threads         # at most this many; 0 for default_threads()

cdef int run(Task task, const void* job, Plan plan, double* total) except -1

# Below `run`, for a kernel that divides its own work and stays without the GIL between regions.
ctypedef void (*Share)(const void* job, Py_ssize_t thread, Py_ssize_t threads) noexcept nogil
cdef void share_out(Share share, const void* job, int threads, double work) noexcept nogil


cdef inline float* take(float** scratch, Py_ssize_t count) noexcept nogil:
    """Allocate `count` floats from the start of a scratch buffer."""
    scratch[0] += count
    return scratch[0] - count
