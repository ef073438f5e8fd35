"""Standard test functions for emulators. Each maps inputs (n_runs, n_inputs) to outputs (n_runs, n_outputs)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc


class Simulator(NamedTuple):
    simulate: Callable[[np.ndarray], np.ndarray]
    low: list[float]
    high: list[float]

    def sample_design(self, n_runs: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return a Latin hypercube and its outputs."""
        X = qmc.scale(qmc.LatinHypercube(len(self.low), rng=seed).random(n_runs), self.low, self.high)
        return X, self.simulate(X)


def simulate_borehole(X: np.ndarray) -> np.ndarray:
    well_radius, radius, upper_flow, upper_head, lower_flow, lower_head, length, conductivity = X.T[:, :, None]
    log_ratio = np.log(radius / well_radius)
    resistance = 1 + 2 * length * upper_flow / (log_ratio * well_radius**2 * conductivity) + upper_flow / lower_flow
    return 2 * np.pi * upper_flow * (upper_head - lower_head) / (log_ratio * resistance)


def simulate_piston(X: np.ndarray) -> np.ndarray:
    mass, area, initial_volume, stiffness, pressure, ambient, temperature = X.T[:, :, None]
    force = pressure * area + 19.62 * mass - stiffness * initial_volume / area
    energy = pressure * initial_volume * ambient / temperature
    volume = area / (2 * stiffness) * (np.sqrt(force**2 + 4 * stiffness * energy) - force)
    return 2 * np.pi * np.sqrt(mass / (stiffness + area**2 * energy / volume**2))


def simulate_wing_weight(X: np.ndarray) -> np.ndarray:
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross_weight, paint = X.T[:, :, None]
    cosine = np.cos(np.radians(sweep))
    shape = (aspect / cosine**2) ** 0.6 * taper**0.04 * (100 * thickness / cosine) ** -0.3
    return 0.036 * area**0.758 * fuel**0.0035 * pressure**0.006 * shape * (load * gross_weight) ** 0.49 + area * paint


def simulate_ishigami(X: np.ndarray) -> np.ndarray:
    first, second, third = X.T[:, :, None]
    return np.sin(first) * (1 + 0.1 * third**4) + 7 * np.sin(second) ** 2


def simulate_spill(X: np.ndarray) -> np.ndarray:
    """The concentration after two spills into a channel, at 10 positions and 100 times."""
    mass, diffusivity, location, delay = X.T[:, :, None]
    position, time = (axis.ravel() for axis in np.meshgrid(np.linspace(0.5, 2.5, 10), np.linspace(0.6, 60, 100)))

    def compute_plume(distance: np.ndarray, age: np.ndarray) -> np.ndarray:
        spread = 4 * diffusivity * np.maximum(age, 1e-9)
        return (age > 0) * mass / np.sqrt(np.pi * spread) * np.exp(-(distance**2) / spread)

    return compute_plume(position, time) + compute_plume(position - location, time - delay)


def simulate_front(X: np.ndarray) -> np.ndarray:
    """A sigmoid front on 200 nodes, which moves at a speed for a duration."""
    speed, duration, width, height = X.T[:, :, None]
    return height * np.tanh((np.linspace(0, 1, 200) - 0.1 - speed * duration) / width)


def simulate_field(X: np.ndarray) -> np.ndarray:
    """A screened Poisson equation on 21 x 21 nodes, as a sine series. Its boundary is 1 to within round-off."""
    anisotropy, screening, source_position = X.T[:, :, None, None]
    modes = np.pi * np.arange(1, 9)
    basis = np.sin(np.linspace(0, 1, 21)[:, None] * modes)
    source = np.sin(modes[:, None] * source_position) * np.sin(0.4 * modes)
    source = source * np.exp(-0.01 * (modes[:, None] ** 2 + modes**2))
    amplitudes = 100 * source / (anisotropy * modes[:, None] ** 2 + modes**2 + screening)
    return 1 + (basis @ amplitudes @ basis.T).reshape(len(X), -1)


SIMULATORS = {
    "borehole": Simulator(
        simulate_borehole,
        [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855],
        [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045],
    ),
    "piston": Simulator(
        simulate_piston, [30, 0.005, 0.002, 1000, 90000, 290, 340], [60, 0.02, 0.01, 5000, 110000, 296, 360]
    ),
    "wing weight": Simulator(
        simulate_wing_weight,
        [150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025],
        [200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08],
    ),
    "Ishigami": Simulator(simulate_ishigami, [-np.pi] * 3, [np.pi] * 3),
    "spill": Simulator(simulate_spill, [7, 0.02, 0.01, 30.01], [13, 0.12, 3, 30.295]),
    "front": Simulator(simulate_front, [0.2, 0.3, 0.02, 0.5], [0.8, 1, 0.06, 1.5]),
    "field": Simulator(simulate_field, [0.5, 0, 0.35], [2, 20, 0.65]),
}
