"""For cimport only."""
