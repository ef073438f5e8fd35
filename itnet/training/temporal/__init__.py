"""Fitting of the temporal model."""
