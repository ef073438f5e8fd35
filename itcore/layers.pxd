# Dense layers on tiles (see tiles.pxd). Signatures hold no vector type, so code built for any instruction set can
# cimport them.

cdef struct Layer:
    const float* weights  # units x (inputs + 1), the bias last
    Py_ssize_t units, inputs

cdef void forward(Layer layer, const float* source, float* out, Py_ssize_t rows) noexcept nogil
cdef void forward_tangent(Layer layer, const float* change, float* out, Py_ssize_t rows, bint add) noexcept nogil
cdef void backward(Layer layer, const float* deltas, float* out, Py_ssize_t rows) noexcept nogil
cdef void apply_sigmoid(float* tile, Py_ssize_t columns, Py_ssize_t rows) noexcept nogil
cdef void scale_by_sigmoid_derivative(float* tile, const float* activations, Py_ssize_t columns,
                                      Py_ssize_t rows) noexcept nogil
