"""Training of the gating network, by Adam on hidden cells.

The weights minimise the absolute error. The last output is fitted to the 0.95 quantile of the absolute error, by the
pinball loss, and divided by 1.96: plant errors have heavy tails, and it is the 95% interval that users rely on.
"""

import dataclasses

import numpy as np

from itcore.temporal.gate_training import GateTrainer
from itcore.temporal.gating import N_ESTIMATES, N_FEATURES, NEAREST_READING
from itcore.tiles import TILE_ROWS
from itnet.runtime.temporal.base_models import BaseModels
from itnet.runtime.temporal.gate import Gate
from itnet.training.preprocessing.scaling import compute_extremes
from itnet.training.temporal.validation import HiddenCells

N_HIDDEN = 16
MIN_BATCHES, MAX_BATCHES, CELLS_PER_BATCH, N_EPOCHS = 10, 220, 40, 2
RARE_SENSOR_EXPONENT = 0.75  # at 1, every sensor would be drawn equally often, however few its readings
MIN_BATCH_SIZE, MAX_BATCH_SIZE, BATCH_CELLS_PER_SENSOR = 512, 4096, 6
LEARNING_RATE, INITIAL_BARRIER = 0.03, 0.02
INITIAL_WEIGHT_STD = 0.3
SENSOR_BIAS_DECAY = 0.5
COVERAGE, NORMAL_QUANTILE = 0.95, 1.96
MAX_SPREAD = 10.0  # cells whose base estimates differ by more are down-weighted, which bounds the gradient
POOLED_ERROR_WEIGHT = 0.03  # in each sensor's error scale
GATE_PARAMETERS_PER_SENSOR, MAX_OPTIMISM = 15, 3.0
MIN_READINGS, UNVALIDATED_STD = 20, 1.5
SATURATED_LOGIT = 1000.0  # switches a hidden unit or a base estimate off


def fit_gate(patterns: list[HiddenCells], models: BaseModels, rows: np.ndarray, rng: np.random.Generator) -> Gate:
    """Train on `patterns`, which were hidden in the scaled `rows` that `models` were fitted on."""
    if patterns:
        gate = _train_gate(patterns, models.n_sensors, len(rows), rng)
    else:  # equal weights and a unit standard deviation
        n_outputs = N_ESTIMATES + 1
        shapes = (
            (2, N_FEATURES),
            (N_HIDDEN, N_FEATURES),
            (n_outputs, N_HIDDEN),
            (models.n_sensors, N_HIDDEN + n_outputs),
        )
        gate = Gate(*map(np.zeros, shapes))

    # A column that was constant, or hardly read, cannot be validated. It keeps its nearest reading.
    is_constant = ~np.isin(np.arange(models.n_sensors), models.modelled_columns)
    is_hardly_read = (~np.isnan(rows)).sum(axis=0) < min(MIN_READINGS, len(rows) / 2)
    biases = gate.biases.copy()
    biases[is_constant | is_hardly_read] = -SATURATED_LOGIT
    biases[is_constant | is_hardly_read, N_HIDDEN + NEAREST_READING] = 0
    biases[is_hardly_read, -1] = np.log(UNVALIDATED_STD)
    return dataclasses.replace(gate, biases=biases)


def _train_gate(patterns: list[HiddenCells], n_sensors: int, n_training_rows: int, rng: np.random.Generator) -> Gate:
    sensors, estimates, features, targets = map(np.concatenate, zip(*patterns))
    errors = estimates - targets[:, None]
    loss_weights = np.concatenate([_compute_loss_weights(cells) for cells in patterns])
    correlation_rows = max(map(_estimate_correlation_rows, patterns))
    optimism = _compute_optimism(np.exp(features[:, 0]), correlation_rows, n_training_rows)

    probabilities = np.concatenate([_compute_probabilities(cells.sensors) for cells in patterns]) / len(patterns)
    n_batches = int(np.clip(len(sensors) // CELLS_PER_BATCH, MIN_BATCHES, MAX_BATCHES))
    batch_size = int(np.clip(BATCH_CELLS_PER_SENSOR * n_sensors, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
    batch_size += -batch_size % TILE_ROWS
    drawn = rng.permutation(np.arange(len(sensors)).repeat(rng.multinomial(n_batches * batch_size, probabilities)))

    feature_range = compute_extremes(features)
    mean, std = features[drawn[: 8 * batch_size]].mean(axis=0), features[drawn[: 8 * batch_size]].std(axis=0) + 0.1
    table = np.column_stack([(features - mean) / std, errors, *np.float32([loss_weights, optimism])])
    trainer = GateTrainer(table, sensors, n_sensors, N_HIDDEN, COVERAGE)
    hidden_weights, output_weights, shared_biases, sensor_biases = split_parameters(trainer.parameters, N_HIDDEN)
    hidden_weights[:], shared_biases[-1] = INITIAL_WEIGHT_STD * rng.standard_normal(hidden_weights.shape), -1
    remaining = np.linspace(1, 0, N_EPOCHS * n_batches, endpoint=False)
    rates, barriers = LEARNING_RATE * np.minimum(1, 2 * remaining), INITIAL_BARRIER * np.maximum(2 * remaining - 1, 0)
    trainer.run_steps(np.tile(drawn, N_EPOCHS).reshape(-1, batch_size), rates, barriers, SENSOR_BIAS_DECAY)

    hidden_weights, biases = hidden_weights / std, sensor_biases + shared_biases
    biases[:, :N_HIDDEN] -= hidden_weights @ mean
    biases[:, -1] -= np.log(NORMAL_QUANTILE)
    return Gate(feature_range, hidden_weights, output_weights, biases)


def split_parameters(parameters: np.ndarray, n_hidden: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return views of a `GateTrainer`'s hidden weights, output weights, shared biases and sensor biases."""
    hidden, output, biases = np.split(parameters, n_hidden * np.array([N_FEATURES, N_FEATURES + N_ESTIMATES + 1]))
    biases = biases.reshape(-1, n_hidden + N_ESTIMATES + 1)
    return hidden.reshape(n_hidden, -1), output.reshape(-1, n_hidden), biases[0], biases[1:]


def _compute_probabilities(sensors: np.ndarray) -> np.ndarray:
    """Return the probability of drawing each cell of one pattern."""
    weights = np.bincount(sensors)[sensors] ** -RARE_SENSOR_EXPONENT
    return weights / weights.sum()


def _compute_loss_weights(cells: HiddenCells) -> np.ndarray:
    """Divide by the error of the sensor's best base estimate, so that short gaps and smooth sensors count too."""
    errors, counts = (cells.estimates - cells.targets[:, None]).T.copy(), np.bincount(cells.sensors)
    weights = 1 / np.maximum(np.ptp(errors, axis=0) / MAX_SPREAD, 1)
    sums = np.min([np.bincount(cells.sensors, np.abs(row) * weights) for row in errors], axis=0)
    scales = (sums / counts.clip(1) + POOLED_ERROR_WEIGHT * sums.sum() / counts.sum()) / (1 + POOLED_ERROR_WEIGHT)
    return weights / (scales[cells.sensors] + 1e-6)


def _estimate_correlation_rows(cells: HiddenCells) -> float:
    """Return the integrated autocorrelation time of the temporal estimate's error, from the sums of its signs."""
    order, block_size = np.argsort(cells.sensors, kind="stable"), 128
    signs = np.sign(cells.estimates[order, 0] - cells.targets[order])
    return float(np.sum(np.add.reduceat(signs, np.arange(0, len(signs), block_size)) ** 2) / len(signs))


def _compute_optimism(distances: np.ndarray, correlation_rows: float, n_training_rows: int) -> np.ndarray:
    """Return the ratio of the gate's out-of-sample to in-sample error: 1 + parameters / independent rows, after Akaike.

    That matters in long gaps, whose errors are correlated over many rows. A gap is on average four times as long as its
    cells' distance to a reading.
    """
    correlated_rows = np.minimum(4 * distances, max(correlation_rows, 1))
    return np.minimum(1 + GATE_PARAMETERS_PER_SENSOR * correlated_rows / n_training_rows, MAX_OPTIMISM)
