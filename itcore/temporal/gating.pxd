cdef enum:
    ESTIMATES = 5
    FEATURES = 16
