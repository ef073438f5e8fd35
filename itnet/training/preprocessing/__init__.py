"""Scaling, fold assignment, outliers, bounds and angles."""
