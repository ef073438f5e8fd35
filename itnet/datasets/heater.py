"""A simulated regenerative air heater, a substitute for the first paper's plant data, which is not public."""

from typing import Any

import numpy as np
lazy import pandas

# Coal flow does not spread evenly: each of the two heaters has its own size, fouling and leakage.
_SIZE, _FOULING, _LEAKAGE = np.array([[1.04, 0.96], [1.0, 0.88], [0.06, 0.09]])[:, :, None]
_DUCT_POSITIONS = np.array([-1.0, -0.5, 0.0, 0.5, 1.0])  # thermocouple positions across a duct
_SENSOR_COUNTS = {"gas_in": 3, "air_in": 2, "gas_out": 5, "air_out": 5, "metal": 5, "stack": 1, "mill_air": 1}
SENSOR_NAMES = tuple(
    f"{side}_{point}_{k + 1}" for point, count in _SENSOR_COUNTS.items() for side in "AB" for k in range(count)
)


def air_heater(n_samples: int = 2000, noise: float = 0.005, random_state: Any = 0, as_frame: bool = False) -> Any:
    """Simulated temperatures, in degrees Celsius, at 44 points of a boiler's two air heaters.

    Three operating variables drive them: the boiler's load, the ambient temperature, and the damper that divides the
    flue gas between the heaters. Each heater is a counterflow exchanger (the effectiveness-NTU relation) with leakage,
    a steam coil that protects its cold end, and temperature profiles across its ducts. The operating envelope is wide
    enough that three-component PCA leaves about the error that the paper reports.

    Parameters
    ----------
    n_samples : int, default=2000
        Rows, each an independent steady state.
    noise : float, default=0.005
        The standard deviation of each sensor's noise, as a fraction of its range over the operating envelope.
    random_state : int, Generator or None, default=0
        Seeds the operating variables and the noise.
    as_frame : bool, default=False
        Return a DataFrame with the sensors' names.

    Returns
    -------
    ndarray or DataFrame of shape (n_samples, 44)
        Temperatures in °C.
    """
    rng = np.random.default_rng(random_state)
    envelope = np.stack(np.meshgrid(*[np.linspace(0, 1, 7)] * 3), axis=-1).reshape(-1, 3)
    noise_std = noise * np.ptp(_compute_temperatures(envelope), axis=0)
    values = np.empty((n_samples, len(SENSOR_NAMES)))
    for start in range(0, n_samples, 4096):
        block = values[start : start + 4096]
        block[:] = _compute_temperatures(rng.random((len(block), 3))) + noise_std * rng.standard_normal(block.shape)
    return pandas.DataFrame(values, columns=SENSOR_NAMES) if as_frame else values


def _compute_temperatures(settings: np.ndarray) -> np.ndarray:
    """Map (n_rows, 3) settings in [0, 1] to (n_rows, 44) temperatures. Intermediate axes are row, heater, position."""
    load, ambient, damper = (np.array([0.25, -15, -0.22]) + settings * [0.75, 50, 0.44]).T[:, :, None, None]
    side = np.array([1.0, -1.0])[:, None]
    excess_air = 1.15 + 0.9 * (1 - load) ** 2
    air = load * excess_air
    gas = 1.18 * air * (1 + side * damper)
    gas_in = 255 + 125 * load**0.8 + 25 * side * damper * load + 0.15 * ambient
    coil = 5 * np.logaddexp(0, (48 - 38 * load - ambient) / 5)  # opens when the cold end would fall below the dew point
    air_in = ambient + 2 + 5 * load**2 + 0.8 * coil

    def solve_exchanger(gas: np.ndarray, air: np.ndarray, depth: Any = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Return the gas and air temperatures at a fraction `depth` of the way from the hot end to the cold end."""
        transfer_units = 2.9 * _SIZE * _FOULING * 2 / (gas**-0.7 + air**-0.7) / air
        imbalance = transfer_units * (1 - air / gas)

        def integrate_transfer(length: Any) -> np.ndarray:
            exponent = imbalance * length
            return transfer_units * length * np.sinc(1j * exponent / (2 * np.pi)).real * np.exp(exponent / 2)

        hot_end_difference = (gas_in - air_in) / (1 + air / gas * integrate_transfer(1.0))
        transferred = hot_end_difference * integrate_transfer(depth)
        return gas_in - air / gas * transferred, gas_in - hot_end_difference - transferred

    # Gas flow skews to one wall as the damper closes and as the flow falls; the rotor carries heat across the duct.
    skew = (0.10 + 1.1 * side * damper + 0.22 * (1 - load)) * _DUCT_POSITIONS
    lane_gas = gas * (1 + skew * (1.4 - load) - 0.12 * (1 - load) * _DUCT_POSITIONS**2)
    gas_out = solve_exchanger(lane_gas, air)[0]
    air_out = solve_exchanger(lane_gas, air * (1 - 0.08 * load * _DUCT_POSITIONS), 0.0)[1]
    leak = _LEAKAGE * (1 + 0.5 * _DUCT_POSITIONS) / np.sqrt(load)
    gas_out = (gas_out + leak * air_in) / (1 + leak)
    metal = np.mean(solve_exchanger(gas, air, np.linspace(0.1, 0.98, 5)), axis=0)
    mean_gas, mean_air = gas_out.mean(axis=2, keepdims=True), air_out.mean(axis=2, keepdims=True)
    stack = ambient + (mean_gas - ambient) * np.exp(-0.07 / gas)
    mill_air = ambient + (mean_air - ambient) * (0.45 + 0.3 * np.tanh(4 * (load - 0.6)))
    points = [
        gas_in + 45 * skew[:, :, ::2] * (1.3 - load),
        air_in + np.array([-0.15, 0.2]) * coil * (1 + 0.2 * side),
        gas_out,
        air_out,
        metal,
        stack,
        mill_air,
    ]
    return np.hstack([point.reshape(len(settings), -1) for point in points])
