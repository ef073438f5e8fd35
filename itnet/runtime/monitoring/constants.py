"""The monitor's constants, which the training data does not set. bench/test_monitor_ablation.py varies each."""


class Constants:
    # Live evidence: itcore/monitoring/isolation.pyx
    level_rate = 0.1  # of the running means of residuals, volatilities and distances
    min_volatility = 0.5  # the lowest local variance of an innovation, as a fraction of its usual one
    row_freedom = 5.0  # of the multivariate Student-t, under which noise in the rest of a row widens each std
    min_lead = 9.0  # of one sensor's log likelihood gain, doubled, over another's to tell them apart: 90 to 1

    # Live repair and adaptation: itcore/monitoring/repair.pyx, isolation.pyx and process.pyx
    repair_evidence = 3.0  # in multiples of the alarm threshold
    max_redundant_error = 1.0  # the alarm threshold of a redundant sensor, in its usual deviations
    rare_deviation = 3.0  # standard deviations from the mean, and
    rare_fraction = 0.1  # the fraction of sensors (at least 3) beyond it in a state too rare to repair anything in
    min_movement = 1 / 3  # of a reading, as a fraction of the change in its residual, for the sensor to be repaired
    hidden_steps = 3.0  # how much of that the true value may hide, in lower quartiles of the sensor's step sizes
    adaptation_rate = 0.002
    max_offset = 50.0  # in standard deviations of a residual's slow part, so a stable sensor absorbs little
    max_variance_scale = 9.0
    max_distance_offset = 2.0  # in multiples of the alarm threshold of the distance's running mean

    # Hindsight: itcore/monitoring/scan.pyx
    tail_freedom = 4.0  # of the Student-t
    min_jump = 3.0  # in local standard deviations of the innovation
    min_local_scale = 0.5  # as a fraction of the usual standard deviation
    min_size = 1.0  # of an error, in standard deviations of the static residual
    max_level_weight = 8.0  # the most observations that an interval counts as: beyond, slow model error dominates
    max_length = 500  # rows; a longer fault needs the live evidence

    # Hindsight: intervals.py. Scores are log likelihood ratios, by Signature: spike, offset, ramp, noise.
    flag_scores = (13.0, 8.0, 7.0, 20.0)
    repair_scores = (16.0, 15.0, 13.0, 60.0)
    flag_precedent = 0.8  # times the score that the sensor's healthy rows repeatedly reach
    repair_precedent = 1.0  # times that score, added to `repair_scores`
    extreme_margins = (1.25, 2.0)  # the least and the most over a healthy sensor's repeated maximum: extremes.py
    min_constant_error = 0.5  # in standard deviations: nearer than this, a frozen reading is as good as its estimate

    # Thresholds: itnet/training/monitoring/calibration.py
    max_block_excess = 2.0  # the worst block of rows sets a threshold, up to this multiple of a typical block
    tail_exponent = 1.0  # of the ratio by which a statistic's 99% tail is heavier than its 90% one suggests
    sensor_margin = 1.0  # over the square root of the number of independent validation rows
    distance_margin = 4.0
