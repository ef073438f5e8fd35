"""Emulators as their users build them. Each takes X and Y and returns a function that predicts."""

import warnings

import numpy as np
from scipy.interpolate import RBFInterpolator
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler


def _fit_pca(Y, limit, residual=1e-6):
    """PCA that leaves out `residual` of the variance, or stops at `limit` components."""
    Y = Y.astype(float)
    pca = PCA(min(limit, *Y.shape), random_state=0).fit(Y)
    count = 1 + np.searchsorted(pca.explained_variance_ratio_.cumsum(), 1 - residual)
    axes = pca.components_[:count]
    return pca.mean_, axes, (Y - pca.mean_) @ axes.T


def fit_pytorch(X, Y, epochs=200, learning_rate=2e-2, weight_decay=0.0):
    """PCA, 3 x 128 SiLU, fused AdamW with warm-up and cosine decay, batch 256, loss in data units."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    mean, axes, scores = _fit_pca(Y, 50)
    scale = scores[:, 0].std() / 4
    centre, std, inputs, targets, decoder, mean = (
        torch.tensor(a, dtype=torch.float32) for a in (X.mean(0), X.std(0), X, scores / scale, axes.T * scale, mean)
    )
    inputs = (inputs - centre) / std
    hidden = [m for n in (X.shape[1], 128, 128) for m in (nn.Linear(n, 128), nn.SiLU())]
    net = nn.Sequential(*hidden, nn.Linear(128, len(axes)))
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=weight_decay, fused=True)
    steps = epochs * -(-len(X) // 256)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, steps, pct_start=0.05, cycle_momentum=False
    )
    for _ in range(epochs):
        for batch in torch.randperm(len(X)).split(256):
            optimizer.zero_grad()
            nn.functional.mse_loss(net(inputs[batch]), targets[batch]).backward()
            optimizer.step()
            schedule.step()

    @torch.inference_mode()
    def predict(X):
        inputs = (torch.as_tensor(X, dtype=torch.float32) - centre) / std
        return nn.functional.linear(net(inputs), decoder, mean).numpy()

    return predict


def fit_gaussian_process(X, Y, components=12, tuning_rows=600):
    """PCA, and for each component a Matern 5/2 process with a length scale an input, and noise.

    Hyperparameters maximise the likelihood of at most `tuning_rows` rows; predictions use all rows.
    """
    mean, axes, scores = _fit_pca(Y, components, 1e-12)
    scaler = StandardScaler().fit(X.astype(float))
    inputs = scaler.transform(X.astype(float))
    sample = np.random.default_rng(0).permutation(len(X))[:tuning_rows]
    lengths = np.full(X.shape[1], np.sqrt(X.shape[1]))
    initial_kernel = ConstantKernel() * Matern(lengths, (1e-2, 1e3), nu=2.5) + WhiteKernel(1e-2, (1e-9, 10))
    processes = []
    for score in scores.T:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            tuned = GaussianProcessRegressor(initial_kernel, normalize_y=True)
            tuned.fit(inputs[sample], score[sample])
        process = GaussianProcessRegressor(tuned.kernel_, optimizer=None, normalize_y=True)
        processes.append(process.fit(inputs, score))

    def predict(X):
        inputs = scaler.transform(X.astype(float))
        return np.column_stack([p.predict(inputs) for p in processes]) @ axes + mean

    return predict


def fit_thin_plate(X, Y):
    """Thin-plate spline interpolation of every output, on standardized inputs."""
    scaler = StandardScaler().fit(X.astype(float))
    interpolator = RBFInterpolator(scaler.transform(X.astype(float)), Y, kernel="thin_plate_spline")
    return lambda X: interpolator(scaler.transform(X.astype(float)))


def fit_mlp_regressor(X, Y, epochs=200):
    """PCA and scikit-learn's 3 x 128 ReLU net, loss in data units."""
    mean, axes, scores = _fit_pca(Y, 50)
    scaler, scale = StandardScaler().fit(X), scores[:, 0].std() / 4
    net = MLPRegressor(hidden_layer_sizes=(128,) * 3, max_iter=epochs, tol=0, n_iter_no_change=20, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        net.fit(scaler.transform(X), (scores / scale).astype(X.dtype).squeeze())
    return lambda X: net.predict(scaler.transform(X)).reshape(len(X), -1) * scale @ axes + mean
