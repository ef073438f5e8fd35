"""The stored parameters of the compiled detector."""

from functools import cached_property

import numpy as np

from itcore.linalg.sweep import Precision
from itcore.monitoring.detector import Detector
from itcore.monitoring.innovations import Innovations, LagGroup, split_autoregression
from itcore.monitoring.isolation import Isolator
from itcore.monitoring.manifold import Manifold, create_joint_precision
from itcore.monitoring.process import N_DISTANCES, ProcessChart
from itcore.monitoring.readings import ReadingChecker
from itcore.monitoring.repair import RepairRules
from itcore.monitoring.residuals import Residuals
from itcore.monitoring.scan import Signature
from itnet.runtime.angles import Angles
from itnet.runtime.frozen import Frozen
from itnet.runtime.monitoring.constants import Constants
from itnet.runtime.monitoring.extremes import Extreme
from itnet.runtime.scaling import Scaling
from itnet.runtime.temporal.autoregression import Autoregression

MAX_SENSORS = 2000
UNLIMITED = 1e30
MEASUREMENT, SET_POINT, CONTROL_LOOP, SWITCH, COUNTER, CONSTANT, EMPTY = ROLES = (
    "measurement",
    "set point",
    "control loop",
    "switch",
    "counter",
    "constant",
    "empty",
)
DECAY_ROWS = 64  # over which `Calibration.decay_exponent` is measured
VALIDATED_VARIANCE_RATIO = 4  # to the usual variance: the range that curvature and ordinary gaps cover
REST_TOLERANCE = 0.02  # scaled: an idle sensor's zero wanders
REPAIR_MODES = ("confirmed", "gaps", "none")


class SensorProfiles(Frozen):
    """What each sensor's own history shows. Arrays are (n_sensors,) or (2, n_sensors), in the sensors' units."""

    scaling: Scaling
    roles: tuple[str, ...]
    angles: Angles
    angle_groups: np.ndarray  # of the angles, equal for those that turn together
    usual_deviation: np.ndarray  # a robust standard deviation, scaled
    usual_range: np.ndarray
    bounds: np.ndarray  # of estimates; the range of an angle
    rest_values: np.ndarray  # NaN for none, as in `error_constant`
    error_constant: np.ndarray
    resolution: np.ndarray
    step_range: np.ndarray  # the size of a small and of a large change between successive readings
    max_run_length: np.ndarray
    max_repeated_rows: int

    def validate(self) -> None:
        n_sensors = len(self.scaling.scale)
        self.check_array("angle_groups", len(self.angles), kind="i")
        for name in ("usual_range", "step_range", "bounds", "rest_values"):
            self.check_array(name, 2, n_sensors, finite=False)
        for name in ("usual_deviation", "error_constant", "resolution", "max_run_length"):
            self.check_array(name, n_sensors, finite=False)
        self.check_condition(len(self.roles) == n_sensors and set(self.roles) <= set(ROLES), "unknown roles")
        self.check_condition((self.angles.columns < n_sensors).all(), "the angles must be sensors")
        self.check_condition(0 <= self.max_repeated_rows < 2**62, "max_repeated_rows must be a row count")

    @cached_property
    def periods(self) -> np.ndarray:
        """One turn of each angle in scaled units, and zero for the other sensors."""
        return self.expand_angles(self.angles.periods) / self.scaling.scale

    @property
    def rest_tolerance(self) -> np.ndarray:
        """How far a reading at rest may be from its rest value. The second term covers rounding to float32."""
        return REST_TOLERANCE * self.scaling.scale + 2e-7 * np.fmax.reduce(np.abs(self.rest_values), initial=0)

    def expand_angles(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.angles.columns, values, len(self.roles))

    def measure_steps(self, sensor: int, values: np.ndarray) -> np.ndarray:
        """Return the scaled sizes of the steps between a sensor's consecutive `values`."""
        steps = np.diff(values.astype(float)) / self.scaling.scale[sensor]
        if period := self.periods[sensor]:  # an angle that wraps has not jumped
            steps = (steps + period / 2) % period - period / 2
        return np.abs(steps)

    def has_role(self, *roles: str) -> np.ndarray:
        return np.isin(self.roles, roles)


class RowModel(Frozen):
    """A scaled row is [sigmoid([x, 1] @ input_weights), x, 1] @ output_weights + noise of `precision`.

    `encoder` and `codebook` initialize the latent variables x. Without any, the row is a plain Gaussian.
    """

    input_weights: np.ndarray
    output_weights: np.ndarray
    encoder: np.ndarray
    codebook: np.ndarray
    precision: np.ndarray

    def validate(self) -> None:
        self.check_array("input_weights", None, None)
        n_sensors, (n_inputs, n_hidden) = len(self.precision), self.input_weights.shape
        self.check_array("precision", n_sensors, n_sensors)
        self.check_array("output_weights", n_hidden + n_inputs, n_sensors)
        self.check_array("encoder", n_sensors + 1, n_inputs - 1)
        self.check_array("codebook", None, n_inputs - 1)
        self.check_condition((self.precision.diagonal() > 0).all(), "precision must have a positive diagonal")

    @cached_property
    def _joint_precision(self) -> Precision:
        return create_joint_precision(self.precision, self.output_weights)

    def compile(self) -> Manifold:
        return Manifold(self._joint_precision, self.input_weights, self.output_weights, self.encoder, self.codebook)


class Calibration(Frozen):
    """What forward validation shows of the residuals, in scaled units."""

    variances: np.ndarray  # (4, n_sensors): factor and floor of the static variance, then of the innovation variance
    is_memoryless: np.ndarray  # the static residual is as sharp as the innovation
    thresholds: np.ndarray  # (3, n_sensors) in standard deviations: static residual, level, jump
    static_std: np.ndarray
    persistence: np.ndarray  # the lag-1 autocorrelation of the static residual
    decay_exponent: np.ndarray  # the variance of its mean over L rows falls as L ** -decay_exponent
    precedents: np.ndarray  # (n_sensors, N_SIGNATURES): the likelihood ratios that healthy rows repeatedly reach
    usual_distances: np.ndarray  # (2,): static and innovation distance per reading
    distance_thresholds: np.ndarray  # (2, N_DISTANCES): usual values and alarm thresholds
    extremes: np.ndarray | None = None  # (len(Extreme), n_sensors), of which a repaired error must exceed one

    def validate(self) -> None:
        self.check_array("is_memoryless", None, kind="b")
        n_sensors = len(self.is_memoryless)
        self.check_array("variances", 4, n_sensors)
        self.check_array("thresholds", 3, n_sensors)
        for name in ("static_std", "persistence", "decay_exponent"):
            self.check_array(name, n_sensors)
        self.check_array("precedents", n_sensors, Signature.N_SIGNATURES)
        if self.extremes is not None:
            self.check_array("extremes", len(Extreme), n_sensors)
        self.check_array("usual_distances", 2)
        self.check_array("distance_thresholds", 2, N_DISTANCES)
        positive = self.thresholds, self.usual_distances, np.diff(self.distance_thresholds.T)
        self.check_condition(all((array > 0).all() for array in positive), "the thresholds must be positive")

    @property
    def slow_std(self) -> np.ndarray:
        """The standard deviation of the part of each static residual that outlasts DECAY_ROWS rows."""
        return self.static_std * np.sqrt(np.maximum(DECAY_ROWS**-self.decay_exponent - 1 / DECAY_ROWS, 0))


class Settings(Frozen):
    """The user's choices: see `itnet.SensorMonitor`."""

    repair: str
    is_protected: np.ndarray
    valid_ranges: np.ndarray  # (2, n_sensors)
    max_faults: int
    stale_after: int
    time_ordered: bool

    def validate(self) -> None:
        self.check_array("is_protected", None, kind="b")
        self.check_array("valid_ranges", 2, len(self.is_protected), finite=False)
        self.check_condition(self.repair in REPAIR_MODES, f"repair must be one of {REPAIR_MODES}")
        is_in_range = 0 < self.max_faults <= len(self.is_protected) and 0 < self.stale_after < 2**62
        self.check_condition(is_in_range, "max_faults and stale_after must be positive counts")


class DetectorModel(Frozen):
    profiles: SensorProfiles
    row_model: RowModel
    autoregression: Autoregression
    calibration: Calibration
    settings: Settings

    def validate(self) -> None:
        parts = self.row_model.precision, self.autoregression.intercept, self.calibration.static_std
        counts = {*map(len, parts), len(self.settings.is_protected), self.n_sensors}
        self.check_condition(len(counts) == 1, "every part must have the same sensors")
        self.check_condition(self.autoregression.lags.tolist() in ([], [1], [1, 2]), "the lags must be up to 1 and 2")

    @property
    def n_sensors(self) -> int:
        return len(self.profiles.roles)

    @cached_property
    def repairs_faults(self) -> np.ndarray:
        is_allowed = ~self.settings.is_protected & (self.settings.repair == "confirmed")
        return is_allowed & self.profiles.has_role(MEASUREMENT)

    @cached_property
    def own_lags(self) -> np.ndarray:
        """(2, n_sensors): the weights of a sensor's two previous readings in its prediction from all the others."""
        precision, weights = self.autoregression.precision, np.zeros((2, self.n_sensors))
        for lag_weights, matrix in zip(weights, self.autoregression.coefficients):
            lag_weights[:] = np.einsum("jk,kj->j", precision, matrix) / precision.diagonal()
        return np.where(self.calibration.is_memoryless, 0, weights)

    @cached_property
    def _rounding_variance(self) -> np.ndarray:
        """What rounding every measurement to a quantum of 1 adds to each static residual, through its regression."""
        precision = self.row_model.precision
        variances = self.profiles.has_role(MEASUREMENT, CONTROL_LOOP) / (12 * self.profiles.scaling.scale**2)
        return np.einsum("jk,jk,k->j", precision, precision, variances) / precision.diagonal() ** 2

    @cached_property
    def _variance_limits(self) -> np.ndarray:
        """(2, n_sensors): the static and the innovation variances of the model up to which validation has seen them."""
        factor, floor = self.calibration.variances[:2]
        usual = (self.calibration.static_std**2 - floor) / factor, 1 / self.autoregression.precision.diagonal()
        return np.minimum(VALIDATED_VARIANCE_RATIO * np.array(usual), UNLIMITED)

    @cached_property
    def _min_quantum(self) -> float:
        """Rounding is negligible if it is no coarser than in training, or far below every sensor's noise."""
        noise = np.fmin(self.calibration.static_std * self.profiles.scaling.scale, self.profiles.step_range[0])
        resolution = self.profiles.resolution[self.profiles.has_role(MEASUREMENT)]
        return float(max(2 * resolution.min(initial=1), noise.min() / 10))

    @cached_property
    def _lag_groups(self) -> list[LagGroup]:
        model = self.autoregression
        return split_autoregression(model.coefficients, model.intercept, model.precision)

    @cached_property
    def partial_correlations(self) -> np.ndarray:
        """How strongly each sensor's error shows in each other's residuals. On a curved manifold, any may."""
        if self.row_model.codebook.size:
            return np.ones((self.n_sensors, self.n_sensors))
        precisions = self.row_model.precision, self.autoregression.precision
        return np.max([np.abs(p) / np.sqrt(np.outer(p.diagonal(), p.diagonal())) for p in precisions], axis=0)

    def create_detector(self, isolates: bool = True) -> Detector:
        """Return the compiled state of a new stream. Unless it `isolates`, it excludes no suspects from residuals."""
        profiles, calibration, settings = self.profiles, self.calibration, self.settings
        variance_names = "static_factor", "static_floor", "innovation_factor", "innovation_floor"
        residuals = Residuals(
            self.row_model.compile(),
            Innovations(self._lag_groups, self.n_sensors),
            {
                "period": profiles.periods,
                "angle_group": profiles.expand_angles(profiles.angle_groups),
                "is_memoryless": calibration.is_memoryless,
                "rounding_variance": self._rounding_variance,
                "step_variance": np.fmin(profiles.step_range[1] / profiles.scaling.scale, 1).clip(1e-4) ** 2,
                **dict(zip(("own_lag_1", "own_lag_2"), self.own_lags)),
                **dict(zip(variance_names, calibration.variances)),
                **dict(zip(("static_limit", "innovation_limit"), self._variance_limits)),
            },
        )
        thresholds = {
            **dict(zip(("static", "level", "jump"), calibration.thresholds + (0 if isolates else UNLIMITED))),
            "static_variance": np.minimum(calibration.static_std**2, UNLIMITED),
            "max_offset": Constants.max_offset * calibration.slow_std,
        }
        constants = vars(Constants)
        isolator = Isolator(residuals, thresholds, calibration.usual_distances, settings.max_faults + 2, constants)
        checker = ReadingChecker(self._reading_profiles, self._min_quantum, settings.time_ordered)
        chart = ProcessChart(residuals, calibration.distance_thresholds, settings.time_ordered, constants)
        limits = settings.max_faults, settings.stale_after, profiles.max_repeated_rows
        return Detector(RepairRules(checker, isolator, self._policies), chart, *limits)

    @cached_property
    def _reading_profiles(self) -> dict[str, np.ndarray]:
        profiles = self.profiles
        fields = {
            "error_constant": profiles.error_constant,
            "resolution": profiles.resolution,
            "noise_std": self.calibration.static_std * profiles.scaling.scale,
            "max_run_length": profiles.max_run_length,
            **dict(zip(("rest_low", "rest_high"), profiles.rest_values)),
            "rest_tolerance": profiles.rest_tolerance,
            **dict(zip(("small_step", "large_step"), profiles.step_range)),
        }
        ranges = {"valid_range": self.settings.valid_ranges, "usual_range": profiles.usual_range}
        with np.errstate(over="ignore"):
            return {name: array.astype(np.float32) for name, array in fields.items()} | ranges | vars(profiles.scaling)

    @cached_property
    def _policies(self) -> dict[str, np.ndarray]:
        is_ignored = self.profiles.has_role(COUNTER, EMPTY)
        is_writable = ~self.settings.is_protected & ~is_ignored
        return {
            **dict(zip(("low", "high"), self.profiles.bounds)),
            "usual_deviation": self.profiles.usual_deviation,
            "is_ignored": is_ignored,
            "repairs_faults": self.repairs_faults,
            "repairs_invalid": is_writable & (self.settings.repair == "confirmed"),
            "fills_missing": is_writable & (self.settings.repair != "none"),
        }

    @cached_property
    def detection_limits(self) -> np.ndarray:
        # The level must clear its threshold, and each row must then agree with it: see itcore/monitoring/isolation.pyx.
        static, level, _ = self.calibration.thresholds
        z_scores = np.minimum(static + 1, np.maximum(1.5 * level, 2)) if self.settings.time_ordered else static + 1
        # A residual that wanders can mask a bias, and its level and scale adapt while the bias lasts.
        limits = z_scores * (self.calibration.static_std + self.calibration.slow_std) * self.profiles.scaling.scale
        return np.where(self.profiles.has_role(COUNTER, EMPTY), np.inf, limits)
