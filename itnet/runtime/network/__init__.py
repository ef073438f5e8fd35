"""The trained input-training network."""
