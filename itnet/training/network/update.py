"""The update of a fitted network with new rows, which follow its replay rows in the training data."""

import dataclasses
from typing import Any, cast

import numpy as np

from itnet.runtime.network.net import Net
from itnet.runtime.reducer import Reducer
from itnet.training.network.export import FitResult, export_model
from itnet.training.network.fit import NetworkTrainer
from itnet.training.network.initialization import add_hidden_units
from itnet.training.network.model_selection import list_hidden_sizes
from itnet.training.network.reparameterization import (
    compute_standardization,
    merge_codebook,
    rescale_outputs,
    transform_latent,
)
from itnet.training.network.replay import ReplayRows
from itnet.training.network.shard import NetworkShard
from itnet.training.network.subsample import COARSE_ITERATIONS, CandidateModel
from itnet.training.preprocessing.scaling import summarize_columns

MAX_ERROR_RATIO = 1.1  # of the updated network on all rows, to the old one on the replay rows
MIN_GAIN = 0.05  # of the noise variance, from more hidden units


class NetworkUpdater(NetworkTrainer):
    """Continues from the previous network. The replay rows are anchored, so the components keep their meaning."""

    def __init__(self, *arguments: Any, replay: ReplayRows) -> None:
        super().__init__(*arguments)
        self.replay = replay

    def _warm_start(self, previous: Reducer) -> CandidateModel:
        trainer, data = self.trainer, self.data
        self.transform, self.old_codebook = compute_standardization(previous.net), previous.net.codebook
        net = rescale_outputs(previous.net, previous.scaling, data.scaling, data.non_constant)
        net, anchors = transform_latent(net, self.transform), self.replay.latent * self.transform.diagonal()
        old_indices = self.sample.row_indices[self.sample.row_indices < len(anchors)]
        cast(NetworkShard, data.shards).anchors, trainer.anchors = anchors, anchors[old_indices]
        residuals = net.decode(trainer.anchors) - trainer.rows[: len(old_indices)]
        old_variance = np.nansum(residuals**2) / len(residuals) / max(data.non_constant.sum() - net.n_inputs, 1)
        best = CandidateModel("warm", net, net.codebook, max(old_variance, 1e-12))
        best = trainer.adapt_candidate(best, COARSE_ITERATIONS)
        sizes = list_hidden_sizes(net.n_inputs, len(trainer.rows)) if self.options.n_hidden == "auto" else []
        for size in (size for size in sizes if size > net.n_hidden > 0):
            if best.noise_variance < MAX_ERROR_RATIO * old_variance:
                break
            grown = add_hidden_units(best.net, size, best.latent[len(old_indices) :], self.rng)
            larger = trainer.train(dataclasses.replace(best, net=grown))
            if larger.noise_variance > (1 - MIN_GAIN) * best.noise_variance:
                break
            best = larger
        return best

    def _initialize_shards(self, candidate: CandidateModel) -> CandidateModel:
        return self._refine_subsample(candidate)

    def _export_model(self, net: Net, error: float) -> FitResult:
        replay, n_old = self.replay, len(self.replay.rows)
        inverse = np.eye(*self.transform.shape) / self.transform.diagonal()[:, None]
        latent = self.data.shards.sample_latent(*self.data.sampling)[0]
        summary = summarize_columns(net.decode(latent) - self.trainer.masked_rows)
        residual_rms = np.nan_to_num(np.hypot(summary.mean, summary.std)) * self.data.scaling.scale
        result = export_model(self.data, net, error, inverse)
        assert result.embedding is not None
        n_seen = replay.n_represented + self.data.n_rows - n_old
        new_latent = result.embedding[n_old:]
        codebook = merge_codebook(
            self.old_codebook, new_latent[~np.isnan(new_latent[:, 0])], 1 - replay.n_represented / n_seen, self.rng
        )
        net = dataclasses.replace(result.reducer.net, codebook=codebook)
        result.reducer = dataclasses.replace(result.reducer, net=net, n_samples_seen=n_seen, residual_rms=residual_rms)
        return result
