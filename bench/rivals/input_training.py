"""What the IT-net's rivals share. To add one, write a module with either function and list it in the benchmark.

prepare_gradient(rows, initial) -> a function of no arguments that computes one full gradient
train_NAME(rows, initial) -> an iterator of training RMSE values; the time to its first item is not counted

`rows` are standardized float32, and `initial` is the PCA initialization that itnet itself would use.
"""

from typing import NamedTuple

import numpy as np

from itnet.runtime.network.net import Net
from itnet.training.network import embedding, initialization


class Parameters(NamedTuple):
    x: np.ndarray
    V: np.ndarray  # (inputs, hidden)
    b: np.ndarray
    W: np.ndarray  # (hidden, outputs)
    c: np.ndarray


def initialize_with_pca(rows: np.ndarray, f: int, h: int) -> Parameters:
    rng, n = np.random.default_rng(0), rows.shape[1]
    x = embedding.standardize_latent(embedding.compute_pca_scores(rows, f, rng))
    blank = Net(f, h, n, np.zeros(h * (f + 1) + n * (h + 1)), x[:1])
    first, last = initialization.initialize_net(blank, rows[:5000], x[:5000], rng).split_weights()
    parts = x, first[:, :-1].T, first[:, -1], last[:, :-1].T, last[:, -1]
    return Parameters(*(np.ascontiguousarray(part, np.float32) for part in parts))
