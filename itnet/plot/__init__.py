"""The report's plots. Each draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from itnet.plot.gaps import filled_gaps
from itnet.plot.model import fit_quality, latent_map
from itnet.plot.overview import health, timeline
from itnet.plot.series import control_chart, sensor

__all__ = ["control_chart", "filled_gaps", "fit_quality", "health", "latent_map", "sensor", "timeline"]
