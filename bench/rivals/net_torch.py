"""The IT-net and an autoencoder in PyTorch."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn
from torch.nn.functional import mse_loss

from bench.rivals.input_training import Parameters


def prepare_gradient(rows: np.ndarray, initial: Parameters) -> Callable[[], object]:
    """Written out, which is faster than autograd."""
    targets, (x, V, b, W, c) = torch.from_numpy(rows), map(torch.from_numpy, initial)

    @torch.inference_mode()
    def compute() -> object:
        hidden = torch.addmm(b, x, V).sigmoid_()
        residual = torch.addmm(c, hidden, W).sub_(targets)
        delta = torch.ops.aten.sigmoid_backward(residual @ W.T, hidden)
        return delta @ V.T, x.T @ delta, delta.sum(0), hidden.T @ residual, residual.sum(0)

    return compute


def train_lbfgs(rows: np.ndarray, initial: Parameters) -> Iterator[float]:
    """With the inputs rescaled to the weights' curvature."""
    unit, targets = len(rows) ** 0.5, torch.from_numpy(rows)
    x, V, b, W, c = params = [torch.tensor(part, requires_grad=True) for part in initial._replace(x=initial.x / unit)]
    optimizer = torch.optim.LBFGS(
        params, history_size=10, line_search_fn="strong_wolfe", tolerance_grad=0, tolerance_change=0
    )

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = 1e3 * mse_loss(torch.addmm(c, torch.addmm(b, x, V, alpha=unit).sigmoid(), W), targets)
        loss.backward()  # the factor keeps curvature pairs above PyTorch's fixed threshold
        return loss

    while True:
        yield (optimizer.step(closure).item() / 1e3) ** 0.5


def train_autoencoder(rows: np.ndarray, initial: Parameters) -> Iterator[float]:
    """The same decoder behind a 64-unit encoder; Adam on batches of 256, slowing as it goes."""
    torch.manual_seed(0)
    (f, h), n, targets = initial.V.shape, rows.shape[1], torch.from_numpy(rows)
    net = nn.Sequential(nn.Linear(n, 64), nn.SiLU(), nn.Linear(64, f), nn.Linear(f, h), nn.Sigmoid(), nn.Linear(h, n))
    optimizer = torch.optim.Adam(net.parameters(), 0.02, fused=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    while True:
        total = 0.0
        for batch in targets[torch.randint(len(rows), (200, 256))]:
            optimizer.zero_grad()
            loss = mse_loss(net(batch), batch)
            loss.backward()
            optimizer.step()
            total += loss.item()
        schedule.step()
        yield (total / 200) ** 0.5
