"""Fitting the noise model. `pipeline.py` is the entry point."""
