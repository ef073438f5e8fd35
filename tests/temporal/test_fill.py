"""``itnet fill``, the gaps that it leaves empty, and the plot of a filled stretch."""

import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.signal import lfilter

import itnet
from itnet.cli import main
from itnet.cli.gaps import fill_gaps

N_ROWS, SHUTDOWN = 1200, slice(700, 760)
TIMES = pd.date_range("2024-01-01", periods=N_ROWS, freq="10min", name="Time")


def simulate_plant():
    """Four sensors of one slow load, and one of pure noise."""
    rng = np.random.default_rng(0)
    load = lfilter([0.2], [1, -0.98], rng.standard_normal(N_ROWS))
    return 100 + np.column_stack([np.outer(load, [4, 5, -3, 2]), np.zeros(N_ROWS)]) + rng.normal(0, 0.2, (N_ROWS, 5))


def test_leaves_uninformative_gaps_and_long_blackouts_empty():
    truth = simulate_plant()
    values, is_expected_empty = truth.copy(), np.zeros(truth.shape, bool)
    values[100:104] = values[300:400, 0] = values[500:520, 4] = values[SHUTDOWN] = np.nan
    is_expected_empty[SHUTDOWN], is_expected_empty[:, 4] = True, np.isnan(values[:, 4])
    result = fill_gaps(values, TIMES)
    np.testing.assert_array_equal(result.is_left_empty, is_expected_empty)
    np.testing.assert_array_equal(np.isnan(result.values), is_expected_empty)
    assert np.nanmax(np.abs(result.values - truth)) < 3


@pytest.mark.parametrize("n_readings", [1, 6])
def test_leaves_a_hardly_read_column_empty(n_readings):
    values = simulate_plant()[:300]
    values[np.arange(300) % (300 // n_readings) > 0, 0] = np.nan
    values[:, 4], values[50:60, 4] = 7, np.nan
    result = fill_gaps(values, None)
    assert result.is_left_empty[:, 0].sum() == 300 - n_readings and (result.values[:, 4] == 7).all()


def test_never_fills_a_shutdown_with_running_values():
    values = simulate_plant()[:, :4]
    values[SHUTDOWN] = np.random.default_rng(1).normal(0, 0.2, (60, 4))
    values[SHUTDOWN, 0] = values[720:730, 1] = values[740:743] = np.nan
    result = fill_gaps(values, None)
    assert result.is_left_empty[SHUTDOWN, 0].all() and not result.is_left_empty[720:730, 1].any()
    assert np.nanmax(np.abs(result.values[SHUTDOWN])) < 10


def test_command_fills_a_newest_first_file_and_reuses_its_model(tmp_path, capsys):
    truth = pd.DataFrame(simulate_plant().round(2), TIMES, ["a", "b", "c", "d", "noise"])[:500]
    export = truth.astype(object).assign(Shift="night")
    export.iloc[100:110, 1], export.iloc[200:210, 4] = "Bad", "Bad"
    export.iloc[300, 2] = "OFF"
    export[::-1].to_csv(source := tmp_path / "plant.csv")
    output, std, model, again = (str(tmp_path / name) for name in ("a.csv", "std.csv", "plant.itnet", "b.csv"))

    assert main(["fill", str(source), "-o", output, "--std", std, "--save-model", model, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["gaps"], summary["filled"], summary["left_empty"]) == (20, 10, {"noise": 10})
    filled, bands = (pd.read_csv(path, index_col=0, parse_dates=True, na_values="Bad")[::-1] for path in (output, std))
    assert (filled.b - truth.b).abs().max() < 1.5 and (filled.a == truth.a).all() and (filled.Shift == "night").all()
    assert filled.c.iloc[300] == "OFF"
    assert np.flatnonzero(bands.b > 0).tolist() == list(range(100, 110)) and filled.noise.isna().sum() == 10

    assert main(["fill", str(source), "-o", again, "--model", model]) == 0
    assert "Left empty, with no reliable estimate" in capsys.readouterr().out
    assert main(["fill", str(source), "-o", again, "--model", model, "--all"]) == 0
    assert "Filled 20 of 20 gaps." in capsys.readouterr().out
    assert main(["info", model]) == 0
    assert "time-series imputer" in capsys.readouterr().out


def test_command_fills_a_direction_across_north(tmp_path):
    truth = 30 * np.sin(np.arange(400) / 9) % 360
    frame = pd.DataFrame({"wind": np.where(np.arange(400) % 7 == 1, np.nan, truth), "load": simulate_plant()[:400, 0]})
    frame.round(1).to_csv(source := tmp_path / "mast.csv", index=False)
    assert main(["fill", str(source), "-o", str(tmp_path / "out.csv"), "-q"]) == 0
    assert np.abs((pd.read_csv(tmp_path / "out.csv").wind - truth + 180) % 360 - 180).max(skipna=False) < 5


def test_command_names_the_file_that_is_too_short(tmp_path, capsys):
    (source := tmp_path / "short.csv").write_text("a,b\n1,2\n,3\n2,4\n")
    assert main(["fill", str(source), "-o", str(tmp_path / "out.csv")]) == 1
    assert "short.csv: X has 3 sample(s)" in capsys.readouterr().err


def test_plot_draws_the_band_over_the_gap():
    filled = pd.DataFrame({"flow": np.arange(20.0)})
    masked = filled.mask((filled > 4) & (filled < 9))
    std = masked.isna().astype(float)
    ax = itnet.plot.filled_gaps(masked, filled, std, "flow", ax=Figure().subplots())
    corners = np.vstack([path.vertices for path in ax.collections[0].get_paths()])
    np.testing.assert_allclose([corners.min(axis=0), corners.max(axis=0)], [[4, 5 - 1.96], [9, 8 + 1.96]])
    with pytest.raises(ValueError, match="no sensor is named 'level'"):
        itnet.plot.filled_gaps(masked, filled, std, "level")
