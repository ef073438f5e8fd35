"""The input-training network on one tile: its outputs, its Jacobian, and each row's normal equations.

The weights are one flat vector: the hidden layer, then the output layer, each a row per unit with the bias last.
"""

from itcore.layers cimport Layer, apply_sigmoid, forward, forward_tangent, scale_by_sigmoid_derivative
from itcore.parallel cimport take
from itcore.tiles cimport TILE, VECS, at, copy, dot, fill, vectors
from itcore.simd.vec cimport at_least, clip, is_observed_mask, keep, splat, vec, vsqrt


cdef class Shape:
    """The layer sizes and activations of a network.

    output_range (2, n_outputs) holds the lower limit and the span of sigmoid outputs. `circular` lists the latent
    variables that are angles.
    """

    def __init__(self, Py_ssize_t n_inputs, Py_ssize_t n_hidden, Py_ssize_t n_outputs, bint sigmoid_inputs=False,
                 const float[:, ::1] output_range=None, circular=()):
        if n_inputs < 1 or n_hidden < 0 or n_outputs < 1:
            raise ValueError(f"n_inputs={n_inputs} and n_outputs={n_outputs} must be positive, "
                             f"and n_hidden={n_hidden} must not be negative.")
        if circular and (sigmoid_inputs or list(circular) != [i for i in range(min(n_inputs, 64)) if i in circular]):
            raise ValueError(f"circular={circular} must list latent variables in ascending order, for linear inputs.")
        cdef Py_ssize_t n_nodes = n_inputs + len(circular)
        self.n_inputs, self.n_nodes, self.n_hidden, self.n_outputs = n_inputs, n_nodes, n_hidden, n_outputs
        self.n_weights = n_hidden * (n_nodes + 1) + n_outputs * ((n_hidden or n_nodes) + 1)
        self.decoder = Decoder(n_inputs, n_hidden, n_outputs, Layer(NULL, n_hidden, n_nodes),
                               Layer(NULL, n_outputs, n_hidden or n_nodes), sigmoid_inputs, NULL, NULL,
                               sum([1 << i for i in circular]))
        self.output_range = output_range
        if output_range is not None:
            if output_range.shape[0] != 2 or output_range.shape[1] != n_outputs:
                raise ValueError(f"output_range must have the shape (2, {n_outputs}).")
            self.decoder.low, self.decoder.span = &output_range[0, 0], &output_range[1, 0]

    @property
    def is_linear(self):
        return self.output_range is None and not (self.n_hidden or self.decoder.sigmoid_inputs or self.decoder.circular)

    cdef Decoder bind_decoder(self, const float[::1] weights) except *:
        if weights is None or weights.shape[0] != self.n_weights:
            raise ValueError(f"weights must have length n_weights={self.n_weights}.")
        return bind_weights(self.decoder, &weights[0])


cdef Decoder bind_weights(Decoder decoder, const float* weights) noexcept nogil:
    decoder.hidden_layer.weights = weights
    decoder.output_layer.weights = weights + count_hidden_weights(&decoder)
    return decoder


cdef Py_ssize_t get_decoder_scratch_size(const Decoder* decoder) noexcept nogil:
    cdef Py_ssize_t f = decoder.n_inputs, n_nodes = decoder.hidden_layer.inputs
    return (f + 2 * n_nodes + 2 + 2 * decoder.output_layer.inputs + (f + 2) * decoder.n_outputs + f * f) * TILE


cdef DecoderTiles allocate_decoder_tiles(const Decoder* decoder, float** scratch) noexcept nogil:
    cdef Py_ssize_t f = decoder.n_inputs, n_nodes = decoder.hidden_layer.inputs
    cdef DecoderTiles tiles
    tiles.nodes = take(scratch, (n_nodes + 1) * TILE)
    tiles.features = take(scratch, (decoder.n_hidden + 1) * TILE) if decoder.n_hidden else tiles.nodes
    tiles.deltas = take(scratch, decoder.output_layer.inputs * TILE)
    tiles.neg_gradient = take(scratch, n_nodes * TILE)
    tiles.residuals = take(scratch, decoder.n_outputs * TILE)
    tiles.step = take(scratch, f * TILE)
    tiles.cholesky = take(scratch, f * f * TILE)
    tiles.jacobian = take(scratch, f * decoder.n_outputs * TILE)
    tiles.output_sigmoid = take(scratch, decoder.n_outputs * TILE)
    return tiles


cdef inline void encode_angle(vec* angle, vec* sine) noexcept nogil:
    """Replace `angle` by its cosine, and set `sine`. The series are those of the half angle, in [-pi / 2, pi / 2]."""
    cdef vec turns = angle[0] * splat(0.159154943), shift = splat(12582912.0)  # adding 1.5 * 2^23 rounds to an integer
    cdef vec half = clip(turns - ((turns + shift) - shift), 0.5) * splat(3.14159265), even = splat(1), odd = splat(1)
    cdef int order
    for order in range(12, 0, -2):
        even = splat(1) - even * half * half * splat(1.0 / (order * (order - 1)))
        odd = splat(1) - odd * half * half * splat(1.0 / (order * (order + 1)))
    odd *= half
    angle[0], sine[0] = even * even - odd * odd, splat(2) * even * odd


cdef void decode(const Decoder* decoder, const DecoderTiles* tiles, const float* x, Py_ssize_t n_rows) noexcept nogil:
    """Eq. 12: write the outputs for the latent tile `x` to tiles.residuals."""
    cdef Py_ssize_t n_nodes = decoder.n_inputs, k, v
    copy(x, decoder.n_inputs, tiles.nodes)
    for k in range(decoder.n_inputs if decoder.circular else 0):
        if is_circular(decoder, k):
            for v in range(VECS):
                encode_angle(at(tiles.nodes, k) + v, at(tiles.nodes, n_nodes) + v)
            n_nodes += 1
    fill(tiles.nodes + n_nodes * TILE, 1, 1)
    if decoder.sigmoid_inputs:
        apply_sigmoid(tiles.nodes, decoder.n_inputs, n_rows)
    if decoder.n_hidden:
        forward(decoder.hidden_layer, tiles.nodes, tiles.features, n_rows)
        apply_sigmoid(tiles.features, decoder.n_hidden, n_rows)
        fill(tiles.features + decoder.n_hidden * TILE, 1, 1)
    forward(decoder.output_layer, tiles.features, tiles.output_sigmoid if decoder.span else tiles.residuals, n_rows)
    if decoder.span:
        apply_sigmoid(tiles.output_sigmoid, decoder.n_outputs, n_rows)
        for k in range(decoder.n_outputs):
            for v in range(vectors(n_rows)):
                at(tiles.residuals, k)[v] = splat(decoder.low[k]) + splat(decoder.span[k]) * at(tiles.output_sigmoid,
                                                                                                k)[v]


cdef inline vec square_residual(vec* output, vec target) noexcept nogil:
    # Test the target, not the residual: NaN from diverged weights must not count as a missing value.
    cdef vec residual = keep(is_observed_mask(target), output[0] - target)
    output[0] = residual
    return residual * residual


cdef void compute_residuals(const Decoder* decoder, const DecoderTiles* tiles, const float* targets, Py_ssize_t n_rows,
                            vec* errors) noexcept nogil:
    """Subtract `targets` from tiles.residuals, with zero where missing. `errors` gets the squared norms (Eq. 10)."""
    cdef Py_ssize_t k, v, n_outputs = decoder.n_outputs
    cdef float* residuals = tiles.residuals
    cdef vec even, odd  # two sums, to hide the latency of adding
    for v in range(vectors(n_rows)):
        even = odd = splat(0)
        for k in range(n_outputs // 2):
            even += square_residual(at(residuals, 2 * k) + v, at(targets, 2 * k)[v])
            odd += square_residual(at(residuals, 2 * k + 1) + v, at(targets, 2 * k + 1)[v])
        if n_outputs % 2:
            even += square_residual(at(residuals, n_outputs - 1) + v, at(targets, n_outputs - 1)[v])
        errors[v] = even + odd


cdef void multiply_output_derivative(const Decoder* decoder, const DecoderTiles* tiles, float* tile,
                                     Py_ssize_t n_rows) noexcept nogil:
    cdef Py_ssize_t k, v
    if decoder.span:
        for k in range(decoder.n_outputs):
            for v in range(vectors(n_rows)):
                at(tile, k)[v] *= splat(decoder.span[k]) * at(tiles.output_sigmoid,
                                                              k)[v] * (splat(1) - at(tiles.output_sigmoid, k)[v])


cdef void backpropagate_nodes(const Decoder* decoder, const DecoderTiles* tiles, float* gradients,
                              Py_ssize_t n_rows) noexcept nogil:
    """Replace the input nodes' gradients by those of the latent variables."""
    cdef Py_ssize_t sine = decoder.n_inputs, i, v
    if decoder.sigmoid_inputs:
        scale_by_sigmoid_derivative(gradients, tiles.nodes, decoder.n_inputs, n_rows)
    for i in range(decoder.n_inputs):
        if is_circular(decoder, i):
            for v in range(vectors(n_rows)):
                at(gradients, i)[v] = (at(gradients, sine)[v] * at(tiles.nodes, i)[v]
                                       - at(gradients, i)[v] * at(tiles.nodes, sine)[v])
            sine += 1


cdef void zero_missing(const Decoder* decoder, const float* targets, float* tile, Py_ssize_t n_rows) noexcept nogil:
    cdef Py_ssize_t k, v, n_outputs = decoder.n_outputs
    for v in range(vectors(n_rows)):
        for k in range(n_outputs):
            at(tile, k)[v] = keep(is_observed_mask(at(targets, k)[v]), at(tile, k)[v])


cdef inline void differentiate_hidden(Layer layer, Py_ssize_t i, const float* activations, float* out,
                                      Py_ssize_t n_rows) noexcept nogil:
    """Write the derivatives of a sigmoid layer's activations by its input i."""
    cdef Py_ssize_t j, v
    cdef vec weight, activation
    for j in range(layer.units):
        weight = splat(layer.weights[j * (layer.inputs + 1) + i])
        for v in range(vectors(n_rows)):
            activation = at(activations, j)[v]
            at(out, j)[v] = (activation - activation * activation) * weight


cdef void differentiate_features(const Decoder* decoder, const DecoderTiles* tiles, Py_ssize_t i, Py_ssize_t sine,
                                 Py_ssize_t n_rows) noexcept nogil:
    """Set tiles.deltas to the features' derivatives by latent variable i, whose second node, if any, is `sine`."""
    cdef Py_ssize_t n_nodes = decoder.hidden_layer.inputs, j, v
    cdef const float* weights
    cdef vec first, second, activation  # `first` and `second` are the derivatives of nodes i and `sine`
    for v in range(vectors(n_rows)):
        first, second = splat(1), splat(0)
        if decoder.sigmoid_inputs:
            first = at(tiles.nodes, i)[v] * (splat(1) - at(tiles.nodes, i)[v])
        elif sine != i:
            first, second = -at(tiles.nodes, sine)[v], at(tiles.nodes, i)[v]
        for j in range(decoder.n_hidden):
            activation, weights = at(tiles.features, j)[v], decoder.hidden_layer.weights + j * (n_nodes + 1)
            at(tiles.deltas, j)[v] = ((activation - activation * activation)
                                      * (splat(weights[i]) * first + splat(weights[sine]) * second))
        for j in range(0 if decoder.n_hidden else n_nodes):
            at(tiles.deltas, j)[v] = first if j == i else second if j == sine else splat(0)


cdef void compute_jacobian(const Decoder* decoder, const DecoderTiles* tiles, const float* targets,
                           Py_ssize_t n_rows) noexcept nogil:
    """After `decode`, set tiles.jacobian. It is zero where `targets` is missing, unless `targets` is NULL."""
    cdef Py_ssize_t n_angles = 0, sine, i
    cdef float* derivative
    for i in range(decoder.n_inputs):
        sine = decoder.n_inputs + n_angles if is_circular(decoder, i) else i
        n_angles += sine != i
        if sine == i and decoder.n_hidden and not decoder.sigmoid_inputs:
            differentiate_hidden(decoder.hidden_layer, i, tiles.features, tiles.deltas, n_rows)
        else:
            differentiate_features(decoder, tiles, i, sine, n_rows)
        derivative = tiles.jacobian + i * decoder.n_outputs * TILE
        forward_tangent(decoder.output_layer, tiles.deltas, derivative, n_rows, False)
        multiply_output_derivative(decoder, tiles, derivative, n_rows)
        if targets:
            zero_missing(decoder, targets, derivative, n_rows)


cdef void factor_normal_matrix(const Decoder* decoder, const DecoderTiles* tiles, Py_ssize_t n_rows, float prior,
                               const float* damping) noexcept nogil:
    """Set tiles.cholesky to the factor of J'J + (prior + damping * mean(diag(J'J))) I, with its diagonal inverted.

    `damping` is one column, or NULL for 1e-5. The vector loop is innermost, so that the square roots are pipelined.
    """
    cdef Py_ssize_t f = decoder.n_inputs, n = decoder.n_outputs, n_vectors = vectors(n_rows), i, j, k, v
    cdef float* cholesky = tiles.cholesky
    cdef const float* jacobian = tiles.jacobian
    cdef vec ridge[VECS]
    cdef vec entry
    for v in range(n_vectors):
        entry = splat(0)
        for i in range(f):
            for j in range(i + 1):
                at(cholesky, i * f + j)[v] = dot(jacobian + i * n * TILE, jacobian + j * n * TILE, n, v)
            entry += at(cholesky, i * f + i)[v]
        ridge[v] = (at(damping, 0)[v] if damping else splat(1e-5)) * entry * splat(1.0 / f)
    for i in range(f):
        for j in range(i + 1):
            for v in range(n_vectors):
                entry = at(cholesky, i * f + j)[v]
                for k in range(j):
                    entry -= at(cholesky, i * f + k)[v] * at(cholesky, j * f + k)[v]
                if j < i:
                    entry *= at(cholesky, j * f + j)[v]
                else:  # the floor, at rounding level, keeps the factor of a rank-deficient Jacobian finite
                    entry += ridge[v] + get_prior(decoder, prior, i)
                    entry = at_least(entry, splat(1e-6) * at(cholesky, i * f + i)[v] + splat(1e-18))
                    entry = splat(1) / vsqrt(entry)
                at(cholesky, i * f + j)[v] = entry


cdef void solve_lower(const float* cholesky, Py_ssize_t order, float* tile, Py_ssize_t stride,
                      Py_ssize_t n_rows) noexcept nogil:
    """Forward substitution, in place on every `stride`th column of a tile."""
    cdef Py_ssize_t i, k, v
    for i in range(order):
        for k in range(i):
            for v in range(vectors(n_rows)):
                at(tile, i * stride)[v] -= at(cholesky, i * order + k)[v] * at(tile, k * stride)[v]
        for v in range(vectors(n_rows)):
            at(tile, i * stride)[v] *= at(cholesky, i * order + i)[v]


cdef void solve_normal_equations(const float* cholesky, Py_ssize_t order, float* tile,
                                 Py_ssize_t n_rows) noexcept nogil:
    cdef Py_ssize_t i, k, v
    solve_lower(cholesky, order, tile, 1, n_rows)
    for i in reversed(range(order)):
        for k in range(i + 1, order):
            for v in range(vectors(n_rows)):
                at(tile, i)[v] -= at(cholesky, k * order + i)[v] * at(tile, k)[v]
        for v in range(vectors(n_rows)):
            at(tile, i)[v] *= at(cholesky, i * order + i)[v]
