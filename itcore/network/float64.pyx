"""The network in float64, whose results are smooth enough for finite differences.

A float32 projection is refined by Newton's method on its squared error, with backtracking and bounds. For each latent
variable i, let t_i hold the derivatives of the output units' and the hidden units' weighted sums. The Hessian is then
sum(curvatures * t_i * t_j), plus a diagonal term for nonlinear input nodes. Rows lie across WIDTH lanes, and converge
independently.
"""

import numpy as np

from libc.math cimport INFINITY, M_PI, NAN, cos, fabs, remainder, sin, sqrt
from libc.string cimport memcpy, memset

from itcore.linalg.dense cimport Block, get_row, set_product, transpose_block, view_block, view_matrix
from itcore.network.decoder cimport Decoder, Shape, count_hidden_weights, is_circular
from itcore.network.projection cimport Manifold, Projector, get_projection_scratch_size, project_rows
from itcore.parallel cimport Plan, run, take
from itcore.simd.float64 cimport STRIP_ROWS, STRIP_VECTORS, activate_row, multiply_strip
from itcore.simd.vec cimport DLANES, dsplat, dvec, is_observed_mask, keep, splat, vec
from itcore.tiles cimport TILE, Matrix, at, load_rows, matrix_of, padded, vectors

from itcore.linalg.dense import compute_orthonormal_basis
from itcore.network.projection import MAX_SCALED_VALUE, compute_pseudo_inverse

cdef enum:
    WIDTH = STRIP_VECTORS * DLANES
    MAX_STEPS = 100

# In units of Job.step_unit:
cdef double TOLERANCE = 1e-12, BOUND_TOLERANCE = 1e-6, MAX_STEP_NORM = 0.2

ctypedef double[WIDTH] Lanes

cdef struct Network:
    Decoder sizes
    Block hidden_layer, output_layer
    const double* output_range

cdef struct Job:
    Network whole, compact  # `compact` is in the coordinates of `basis`, which suffice for a complete row
    Block basis             # (n_outputs, compact outputs padded to whole vectors)
    bint is_linear          # if so, `basis` is the transposed pseudo-inverse of the weights
    const Manifold* manifold  # this and the next two are for the float32 search
    const double* load_centre
    const double* load_inverse_scale
    const double* centre
    const double* scale
    const double* inverse_scale  # zero for a constant output
    const double* bounds
    double step_unit, max_latent
    Matrix values, latent

cdef struct Workspace:
    Lanes* nodes
    Lanes* features
    Lanes* outputs
    Lanes* sigmoids       # of sigmoid outputs
    Lanes* targets        # zero where missing
    Lanes* observed       # one or zero
    Lanes* curvatures     # second derivatives of half the error by the outputs', then the hidden units', weighted sums
    Lanes* deltas
    Lanes* node_gradient
    Lanes* node_tangent
    Lanes* scratch
    Lanes* x
    Lanes* best
    Lanes* step           # from `best` to `x`
    Lanes* gradient
    Lanes* tangents       # this one has a block for each latent variable, and then the Cholesky factor


cdef inline Py_ssize_t count_block_columns(const Network* network) noexcept nogil:
    """Return the size of each array of a Workspace."""
    return network.output_layer.n_rows + network.hidden_layer.n_rows + network.hidden_layer.n_columns + DLANES


cdef inline Py_ssize_t get_workspace_size(const Network* network) noexcept nogil:
    cdef Py_ssize_t n_blocks = sizeof(Workspace) // sizeof(void*) + 2 * network.sizes.n_inputs
    return 2 * WIDTH * n_blocks * count_block_columns(network)


cdef Workspace allocate_workspace(const Network* network, float* scratch) noexcept nogil:
    cdef Workspace workspace
    cdef Py_ssize_t index
    for index in range(<Py_ssize_t>(sizeof(Workspace) // sizeof(void*))):
        (<Lanes**>&workspace)[index] = <Lanes*>take(&scratch, 2 * WIDTH * count_block_columns(network))
    return workspace


cdef inline dvec* as_vectors(const Lanes* columns) noexcept nogil:
    return <dvec*>columns


cdef inline double* get_cell(const Matrix* matrix, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return <double*>(matrix.data + row * matrix.row_step + column * matrix.column_step)


cdef inline Block drop_biases(Block layer) noexcept nogil:
    return view_block(layer.data, layer.n_rows, layer.n_columns - 1, layer.row_step)


cdef inline void multiply_lanes(Lanes* out, Block matrix, const Lanes* columns) noexcept nogil:
    """Set out = matrix * columns. The last strip overlaps the one before, which is faster than single rows."""
    cdef Py_ssize_t strip, row
    if matrix.n_rows < STRIP_ROWS:
        for row in range(matrix.n_rows):
            multiply_strip(out[row], 0, get_row(matrix, row), 0, matrix.column_step, columns[0], WIDTH,
                           matrix.n_columns, 1, STRIP_VECTORS, 0)
        return
    for strip in range((matrix.n_rows + STRIP_ROWS - 1) // STRIP_ROWS):
        row = min(strip * STRIP_ROWS, matrix.n_rows - STRIP_ROWS)
        multiply_strip(out[row], WIDTH, get_row(matrix, row), matrix.row_step, matrix.column_step, columns[0], WIDTH,
                       matrix.n_columns, STRIP_ROWS, STRIP_VECTORS, 0)


cdef void decode(const Network* network, const Workspace* w) noexcept nogil:
    """Set w.outputs from w.x."""
    cdef Py_ssize_t f = network.sizes.n_inputs, h = network.sizes.n_hidden, n = network.output_layer.n_rows
    cdef Py_ssize_t n_nodes = f, i, lane
    memcpy(w.nodes, w.x, f * sizeof(Lanes))
    if network.sizes.sigmoid_inputs:
        activate_row(<double*>w.nodes, f * WIDTH, False, <double*>w.scratch)
    for i in range(f):
        if is_circular(&network.sizes, i):
            for lane in range(WIDTH):
                w.nodes[i][lane], w.nodes[n_nodes][lane] = cos(w.x[i][lane]), sin(w.x[i][lane])
            n_nodes += 1
    for lane in range(WIDTH):
        w.nodes[n_nodes][lane] = w.features[h][lane] = 1
    multiply_lanes(w.features, network.hidden_layer, w.nodes)
    activate_row(<double*>w.features, h * WIDTH, False, <double*>w.scratch)
    multiply_lanes(w.sigmoids if network.output_range else w.outputs, network.output_layer,
                   w.features if h else w.nodes)
    if network.output_range:
        activate_row(<double*>w.sigmoids, n * WIDTH, False, <double*>w.scratch)
        for i in range(n):
            for lane in range(WIDTH):
                w.outputs[i][lane] = network.output_range[i] + network.output_range[n + i] * w.sigmoids[i][lane]


cdef void compute_gradient(const Network* network, const Workspace* w, Lanes* errors) noexcept nogil:
    """Set `errors` to the squared error at w.x, and w.gradient and w.curvatures to the derivatives of half of it."""
    cdef Py_ssize_t f = network.sizes.n_inputs, h = network.sizes.n_hidden, n = network.output_layer.n_rows
    cdef Py_ssize_t sine = f, i, k, v, lane
    cdef dvec* outputs = as_vectors(w.outputs)
    cdef dvec* curvatures = as_vectors(w.curvatures)
    cdef dvec total, residual, sigmoid, derivative, delta, one = dsplat(1)
    decode(network, w)
    for v in range(STRIP_VECTORS):
        total = dsplat(0)
        for i in range(n):
            k = i * STRIP_VECTORS + v
            curvatures[k] = as_vectors(w.observed)[k]
            outputs[k] = residual = (outputs[k] - as_vectors(w.targets)[k]) * curvatures[k]
            total += residual * residual
        as_vectors(errors)[v] = total
    for k in range(n * STRIP_VECTORS if network.output_range else 0):
        sigmoid = as_vectors(w.sigmoids)[k]
        derivative = dsplat(network.output_range[n + k // STRIP_VECTORS]) * sigmoid * (one - sigmoid)
        outputs[k] *= derivative
        curvatures[k] = curvatures[k] * derivative * derivative + outputs[k] * (one - sigmoid - sigmoid)
    multiply_lanes(w.deltas if h else w.node_gradient, transpose_block(drop_biases(network.output_layer)), w.outputs)
    for k in range(h * STRIP_VECTORS):
        sigmoid = as_vectors(w.features)[k]
        as_vectors(w.deltas)[k] = delta = as_vectors(w.deltas)[k] * sigmoid * (one - sigmoid)
        curvatures[n * STRIP_VECTORS + k] = delta * (one - sigmoid - sigmoid)
    if h:
        multiply_lanes(w.node_gradient, transpose_block(drop_biases(network.hidden_layer)), w.deltas)
    memcpy(w.gradient, w.node_gradient, f * sizeof(Lanes))
    for i in range(f):
        if is_circular(&network.sizes, i):
            for lane in range(WIDTH):
                w.gradient[i][lane] = (w.node_gradient[sine][lane] * w.nodes[i][lane]
                                       - w.node_gradient[i][lane] * w.nodes[sine][lane])
            sine += 1
        elif network.sizes.sigmoid_inputs:
            for lane in range(WIDTH):
                w.gradient[i][lane] *= w.nodes[i][lane] * (1 - w.nodes[i][lane])


cdef void compute_tangent(const Network* network, const Workspace* w, Py_ssize_t i, Py_ssize_t sine, Lanes* tangent,
                          Lanes* node_curvature) noexcept nogil:
    """Set t_i, and the diagonal term of latent variable i, whose second node, if it is circular, is `sine`."""
    cdef Py_ssize_t h = network.sizes.n_hidden, n = network.output_layer.n_rows, k, lane
    cdef dvec sigmoid
    memset(w.node_tangent, 0, network.hidden_layer.n_columns * sizeof(Lanes))
    for lane in range(WIDTH):
        w.node_tangent[i][lane], node_curvature[0][lane] = 1, 0
    for lane in range(WIDTH if is_circular(&network.sizes, i) else 0):
        w.node_tangent[i][lane], w.node_tangent[sine][lane] = -w.nodes[sine][lane], w.nodes[i][lane]
        node_curvature[0][lane] = -(w.node_gradient[i][lane] * w.nodes[i][lane]
                                    + w.node_gradient[sine][lane] * w.nodes[sine][lane])
    for lane in range(WIDTH if network.sizes.sigmoid_inputs else 0):
        w.node_tangent[i][lane] = w.nodes[i][lane] * (1 - w.nodes[i][lane])
        node_curvature[0][lane] = w.gradient[i][lane] * (1 - 2 * w.nodes[i][lane])
    multiply_lanes(tangent + n, drop_biases(network.hidden_layer), w.node_tangent)
    for k in range(h * STRIP_VECTORS):
        sigmoid = as_vectors(w.features)[k]
        as_vectors(w.scratch)[k] = as_vectors(tangent + n)[k] * (sigmoid - sigmoid * sigmoid)
    multiply_lanes(tangent, drop_biases(network.output_layer), w.scratch if h else w.node_tangent)


cdef inline void compute_weighted_dot(const Lanes* a, const Lanes* b, const Lanes* weights, Py_ssize_t n_columns,
                                      Lanes* out) noexcept nogil:
    cdef dvec sums[STRIP_VECTORS]
    cdef Py_ssize_t k, v
    for v in range(STRIP_VECTORS):
        sums[v] = dsplat(0)
    for k in range(n_columns):
        for v in range(STRIP_VECTORS):
            sums[v] += as_vectors(weights + k)[v] * as_vectors(a + k)[v] * as_vectors(b + k)[v]
    for v in range(STRIP_VECTORS):
        as_vectors(out)[v] = sums[v]


cdef inline void subtract_product(Lanes* out, const Lanes* a, const Lanes* b) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(STRIP_VECTORS):
        as_vectors(out)[v] -= as_vectors(a)[v] * as_vectors(b)[v]


cdef inline void scale_lanes(Lanes* out, const Lanes* factors) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(STRIP_VECTORS):
        as_vectors(out)[v] *= as_vectors(factors)[v]


cdef void factor_hessian(const Job* job, const Network* network, const Workspace* w, Lanes* factor) noexcept nogil:
    """Set the Cholesky factor, with its diagonal inverted. Negative pivots are negated, for descent.

    A variable that the gradient holds at its bound has a zero there, and so does not move.
    """
    cdef Py_ssize_t f = network.sizes.n_inputs, size = network.output_layer.n_rows + network.sizes.n_hidden
    cdef Py_ssize_t sine = f, i, j, k, lane
    cdef double margin = BOUND_TOLERANCE * job.step_unit, low, high
    cdef Lanes node_curvature, diagonal
    cdef Lanes* row
    for i in range(f):
        row = factor + i * f
        compute_tangent(network, w, i, sine, w.tangents + i * size, &node_curvature)
        sine += is_circular(&network.sizes, i)
        for j in range(i + 1):
            compute_weighted_dot(w.tangents + i * size, w.tangents + j * size, w.curvatures, size, row + j)
            memcpy(diagonal, row + j, sizeof(Lanes))
            for k in range(j):
                subtract_product(row + j, row + k, factor + j * f + k)
            if j < i:
                scale_lanes(row + j, factor + j * f + j)
        for lane in range(WIDTH):  # the floor keeps the step of a rank-deficient row short
            row[i][lane] = 1 / sqrt(max(fabs(row[i][lane] + node_curvature[lane]), 1e-9 * fabs(diagonal[lane]) + 1e-30))
        low, high = job.bounds[i] + margin, job.bounds[f + i] - margin
        for lane in range(WIDTH):
            if not low < w.x[i][lane] < high and (w.x[i][lane] <= low) == (w.gradient[i][lane] > 0):
                row[i][lane] = 0


cdef void solve_in_place(const Lanes* factor, Py_ssize_t f, Lanes* x) noexcept nogil:
    cdef Py_ssize_t i, k
    for i in range(f):
        for k in range(i):
            subtract_product(x + i, factor + i * f + k, x + k)
        scale_lanes(x + i, factor + i * f + i)
    for i in reversed(range(f)):
        for k in range(i + 1, f):
            subtract_product(x + i, factor + k * f + i, x + k)
        scale_lanes(x + i, factor + i * f + i)


cdef void run_newton(const Job* job, const Network* network, const Workspace* w) noexcept nogil:
    """Refine w.x. A step that raises the error is shortened."""
    cdef Py_ssize_t f = network.sizes.n_inputs, n_active = WIDTH, iteration, i, lane
    cdef Lanes* factor = w.tangents + f * count_block_columns(network)
    cdef double step_norm, length, max_step_norm = MAX_STEP_NORM * job.step_unit
    cdef bint is_done
    cdef Lanes errors, best_errors
    cdef Lanes previous_norm  # negative once a row is done
    for lane in range(WIDTH):
        best_errors[lane], previous_norm[lane] = INFINITY, 0
        for i in range(f):  # the float32 search can end just outside a bound
            w.x[i][lane] = min(max(w.x[i][lane], job.bounds[i]), job.bounds[f + i])
    memcpy(w.best, w.x, f * sizeof(Lanes))
    memset(w.step, 0, f * sizeof(Lanes))
    for iteration in range(MAX_STEPS):
        compute_gradient(network, w, &errors)
        if iteration != 1:  # most rows end at that iteration, for which the first Hessian suffices
            factor_hessian(job, network, w, factor)
        solve_in_place(factor, f, w.gradient)
        for lane in range(WIDTH):
            if previous_norm[lane] < 0:
                continue
            if errors[lane] <= (1 + 1e-9) * best_errors[lane] + 1e-15:  # rounding must not reject a final step
                best_errors[lane], step_norm = errors[lane], 0
                for i in range(f):
                    w.best[i][lane], w.step[i][lane] = w.x[i][lane], -w.gradient[i][lane]
                    step_norm += fabs(w.gradient[i][lane])
                length = 1 if step_norm < max_step_norm else max_step_norm / step_norm
                # At this rate of convergence, the next step would be below the tolerance.
                is_done = step_norm * step_norm <= TOLERANCE * job.step_unit * max(previous_norm[lane], step_norm)
            else:
                step_norm, length, is_done = previous_norm[lane], 0.25, False
            if not is_done and (iteration + 1 == MAX_STEPS or not step_norm < INFINITY):
                for i in range(f):
                    w.step[i][lane] = length = 0
                is_done = True
            for i in range(f):
                w.step[i][lane] *= length
                w.x[i][lane] = min(max(w.best[i][lane] + w.step[i][lane], job.bounds[i]), job.bounds[f + i])
            previous_norm[lane] = -1 if is_done else length * step_norm
            n_active -= is_done
        if not n_active:
            break


cdef void load_latent(const Job* job, const Workspace* w, const Py_ssize_t* rows, Py_ssize_t n_rows) noexcept nogil:
    cdef Py_ssize_t i, lane
    for lane in range(WIDTH):
        for i in range(job.latent.columns):
            w.x[i][lane] = get_cell(&job.latent, rows[min(lane, n_rows - 1)], i)[0]


cdef void load_targets(const Job* job, const Workspace* w, const Py_ssize_t* rows, Py_ssize_t n_rows,
                       bint is_compact) noexcept nogil:
    """Set w.targets and w.observed, in the coordinates of job.basis if `is_compact`."""
    cdef Py_ssize_t n = job.values.columns, stride = job.values.column_step // <Py_ssize_t>sizeof(double), i, lane
    cdef Block scaled = view_matrix(<double*>w.outputs, WIDTH, n)
    cdef const double* source
    cdef double value
    for lane in range(WIDTH):
        source = get_cell(&job.values, rows[min(lane, n_rows - 1)], 0)
        for i in range(n):  # NaN in a complete row is that of a constant output
            value = (source[i * stride] - job.centre[i]) * job.inverse_scale[i]
            get_row(scaled, lane)[i] = 0 if is_compact & (value != value) else value
    if is_compact:
        set_product(view_matrix(<double*>w.scratch, WIDTH, job.basis.n_columns), scaled, job.basis)
        n, scaled = job.compact.output_layer.n_rows, view_matrix(<double*>w.scratch, WIDTH, job.basis.n_columns)
    for i in range(n):
        for lane in range(WIDTH):
            w.targets[i][lane] = get_row(scaled, lane)[i]
    for i in range(n * WIDTH):
        value = (<double*>w.targets)[i]
        (<double*>w.observed)[i] = 1.0 if value == value else 0.0
    for i in range(n * WIDTH):
        value = (<double*>w.targets)[i]
        (<double*>w.targets)[i] = value if value == value else 0.0


cdef void refine_rows(const Job* job, const Workspace* w, const Py_ssize_t* rows, Py_ssize_t n_rows,
                      bint is_complete) noexcept nogil:
    cdef Py_ssize_t f = job.latent.columns, i, lane
    cdef bint is_compact = is_complete and job.basis.data != NULL
    load_targets(job, w, rows, n_rows, is_compact)
    if is_compact and job.is_linear:
        for i in range(f):
            for lane in range(WIDTH):
                w.x[i][lane] = w.targets[i][lane] - get_row(job.compact.output_layer, i)[f]
    else:
        load_latent(job, w, rows, n_rows)
        run_newton(job, &job.compact if is_compact else &job.whole, w)
    for i in range(f):
        for lane in range(n_rows):
            get_cell(&job.latent, rows[lane], i)[0] = (remainder(w.x[i][lane], 2 * M_PI)
                                                       if is_circular(&job.whole.sizes, i) else w.x[i][lane])


cdef void project_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                        double* n_overflows) noexcept nogil:
    """Search each tile in float32, and refine its rows while they are cached, complete and incomplete ones apart."""
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t f = job.latent.columns, n = job.values.columns, n_rows, row, i, v
    cdef Workspace workspace = allocate_workspace(&job.whole, take(&scratch, get_workspace_size(&job.whole)))
    cdef float* x = take(&scratch, f * TILE)
    cdef float* targets = take(&scratch, n * TILE)
    cdef float* missing_counts = take(&scratch, TILE)
    cdef Py_ssize_t rows[2][WIDTH]
    cdef Py_ssize_t counts[2]
    cdef vec n_missing
    cdef int is_complete
    counts[0] = counts[1] = 0
    while start < stop:
        n_rows = min(TILE, stop - start)
        load_rows(&job.values, start, n_rows, job.load_centre, job.load_inverse_scale, targets, scratch)
        if project_rows(job.manifold, targets, n_rows, x, scratch):
            n_overflows[0] += 1
            return
        for v in range(vectors(n_rows)):
            n_missing = splat(0)
            for i in range(n):
                n_missing += keep(~is_observed_mask(at(targets, i)[v]), splat(job.manifold.non_constant[i]))
            at(missing_counts, 0)[v] = n_missing
        for row in range(n_rows):
            for i in range(f):
                get_cell(&job.latent, start + row, i)[0] = x[i * TILE + row]
            if x[row] == x[row]:
                is_complete = missing_counts[row] == 0
                rows[is_complete][counts[is_complete]] = start + row
                counts[is_complete] = (counts[is_complete] + 1) % WIDTH
                if not counts[is_complete]:
                    refine_rows(job, &workspace, rows[is_complete], WIDTH, is_complete)
        start += TILE
    for is_complete in range(2):
        if counts[is_complete]:
            refine_rows(job, &workspace, rows[is_complete], counts[is_complete], is_complete)


cdef void decode_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                       double* n_overflows) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Workspace w = allocate_workspace(&job.whole, scratch)
    cdef Py_ssize_t rows[WIDTH]
    cdef Py_ssize_t n_rows, i, lane
    cdef double missing
    while start < stop:
        n_rows = min(WIDTH, stop - start)
        for lane in range(n_rows):
            rows[lane] = start + lane
        load_latent(job, &w, rows, n_rows)
        decode(&job.whole, &w)
        for lane in range(n_rows):
            missing = 0  # the sigmoid does not propagate NaN
            for i in range(job.latent.columns):
                missing = missing if w.x[i][lane] == w.x[i][lane] else NAN
                n_overflows[0] += fabs(w.x[i][lane]) > job.max_latent
            for i in range(job.values.columns):
                get_cell(&job.values, rows[lane], i)[0] = (w.outputs[i][lane] + missing) * job.scale[i] + job.centre[i]
        start += WIDTH


cdef class Float64Projector:
    """A thread-safe network for float64 rows. `projector` is the same network in float32.

    The other arguments are those of `Shape` and `Projector`, in float64. `step_unit` is the RMS distance of the latent
    variables from their mean.
    """
    cdef Job job
    cdef list arrays

    def __init__(self, Projector projector not None, Shape shape not None, weights, output_range, non_constant,
                 double step_unit, bounds=None):
        cdef Py_ssize_t n = shape.n_outputs, split = count_hidden_weights(&shape.decoder)
        cdef Job* job = &self.job
        if (projector.manifold.whole.n_inputs, projector.manifold.whole.n_outputs) != (shape.n_inputs, n):
            raise ValueError(f"projector must have n_inputs={shape.n_inputs} and n_outputs={n}.")
        self.arrays, job.manifold = [projector], &projector.manifold
        job.centre, job.scale = &projector.centre[0], &projector.scale[0]
        job.load_centre, job.load_inverse_scale = &projector.load_centre[0], &projector.inverse_scale[0]
        output_layer = np.reshape(weights[split:], (n, shape.decoder.output_layer.inputs + 1))
        job.whole = Network(shape.decoder, self.retain_matrix(weights[:split], shape.n_hidden, shape.n_nodes + 1),
                            self.retain_matrix(output_layer, n, output_layer.shape[1]), NULL)
        job.inverse_scale = self.retain_matrix(np.where(non_constant, projector.inverse_scale, 0), 1, n).data
        job.is_linear = shape.is_linear and bounds is None
        job.step_unit, job.max_latent = step_unit, MAX_SCALED_VALUE
        bounds = np.repeat([-np.inf, np.inf], shape.n_inputs) if bounds is None else bounds
        job.bounds, job.basis.data = self.retain_matrix(bounds, 2, shape.n_inputs).data, NULL
        if output_range is not None:
            job.whole.output_range = self.retain_matrix(output_range, 2, n).data
        elif job.is_linear or n > output_layer.shape[1]:
            matrix = np.delete(output_layer, output_layer.shape[1] - 1, axis=1)
            basis = compute_pseudo_inverse(matrix) if job.is_linear else compute_orthonormal_basis(matrix).T
            transposed = np.pad(basis.T, [(0, 0), (0, (DLANES - len(basis) % DLANES) % DLANES)])
            job.basis, job.compact = self.retain_matrix(transposed, n, transposed.shape[1]), job.whole
            job.compact.output_layer = self.retain_matrix(basis @ output_layer, len(basis), output_layer.shape[1])

    cdef Block retain_matrix(self, values, Py_ssize_t n_rows, Py_ssize_t n_columns) except *:
        cdef double[::1] data = np.append(np.reshape(values, n_rows * n_columns), np.zeros(1))
        self.arrays.append(data)
        return view_matrix(&data[0], n_rows, n_columns)

    cdef void run_job(self, values, latent, bint is_decoding, int n_threads) except *:
        cdef Job job = self.job
        cdef Py_ssize_t f = job.whole.sizes.n_inputs, n = job.whole.sizes.n_outputs
        job.values = matrix_of(values, -1, n, is_decoding)
        job.latent = matrix_of(latent, job.values.rows, f, not is_decoding)
        if not (job.values.is_double and job.latent.is_double):
            raise ValueError("expected arrays of float64")
        cdef Py_ssize_t scratch_size = get_workspace_size(&job.whole)
        cdef double work = 4.0 * job.whole.output_layer.n_columns * (n + (0 if is_decoding else 300)), n_overflows
        if is_decoding:
            run(decode_range, &job, Plan(job.values.rows, scratch_size, 1, work, n_threads), &n_overflows)
        else:
            scratch_size += (f + 1 + n + padded(n)) * TILE + get_projection_scratch_size(job.manifold)
            run(project_range, &job, Plan(job.values.rows, scratch_size, 1, work, n_threads), &n_overflows)
        if n_overflows:
            raise OverflowError(f"A value is infinite or exceeds {MAX_SCALED_VALUE:g} after scaling.")

    def project(self, X, out, int n_threads=0):
        """Map X (n_samples, n_outputs) to its least-squares latent variables, in `out` (n_samples, n_inputs)."""
        self.run_job(X, out, False, n_threads)
        return out

    def decode(self, latent, out, int n_threads=0):
        """Map latent (n_samples, n_inputs) to the outputs, in `out` (n_samples, n_outputs)."""
        self.run_job(out, latent, True, n_threads)
        return out
