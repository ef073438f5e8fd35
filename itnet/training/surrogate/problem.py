"""The state that every solver of an emulator starts from: screened rows, transforms, network and checkpoint."""

from collections.abc import Callable
from typing import Any

import numpy as np

from itnet.runtime.surrogate.emulator import Emulator
from itnet.runtime.surrogate.inputs import InputEncoding
from itnet.runtime.surrogate.transform import DataTransform
from itnet.runtime.table import Columns
from itnet.training.checkpoint import Checkpoint
from itnet.training.loop import Session
from itnet.training.surrogate.ensemble import create_weight_mask
from itnet.training.surrogate.options import SurrogateOptions, check_encoded_size, check_network_size
from itnet.training.surrogate.output_pca import get_sample_size
from itnet.training.surrogate.output_weights import MAX_SEPARATE_OUTPUTS
from itnet.training.surrogate.screening import fit_data_transform, screen_runs
from itnet.training.surrogate.shard import NetworkSpec, SurrogateShard, draw_sample, summarize_shards
from itnet.training.surrogate.transforms import is_log_uniform

MAX_SMALL_ROWS = 2000  # up to this size, validation uses several folds
MAX_NARROW_NET_ROWS = 1000
MAX_SAMPLED_PROCESS_INPUTS = 8  # with more inputs, a Gaussian process on a sample does not help


class Problem:
    """`sample` holds shuffled runs: all, unless they are many. `saved_state` is the checkpoint's state, or empty."""

    def __init__(
        self,
        rows: SurrogateShard,
        inputs: Columns,
        encoding: InputEncoding,
        outputs: Columns,
        options: SurrogateOptions,
        session: Session,
        rng: np.random.Generator,
    ) -> None:
        self.rows, self.inputs, self.options, self.session, self.rng = rows, inputs, options, session, rng
        if (n_rows := summarize_shards(rows)[1].n_rows) < 2:
            raise ValueError(f"a surrogate needs at least 2 runs with outputs; got {n_rows} sample(s)")
        transforms = screen_runs(rows, n_rows, encoding, options, rng, session.n_threads)
        self.shard_sizes, self.summary = summarize_shards(rows)
        self.n_rows, (self.low, self.high) = self.summary.n_rows, self.summary.input_bounds
        self.is_small, self.probe_kernel = self.n_rows <= MAX_SMALL_ROWS, transforms.kernel
        self.is_field = outputs.count > MAX_SEPARATE_OUTPUTS
        is_tractable = self.is_small or len(encoding.sources) <= MAX_SAMPLED_PROCESS_INPUTS
        self.uses_processes = (
            options.gaussian_process and options.solver == "auto" and options.output == "linear" and is_tractable
        )
        self.sample = draw_sample(rows, get_sample_size(inputs.count + outputs.count) / self.n_rows)
        self.is_log_uniform = is_log_uniform(self.sample.X[:MAX_SMALL_ROWS])
        is_precise = (
            options.n_components == "auto" and self.uses_processes and self.is_small and not self.summary.n_incomplete
        )
        n_components, bounds = "precise" if is_precise else options.n_components, self.summary.input_bounds
        self.transform = fit_data_transform(self.sample, bounds, outputs, transforms, options, n_components, rng)
        self.checkpoint = None if options.checkpoint is None else self._open_checkpoint()
        self.saved_state = self.checkpoint.state if self.checkpoint else {}
        if self.checkpoint and self.saved_state:
            self.transform, session.report.start = self.checkpoint.model, "checkpoint"
        self.set_transform(self.transform)

    def set_transform(self, transform: DataTransform) -> None:
        self.transform, options = transform, self.options
        self.network = _design_network(transform, self.n_rows, self.summary.n_incomplete > 0, options)
        check_encoded_size(max(self.shard_sizes), self.network.sizes[0] + len(self.network.loss_weights))
        check_network_size(self.network.sizes, 1 if options.n_nets == "auto" else options.n_nets)

    def _open_checkpoint(self) -> Checkpoint:
        """The fingerprint covers `log` and `output_weights`; a saved rotation overrides `rotation`."""
        excluded = ("log", "output_weights", "rotation", "gaussian_process", "tol", "checkpoint")
        settings = {
            name: np.ravel(value).tolist() for name, value in vars(self.options).items() if name not in excluded
        }
        settings["n_hidden"] = np.ravel(_get_hidden_sizes(self.n_rows, self.options)).tolist()
        statistics = self.transform.centre, self.transform.layer.mean, self.transform.sqrt_output_weight
        return Checkpoint(self.options.checkpoint, settings, np.hstack([self.n_rows, self.low, self.high, *statistics]))

    def save_checkpoint(self, get_state: Callable[[], dict[str, Any]]) -> None:
        if self.checkpoint and self.checkpoint.is_due:
            self.checkpoint.save(self.transform, **get_state())

    def create_emulator(self, nets: np.ndarray | None = None) -> Emulator:
        """Without `nets`, the model predicts the mean."""
        network, is_float32 = self.network, self.sample.Y.dtype == np.float32
        nets = np.empty((0, len(create_weight_mask(network.sizes)))) if nets is None else nets
        ranges, shape = (self.inputs, self.low, self.high), (network.sizes, network.silu, network.sigmoid_output)
        fields = *ranges, self.transform, *shape, nets.astype(np.float32), (), False, is_float32
        return Emulator(*fields, is_log_uniform=self.is_log_uniform)


def _get_hidden_sizes(n_rows: int, options: SurrogateOptions) -> Any:
    """By default, each layer's units and its bias fill whole vectors."""
    width = 31 if n_rows <= MAX_NARROW_NET_ROWS else 47 if n_rows <= MAX_SMALL_ROWS else 95
    return (width,) * 5 if isinstance(options.n_hidden, str) else options.n_hidden


def _design_network(transform: DataTransform, n_rows: int, has_missing: bool, options: SurrogateOptions) -> NetworkSpec:
    """Choose the layer sizes, and scale the loss so that predicting the mean gives about 1 per row."""
    layer, hidden = transform.layer, _get_hidden_sizes(n_rows, options)
    if isinstance(options.n_hidden, str):
        hidden = (*hidden[:-1], max(hidden[-1], len(layer.inverse_scale) - 1))
    sizes = (len(transform.centre), *map(int, np.atleast_1d(hidden)), len(layer.inverse_scale))
    variance, decoder = layer.variance.sum() or 1.0, None
    if options.loss == "target":
        loss_weights = np.full(sizes[-1], 1 / (layer.inverse_scale**2 @ layer.rotation**2 @ layer.variance or 1))
    elif not has_missing:
        loss_weights = 1 / (layer.inverse_scale**2 * variance)  # M_L has orthogonal columns
    else:
        unit = layer.inverse_scale.min()
        decoder = (np.column_stack([layer.matrix, layer.bias - layer.mean]) * unit).astype(np.float32, order="C")
        loss_weights = np.full(len(decoder), 1 / (unit**2 * variance))
    sigmoid_output = options.output == "sigmoid"
    silu = options.activation == "silu" or (options.activation == "auto" and not sigmoid_output)
    return NetworkSpec(sizes, silu, sigmoid_output, loss_weights.astype(np.float32), decoder)
