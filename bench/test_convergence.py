"""Time to a good model, and how good it is."""

import copy
import time
from functools import partial

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs, make_swiss_roll
from sklearn.manifold import TSNE, Isomap
from sklearn.neighbors import NearestNeighbors

from bench.rivals import net_jax, net_torch
from bench.rivals.input_training import initialize_with_pca
from bench.shapes import compute_rms, generate_plant_data, standardize_columns
from itnet import ITNet, MaskedPCA
from itnet.datasets import air_heater

RIVALS = {
    "JAX Adam": net_jax.train_adam,
    "JAX L-BFGS": net_jax.train_lbfgs,
    "PyTorch L-BFGS": net_torch.train_lbfgs,
    "PyTorch autoencoder": net_torch.train_autoencoder,
    "JAX on a sample": net_jax.train_on_subsample,
}

RECORDS = "met_mast", "gas_turbine", "air_quality", "petrobras"
CONVERGENCE_CASES = [(3, 11, 44, 2000, 5), (3, 33, 44, 2000, 5), (3, 11, 44, 100_000, 30), (8, 64, 250, 5000, 25)]


@pytest.mark.parametrize(("f", "h", "n", "rows", "budget"), CONVERGENCE_CASES)
def test_time_to_the_same_error(f, h, n, rows, budget, full, measure_seconds, record):
    """Ours is the whole default `fit` call. Rivals train the same net on the same standardized rows from our PCA start
    and first weights; compiling and their first chunk of steps are free. Each runs until it has our training RMSE or
    its time is up, and ">" marks a ratio that is only a lower bound. "Within 10%" is the time to 1.1 times our RMSE."""
    X = generate_plant_data(rows, n, f)
    scaled, model = standardize_columns(X), ITNet(f, h)
    itnet_seconds = measure_seconds(lambda: model.fit(X), 1.0)
    target_rmse, case = compute_rms((model.reconstruct(X) - X) / X.std(axis=0)), f"{f}-{h}-{n}, {rows:,} rows"
    title = "Time to the same training error"
    record(
        title, case=case, method="itnet", seconds=itnet_seconds, RMSE=target_rmse, curve=[[itnet_seconds, target_rmse]]
    )
    for name, train_rival in RIVALS.items():
        if "sample" in name and rows <= 5000:
            continue
        timeout = (budget if "JAX " in name or "L-BFGS" in name else min(budget, 8)) if full else 0.5
        errors = train_rival(scaled, initialize_with_pca(scaled, f, h))
        next(errors)
        curve: list[list[float]] = []
        start_time = time.perf_counter()
        while not curve or (curve[-1][0] < timeout and curve[-1][1] > target_rmse):
            error = next(errors)
            curve.append([time.perf_counter() - start_time, min(error, curve[-1][1] if curve else np.inf)])
        seconds, error = curve[-1]
        near = next(
            (f"{t / itnet_seconds:.0f}" for t, e in curve if e <= 1.1 * target_rmse), f"> {seconds / itnet_seconds:.0f}"
        )
        ratios = {"ratio": f"{'> ' * (error > target_rmse)}{seconds / itnet_seconds:.0f}", "ratio within 10%": near}
        shown = np.unique(np.geomspace(1, len(curve), 25).astype(int)) - 1
        record(
            title,
            case=case,
            method=name,
            seconds=seconds,
            RMSE=error,
            **ratios,
            curve=np.round(curve, 5)[shown].tolist(),
        )
    time.sleep(0.2)


def test_margins_over_pca(record):
    """RMSE on 5,000 held-out simulated rows as a share of each sensor's range, after fitting 2,000 rows with range
    scaling. Missing sensors are replaced by projection. Spikes are 1% of the cells, of 5 to 20 standard deviations."""
    X, test, rng = air_heater(2000), air_heater(5000, random_state=1), np.random.default_rng(0)
    span, pca = np.ptp(X, axis=0), MaskedPCA(3, scaling="range").fit(X)
    spikes = (rng.random(X.shape) < 0.01) * rng.choice([-1, 1], X.shape) * rng.uniform(5, 20, X.shape) * X.std(axis=0)

    def record_margin(case, linear, nonlinear):
        record("Margins over PCA", case=case, **{"3-PC model": linear, "3-11-44": nonlinear}, margin=linear / nonlinear)

    def compute_replacement_rmse(model, first):
        hidden = np.zeros(44, bool)
        hidden[first : first + 5] = True
        return compute_rms(
            ((model.impute(np.where(hidden, np.nan, test), method="projection") - test) / span)[:, hidden]
        )

    for case, train in [
        ("30% gaps in training", generate_plant_data(2000, gaps=0.3)),
        ("spikes in training", X + spikes),
        ("clean", X),
    ]:
        net = ITNet(3, 11, scaling="range").fit(train)
        record_margin(
            f"reconstruction, {case}", *(compute_rms((model.reconstruct(test) - test) / span) for model in (pca, net))
        )
    record_margin("sensors 16-20 missing", compute_replacement_rmse(pca, 15), compute_replacement_rmse(net, 15))
    record_margin(
        "five in a row missing, all 40 places",
        *(compute_rms([compute_replacement_rmse(m, k) for k in range(40)]) for m in (pca, net)),
    )


@pytest.mark.parametrize("name", ["gas_turbine", "air_quality", "petrobras", "water_treatment", "met_mast"])
def test_real_reconstruction(name, data, measure_seconds, record):
    """Standardized reconstruction RMSE with three components. Every fourth of 20 time blocks is held out."""
    X = np.load(data / "sensors" / f"{name}.npz")["X"].astype(float)
    held_out = np.arange(len(X)) * 20 // len(X) % 4 == 2
    train, test = X[~held_out], X[held_out]
    std = np.where(np.nanstd(train, axis=0) > 1e-9, np.nanstd(train, axis=0), np.nan)
    models = {"PCA": MaskedPCA(3), "3-11": ITNet(3, 11), "auto hidden": ITNet(3)}
    seconds = {label: measure_seconds(lambda model=model: model.fit(train), 0) for label, model in models.items()}
    errors = {label: compute_rms((model.reconstruct(test) - test) / std) for label, model in models.items()}
    record("Reconstruction of real plant data", data=name, **errors, **{"3-11 seconds": seconds["3-11"]})


def helix(rows, noise, random_state):
    rng = np.random.default_rng(random_state)
    angle = rng.uniform(0, 4 * np.pi, rows)
    return np.c_[np.cos(angle), np.sin(angle), angle / (2 * np.pi)] + noise * rng.standard_normal((rows, 3)), angle


@pytest.mark.parametrize(
    ("make", "f", "noise"), [(helix, 1, 0.03), (make_swiss_roll, 2, 0.2), (make_swiss_roll, 2, 0.05)]
)
def test_curled_surfaces(make, f, noise, record):
    """Held-out RMSE over the noise across the surface, for five seeds of data and fit on 2,000 rows."""
    ratios = []
    for seed in range(5):
        train, test = np.split(make(4000, noise=noise, random_state=seed)[0], 2)
        model = ITNet(f, random_state=seed).fit(train)
        ratios.append(compute_rms(model.reconstruct(test) - test) / (noise * np.sqrt(1 - f / 3)))
    record(
        "Curled surfaces", data=make.__name__.removeprefix("make_"), noise=noise, best=min(ratios), worst=max(ratios)
    )


@pytest.mark.filterwarnings("ignore")
def test_separate_regimes(record):
    """Rows whose nearest neighbour in two components is of another class."""
    sets = {
        f"{k} clusters, 12 sensors": make_blobs(1000, 12, centers=k, cluster_std=2, random_state=k) for k in (6, 20)
    }
    for name, (X, labels) in (sets | {"digits": load_digits(return_X_y=True)}).items():
        counts = {}
        for method, model in {
            "itnet": ITNet(2, scaling=None),
            "Isomap": Isomap(n_neighbors=10),
            "PCA": MaskedPCA(2, scaling=None),
        }.items():
            counts[method] = count_foreign_neighbours(model.fit_transform(X), labels)
        record("Separate regimes", data=name, rows=len(X), **counts)


def generate_regimes(sizes, seed):
    """Two-dimensional regimes in 12 sensors with noise 0.05, and each row's regime."""
    rng, labels = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    states = rng.uniform(-1, 1, (len(labels), 2))
    features = np.c_[np.ones(len(labels)), states, 0.3 * states**2]
    rows = np.einsum("pi,pik->pk", features, rng.standard_normal((len(sizes), 5, 12))[labels])
    return rows + 0.05 * rng.standard_normal(rows.shape), labels


def count_foreign_neighbours(coordinates, labels):
    return int((labels[NearestNeighbors(n_neighbors=1).fit(coordinates).kneighbors()[1][:, 0]] != labels).sum())


def test_flow_regimes(data, record):
    """Rows whose nearest neighbour after `ITNet(2).fit_transform` is of another regime, for five seeds, beside that
    count among all standardized sensors and in scikit-learn's t-SNE. The error is the worst standardized RMSE."""
    with np.load(data / "sensors/oil_flow.npz") as file:
        sets = {"oil_flow": [(file["X"], file["labels"])] * 5}
    for sizes in [(700, 200, 70, 30), (500, 250, 120, 60, 40, 20, 10)]:
        sets[f"simulated, {sizes} rows"] = [generate_regimes(sizes, seed) for seed in range(5)]
    for name, instances in sets.items():
        counts, errors = [], []
        for seed, (X, labels) in enumerate(instances):
            model = ITNet(2, random_state=seed).fit(X)
            counts.append(str(count_foreign_neighbours(model.transform(X), labels)))
            errors.append(compute_rms((model.reconstruct(X) - X) / X.std(axis=0)))
        scaled = standardize_columns(X)
        rivals = {"all sensors": scaled, "t-SNE": TSNE(random_state=0, max_iter=500).fit_transform(scaled)}
        others = {method: count_foreign_neighbours(coordinates, labels) for method, coordinates in rivals.items()}
        record("Flow regimes", data=name, itnet=" ".join(counts), **others, error=max(errors))


def test_closed_curve(measure_seconds, record):
    """Held-out RMSE against the clean curve, over the noise, for five random curves of three harmonics in ten sensors,
    after fitting 2,000 rows with one component. The floor is 0.316."""
    for noise in (0.02, 0.1):
        ratios = {"circular": [], "ordinary": []}
        for seed in range(5):
            rng = np.random.default_rng(seed)
            phase = rng.uniform(0, 2 * np.pi, (6000, 1)) * [1, 2, 3]
            clean = np.c_[np.cos(phase), np.sin(phase)] / [1, 2, 3, 1, 2, 3] @ rng.standard_normal((6, 10))
            clean /= clean.std(axis=0)
            X = clean + noise * rng.standard_normal(clean.shape)
            for name, model in {"circular": ITNet(1, circular_components=[0]), "ordinary": ITNet(1)}.items():
                ratios[name].append(compute_rms(model.fit(X[:2000]).reconstruct(X[2000:]) - clean[2000:]) / noise)
        seconds = measure_seconds(lambda X=X: ITNet(1, circular_components=[0]).fit(X[:2000]))
        summary = {f"{name}, {f.__name__}": f(values) for name, values in ratios.items() for f in (np.mean, np.max)}
        record("A closed curve", noise=noise, **summary, seconds=seconds)


@pytest.mark.parametrize(("name", "column"), [("air heater", 0), ("gas_turbine", 7), ("met_mast", 0)])
def test_update(name, column, data, measure_seconds, record):
    """`fit` on the rows below a sensor's median and `partial_fit` on the rest, divided by `fit` on all, for up to
    20,000 rows. Errors are of `reconstruct` on alternate rows. "Shift" is the median change of the old rows'
    components, in their standard deviations."""
    X = air_heater(8000) if name == "air heater" else np.load(data / "sensors" / f"{name}.npz")["X"][:40_000]
    (train, test), std = (X[::2].astype(float), X[1::2].astype(float)), np.nanstd(X, axis=0)
    is_old, is_old_test = (rows[:, column] < np.nanmedian(X[:, column]) for rows in (train, test))
    for sizes in [(3, 11), ()]:
        first, refitted, updated = ITNet(*sizes).fit(train[is_old]), ITNet(*sizes), []

        def update_copy(first=first, updated=updated):
            updated.append(copy.copy(first).partial_fit(train[~is_old]))

        ratio = measure_seconds(update_copy) / measure_seconds(lambda refitted=refitted: refitted.fit(train))
        errors = {
            label: np.divide(*(compute_rms((m.reconstruct(rows) - rows) / std) for m in (updated[0], refitted)))
            for label, rows in {"error, old range": test[is_old_test], "error, new range": test[~is_old_test]}.items()
        }
        before, after = (model.transform(test[is_old_test]) for model in (first, updated[0]))
        shift = np.nanmedian(np.abs(after - before) / np.nanstd(before, axis=0))
        components = f"{first.n_components_} / {refitted.n_components_}"
        row = {"sizes": "3-11" if sizes else "auto", "components": components, **errors, "shift": shift, "time": ratio}
        record("An update", data=name, **row)


def test_automatic_size(data, measure_seconds, record):
    """The components that `ITNet()` chooses for five seeds, each with another column order. Simulated tables have 2,000
    rows."""
    for name, truth, X in [
        ("air heater", 3, generate_plant_data(2000)),
        ("air heater, 30% gaps", 3, generate_plant_data(2000, gaps=0.3)),
        ("random surface", 2, generate_plant_data(2000, 20, 2)),
        ("random surface", 5, generate_plant_data(2000, 60, 5)),
        *((name, "", np.load(data / "sensors" / f"{name}.npz")["X"]) for name in RECORDS),
    ]:
        models = [ITNet(random_state=seed) for seed in range(5)]
        tables = (X[:, np.random.default_rng(seed).permutation(X.shape[1])] for seed in range(5))
        seconds = np.median([measure_seconds(partial(model.fit, rows), 0) for model, rows in zip(models, tables)])
        record(
            "Automatic size",
            data=name,
            truth=truth,
            found=" ".join(str(m.n_components_) for m in models),
            seconds=seconds,
        )


def test_growth(full, measure_seconds, record):
    """Seconds for the whole default fit of a 3-11 net."""
    sizes = [(2000, 44), (20_000, 44), (2000, 200), (200, 2000)] + full * [(200_000, 44), (2_000_000, 44), (2000, 2000)]
    for rows, sensors in sorted(sizes, key=lambda size: size[::-1]):
        tables = generate_plant_data(rows, sensors), generate_plant_data(rows, sensors, gaps=0.3)
        complete_seconds, incomplete = (measure_seconds(lambda X=X: ITNet(3, 11).fit(X)) for X in tables)
        record(
            "Growth of the fit",
            rows=rows,
            sensors=sensors,
            complete=complete_seconds,
            **{"30% gaps": incomplete},
            ratio=incomplete / complete_seconds,
        )
