# NumPy arrays that start on a cache line, so that no vector load spans two lines.

cdef enum:
    CACHE_LINE_BYTES = 64


cdef inline object allocate_aligned(tuple shape, object dtype):
    """Return a C-contiguous array of zeros that starts on a cache line."""
    import numpy as np  # a .pxd file cannot import at module level

    cdef Py_ssize_t n_bytes = np.dtype(dtype).itemsize
    for length in shape:
        n_bytes *= <Py_ssize_t>length
    buffer = np.zeros(n_bytes + CACHE_LINE_BYTES, np.uint8)
    cdef unsigned char[::1] view = buffer
    return np.ndarray(shape, dtype, buffer, -<size_t>&view[0] % CACHE_LINE_BYTES)


cdef inline void* copy_aligned(list owner, object array, object dtype) except NULL:
    """Return the address of an aligned C-contiguous copy of `array`, which is appended to `owner` to keep it alive."""
    copy = allocate_aligned(array.shape, dtype)
    copy[...] = array
    owner.append(copy)
    return <void*><size_t>copy.ctypes.data
