cimport cython

from itcore.monitoring.constants cimport Constants
from itcore.monitoring.residuals cimport Residuals

# Each member of these structs has an entry per sensor.


cdef struct Thresholds:
    float* static  # in standard deviations, like level and jump
    float* level
    float* jump
    float* static_variance  # with all other sensors included
    float* max_offset  # the largest change of level that adaptation absorbs, scaled


cdef struct Trends:
    float* level  # running mean of the standardized static residual
    float* volatility  # running mean of the squared standardized innovation
    float* variance_scale  # slow adaptation of the static variance; at least 1
    float* accepted_offset  # the level that the user has acknowledged
    float* recent_error  # running mean of the static residual
    float* recent_value  # running mean of the scaled reading
    float* usual_value  # the same over the healthy rows
    float* anchor_value  # the latest scaled reading whose static residual was ordinary
    float* anchor_error  # that residual; NaN before the first
    float* movement  # the largest distance of the readings since then from anchor_value
    float* is_unmoved  # since then, the residual has changed by far more than the reading
    float* lowest  # with highest, the range of the scaled readings in healthy rows
    float* highest


cdef struct Evidence:
    float* static_std
    float* innovation_std
    float* static_z
    float* innovation_z
    float* static  # in multiples of the threshold, like the next three
    float* level
    float* onset  # that this row is a jump: of the innovation, or half that of the static residual
    float* strongest
    float* gain  # scratch, like previous_z
    float* previous_z


@cython.final
cdef class Isolator:
    cdef Constants constants
    cdef Residuals residuals
    cdef Py_ssize_t n_sensors, max_suspects
    cdef double usual_static_distance, usual_innovation_distance
    cdef float strongest_included
    cdef Thresholds thresholds
    cdef Trends trends
    cdef Evidence evidence
    cdef Py_ssize_t* suspects
    cdef Py_ssize_t* rivals
    cdef list arrays
    cdef readonly dict state

    cdef void isolate_suspects(self) noexcept nogil
    cdef Py_ssize_t find_strongest(self) noexcept nogil
    cdef void exclude_suspect(self, Py_ssize_t suspect) noexcept nogil
    cdef bint compute_evidence(self, bint is_row_scaled) noexcept nogil
    cdef double compute_row_noise(self) noexcept nogil
    cdef void follow_readings(self, const float* is_tested, bint is_healthy) noexcept nogil
    cdef void update_trends(self, const float* is_tested, const float* is_held) noexcept nogil
