"""Benchmarks against rivals: `python -m bench --help`."""
