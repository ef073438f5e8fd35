"""The frozen surrogate and its output layer."""
