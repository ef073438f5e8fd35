"""Initialization, solvers and model selection. Solvers access rows only through shards."""
