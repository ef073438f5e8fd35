"""Prepare a fit: exclude diverged runs, choose the transforms, and fit the scaling and the output layer."""

import numpy as np

from itnet.runtime.surrogate.inputs import InputEncoding
from itnet.runtime.surrogate.transform import DataTransform, apply_power
from itnet.runtime.table import Columns
from itnet.training.network.dataset import is_non_constant
from itnet.training.preprocessing.scaling import compute_quantiles, summarize_columns
from itnet.training.surrogate.divergence import fit_detector
from itnet.training.surrogate.options import SurrogateOptions
from itnet.training.surrogate.output_pca import check_columns_observed, fit_output_layer, impute_outputs
from itnet.training.surrogate.output_weights import MAX_SEPARATE_OUTPUTS, compute_sqrt_weights, find_varying_outputs
from itnet.training.surrogate.shard import RunSample, SurrogateShard, draw_sample, summarize_shards
from itnet.training.surrogate.transforms import Transforms, choose_transforms, compute_unit_factors, is_log_uniform

MAX_SCREENED_ROWS = 256
MIN_WIDE_RATIO = 20  # of the 90% to the 10% quantile; a uniform distribution from 0 has 9
TARGET_MARGIN = 0.1


def screen_runs(
    rows: SurrogateShard,
    n_rows: int,
    encoding: InputEncoding,
    options: SurrogateOptions,
    rng: np.random.Generator,
    n_threads: int,
) -> Transforms:
    """Return the transforms, and exclude the diverged runs from `rows`."""
    sample = draw_sample(rows, MAX_SCREENED_ROWS / n_rows)
    fixed = Transforms(encoding, np.where(options.log, 0.0, 1.0))
    if options.solver != "auto":
        return fixed
    runs, imputed = sample.convert_to_sample(sample.X, sample.Y), impute_outputs(sample.Y, rng)
    imputed = np.where(options.log & np.isnan(sample.Y).all(axis=0), 1, imputed)
    search_inputs = options.transform_inputs and options.allows_transforms
    # Both output transforms imply a lower bound.
    can_transform = options.transform_outputs and options.allows_transforms and options.non_negative is not False
    screened_exponents = np.where(_find_wide_outputs(imputed) & can_transform, 0.0, fixed.exponents)
    if options.exclude_diverged:
        log_scale = np.where(is_log_uniform(sample.X) & ~encoding.is_categorical, sample.X.min(axis=0), 0.0)
        rows.exclude_diverged_rows(
            fit_detector(runs, InputEncoding(encoding.categories, log_scale), screened_exponents, imputed)
        )
    summary = summarize_shards(rows)[1]
    is_kept = ~np.isin(sample.indices, summary.diverged_indices)
    kept = runs._replace(targets=imputed).select_rows(is_kept)
    is_varying = find_varying_outputs(kept.targets.min(axis=0), kept.targets.max(axis=0), sample.Y.dtype)
    search_outputs = is_varying & ~options.log & can_transform
    if not (is_varying.any() and (search_inputs or search_outputs.any())):
        return fixed
    transforms = choose_transforms(kept, fixed, summary.output_minimum, search_inputs, search_outputs, n_threads)
    # An extreme run can be ordinary after a logarithm, and the reverse.
    if options.exclude_diverged and (not is_kept.all() or (transforms.exponents != screened_exponents).any()):
        if detector := fit_detector(runs, transforms.encoding, transforms.exponents, imputed):
            rows.exclude_diverged_rows(detector)
        # A run that is included again can lie outside the domain of a transform.
        minimum = summarize_shards(rows)[1].output_minimum
        is_valid = np.where(transforms.exponents == 0, minimum > 0, minimum >= 0)
        transforms = transforms._replace(exponents=np.where(is_valid, transforms.exponents, 1))
    return transforms


def _find_wide_outputs(Y: np.ndarray) -> np.ndarray:
    """Return which outputs are positive and span decades, so that only a logarithm shows all their outliers."""
    low, high = compute_quantiles(Y, 0.1, 0.9)
    is_wide = (low > 0) & (high > MIN_WIDE_RATIO * low)
    if len(is_wide) <= MAX_SEPARATE_OUTPUTS:
        return is_wide
    is_varying = find_varying_outputs(low, high, Y.dtype)
    return is_varying & (is_wide | ~is_varying).all()


def fit_data_transform(
    sample: RunSample,
    input_bounds: np.ndarray,
    outputs: Columns,
    transforms: Transforms,
    options: SurrogateOptions,
    n_components: int | str,
    rng: np.random.Generator,
) -> DataTransform:
    check_columns_observed(np.isnan(sample.Y), outputs)
    encoding, features = transforms.encoding, transforms.encoding.encode(sample.X)
    is_varying = find_varying_outputs(np.fmin.reduce(sample.Y), np.fmax.reduce(sample.Y), sample.Y.dtype)
    exponents, is_requested = np.where(is_varying, transforms.exponents, 1), options.log & is_varying
    weights = options.output_weights
    if options.loss == "target" and isinstance(weights, str) and weights == "auto":
        weights = None
    # Weights refer to the outputs after the user's logarithms, whichever other transforms were chosen.
    Y, chosen_exponents = apply_power(sample.Y, 1.0 - is_requested), np.where(is_requested, 1, exponents)
    sqrt_output_weight = compute_sqrt_weights(sample.convert_to_sample(features, Y), is_varying, weights)
    sqrt_output_weight = sqrt_output_weight * compute_unit_factors(Y, chosen_exponents)
    Y = apply_power(Y, chosen_exponents)
    Y = Y if (sqrt_output_weight == 1).all() else Y * sqrt_output_weight
    margin = TARGET_MARGIN if options.output == "sigmoid" or options.loss == "target" else None
    layer = fit_output_layer(Y, outputs, n_components, options.rotation, margin, rng)
    summary = summarize_columns(features)
    span = np.where(encoding.is_categorical[encoding.sources], 1, np.ptp(encoding.encode(input_bounds), axis=0))
    std = np.maximum(summary.std, span / 100)  # the sample can miss rare values
    magnitude = np.maximum(np.abs(features).max(axis=0), span).astype(float)
    is_varying_feature = is_non_constant(magnitude - span, magnitude, sample.X.dtype)
    inverse_scale = np.divide(1, std, out=np.zeros(len(span)), where=is_varying_feature)
    return DataTransform(
        summary.mean, inverse_scale, exponents == 0, sqrt_output_weight, layer, encoding, exponents == 0.5
    )
