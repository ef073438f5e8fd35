# Per-sensor parameters and state that Python reads and writes by name.

from itcore.simd.memory cimport allocate_aligned
from itcore.simd.vec cimport LANES, vec


cdef inline Py_ssize_t count_vectors(Py_ssize_t n_sensors) noexcept nogil:
    return (n_sensors + LANES - 1) // LANES


cdef inline vec* as_vectors(const float* field) noexcept nogil:
    return <vec*>field


cdef inline Py_ssize_t list_nonzero(const float* flags, Py_ssize_t n_sensors, int* indices) noexcept nogil:
    """Write the indices of the nonzero flags in order, and return their count. `indices` has `n_sensors` entries."""
    cdef Py_ssize_t j, count = 0
    for j in range(n_sensors):  # without a branch, which gaps at random would mispredict
        indices[count] = <int>j
        count += flags[j] > 0
    return count


cdef inline dict bind_fields(void* pointers, size_t size, str names, Py_ssize_t n_sensors, object values):
    """Point each member of a struct of float pointers at a row of one matrix, padded to whole vectors.

    `names` lists the members in order. Return the rows by name: zeros, apart from those in the mapping `values`.
    """
    cdef list members = names.split()
    cdef Py_ssize_t index
    if len(members) * sizeof(float*) != size:
        raise TypeError(f"the struct does not have the {len(members)} members {names!r}")
    cdef float[:, ::1] matrix = allocate_aligned((len(members), count_vectors(n_sensors) * LANES), "f4")
    cdef dict fields = dict(zip(members, matrix.base[:, :n_sensors]))
    for index, name in enumerate(members):
        (<float**>pointers)[index] = &matrix[index, 0]
        if name in values:
            fields[name][:] = values[name]
    return fields


cdef inline object create_records(object dtype, Py_ssize_t count, object values):
    """Return `count` structs of a structured `dtype`: zeros, apart from the fields in `values`."""
    import numpy as np

    records = np.zeros(count, dtype)
    for name in records.dtype.names:
        if name in values:
            records[name] = values[name]
    return records


cdef inline void* get_address(object records) except NULL:
    cdef unsigned char[::1] data = records.view("u1")
    return &data[0]


cdef inline dict get_fields(object records):
    return {name: records[name] for name in records.dtype.names}
