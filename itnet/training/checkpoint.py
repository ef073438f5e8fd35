"""Periodic snapshots of a fit, from which it can resume after the process is killed."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from itnet.runtime import modelfile
from itnet.runtime.frozen import Frozen

SAVE_INTERVAL_SECONDS = 30.0


class Checkpoint:
    """If the file exists, `model` and `state` are loaded from it. `fingerprint` identifies the training data."""

    def __init__(self, path: modelfile.FilePath, settings: dict[str, Any], fingerprint: np.ndarray) -> None:
        self.path, self.settings, self.fingerprint = Path(path), settings, fingerprint
        self.model: Any = None
        self.state: dict[str, Any] = {}
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"the parent directory of checkpoint {self.path} does not exist")
        if self.path.exists():
            self._load_state()

    def _load_state(self) -> None:
        self.model, self.state = modelfile.read_model(self.path)
        stored = self.state.get("fingerprint", np.empty(0))
        is_same_data = stored.shape == self.fingerprint.shape and np.allclose(stored, self.fingerprint, 1e-9, 0, True)
        if not (is_same_data and self.state["settings"] == self.settings):
            raise ValueError(f"checkpoint {self.path} is for other data or settings; delete it or use another path")

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save(self, model: Frozen, **state: Any) -> None:
        modelfile.write_model(self.path, model, settings=self.settings, fingerprint=self.fingerprint, **state)
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
