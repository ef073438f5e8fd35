"""Stacking of five base estimates of a missing cell, with weights from a small gating network.

The base estimates are: the temporal model; the row model; the row model plus its offset from the temporal model,
interpolated between the ends of the gap; linear interpolation; and the nearest reading. The network sees the distances
to the readings, the models' variances, the estimates' disagreements and the nearby rows' misfit. It has one hidden ReLU
layer and per-sensor biases, and outputs a softmax logit for each estimate and the logarithm of the standard deviation.

Tiles here are float64, so that finite differences of an estimate are meaningful.
"""

import numpy as np

from libc.math cimport fabs, sqrt

from itcore.linalg.symmetric cimport take_doubles
from itcore.parallel cimport Plan, run
from itcore.simd.float64 cimport MAX_EXPONENT, STRIP_ROWS, clip_above, compute_exp, multiply_strip
from itcore.simd.logarithm cimport compute_log
from itcore.simd.vec cimport DLANES
from itcore.temporal.gaps cimport Field
from itcore.tiles cimport TILE

cdef enum:
    MAX_DISTANCE = 1024  # rows; a reading this far from a cell has no direct effect on it
    LINEAR_FEATURES = 1 << 4 | 1 << 13 | 1 << 14  # a bit for each feature that is not a logarithm

N_ESTIMATES, N_FEATURES, CONTEXT_ROWS = ESTIMATES, FEATURES, MAX_DISTANCE
NEAREST_READING = ESTIMATES - 1  # the index of that base estimate

cdef double MIN_DISTANCE = 0.05  # rows; unevenly spaced times give distances below 1
cdef double MIN_MAGNITUDE = 3e-3  # keeps a logarithm finite, and makes differences far below the noise look alike

cdef struct Job:
    Py_ssize_t n_cells, stride, n_hidden
    const double* fields
    const Py_ssize_t* sensors
    const double* feature_range
    const double* hidden_weights
    const double* output_weights
    const double* biases
    double* results


cdef inline void compute_cell_inputs(const double* fields, Py_ssize_t stride, double* estimates,
                                     double* features) noexcept nogil:
    """Write one cell's entries in the tiles of base estimates and of features, the latter before any logarithm."""
    cdef double cell[<int>Field.N_FIELDS]
    cdef Py_ssize_t k
    for k in range(<int>Field.N_FIELDS):
        cell[k] = fields[k * stride]
    cdef double temporal = cell[<int>Field.TEMPORAL_ESTIMATE], row = cell[<int>Field.ROW_ESTIMATE]
    cdef double start = cell[<int>Field.PREVIOUS_READING], end = cell[<int>Field.NEXT_READING]
    cdef bint has_start = start == start, has_end = end == end
    cdef double before = max(cell[<int>Field.PREVIOUS_DISTANCE], MIN_DISTANCE) if has_start else 1e9
    cdef double after = max(cell[<int>Field.NEXT_DISTANCE], MIN_DISTANCE) if has_end else 1e9
    start = start if has_start else end if has_end else temporal
    end = end if has_end else start
    cdef double start_offset = (cell[<int>Field.PREVIOUS_OFFSET] if has_start
                                else cell[<int>Field.NEXT_OFFSET] if has_end else 0)
    cdef double end_offset = cell[<int>Field.NEXT_OFFSET] if has_end else start_offset

    cdef double fraction = before / (before + after), near = min(before, after, <double>MAX_DISTANCE)
    cdef double influence = near * near * (1.0 / (MAX_DISTANCE * MAX_DISTANCE))
    influence = 1 - influence * influence
    cdef double shifted = row + influence * (start_offset + fraction * (end_offset - start_offset))
    cdef double linear = temporal + influence * (start + fraction * (end - start) - temporal)
    cdef double nearest = temporal + influence * ((end if after < before else start) - temporal)
    estimates[0], estimates[TILE], estimates[2 * TILE] = temporal, row, shifted
    estimates[3 * TILE], estimates[4 * TILE] = linear, nearest

    cdef double[8] differences = [end - start, end_offset - start_offset, temporal - row, temporal - shifted,
                                  temporal - linear, temporal - nearest, row - shifted, row - linear]
    features[0], features[TILE] = near, min(before + after, 2.0 * MAX_DISTANCE)
    features[2 * TILE] = sqrt(fabs(cell[<int>Field.TEMPORAL_VARIANCE])) + MIN_MAGNITUDE
    features[3 * TILE] = fabs(cell[<int>Field.ROW_STD]) + MIN_MAGNITUDE
    features[4 * TILE] = cell[<int>Field.MISSING_FRACTION]
    for k in range(8):
        features[(5 + k) * TILE] = fabs(differences[k]) + MIN_MAGNITUDE
    features[13 * TILE], features[14 * TILE] = max(min(temporal, 3.0), -3.0), max(min(row, 3.0), -3.0)
    features[15 * TILE] = fabs(cell[<int>Field.MISFIT]) + 1


cdef void compute_tile_inputs(const double* fields, Py_ssize_t stride, double* estimates,
                              double* features) noexcept nogil:
    """Write the tiles of base estimates and features for TILE cells."""
    cdef Py_ssize_t i, k
    for i in range(TILE):
        compute_cell_inputs(fields + i, stride, estimates + i, features + i)
    for k in range(FEATURES):
        for i in range(0 if <int>LINEAR_FEATURES >> k & 1 else TILE):
            features[k * TILE + i] = compute_log(features[k * TILE + i])


cdef void add_layer(double* units, const double* weights, const double* inputs, Py_ssize_t n_units,
                    Py_ssize_t n_inputs) noexcept nogil:
    """Add the product of `weights` (n_units, n_inputs) and a tile of `inputs` to a tile of `units`."""
    cdef Py_ssize_t strip, unit
    for strip in range(TILE // (2 * DLANES)):
        unit = 0
        while unit + STRIP_ROWS <= n_units:
            multiply_strip(units + unit * TILE + 2 * DLANES * strip, TILE, weights + unit * n_inputs, n_inputs, 1,
                           inputs + 2 * DLANES * strip, TILE, n_inputs, STRIP_ROWS, 2, 1)
            unit += STRIP_ROWS
        for unit in range(unit, n_units):
            multiply_strip(units + unit * TILE + 2 * DLANES * strip, TILE, weights + unit * n_inputs, n_inputs, 1,
                           inputs + 2 * DLANES * strip, TILE, n_inputs, 1, 2, 1)


cdef void clip_values(double* values, Py_ssize_t count, double low, double high) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        values[i] = values[i] if values[i] > low else low
    clip_above(values, count, high)


cdef void combine_tile(const double* estimates, double* outputs, double* results, Py_ssize_t stride) noexcept nogil:
    cdef double largest, total_weight, total
    cdef Py_ssize_t i, k
    for i in range(TILE):
        largest = outputs[i]
        for k in range(1, ESTIMATES):
            largest = outputs[k * TILE + i] if outputs[k * TILE + i] > largest else largest
        for k in range(ESTIMATES):
            outputs[k * TILE + i] -= largest
    clip_values(outputs, (ESTIMATES + 1) * TILE, -MAX_EXPONENT, MAX_EXPONENT)
    for i in range((ESTIMATES + 1) * TILE):
        outputs[i] = compute_exp(outputs[i])
    for i in range(TILE):
        total_weight = total = 0
        for k in range(ESTIMATES):
            total_weight += outputs[k * TILE + i]
            total += outputs[k * TILE + i] * estimates[k * TILE + i]
        results[i], results[stride + i] = total / total_weight, outputs[ESTIMATES * TILE + i]


cdef void stack_range(const void* context, Py_ssize_t first, Py_ssize_t last, float* scratch,
                      double* _sums) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t n_units = job.n_hidden + ESTIMATES + 1, cell, k
    cdef double* estimates = take_doubles(&scratch, ESTIMATES * TILE)
    cdef double* features = take_doubles(&scratch, FEATURES * TILE)
    cdef double* hidden = take_doubles(&scratch, job.n_hidden * TILE)
    cdef double* outputs = <double*>scratch  # directly after `hidden`, as in the biases
    cdef const double* biases
    while first < last:
        compute_tile_inputs(job.fields + first, job.stride, estimates, features)
        for k in range(FEATURES):
            clip_values(features + k * TILE, TILE, job.feature_range[k], job.feature_range[FEATURES + k])
        for cell in range(TILE):
            biases = job.biases + job.sensors[min(first + cell, job.n_cells - 1)] * n_units
            for k in range(n_units):
                hidden[k * TILE + cell] = biases[k]
        add_layer(hidden, job.hidden_weights, features, job.n_hidden, FEATURES)
        for k in range(job.n_hidden * TILE):
            hidden[k] = hidden[k] if hidden[k] > 0 else 0
        add_layer(outputs, job.output_weights, hidden, ESTIMATES + 1, job.n_hidden)
        combine_tile(estimates, outputs, job.results + first, job.stride)
        first += TILE


cdef check_fields(const double[:, ::1] fields, Py_ssize_t n_cells):
    if fields.shape[0] != Field.N_FIELDS or fields.shape[1] % TILE or not 0 <= n_cells <= fields.shape[1]:
        raise ValueError(f"fields has shape {np.shape(fields)}; expected that of describe_gaps for {n_cells} cells.")


def compute_gate_inputs(const double[:, ::1] fields not None, Py_ssize_t n_cells):
    """Return the base estimates (n_cells, N_ESTIMATES) and the features (n_cells, N_FEATURES) in float32, for training.

    Feature 0 is the logarithm of the distance to the nearest reading.
    """
    check_fields(fields, n_cells)
    cdef float[:, ::1] table = np.empty((fields.shape[1], ESTIMATES + FEATURES), np.float32)
    cdef double tile[(ESTIMATES + FEATURES) * TILE]
    cdef Py_ssize_t index, i, k
    with nogil:
        for index in range(fields.shape[1] // TILE):
            compute_tile_inputs(&fields[0, index * TILE], fields.shape[1], tile, &tile[ESTIMATES * TILE])
            for i in range(TILE):
                for k in range(ESTIMATES + FEATURES):
                    table[index * TILE + i, k] = <float>tile[k * TILE + i]
    inputs = table.base[:n_cells]
    return inputs[:, :ESTIMATES], inputs[:, ESTIMATES:]


def stack_estimates(
    const double[:, ::1] fields not None,          # from describe_gaps
    const Py_ssize_t[::1] sensors not None,       # (n_cells,)
    const double[:, ::1] feature_range not None,   # (2, N_FEATURES): features are clipped to it
    const double[:, ::1] hidden_weights not None,  # (n_hidden, N_FEATURES)
    const double[:, ::1] output_weights not None,  # (N_ESTIMATES + 1, n_hidden)
    const double[:, ::1] biases not None,          # (n_sensors, n_hidden + N_ESTIMATES + 1)
    int n_threads=0,
):
    """Return (2, n_cells): each cell's estimate and standard deviation."""
    cdef Py_ssize_t n_cells = sensors.shape[0], n_hidden = hidden_weights.shape[0], cell
    check_fields(fields, n_cells)
    if not (feature_range.shape[0] == 2 and feature_range.shape[1] == hidden_weights.shape[1] == FEATURES
            and output_weights.shape[0] == ESTIMATES + 1 and output_weights.shape[1] == n_hidden > 0
            and biases.shape[1] == n_hidden + ESTIMATES + 1):
        raise ValueError(f"The gate's arrays must match {FEATURES} features and {n_hidden} hidden units.")
    for cell in range(n_cells):
        if not 0 <= sensors[cell] < biases.shape[0]:
            raise ValueError(f"sensors holds {sensors[cell]}; expected an index below {biases.shape[0]}.")
    results = np.empty((2, fields.shape[1]))
    cdef double[:, ::1] view = results
    cdef Job job
    if n_cells:
        job = Job(n_cells, fields.shape[1], n_hidden, &fields[0, 0], &sensors[0], &feature_range[0, 0],
                  &hidden_weights[0, 0], &output_weights[0, 0], &biases[0, 0], &view[0, 0])
        scratch_size = 2 * (2 * ESTIMATES + FEATURES + n_hidden + 1) * TILE
        run(stack_range, &job, Plan(n_cells, scratch_size, 0, 3000, n_threads), NULL)
    return results[:, :n_cells]
