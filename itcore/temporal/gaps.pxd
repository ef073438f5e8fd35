# What is known about one missing cell. The three fields of each side are consecutive, in the same order.
cdef enum Field:
    TEMPORAL_ESTIMATE
    TEMPORAL_VARIANCE
    MISFIT             # see misfit.pyx
    ROW_ESTIMATE
    ROW_STD
    MISSING_FRACTION   # of the cell's row
    PREVIOUS_READING   # NaN if there is none
    PREVIOUS_DISTANCE  # in rows
    PREVIOUS_OFFSET    # the temporal estimate minus the row estimate, in the gap's first missing cell
    NEXT_READING
    NEXT_DISTANCE
    NEXT_OFFSET        # the same in the gap's last missing cell
    N_FIELDS
