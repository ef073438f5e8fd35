"""Kernels of the input-training network."""

from itcore import get_build_directory

__path__.append(get_build_directory(__name__))
