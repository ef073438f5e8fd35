"""Simulated data sets: neither paper's data is public."""

from itnet.datasets.heater import air_heater
from itnet.datasets.plant import simulate_plant
from itnet.datasets.rotation_toys import rotation_insensitive, rotation_sensitive
from itnet.datasets.sonar import SONAR_INPUTS, SONAR_TIMES, sonar_levels, sonar_reverberation

__all__ = [
    "SONAR_INPUTS",
    "SONAR_TIMES",
    "air_heater",
    "rotation_insensitive",
    "rotation_sensitive",
    "simulate_plant",
    "sonar_levels",
    "sonar_reverberation",
]
