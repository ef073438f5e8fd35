"""The network as a base estimator: the prior of its latent variables, and its residuals on the training data."""

import dataclasses
import itertools

import numpy as np

from itnet.runtime.imputation.base_estimators import LatentModel
from itnet.runtime.network.net import Net
from itnet.runtime.scaling import Scaling
from itnet.training.imputation.cleaning import CleanData
from itnet.training.linalg.covariance import count_refit_steps, run_em

ANGLE_PRECISION = 0.01  # an angle's prior is uniform; this only keeps a row with no observed values solvable


class NetworkResiduals:
    """The groups' rows, projected onto the `outputs` of a network. `scaling` maps those to standardized units."""

    def __init__(
        self, net: Net, outputs: np.ndarray, scaling: Scaling, groups: list[CleanData], n_threads: int
    ) -> None:
        net = _select_outputs(net, outputs)
        self.projector = net.create_projector(scaling.centre, scaling.scale)
        X = np.hstack([data.moments.imputed for data in groups], dtype=np.float32)  # complete rows project faster
        latent = self.projector.project(X, np.empty((net.n_inputs, len(X)), np.float32).T, n_threads)
        latent = np.where(np.isnan(latent), net.codebook.mean(axis=0), latent)
        clipped = latent.clip(net.codebook.min(axis=0), net.codebook.max(axis=0))
        precision = 1 / (clipped.var(axis=0, dtype=float) + 1e-12)
        precision[list(net.circular)] = ANGLE_PRECISION
        self.latent_model = LatentModel(net, scaling, clipped.mean(axis=0, dtype=float), precision)
        boundaries = np.cumsum([len(data.scaling.scale) for data in groups[:-1]], dtype=int)
        parts = np.hsplit(self.projector.decode(latent, X, n_threads), boundaries)
        self.residuals = [
            run_em(
                data.moments.imputed - part,
                data.moments.uncertainty,
                data.missing,
                n_threads,
                count_refit_steps(data.missing),
            )
            for data, part in zip(groups, parts)
        ]
        self.features = np.ones((len(X), net.n_hidden + 1))
        if net.n_hidden:
            self.features[:, :-1] = net.compute_features(latent, n_threads)

    def refit_output_layer(self, folds: np.ndarray) -> np.ndarray:
        """Return each fold's change of the output layer, (n_folds, n_hidden + 1, n_outputs), if it is left out.

        The network was trained on all folds, which biases its held-out error. `folds` gives each row's fold.
        """
        n_folds, n_terms, n_outputs = folds.max() + 1, self.features.shape[1], self.latent_model.net.n_outputs
        grams, products = np.zeros((n_folds, n_terms, n_terms)), np.zeros((n_folds, n_terms, n_outputs))
        if not self.latent_model.net.n_hidden:
            return products
        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(folds)) + 1, len(folds)]):
            features = self.features[start:stop]
            grams[folds[start]] += features.T @ features
            products[folds[start]] += np.hstack([features.T @ part.imputed[start:stop] for part in self.residuals])
        mean_square = sum(np.trace(part.covariance) + part.mean @ part.mean for part in self.residuals) / n_outputs
        ridge = (0.01 * mean_square + 1e-9) * np.eye(n_terms)
        # The gradient over all rows balances the weight decay, so only the fold's deviation from it moves the weights.
        deviations = (np.bincount(folds) / len(folds))[:, None, None] * products.sum(axis=0) - products
        return np.linalg.solve(grams.sum(axis=0) - grams + ridge, deviations)

    def change_output_layer(self, change: np.ndarray) -> LatentModel:
        """Return the latent model with one fold's result of `refit_output_layer`. The outputs must be linear."""
        net, weights = self.latent_model.net, self.latent_model.net.weights.copy()
        if net.n_hidden:
            net.split_weights(weights)[1][:] += (change / self.latent_model.scaling.scale).T
        return dataclasses.replace(self.latent_model, net=dataclasses.replace(net, weights=weights))


def _select_outputs(net: Net, outputs: np.ndarray) -> Net:
    if np.array_equal(outputs, np.arange(net.n_outputs)):
        return net
    hidden_layer, output_layer = net.split_weights()
    output_range = None if net.output_range is None else net.output_range[:, outputs]
    weights = np.append(hidden_layer, output_layer[outputs])
    return dataclasses.replace(net, n_outputs=len(outputs), weights=weights, output_range=output_range)
