cdef struct Constants:  # itnet/runtime/monitoring/constants.py documents these, and gives their values
    double level_rate, min_volatility, row_freedom, min_lead
    double repair_evidence, max_redundant_error, adaptation_rate, max_variance_scale, max_distance_offset
    double rare_deviation, rare_fraction, min_movement, hidden_steps
    double tail_freedom, min_jump, min_local_scale, min_size, max_level_weight, max_length
