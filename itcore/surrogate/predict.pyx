"""Emulator inference: the sum of perceptrons and kernel expansions, followed by one linear layer.

Vector lanes hold units, whereas in training they hold rows, so a single row needs no padding and the outputs need no
transposition. Each sum has a fixed order, so a row's result does not depend on its batch.

There is a float32 path, which is fast, and a float64 path, which is smooth.
"""

import numpy as np

from libc.math cimport copysign, fabs, isfinite, log, sqrt
from libc.string cimport memset

from itcore.parallel cimport Plan, run, take
from itcore.simd.memory cimport copy_aligned
from itcore.simd.vec cimport DLANES, dvec, splat, vec
from itcore.surrogate.output_map cimport OutputMap, get_output_scratch_size, store_derivatives, store_outputs
from itcore.surrogate.expansion cimport (BLOCK_POINTS, KernelExpansion, add_expansion, add_expansion_derivatives,
                                         get_expansion_scratch_size)
from itcore.simd.float64 cimport activate_row, multiply_matrices, pad_to_strips
from itcore.surrogate.perceptron cimport LAYER_CAPACITY, apply_activation
from itcore.tiles cimport TILE, Matrix, at, matrix_of, product, vectors

cdef double FLOAT32_ROUND_OFF = 1e-7

cdef struct Model:
    Py_ssize_t n_layers, n_nets, net_size, n_inputs, n_components, n_expansions, max_expansion_targets
    Py_ssize_t stride  # values between rows of the scratch buffers
    Py_ssize_t sizes[LAYER_CAPACITY + 1]
    bint silu, sigmoid_output
    const float* nets     # each layer is (n_inputs + 1, pad_to_strips(n_units))
    const double* nets64  # the same in float64
    const double* log_scale
    const double* centre
    const double* inverse_scale
    OutputMap output_map
    KernelExpansion expansions[LAYER_CAPACITY]

cdef struct Job:
    const Model* model
    Matrix source, target
    bint use_float32


cdef void add_net(const Model* model, const float* weights, const float* inputs, Py_ssize_t n_rows, bint differentiate,
                  float* components, float* buffers) noexcept nogil:
    """Add one net's outputs. If `differentiate`, rows after the first are forward-mode derivatives of the first."""
    cdef Py_ssize_t stride = model.stride, index, size, units, row, v
    cdef const float* source = inputs
    cdef float* values = NULL
    cdef vec derivative
    for index in range(model.n_layers):
        size, units, values = model.sizes[index], model.sizes[index + 1], buffers + index % 2 * TILE * stride
        product(values, stride, source, stride, 1, weights, pad_to_strips(units), n_rows, size + 1, units, False)
        if index + 1 < model.n_layers or model.sigmoid_output:
            if differentiate:
                for v in range(vectors(units)):
                    at(values, 0)[v] = apply_activation(at(values, 0)[v], model.silu and index + 1 < model.n_layers,
                                                        &derivative)
                    for row in range(1, n_rows):
                        at(values + row * stride, 0)[v] *= derivative
            elif model.silu and index + 1 < model.n_layers:
                activate_rows(values, n_rows, stride, units, True)
            else:
                activate_rows(values, n_rows, stride, units, False)
        for row in range(n_rows):
            values[row * stride + units] = row == 0 or not differentiate
        source, weights = values, weights + (size + 1) * pad_to_strips(units)
    for row in range(n_rows):
        for v in range(vectors(model.n_components)):
            at(components + row * stride, 0)[v] += at(values + row * stride, 0)[v] * splat(<float>1 / model.n_nets)


cdef inline void activate_rows(float* values, Py_ssize_t n_rows, Py_ssize_t stride, Py_ssize_t units,
                               const bint silu) noexcept nogil:
    cdef Py_ssize_t row, v
    cdef vec derivative
    for row in range(n_rows):
        for v in range(vectors(units)):
            at(values + row * stride, 0)[v] = apply_activation(at(values + row * stride, 0)[v], silu, &derivative)


cdef void add_net64(const Model* model, const double* weights, const double* inputs, Py_ssize_t n_rows,
                    double* components, double* buffers) noexcept nogil:
    cdef Py_ssize_t stride = model.stride, index, size, units, row, k
    cdef const double* source = inputs
    cdef double* values = NULL
    for index in range(model.n_layers):
        size, units, values = model.sizes[index], model.sizes[index + 1], buffers + index % 2 * TILE * stride
        multiply_matrices(values, stride, source, stride, weights, n_rows, size + 1, pad_to_strips(units))
        for row in range(n_rows):
            if index + 1 < model.n_layers or model.sigmoid_output:
                activate_row(values + row * stride, pad_to_strips(units), model.silu and index + 1 < model.n_layers,
                             buffers + 2 * TILE * stride)
            values[row * stride + units] = 1
        source, weights = values, weights + (size + 1) * pad_to_strips(units)
    for row in range(n_rows):
        for k in range(model.n_components):
            components[row * stride + k] += values[row * stride + k] * (1.0 / model.n_nets)


cdef struct Scratch:
    float* inputs
    float* components
    double* inputs64
    double* components64
    void* buffers  # for either precision
    double* outputs
    dvec* sums


cdef Py_ssize_t get_sums_size(const Model* model) noexcept nogil:
    return 2 * DLANES * get_expansion_scratch_size(TILE, model.max_expansion_targets)


cdef Py_ssize_t get_scratch_size(const Model* model) noexcept:
    return get_sums_size(model) + (10 * TILE + 2) * model.stride + get_output_scratch_size(&model.output_map)


cdef Scratch allocate_scratch(const Model* model, float* memory) noexcept nogil:
    cdef Scratch scratch
    scratch.sums = <dvec*>take(&memory, get_sums_size(model))
    scratch.inputs = take(&memory, TILE * model.stride)
    scratch.components = take(&memory, TILE * model.stride)
    scratch.inputs64 = <double*>take(&memory, 2 * TILE * model.stride)
    scratch.components64 = <double*>take(&memory, 2 * TILE * model.stride)
    scratch.buffers = take(&memory, (4 * TILE + 2) * model.stride)
    scratch.outputs = <double*>memory
    return scratch


cdef inline double compute_asinh(double x) noexcept nogil:
    """Faster than the C library's, which keeps its relative accuracy near 0."""
    return copysign(log(fabs(x) + (sqrt(x * x + 1) if fabs(x) < 1e100 else fabs(x))), x)


cdef bint load_row(const Job* job, Py_ssize_t row, double* inputs64, float* inputs) noexcept nogil:
    """Scale a row, append the bias input 1, and return whether the result is finite in float32."""
    cdef const char* cell = job.source.data + row * job.source.row_step
    cdef const Model* model = job.model
    cdef Py_ssize_t k
    cdef double value
    cdef bint is_valid = True
    for k in range(model.n_inputs):
        value = (<const double*>cell)[0] if job.source.is_double else (<const float*>cell)[0]
        if model.log_scale[k]:
            value = compute_asinh(value / model.log_scale[k])
        value = (value - model.centre[k]) * model.inverse_scale[k]
        inputs64[k], inputs[k] = value, <float>value
        is_valid &= isfinite(<float>value) != 0
        cell += job.source.column_step
    inputs[model.n_inputs], inputs64[model.n_inputs] = 1, 1
    return is_valid


cdef void clear_components(const Model* model, double* components, Py_ssize_t n_rows) noexcept nogil:
    memset(components, 0, n_rows * model.stride * sizeof(double))


cdef void convert_components(const Model* model, const double* source, Py_ssize_t n_rows,
                             float* target) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(n_rows * model.stride):
        target[k] = <float>source[k]


cdef void compute_components(const Model* model, Scratch* scratch, Py_ssize_t n_rows, bint use_float32) noexcept nogil:
    """Set scratch.components if `use_float32`, else scratch.components64."""
    cdef Py_ssize_t index
    cdef const KernelExpansion* expansion
    clear_components(model, scratch.components64, n_rows)
    for index in range(model.n_expansions):
        expansion = &model.expansions[index]
        if not (use_float32 and expansion.blocks32):
            add_expansion(expansion, scratch.inputs64, n_rows, scratch.components64, model.stride, scratch.sums)
    if not use_float32:
        for index in range(model.n_nets):
            add_net64(model, model.nets64 + index * model.net_size, scratch.inputs64, n_rows, scratch.components64,
                      <double*>scratch.buffers)
        return
    convert_components(model, scratch.components64, n_rows, scratch.components)
    for index in range(model.n_expansions):
        expansion = &model.expansions[index]
        if expansion.blocks32:
            add_expansion(expansion, scratch.inputs, n_rows, scratch.components, model.stride, scratch.sums)
    for index in range(model.n_nets):
        add_net(model, model.nets + index * model.net_size, scratch.inputs, n_rows, False, scratch.components,
                <float*>scratch.buffers)


cdef void predict_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* memory,
                        double* n_invalid_rows) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Model* model = job.model
    cdef Scratch scratch = allocate_scratch(model, memory)
    cdef Py_ssize_t stride = model.stride, n_rows, row
    while start < stop:
        n_rows = min(TILE, stop - start)
        for row in range(n_rows):
            n_invalid_rows[0] += not load_row(job, start + row, scratch.inputs64 + row * stride,
                                              scratch.inputs + row * stride)
        compute_components(model, &scratch, n_rows, job.use_float32)
        if job.use_float32:
            store_outputs(&model.output_map, scratch.components, stride, n_rows, &job.target, start, scratch.outputs)
        else:
            store_outputs(&model.output_map, scratch.components64, stride, n_rows, &job.target, start, scratch.outputs)
        start += TILE


cdef void differentiate_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* memory,
                              double* n_invalid_rows) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Model* model = job.model
    cdef Scratch scratch = allocate_scratch(model, memory)
    cdef Py_ssize_t stride = model.stride, row, first_input, n_derivatives, k, index
    for row in range(start, stop):
        n_invalid_rows[0] += not load_row(job, row, scratch.inputs64, scratch.inputs)
        first_input = 0
        while first_input < model.n_inputs:
            n_derivatives = min(TILE - 1, model.n_inputs - first_input)
            memset(scratch.inputs + stride, 0, n_derivatives * stride * sizeof(float))
            memset(scratch.components, 0, stride * sizeof(float))
            for k in range(n_derivatives):
                scratch.inputs[(k + 1) * stride + first_input + k] = 1
            clear_components(model, scratch.components64, n_derivatives)
            for index in range(model.n_expansions):
                add_expansion_derivatives(&model.expansions[index], scratch.inputs64, first_input, n_derivatives,
                                          scratch.components64, stride, scratch.sums)
            convert_components(model, scratch.components64, n_derivatives, scratch.components + stride)
            for index in range(model.n_nets):
                add_net(model, model.nets + index * model.net_size, scratch.inputs, n_derivatives + 1, True,
                        scratch.components, <float*>scratch.buffers)
            store_derivatives(&model.output_map, scratch.components + stride, stride, n_derivatives, &job.target,
                              row * model.n_inputs + first_input, model.inverse_scale + first_input, scratch.outputs)
            first_input += n_derivatives


cdef object transpose_and_pad(matrix, Py_ssize_t width):
    """Return matrix.T with its rows zero-padded to `width`."""
    padded = np.zeros((matrix.shape[1], width), matrix.dtype)
    padded[:, :len(matrix)] = matrix.T
    return padded


cdef object pack_blocks(points, inverse_length_scale, coefficients):
    """Return the blocks of a KernelExpansion as one vector."""
    scaled = points * inverse_length_scale
    matrix = np.column_stack([-2 * scaled * inverse_length_scale, (scaled**2).sum(axis=1), np.ones(len(points)),
                              coefficients])
    matrix = transpose_and_pad(matrix, pad_to_strips(len(points)))
    return np.concatenate([matrix[:, start:start + BLOCK_POINTS].ravel()
                           for start in range(0, len(points), BLOCK_POINTS)])


cdef class Predictor:
    """outputs = offset + scale * decoder @ (mean of nets + sum of expansions)((inputs - centre) * inverse_scale).

    An input with a positive `log_scale` first becomes asinh(input / log_scale), and `predict` returns
    max(outputs, floor) ** power, where each power is 1, 2 or 0 for the exponential. The Jacobian omits both steps.
    sizes, silu and sigmoid_output are as in itcore.surrogate.perceptron. `nets` is (n_nets, n_weights), `decoder` is
    (n_outputs, n_components), and `expansions` have the fields of the runtime's KernelExpansion. All arrays are copied.

    In the float32 path, an expansion stays in float64 if its round-off would exceed `max_round_off`.
    """

    cdef Model model
    cdef list arrays
    cdef double cost_per_row

    def __cinit__(self, sizes, bint silu, bint sigmoid_output, nets, expansions, centre, inverse_scale, decoder, scale,
                  offset, floor, power, log_scale=None, double max_round_off=0):
        cdef Model* model = &self.model
        self.arrays = []
        if not 2 <= len(sizes) <= LAYER_CAPACITY + 1 or min(sizes) < 1 or len(expansions) > LAYER_CAPACITY:
            raise ValueError(f"sizes={sizes}: expected 1 to {LAYER_CAPACITY} non-empty layers, and no more expansions")
        model.n_layers, model.n_nets = len(sizes) - 1, len(nets)
        model.n_inputs, model.n_components = sizes[0], sizes[model.n_layers]
        model.stride = pad_to_strips(max(max(sizes), model.n_inputs + 1) + 1)
        model.silu, model.sigmoid_output, model.n_expansions = silu, sigmoid_output, len(expansions)
        shapes = [(sizes[index + 1], sizes[index] + 1) for index in range(model.n_layers)]
        ends = np.cumsum([units * columns for units, columns in shapes])
        n_weights = ends[model.n_layers - 1]
        if nets.shape[1:] != (n_weights,) or decoder.shape[1:] != (model.n_components,):
            raise ValueError(f"nets {nets.shape} and decoder {decoder.shape} do not match sizes={sizes}")
        for index, size in enumerate(sizes):
            model.sizes[index] = size
        if model.n_nets:
            packed = np.concatenate([transpose_and_pad(layer.reshape(shape), pad_to_strips(shape[0])).ravel()
                                     for net in nets for layer, shape in zip(np.split(net, ends), shapes)])
            model.net_size = len(packed) // model.n_nets
            model.nets = <float*>self.copy_array(packed, np.float32, packed.shape)
            model.nets64 = <double*>self.copy_array(packed, np.float64, packed.shape)
        log_scale = np.zeros(model.n_inputs) if log_scale is None else log_scale
        model.log_scale = <double*>self.copy_array(log_scale, np.float64, (model.n_inputs,))
        model.centre = <double*>self.copy_array(centre, np.float64, (model.n_inputs,))
        model.inverse_scale = <double*>self.copy_array(inverse_scale, np.float64, (model.n_inputs,))
        self.init_output_map(&model.output_map, decoder, scale, offset, floor, power)
        self.cost_per_row = len(nets) * model.net_size + decoder.size
        for index, expansion in enumerate(expansions):
            self.init_expansion(&model.expansions[index], expansion, max_round_off)

    cdef void* copy_array(self, array, dtype, tuple shape) except NULL:
        """Return a cache-line-aligned copy of `array`, owned by this object."""
        if array.shape != shape or array.size == 0:
            raise ValueError(f"an array has shape {array.shape}; expected the non-empty shape {shape}")
        return copy_aligned(self.arrays, array, dtype)

    cdef int init_output_map(self, OutputMap* output_map, decoder, scale, offset, floor, power) except -1:
        output_map.n_outputs, output_map.n_components = decoder.shape
        packed = transpose_and_pad(decoder, pad_to_strips(len(decoder)))
        output_map.matrix = <double*>self.copy_array(packed, np.float64, packed.shape)
        output_map.matrix32 = <float*>self.copy_array(packed, np.float32, packed.shape)
        parameters = np.array([scale, offset, floor, power], float)
        output_map.parameters = <double*>self.copy_array(parameters, np.float64, (4, len(decoder)))
        output_map.has_square, output_map.has_exponential = (power == 2).any(), (power == 0).any()
        magnitudes = np.abs(parameters[:2])
        if (power == 1).all() and magnitudes.max() < 1e30 and magnitudes[0].min() > 1e-30:
            output_map.parameters32 = <float*>self.copy_array(parameters, np.float32, parameters.shape)
        return 0

    cdef int init_expansion(self, KernelExpansion* packed, expansion, double max_round_off) except -1:
        points, coefficients, scale = expansion.points, expansion.coefficients, expansion.inverse_length_scale
        (packed.n_points, packed.n_targets), packed.n_inputs = coefficients.shape, self.model.n_inputs
        packed.first_target, packed.is_squared_exponential = expansion.first_target, expansion.is_squared_exponential
        if not 0 <= packed.first_target <= self.model.n_components - packed.n_targets:
            raise ValueError(f"an expansion with first_target={packed.first_target} exceeds the last layer")
        if points.shape != (packed.n_points, packed.n_inputs) or not coefficients.size:
            raise ValueError(f"an expansion has points {points.shape} and coefficients {coefficients.shape}; "
                             f"expected the same non-zero row count, and {packed.n_inputs} inputs")
        packed.inverse_length_scale = <double*>self.copy_array(scale, np.float64, (packed.n_inputs,))
        blocks = pack_blocks(points, scale, coefficients)
        packed.blocks = <double*>self.copy_array(blocks, np.float64, blocks.shape)
        # A distance inherits the round-off of the squared norms that it is computed from.
        amplification = np.linalg.norm(coefficients * (1 + ((points * scale) ** 2).sum(axis=1, keepdims=True)))
        if FLOAT32_ROUND_OFF * amplification < max_round_off:
            packed.blocks32 = <float*>self.copy_array(blocks, np.float32, blocks.shape)
        self.model.max_expansion_targets = max(self.model.max_expansion_targets, packed.n_targets)
        self.cost_per_row += 2 * (blocks.size + 20 * packed.n_points)
        return 0

    def predict(self, inputs, dtype, int n_threads=0, bint use_float32=False):
        """Return the outputs, (n_samples, n_outputs) in `dtype`, and the number of non-finite input rows."""
        cdef Job job
        cdef double n_invalid_rows
        job.model, job.source = &self.model, matrix_of(inputs, -1, self.model.n_inputs, False)
        job.use_float32 = use_float32
        outputs = np.empty((job.source.rows, self.model.output_map.n_outputs), dtype)
        job.target = matrix_of(outputs, -1, -1, True)
        cdef Plan plan = Plan(job.source.rows, get_scratch_size(job.model), 1, self.cost_per_row, n_threads)
        run(predict_range, &job, plan, &n_invalid_rows)
        return outputs, int(n_invalid_rows)

    def compute_jacobian(self, inputs, dtype, int n_threads=0):
        """Return the Jacobian, (n_samples, n_outputs, n_inputs), and the number of non-finite input rows."""
        cdef Job job
        cdef double n_invalid_rows
        cdef Py_ssize_t n_inputs = self.model.n_inputs
        job.model, job.source = &self.model, matrix_of(inputs, -1, n_inputs, False)
        derivatives = np.empty((job.source.rows * n_inputs, self.model.output_map.n_outputs), dtype)
        job.target = matrix_of(derivatives, -1, -1, True)
        cdef Plan plan = Plan(job.source.rows, get_scratch_size(job.model), 1, self.cost_per_row * n_inputs, n_threads)
        run(differentiate_range, &job, plan, &n_invalid_rows)
        jacobian = derivatives.reshape(job.source.rows, n_inputs, self.model.output_map.n_outputs).transpose(0, 2, 1)
        return jacobian, int(n_invalid_rows)
