"""Encoding of periodic columns as points on the unit circle."""

import numpy as np

from itnet.runtime.frozen import Frozen


class Angles(Frozen):
    """The indices of the angle columns, their periods, and their lower limits (0 for 0..360, -180 for -180..180).

    Models work on encoded rows: an angle's column contains its cosine, and the sines follow the last column.
    """

    columns: np.ndarray
    periods: np.ndarray
    starts: np.ndarray

    def validate(self) -> None:
        self.check_array("columns", None, kind="i")
        self.check_array("periods", len(self.columns))
        self.check_array("starts", len(self.columns))
        self.check_condition((np.diff(self.columns, prepend=-1) > 0).all(), "columns must be increasing, from 0 up")
        self.check_condition((self.periods > 0).all(), "periods must be positive")

    def __len__(self) -> int:
        return len(self.columns)

    def get_source_columns(self, n_columns: int) -> np.ndarray:
        """Return the index of the original column of each encoded column."""
        return np.append(np.arange(n_columns), self.columns)

    def encode_angles(self, rows: np.ndarray) -> np.ndarray:
        if not len(self):
            return rows
        angles = rows[:, self.columns]
        is_finite = np.isfinite(angles)  # infinities are preserved, so that input validation rejects them
        radians = np.where(is_finite, angles, 0) * (2 * np.pi / self.periods)
        encoded = np.hstack([rows, np.where(is_finite, np.sin(radians), angles)], dtype=rows.dtype, casting="same_kind")
        encoded[:, self.columns] = np.where(is_finite, np.cos(radians), angles)
        return encoded

    def decode_angles(self, encoded: np.ndarray) -> np.ndarray:
        if not len(self):
            return encoded
        rows, cosines, sines = self._split_columns(encoded)
        angles = np.arctan2(sines, cosines) * (self.periods / (2 * np.pi))
        rows[:, self.columns] = (angles - self.starts) % self.periods + self.starts
        return rows

    def decode_std(self, std: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        """Convert standard deviations to data units. An angle's is capped at that of the uniform distribution."""
        if not len(self):
            return std
        rows, cosine_std, sine_std = self._split_columns(std)
        radius = np.clip(np.hypot(*self._split_columns(encoded)[1:]), 1e-9, 1)
        turns = np.hypot(cosine_std, sine_std) / radius / (2 * np.pi)
        rows[:, self.columns] = np.minimum(turns, 12**-0.5) * self.periods
        return rows

    def decode_derivatives(self, derivatives: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        """Convert (n_rows, n_encoded_columns, k) derivatives at the points `encoded` to those of the decoded rows."""
        if not len(self):
            return derivatives
        decoded, d_cosines, d_sines = self._split_columns(derivatives)
        _, cosines, sines = self._split_columns(encoded[..., None])
        radians = (cosines * d_sines - sines * d_cosines) / (cosines**2 + sines**2)
        decoded[:, self.columns] = radians * (self.periods[:, None] / (2 * np.pi))
        return decoded

    def _split_columns(self, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return encoded[:, : -len(self)].copy(), encoded[:, self.columns], encoded[:, -len(self) :]


NO_ANGLES = Angles(np.empty(0, np.int64), np.empty(0), np.empty(0))
