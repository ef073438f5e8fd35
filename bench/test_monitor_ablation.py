"""The effect of each of the monitor's constants on the forward protocol."""

from copy import deepcopy
from functools import cache, partial

import numpy as np
import pytest

from bench.monitor_protocol import compute_scores, format_scores, load_split
from bench.time_series_protocols import RECORDS
from itnet import SensorMonitor
from itnet.runtime.monitoring.constants import Constants

HISTORY_ROWS, TEST_ROWS = 8760, 7200
QUICK_CONSTANTS = ("level_rate", "max_length", "repair_scores")
FACTORS = {"half": 0.5, "double": 2}
# These are varied on the default fit. Any other constant changes a calibrated statistic, so it needs a new fit.
CHECK_TIME_CONSTANTS = {
    *("adaptation_rate", "max_offset", "max_variance_scale", "max_distance_offset"),
    *("min_lead", "flag_scores", "flag_precedent"),
    *("repair_evidence", "max_redundant_error", "repair_scores", "repair_precedent", "min_constant_error"),
}


def scale_constant(value, factor):
    return tuple(factor * element for element in value) if isinstance(value, tuple) else type(value)(factor * value)


def get_records(full):
    return RECORDS if full else RECORDS[:2]


def fit_monitors(splits):
    return [SensorMonitor(model="pca").fit(split.history) for split in splits]


def score_monitors(monitors, splits):
    """Return (n_records, n_scores). `deepcopy` drops each model's cached detectors, which hold earlier constants."""
    checks = [partial(deepcopy(monitor).check, hindsight=True) for monitor in monitors]
    return np.array([compute_scores(check, split, [0]) for check, split in zip(checks, splits)])


@cache
def score_settings(data, full):
    splits = [load_split(data, name, HISTORY_ROWS, TEST_ROWS) for name in get_records(full)]
    default_monitors = fit_monitors(splits)
    scores = {"default": score_monitors(default_monitors, splits)}
    for name in [name for name in vars(Constants) if not name.startswith("_")] if full else QUICK_CONSTANTS:
        for label, factor in FACTORS.items():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Constants, name, scale_constant(getattr(Constants, name), factor))
                monitors = default_monitors if name in CHECK_TIME_CONSTANTS else fit_monitors(splits)
                scores[f"{name}, {label}"] = score_monitors(monitors, splits)
    return scores


def test_constants(data, full, record):
    """Each attribute of `itnet.runtime.monitoring.constants.Constants` at half and at double its default.

    The scores are those of the forward protocol with hindsight, averaged over its six records. The constants of
    adaptation, flagging and repair are varied on the default fit, and the others get a new fit. To limit the run time,
    this uses `model="pca"`, up to 8,760 rows before each record's midpoint and 7,200 after it, and one seed. That is at
    most 36 faults per record, so small differences are sampling noise, and the default's scores differ from the main
    table's. The defaults were chosen with these records, Tennessee Eastman, SKAB and BATADAL in view.
    """
    for setting, scores in score_settings(data, full).items():
        record("Monitor constants", setting=setting, **format_scores(scores.mean(axis=0)))


def test_leave_one_record_out(data, full, record):
    """For each record, the setting above with the lowest mean loss on the other five, and its loss on that record.

    The loss is the error left plus 1 per percent of unchanged readings overwritten. The default is a candidate, and
    wins ties. It was chosen with all six records in view, so its loss is not a held-out score, and every other
    candidate differs from it in only one constant.
    """
    scores = score_settings(data, full)
    losses = np.array([table[:, 0] + table[:, 2] for table in scores.values()])
    rows = {}
    for index, name in enumerate(get_records(full)):
        best = np.delete(losses, index, axis=1).mean(axis=1).argmin()
        rows[name] = list(scores)[best], losses[best, index], losses[0, index]
    rows["mean"] = "", *np.mean([row[1:] for row in rows.values()], axis=0)
    for name, (setting, loss, default_loss) in rows.items():
        columns = {"selected setting": setting, "its loss": round(loss, 3), "default's loss": round(default_loss, 3)}
        record("Monitor constants, leaving one record out", **{"held-out record": name}, **columns)
