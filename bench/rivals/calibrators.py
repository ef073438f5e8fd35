"""Bayesian calibration by surmise, on inputs scaled to the unit cube."""

import numpy as np
import surmise

N_TEMPERATURES, N_CHAINS = 4, 8
N_TUNING_STAGES = 4


class UniformPrior:
    """The interface that surmise requires."""

    def __init__(self, n_inputs):
        self.n_inputs, self.rng = n_inputs, np.random.default_rng(0)

    def rnd(self, n_points):
        return self.rng.random((n_points, self.n_inputs))

    def lpdf(self, points):
        return np.where(((points >= 0) & (points <= 1)).all(axis=1, keepdims=True), 0, -np.inf)


class SurmiseCalibrator:
    """A PCGPwM emulator with the Woodbury likelihood. Both samplers return (n_steps, n_chains, n_inputs)."""

    def __init__(self, X, Y):
        surmise.set_RNG(np.random.default_rng(0))
        self.output_indices, self.prior = np.arange(Y.shape[1], dtype=float)[:, None], UniformPrior(X.shape[1])
        self.emulator = surmise.emulator(x=self.output_indices, theta=X, f=Y.T, method="PCGPwM")

    def _draw_samples(self, observed, noise_std, **options):
        variance, options = np.full(len(observed), noise_std**2), {"verbose": False, **options}
        arguments = self.output_indices, observed, variance, self.prior, options, self.emulator
        return surmise.calibrator(*arguments, method="directbayeswoodbury").info["thetarnd"]

    def sample_langevin(self, observed, noise_std, n_steps):
        """Parallel-tempered Langevin chains, which need no tuning."""
        sizes = {"nSamples": N_CHAINS * n_steps, "nChains": N_CHAINS, "samplesPerChain": n_steps}
        temperatures = {"nTemperatures": N_TEMPERATURES, "maxTemperature": 10}
        samples = self._draw_samples(observed, noise_std, sampler="PTLMC", theta0=None, **sizes, **temperatures)
        return samples.reshape(N_CHAINS, n_steps, -1).swapaxes(0, 1)

    def sample_metropolis(self, observed, noise_std, n_steps, start, step_sizes):
        options = {"nSamples": n_steps, "nBurnSamples": 0, "stepType": "normal", "stepParam": step_sizes}
        samples = self._draw_samples(observed, noise_std, sampler="metropolis_hastings", theta0=start[None], **options)
        return samples[:, None]

    def tune_metropolis(self, observed, noise_std, start, step_sizes):
        """Return a start and step sizes that give an acceptance rate near 0.3."""
        for _ in range(N_TUNING_STAGES):
            chain = self.sample_metropolis(observed, noise_std, 60, start, step_sizes)[:, 0]
            acceptance_rate = np.diff(chain, axis=0).any(axis=1).mean()
            start, step_sizes = chain[-1], step_sizes * np.clip(acceptance_rate / 0.3, 0.4, 2.5)
        return start, step_sizes
