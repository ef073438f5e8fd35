"""Fitting the sensor monitor. `fit.py` is the way in."""
