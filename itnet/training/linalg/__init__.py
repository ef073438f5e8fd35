"""Covariance estimation and regression."""
