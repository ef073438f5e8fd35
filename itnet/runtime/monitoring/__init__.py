"""The frozen sensor monitor, its stream and its results."""
