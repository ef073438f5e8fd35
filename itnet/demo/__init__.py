"""Both papers' results, reproduced on simulated data."""
