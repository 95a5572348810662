"""The validation stage: the change to each band must be consistent with its noise and its artifacts.

The residual here is the output minus the input. Two tests on a sample of rows check the denoising:

    power(residual) <= 2 * power(noise + stripes)
    |mean residual of a land-cover class| <= noise standard deviation

They accept the model's artifacts. Two more tests check that these were artifacts, which are independent of the scene
and do not pass through the optics:

    the residual, stripes and patterns included, is uncorrelated with the scene and with its gradient
    the residual beside a replaced sample is uncorrelated with that sample's change
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.images import get_four_neighbors
from hsiclean.core.masks import CubeChunk, MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import (
    LINE_Z_THRESHOLD,
    SAMPLE_Z_THRESHOLD,
    compute_reduced_chi_square_quantile,
    compute_row_dots,
)
from hsiclean.pipeline.estimation.model import SceneModel
from hsiclean.pipeline.estimation.sampling import select_stratified_lines
from hsiclean.pipeline.recovery.result import ALL_CORRECTIONS, Reconstruction

# The tests use about this many pixels, which bounds their run time. The pixels come in strips of adjacent rows, so that
# they have neighbors. Empirical.
VALIDATION_PIXEL_COUNT = 16_000
STRIP_ROW_COUNT = 4
# The residual is clipped to this many noise standard deviations: it fails every test, and its square fits in float32.
MAX_WHITENED_RESIDUAL = 1e9

# The land-cover classes and the scene's regressors come from this many leading components. Empirical.
SCENE_COMPONENT_COUNT = 4
# Pixels beyond this many standard deviations of a component, a few percent, form classes of their own.
RARE_CLASS_Z_SCORE = 2
# A class with fewer samples in a band is not tested for a shift. Empirical.
MIN_CLASS_SAMPLES = 30

# Upper bound on a class's mean residual beyond sampling error, in noise standard deviations. At this shift, the error
# is as large as the noise was.
MAX_CLASS_SHIFT = 1.0
# Upper bound on the residual's power over that of the noise and the stripes, for the same reason.
MAX_POWER_RATIO = 2.0
# The power of white noise in a pixel's two differences with its neighbors, over the power in the pixel.
DETAIL_NOISE_GAIN = 4
# Upper bound on the fraction of the residual's fine detail that the scene predicts. Measured: at most 0.05 where real
# or simulated artifacts were removed, and 0.27 to 0.47 where crop rows, a vein or a stationary target were.
MAX_PREDICTED_FRACTION = 0.15
# Upper bound on the fraction of the corrected bands that fail that test, for the others to stay corrected. Empirical.
MAX_CORRELATED_BAND_FRACTION = 0.25
# Upper bound on the mean residual beside replaced samples, beyond sampling error, in noise standard deviations.
# Measured: 0.01 beside thousands of impulses, and 1.5 beside subpixel fires.
MAX_NEIGHBOR_SHIFT = 0.1
# Rounding to integers is biased if it shifts the means of a quarter of the bands by more than this many noise standard
# deviations. Empirical.
MAX_ROUNDING_SHIFT = 0.05


class ValidationResult(NamedTuple):
    """The result of the tests on one band group."""

    failed_bands: np.ndarray  # (bands,) bool
    reasons: list[str]  # a message for each test that any band failed
    has_rounding_bias: bool  # whether rounding the output to integers would shift the band means


class _ResidualSums(NamedTuple):
    """Sums over the tested samples. Unless stated otherwise, they are (bands, classes), in units of the noise."""

    sample_count: np.ndarray
    residual: np.ndarray
    residual_power: np.ndarray
    noise_power: np.ndarray
    stripe_power: np.ndarray
    rounding_error: np.ndarray  # (bands,), in the file's units
    # (bands + regressors, regressors): the products of the differences of adjacent pixels, in the residual and then in
    # the regressors, with those in the regressors
    detail_products: np.ndarray
    detail_power: np.ndarray  # (bands,): of the residual's differences
    replaced_count: np.ndarray  # (bands,)
    # (2, bands): the z-scores of the vertical and of the horizontal neighbors of the replaced samples, each times the
    # sign of that sample's change
    neighbor_shift: np.ndarray

    @property
    def band_sample_count(self) -> np.ndarray:
        return np.maximum(self.sample_count.sum(1), 1)


def validate_residual(reconstruction: Reconstruction, thread_pool: ThreadPool, strength: float = 1) -> ValidationResult:
    """Run all tests on each band of `reconstruction`. Only `has_rounding_bias` depends on `strength`, from 0 to 1."""
    denoised = reconstruction.denoised
    components = denoised.predictors[: min(SCENE_COMPONENT_COUNT, len(denoised.model.subspace.signal_variance))]
    # Without the noise added, a weak component would select pixels by their noise, and its removal count as a shift.
    component_std = components.std((1, 2), where=denoised.samples.pixel_mask)[:, None] + 1
    above, below, left, right = get_four_neighbors(components, denoised.samples.pixel_mask)
    regressors = np.concatenate([components, below - above, right - left])

    def sum_strip(strip: slice) -> _ResidualSums:
        membership = _classify_pixels(components[:, strip].reshape(len(components), -1) / component_std)
        return _sum_residual(reconstruction, strip, membership.astype(np.float32), regressors[:, strip], strength)

    sums = _ResidualSums._make(thread_pool.map_sum(sum_strip, _select_strips(denoised.samples)))
    failures = {
        "the mean of a land-cover class shifted": _detect_class_shifts(sums),
        "the residual power exceeds the noise power": _detect_excess_power(sums),
        "what was removed is correlated with the scene": _detect_scene_correlation(sums, denoised.samples),
        "the replaced samples are blurred like objects": _detect_blurred_outliers(sums),
    }
    return ValidationResult(
        failed_bands=np.logical_or.reduce(list(failures.values())),
        reasons=[reason for reason, failed_bands in failures.items() if failed_bands.any()],
        has_rounding_bias=_has_rounding_bias(sums, denoised.model.noise.std),
    )


def _select_strips(samples: MaskedCube) -> list[slice]:
    """Return a stratified sample of the strips of STRIP_ROW_COUNT rows that have data."""
    row_count = samples.shape[1]
    valid_rows_per_strip = np.add.reduceat(samples.pixel_mask.any(1), np.arange(0, row_count, STRIP_ROW_COUNT))
    sample_fraction = VALIDATION_PIXEL_COUNT / np.count_nonzero(samples.pixel_mask)
    strip_indices = select_stratified_lines(np.flatnonzero(valid_rows_per_strip), sample_fraction)
    return [slice(start, min(start + STRIP_ROW_COUNT, row_count)) for start in STRIP_ROW_COUNT * strip_indices]


def _sum_residual(
    reconstruction: Reconstruction, strip: slice, membership: np.ndarray, regressors: np.ndarray, strength: float
) -> _ResidualSums:
    """Sum the statistics of the rows in `strip`.

    `membership` is (pixels, classes) float32, one-hot. `regressors` is (regressors, rows, cols) float32: the leading
    components of the scene and their gradients.
    """
    denoised = reconstruction.denoised
    chunk = denoised.samples.get_chunk(strip)
    output = reconstruction.reconstruct_rows(strip, chunk)
    artifact_mask = chunk.valid_mask & reconstruction.compute_artifact_mask(strip, chunk, ALL_CORRECTIONS)
    tested_mask = chunk.valid_mask & ~artifact_mask
    band_noise_std = denoised.model.noise.std[:, None, None].astype(output.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        change = np.where(tested_mask, output - chunk.raw_values, 0)
        # This matters only for integer input, whose rounding error is that of its change.
        rounding_error = (np.rint(strength * change) - strength * change).sum((1, 2))
        residual = change / band_noise_std
        np.clip(residual, -MAX_WHITENED_RESIDUAL, MAX_WHITENED_RESIDUAL, out=residual)

    scene = denoised.evaluate_rows(strip)
    noise_variance = denoised.compute_noise_std(scene, denoised.noise_scale_map[strip].ravel()) ** 2
    if "stripes" in reconstruction.skipped_corrections:
        stripes = np.zeros(output.shape, np.float32)
    else:
        stripes = evaluate_whitened_stripes(denoised.model, chunk, scene.reshape(output.shape))

    destriped_residual = (residual + stripes) * tested_mask
    replaced_count, neighbor_shift = _sum_neighbor_shifts(
        artifact_mask & (output != chunk.raw_values), output > chunk.raw_values, destriped_residual, noise_variance
    )
    detail = _compute_detail(residual, chunk.pixel_mask)
    regressor_detail = _compute_detail(regressors, chunk.pixel_mask)

    def sum_by_class(statistic: np.ndarray) -> np.ndarray:
        return statistic.reshape(len(statistic), -1).astype(np.float32) @ membership

    return _ResidualSums(
        sample_count=sum_by_class(tested_mask),
        residual=sum_by_class(residual),
        residual_power=sum_by_class(residual**2),
        noise_power=sum_by_class(noise_variance.reshape(output.shape) * tested_mask),
        stripe_power=sum_by_class(stripes**2 * tested_mask),
        rounding_error=rounding_error,
        detail_products=np.concatenate([detail @ regressor_detail.T, regressor_detail @ regressor_detail.T]),
        detail_power=compute_row_dots(detail, detail),
        replaced_count=replaced_count,
        neighbor_shift=neighbor_shift,
    )


def _compute_detail(images: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    """Return the (images, pairs) differences of vertically and horizontally adjacent pixels, or 0 if one is invalid.

    Slow drifts and smooth ground are often correlated by chance, and their differences are not.
    """
    vertical = np.diff(images, axis=1) * (pixel_mask[1:] & pixel_mask[:-1])
    horizontal = np.diff(images, axis=2) * (pixel_mask[:, 1:] & pixel_mask[:, :-1])
    return np.concatenate([vertical.reshape(len(images), -1), horizontal.reshape(len(images), -1)], 1)


def _sum_neighbor_shifts(
    replaced_mask: np.ndarray, is_raised: np.ndarray, residual: np.ndarray, noise_variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `replaced_count` and `neighbor_shift` of `_ResidualSums`.

    `replaced_mask`, `is_raised` (the output exceeds the input) and the whitened `residual` are (bands, rows, cols).
    `noise_variance` is (bands, pixels).
    """
    bands = np.flatnonzero(replaced_mask.any((1, 2)))
    signs = np.where(is_raised[bands], np.float32(1), np.float32(-1)) * replaced_mask[bands]
    z_scores = residual[bands] / np.sqrt(noise_variance[bands]).reshape(signs.shape)
    # At the border, a sample is its own neighbor, and a replaced sample's residual is 0.
    above, below, left, right = get_four_neighbors(z_scores, np.ones(residual.shape[1:], bool))
    neighbor_shift = np.zeros((2, len(residual)))
    neighbor_shift[:, bands] = (signs * [above + below, left + right]).sum((2, 3))
    return np.count_nonzero(replaced_mask, (1, 2)), neighbor_shift


def evaluate_whitened_stripes(model: SceneModel, chunk: CubeChunk, scene: np.ndarray) -> np.ndarray:
    """Return the model's stripes and patterns over `chunk`, given its whitened `scene`.

    `scene` and the result are (bands, rows, cols) float32, in units of the noise.
    """
    band_noise_std = model.noise.std[:, None, None]
    stripes = np.zeros(scene.shape, np.float32)
    for offset, gain in model.get_stripe_terms(chunk):
        stripes += offset / band_noise_std + gain * scene
    for pattern in model.patterns:
        stripes += pattern.evaluate_chunk(chunk) / band_noise_std
    return stripes


def _detect_class_shifts(sums: _ResidualSums) -> np.ndarray:
    """Return True for each band in which a class's mean residual exceeds MAX_CLASS_SHIFT."""
    count = np.maximum(sums.sample_count, 1)
    noise_std = np.sqrt(sums.noise_power / count)
    stripe_std = np.sqrt(sums.stripe_power / count)
    noise_margin = LINE_Z_THRESHOLD * noise_std / np.sqrt(count)
    # A class may lie along few lines, so its stripes need not average to zero.
    stripe_margin = np.minimum(stripe_std, LINE_Z_THRESHOLD * stripe_std / count**0.25)
    max_shift = MAX_CLASS_SHIFT * np.maximum(noise_std, 1) + (noise_margin + stripe_margin)
    is_shifted = (abs(sums.residual / count) > max_shift) & (count >= MIN_CLASS_SAMPLES)
    return is_shifted.any(1)


def _detect_excess_power(sums: _ResidualSums) -> np.ndarray:
    """Return True for each band whose residual power exceeds MAX_POWER_RATIO, or is NaN."""
    sampling_factor = compute_reduced_chi_square_quantile(sums.band_sample_count, SAMPLE_Z_THRESHOLD)
    max_power = MAX_POWER_RATIO * sampling_factor * (sums.noise_power + sums.stripe_power).sum(1)
    return ~(sums.residual_power.sum(1) <= max_power)


def _detect_scene_correlation(sums: _ResidualSums, samples: MaskedCube) -> np.ndarray:
    """Return True for each band where the scene predicts more of the residual than noise or chance could explain."""
    cross_products, gram_matrix = np.split(sums.detail_products, [len(sums.detail_power)])
    predicted_power = compute_row_dots(cross_products @ np.linalg.pinv(gram_matrix), cross_products)
    # Stripes have one degree of freedom per line, so each regressor can predict that fraction of them by chance.
    max_fraction = max(MAX_PREDICTED_FRACTION, len(gram_matrix) / min(samples.shape[1:]))
    noise_power = sums.noise_power.sum(1)
    is_correlated = predicted_power > np.maximum(max_fraction * sums.detail_power, DETAIL_NOISE_GAIN * noise_power)
    # One correction spans many bands. If it fails in enough of them, it fails wherever it removes more than the noise.
    is_corrected = sums.residual_power.sum(1) > MAX_POWER_RATIO * noise_power
    return is_correlated | (is_corrected & (is_correlated.sum() > MAX_CORRELATED_BAND_FRACTION * is_corrected.sum()))


def _detect_blurred_outliers(sums: _ResidualSums) -> np.ndarray:
    """Return True for each band whose replaced samples extend to their neighbors, both vertically and horizontally.

    One direction is no evidence, because a partial stripe continues beyond the samples that were replaced.
    """
    neighbor_count = 2 * sums.replaced_count
    max_shift = MAX_NEIGHBOR_SHIFT * neighbor_count + SAMPLE_Z_THRESHOLD * np.sqrt(neighbor_count)
    return sums.neighbor_shift.min(0) > max_shift


def _has_rounding_bias(sums: _ResidualSums, band_noise_std: np.ndarray) -> bool:
    count = sums.band_sample_count
    shift = abs(sums.rounding_error) / count / band_noise_std
    # An unbiased rounding error is uniform, with a variance of 1/12.
    sampling_margin = LINE_Z_THRESHOLD / np.sqrt(12 * count) / band_noise_std
    return bool(np.quantile(shift - sampling_margin, 0.75) > MAX_ROUNDING_SHIFT)


def _classify_pixels(z_scores: np.ndarray) -> np.ndarray:
    """Return a (pixels, 4 * components) one-hot bool matrix, given the standardized (components, pixels) `z_scores`.

    A pixel's class is its dominant component, the sign of that, and whether it exceeds RARE_CLASS_Z_SCORE.
    """
    signed_scores = np.concatenate([z_scores, -z_scores])
    class_indices = 2 * signed_scores.argmax(0) + (signed_scores.max(0) > RARE_CLASS_Z_SCORE)
    return class_indices[:, None] == np.arange(2 * len(signed_scores))
