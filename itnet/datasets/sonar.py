"""Reverberation received by an active sonar in shallow water, from the sonar equation.

The level at each time is the sum of the power scattered back by the surface and the sea bed (along
direct and once-reflected rays, bent by the sound-speed profile), by the bed along the many
shallow paths that the channel traps, by a ridge and by the water itself, plus noise.
Angles are in radians, positive downward; powers are linear until the last line.
"""

from types import SimpleNamespace

import numpy as np
from numpy.typing import ArrayLike, NDArray

SONAR_INPUTS = {
    "source_level_db": (205.0, 225.0),
    "frequency_khz": (3.0, 12.0),
    "pulse_length_s": (0.01, 0.05),
    "sonar_depth_fraction": (0.15, 0.75),
    "tilt_deg": (-10.0, 10.0),
    "vertical_beam_deg": (15.0, 40.0),
    "horizontal_beam_deg": (8.0, 30.0),
    "sidelobe_db": (-30.0, -15.0),
    "ship_speed_knots": (2.0, 20.0),
    "water_depth_m": (80.0, 300.0),
    "surface_temperature_c": (10.0, 26.0),
    "mixed_layer_fraction": (0.05, 0.5),
    "thermocline_drop_c": (0.0, 8.0),
    "salinity_ppt": (25.0, 38.0),
    "ph": (7.6, 8.3),
    "wind_speed_m_s": (2.0, 14.0),
    "rain_mm_h": (0.0, 20.0),
    "bed_slope_deg": (-1.0, 1.0),
    "bed_speed_ratio": (1.03, 1.25),
    "bed_density_ratio": (1.4, 2.2),
    "bed_attenuation_db_per_wavelength": (0.2, 1.0),
    "bed_scattering_db": (-35.0, -20.0),
    "bed_roughness_deg": (5.0, 15.0),
    "ridge_range_m": (1200.0, 3800.0),
    "ridge_width_m": (150.0, 400.0),
    "ridge_gain_db": (0.0, 12.0),
    "volume_scattering_db": (-90.0, -72.0),
    "fish_depth_fraction": (0.1, 0.9),
    "fish_thickness_m": (5.0, 30.0),
    "fish_scattering_db": (-70.0, -52.0),
}
"""Each input's name and range, in column order."""

SONAR_TIMES = np.linspace(0.06, 6.05, 600, dtype=np.float32)
"""Seconds after the ping, one for each output."""

_BLOCK_ROWS = 64  # keeps the temporaries in cache
_DEGREE = np.pi / 180


def sonar_reverberation(
    n_samples: int = 1000, *, random_state: int | np.random.Generator | None = 0
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Simulate pings in random environments.

    Parameters
    ----------
    n_samples : int, default=1000
        Number of pings.
    random_state : int, Generator or None, default=0
        Seeds the inputs, which are uniform over `SONAR_INPUTS`. The simulator has no noise.

    Returns
    -------
    X : ndarray of shape (n_samples, 30)
        The sonar's settings and the environment.
    Y : ndarray of shape (n_samples, 600)
        Received level in dB re 1 µPa at `SONAR_TIMES`.
    """
    low, high = np.transpose(list(SONAR_INPUTS.values()))
    X = np.random.default_rng(random_state).uniform(low, high, (n_samples, len(low)))
    return X.astype(np.float32), sonar_levels(X)


def sonar_levels(X: ArrayLike) -> NDArray[np.float32]:
    """Run the sonar simulator on rows of inputs in the order of `SONAR_INPUTS`.

    Parameters
    ----------
    X : array of shape (n_samples, 30)
        The inputs. `SONAR_INPUTS` maps each one's name, which gives its unit, to its range.

    Returns
    -------
    ndarray of shape (n_samples, 600)
        The received level in dB re 1 µPa at `SONAR_TIMES`, in seconds after the ping.
    """
    X = np.asarray(X, dtype=np.float32)
    if X.ndim != 2 or X.shape[1] != len(SONAR_INPUTS):
        raise ValueError(f"X must have shape (n_samples, {len(SONAR_INPUTS)}), not {X.shape}.")
    levels = np.empty((len(X), len(SONAR_TIMES)), dtype=np.float32)
    for start in range(0, len(X), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        columns = dict(zip(SONAR_INPUTS, X[rows].T[:, :, None], strict=True))
        levels[rows] = _PingBlock(SimpleNamespace(**columns)).compute_level()
    return levels


def _db_to_power(decibels: NDArray) -> NDArray:
    return np.exp(decibels * 0.23025851)


def _smooth_step(x: NDArray) -> NDArray:
    return 0.5 + 0.5 * np.tanh(x)


def _compute_gaussian(x: NDArray) -> NDArray:
    return np.exp(-np.minimum(x * x, 30))  # the cap avoids slow subnormal numbers


def _compute_sound_speed(celsius: NDArray, salinity: NDArray, depth: NDArray) -> NDArray:
    """Medwin's formula, in m/s."""
    fresh = 1449.2 + celsius * (4.6 + celsius * (-0.055 + 0.00029 * celsius))
    return fresh + (1.34 - 0.01 * celsius) * (salinity - 35) + 0.016 * depth


class _PingBlock:
    """A block of pings: inputs have shape (n_pings, 1), and functions of time (n_pings, n_times)."""

    def __init__(self, inputs: SimpleNamespace) -> None:
        self.inputs = p = inputs
        self.sonar_depth = p.sonar_depth_fraction * p.water_depth_m
        speed = self.compute_speed(self.sonar_depth)
        self.range = speed * SONAR_TIMES / 2
        self.pulse_extent = speed * p.pulse_length_s / 2
        self.water_depth = p.water_depth_m + self.range * p.bed_slope_deg * (_DEGREE / 2)
        # Rays are arcs that bend toward slower water.
        above = (self.compute_speed(0 * self.sonar_depth) - speed) / self.sonar_depth
        below = (speed - self.compute_speed(p.water_depth_m)) / (p.water_depth_m - self.sonar_depth)
        self.bend_above, self.bend_below = (g * self.range / (2 * speed) for g in (above, below))

    def compute_speed(self, depth: NDArray) -> NDArray:
        p = self.inputs
        below_mixed_layer = depth / p.water_depth_m - p.mixed_layer_fraction
        cooling = p.thermocline_drop_c * _smooth_step(5 * below_mixed_layer - 1)
        return _compute_sound_speed(p.surface_temperature_c - cooling, p.salinity_ppt, depth)

    def compute_absorption(self) -> NDArray:
        """Boric acid, magnesium sulphate and viscosity (Ainslie and McColm), in dB/m."""
        p = self.inputs
        f2, celsius, salt = p.frequency_khz**2, p.surface_temperature_c, p.salinity_ppt / 35
        boric, sulphate = 0.78 * np.sqrt(salt) * np.exp(celsius / 26), 42 * np.exp(celsius / 17)
        per_km = 0.106 * boric * f2 / (f2 + boric**2) * np.exp((p.ph - 8) / 0.56)
        per_km += 0.52 * (1 + celsius / 43) * salt * sulphate * f2 / (f2 + sulphate**2)
        return (per_km + 0.00049 * f2 * np.exp(-celsius / 27)) / 1000

    def compute_beam_gain(self, launch: NDArray) -> NDArray:
        """Two-way gain of a Gaussian main lobe over a floor of sidelobes."""
        p = self.inputs
        main_lobe = _compute_gaussian(1.665 * (launch / _DEGREE - p.tilt_deg) / p.vertical_beam_deg)
        return (main_lobe + _db_to_power(p.sidelobe_db)) ** 2

    def compute_bed_loss_slope(self) -> NDArray:
        """Nepers lost in a bounce, per radian of grazing below the critical angle (Weston)."""
        p = self.inputs
        cos2 = p.bed_speed_ratio**-2
        loss = p.bed_attenuation_db_per_wavelength / 13.64
        return loss * p.bed_density_ratio * cos2 / (1 - cos2) ** 1.5

    def compute_bed_reflection(self, grazing: NDArray) -> NDArray:
        p = self.inputs
        impedance = p.bed_density_ratio * p.bed_speed_ratio
        steep = ((impedance - 1) / (impedance + 1)) ** 2
        trapped = _smooth_step((np.arccos(1 / p.bed_speed_ratio) - grazing) / 0.08)
        return steep + (1 - steep) * trapped * np.exp(-self.compute_bed_loss_slope() * grazing)

    def compute_surface_loss_slope(self) -> NDArray:
        """Nepers lost to waves and bubbles in a bounce, per radian of grazing."""
        return 2e-3 * self.inputs.frequency_khz * self.inputs.wind_speed_m_s**2

    def compute_bed_scattering(self, grazing: NDArray) -> NDArray:
        """Lambert's law, and glints from facets near normal incidence."""
        p = self.inputs
        slope = p.bed_roughness_deg * _DEGREE
        glint = _compute_gaussian((np.pi / 2 - grazing) / (1.414 * slope)) / (80 * np.pi * slope**2)
        return _db_to_power(p.bed_scattering_db) * np.sin(grazing) ** 2 + glint

    def compute_surface_scattering(self, grazing: NDArray) -> NDArray:
        """Chapman and Harris's fit."""
        knots, hertz = 1.944 * self.inputs.wind_speed_m_s, 1000 * self.inputs.frequency_khz
        beta = 158 * (knots * np.cbrt(hertz)) ** -0.58
        return _db_to_power(3.3 * beta * np.log10(grazing / (30 * _DEGREE)) - 42.4 * np.log10(beta) + 2.6)

    def trace_ray(self, drop: NDArray, bend: NDArray) -> tuple[NDArray, NDArray]:
        """Gain and grazing angle of the ray to a level `drop` metres below the sonar, or above."""
        height, downward = np.abs(drop), np.sign(drop)
        chord = np.arctan(height / np.sqrt(np.maximum(self.range**2 - height**2, 0) + height**2 / 25))
        arrived = _smooth_step((self.range - height) / (self.pulse_extent + 0.1 * height))
        grazing = chord + downward * bend
        # Past the ray that just grazes the boundary lies a shadow, which diffraction softens.
        illumination = _smooth_step(grazing / 0.03)
        grazing = (grazing + np.sqrt(grazing**2 + 1e-3)) / 2
        return arrived * illumination * self.compute_beam_gain(downward * chord - bend), grazing

    def compute_boundary_echo(self) -> NDArray:
        """Scattering strength times gain, summed over paths, relative to spherical spreading."""
        p, depth, z = self.inputs, self.water_depth, self.sonar_depth
        gain, grazing = self.trace_ray(-z, self.bend_above)
        surface = gain * self.compute_surface_scattering(grazing)
        gain, grazing = self.trace_ray(2 * depth - z, self.bend_below / 4)
        surface += gain * self.compute_bed_reflection(grazing) ** 2 * self.compute_surface_scattering(grazing)
        gain, grazing = self.trace_ray(depth - z, self.bend_below)
        bed = gain * self.compute_bed_scattering(grazing)
        gain, grazing = self.trace_ray(-depth - z, self.bend_above / 4)
        bed += gain * np.exp(-2 * self.compute_surface_loss_slope() * grazing) * self.compute_bed_scattering(grazing)
        ridge = _db_to_power(p.ridge_gain_db * _compute_gaussian((self.range - p.ridge_range_m) / p.ridge_width_m))
        return surface + ridge * (bed + self.compute_trapped_echo())

    def compute_trapped_echo(self) -> NDArray:
        """Lambert scattering of rays with many bounces; the steeper ones are stripped first."""
        p = self.inputs
        critical = np.arccos(1 / p.bed_speed_ratio)
        bounces = self.range / (2 * self.water_depth)  # per radian of grazing
        loss = self.compute_bed_loss_slope() + self.compute_surface_loss_slope()
        flux = -np.expm1(-loss * bounces * critical**2) / loss
        aperture = 1 / np.sqrt(critical**-2 + loss * bounces)
        gain = (self.compute_beam_gain(aperture / 2) + self.compute_beam_gain(-aperture / 2)) / 2
        return _db_to_power(p.bed_scattering_db) * flux**2 * gain * _smooth_step(4 * bounces - 6)

    def compute_volume_echo(self) -> NDArray:
        """The water column and a layer of fish, as an equivalent boundary."""
        p = self.inputs
        thickness = 1 / (1 / (self.range * p.vertical_beam_deg * _DEGREE) + 1 / self.water_depth)
        drop = p.fish_depth_fraction * p.water_depth_m - self.sonar_depth
        arrived = _smooth_step((self.range - np.abs(drop)) / (self.pulse_extent + p.fish_thickness_m))
        fish = p.fish_thickness_m * arrived * self.compute_beam_gain(np.arctan(drop / self.range))
        return _db_to_power(p.volume_scattering_db) * thickness + _db_to_power(p.fish_scattering_db) * fish

    def compute_noise(self) -> NDArray:
        """Wind, rain and the ship's own flow noise, in the pulse's band and the sonar's beam."""
        p = self.inputs
        wind = _db_to_power(44 + 7.5 * np.sqrt(p.wind_speed_m_s)) * p.frequency_khz**-1.7
        rain = _db_to_power(46 + 10 * np.log10(p.rain_mm_h + 0.1))
        flow = _db_to_power(45 + 1.5 * p.ship_speed_knots) * p.frequency_khz**-2
        beam_fraction = p.vertical_beam_deg * p.horizontal_beam_deg * _DEGREE**2 / (4 * np.pi)
        return (wind + rain + flow) * beam_fraction / p.pulse_length_s

    def compute_level(self) -> NDArray:
        p = self.inputs
        area = self.range * p.horizontal_beam_deg * _DEGREE * self.pulse_extent
        source = _db_to_power(p.source_level_db - 2 * self.compute_absorption() * self.range)
        echo = source * area / self.range**4 * (self.compute_boundary_echo() + self.compute_volume_echo())
        return 10 * np.log10(echo + self.compute_noise())
