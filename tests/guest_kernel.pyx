"""Another project's Cython module, which uses itcore's layer kernels."""

from itcore.layers cimport Layer, apply_sigmoid, forward


def activate(const float[:, ::1] weights, const float[:, ::1] tile, float[:, ::1] out, Py_ssize_t rows):
    cdef Layer layer = Layer(&weights[0, 0], weights.shape[0], weights.shape[1] - 1)
    with nogil:
        forward(layer, &tile[0, 0], &out[0, 0], rows)
        apply_sigmoid(&out[0, 0], layer.units, rows)
