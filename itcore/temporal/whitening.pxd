cdef enum:
    BAND = 3  # the largest distance in rows between two missing cells whose coupling is factorized exactly

# Term 0 is the current row, and term a is the row lags[a] earlier. The model of order k has terms 0 .. k.
cdef struct Whitening:
    Py_ssize_t n_sensors, width, n_terms  # width is n_sensors, padded to whole vectors
    Py_ssize_t n_coupled                  # n_sensors times the number of terms whose lag is at most BAND
    const Py_ssize_t* lags                # (n_terms,)
    const double* weights                 # (order, term, sensor, width), only for term <= order
    const double* offsets                 # (order, width)
    const double* couplings               # (n_coupled, n_coupled): the dot products of the highest order's weights
    double damping                        # the prior precision of a missing cell around its initial value

cdef class WhitenedModel:
    cdef Whitening whitening
    cdef list arrays


cdef inline Py_ssize_t get_order(const Whitening* model, Py_ssize_t n_earlier_rows) noexcept nogil:
    """Return the highest order whose lags all lie within `n_earlier_rows`."""
    cdef Py_ssize_t order = model.n_terms - 1
    while model.lags[order] > n_earlier_rows:
        order -= 1
    return order


cdef inline const double* get_weights(const Whitening* model, Py_ssize_t order, Py_ssize_t term,
                                      Py_ssize_t sensor) noexcept nogil:
    """Return the derivative of a row's whitened innovation by one sensor in one term."""
    return model.weights + ((order * (order + 1) // 2 + term) * model.n_sensors + sensor) * model.width
