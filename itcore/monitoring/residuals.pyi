from collections.abc import Mapping
from typing import Any

from itcore.monitoring.innovations import Innovations
from itcore.monitoring.manifold import Manifold

class Residuals:
    def __init__(self, manifold: Manifold, innovations: Innovations, calibration: Mapping[str, Any]) -> None: ...
