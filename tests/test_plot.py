"""The public plots draw the monitor's results on the given axes."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

from itnet import SensorMonitor, plot
from itnet.plot import chart, ticks
from itnet.plot.svg import render_svg


@pytest.fixture(scope="module")
def monitored_data():
    rng = np.random.default_rng(0)
    state = np.sin(np.arange(1500)[:, None] / [17, 41])
    values = np.tanh(state @ rng.normal(size=(2, 8))) + rng.normal(0, 0.01, (1500, 8))
    frame = pd.DataFrame(values, pd.date_range("2024", periods=1500, freq="h", tz="UTC"), list("abcdefgh"))
    monitor, X = SensorMonitor(n_components=2).fit(frame[:1000]), frame[1000:].copy()
    X.iloc[200:260, 3] += 0.5
    return monitor, X, monitor.check(X)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_sensor_draws_readings_and_estimates_for_frames_and_arrays(monitored_data):
    monitor, X, findings = monitored_data
    from_frame = plot.sensor(findings, X, "d", rows=slice(150, 300), ax=Figure().subplots())
    from_array = plot.sensor(monitor.check(X.to_numpy()), X.to_numpy(), 3, rows=slice(150, 300), ax=Figure().subplots())
    for ax in (from_frame, from_array):
        measured, expected = (line.get_ydata()[::2] for line in ax.lines)
        np.testing.assert_array_equal(measured, X.d[150:300])
        np.testing.assert_allclose(expected, findings.expected.d[150:300], rtol=1e-6)
    with pytest.raises(ValueError, match="no sensor is named 'z'"):
        plot.sensor(findings, X, "z")


@pytest.mark.parametrize("draw", [plot.health, plot.timeline])
def test_the_worst_sensor_comes_first(monitored_data, ax, draw):
    assert draw(monitored_data[2], ax=ax) is ax
    assert ax.get_yticklabels()[0].get_text() == "d"


def test_the_control_chart_is_above_its_limit_where_the_score_is(monitored_data, ax):
    findings = monitored_data[2]
    ratio = plot.control_chart(findings, ax=ax).lines[0].get_ydata()
    np.testing.assert_array_equal(ratio > 1, findings.score > findings.limit)


def test_the_latent_map_shows_every_row_of_a_small_data_set(monitored_data, ax):
    points = np.concatenate([line.get_xdata() for line in plot.latent_map(monitored_data[2], ax=ax).lines])
    np.testing.assert_array_equal(np.sort(points), np.sort(np.asarray(monitored_data[2].latent)[:, 0]))


def test_fit_quality_agrees_with_scikit_learns_pca(monitored_data, ax):
    monitor, X, _ = monitored_data
    healthy = X[:200]
    net, pca = (bars[0].get_width() for bars in plot.fit_quality(monitor, healthy, ax=ax).containers)
    explained = PCA(2).fit(healthy / healthy.std()).explained_variance_ratio_.sum()
    assert pca == pytest.approx(100 * (1 - explained))
    assert net < pca


def test_downsampling_preserves_spikes_and_breaks_where_x_jumps():
    x = np.r_[np.arange(50_000.0), np.arange(70_000.0, 120_000)]
    y = np.zeros(len(x))
    y[[123, 77_777]] = 9, -4
    downsampled_x, low, high = chart.compute_envelope(x, y, y)
    assert len(downsampled_x) <= chart.N_BINS + 1
    assert (np.nanmax(high), np.nanmin(low), np.isnan(low).sum()) == (9, -4, 1)


def test_svg_draws_a_line_through_the_ticks_of_its_values():
    line = chart.Line(np.arange(5.0), np.array([10, 30, np.nan, 20, 40]), colour="red", label="a < b")
    root = ElementTree.fromstring(render_svg(chart.Chart(chart.Axis(), chart.Axis(), [line]), 4, 2))
    texts = {text.text: text.attrib for text in root.findall(".//{*}text")}
    parts = root.find(".//{*}path[@stroke='red']").get("d").split("M")[1:]
    points = np.array([part.split() for part in parts], float).reshape(-1, 2)
    assert len(parts) == 2 and "a < b" in texts
    np.testing.assert_array_equal(points[:, 0], [float(texts[label]["x"]) for label in "0134"])
    assert np.ptp(points[:, 1] - [float(texts[label]["y"]) for label in ("10", "30", "20", "40")]) <= 1


@pytest.mark.parametrize("is_date", [False, True])
@pytest.mark.parametrize("values", [[], [np.nan], [5], [1e9, 1e9 + 1e-7], [-1.7e308, 1.7e308], [0, 5e-324]])
def test_svg_is_well_formed_for_degenerate_values(values, is_date):
    values = np.array(values, float)
    marks = [chart.Line(values, values, colour="red"), chart.Band(values, values, values, colour="blue")]
    document = render_svg(chart.Chart(chart.Axis(is_date=is_date), chart.Axis(), marks), 4, 2)
    assert ElementTree.fromstring(document).tag.endswith("svg") and "nan" not in document


@pytest.mark.parametrize(
    "start, stop, labels, context",
    [
        ("2024-03-18T05", "2024-03-19T13", ["06:00", "12:00", "18:00", "19 Mar", "06:00", "12:00"], "19 Mar 2024"),
        ("2023-10-10", "2024-03-02", ["Nov", "Dec", "2024", "Feb", "Mar"], "2024"),
        ("1958-06", "1981-01", ["1960", "1965", "1970", "1975", "1980"], ""),
    ],
)
def test_date_ticks_are_round_and_name_the_larger_unit_where_it_starts(start, stop, labels, context):
    limits = np.array([start, stop], "datetime64[s]").astype(float) / chart.SECONDS_PER_DAY
    assert ticks.select_date_ticks(*limits, 6)[1:] == (labels, context)
