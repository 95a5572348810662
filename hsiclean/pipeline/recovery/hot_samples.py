"""Separating hot samples and cosmic rays, which are replaced, from point features, which are recovered.

Two kinds of evidence are used:

- The optics spread a real source over its neighbors, in space or along the spectrum. A detector artifact is isolated.
- Detector artifacts form a population: they are numerous, occur in several bands, and are independent of the scene.

Without such a population, an outlier is replaced only if the adjacent bands of a hyperspectral cube contradict it.
"""

from dataclasses import replace

import numpy as np

from hsiclean.core.masks import MaskedCube
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import (
    LINE_Z_THRESHOLD,
    SAMPLE_Z_THRESHOLD,
    compute_student_t_quantile,
    get_sorted_quantiles,
)
from hsiclean.pipeline.estimation.imputation import MIN_BANDS_FOR_HOT_SAMPLES
from hsiclean.pipeline.estimation.subspace import MIN_HYPERSPECTRAL_BANDS
from hsiclean.pipeline.recovery.point_features import SUPPORT_Z_THRESHOLD, is_supporting
from hsiclean.pipeline.recovery.residual import DenoisedScene

# Above this fraction of the samples, hot samples are adjacent by chance so often that one supporting neighbor is no
# evidence of a feature. Empirical.
MAX_RARE_HOT_RATE = 1e-4
# A population of hot samples has this many members, divided by the band count, outside its most affected band and
# beyond the rare rate: 20 in an RGB image, and 6 in ten bands. Empirical.
MIN_POPULATION_SAMPLES = 60
# Upper bounds on a population's median halo z-score, and on its fraction of pixels that are distinct in the other
# bands. Independence gives 0 and 1/9. The hot samples in real noise of the Cassini VIMS gave up to 0.41 and 0.13.
MAX_MEDIAN_HALO_Z_SCORE = 0.75
MAX_DISTINCT_FRACTION = 1 / 3
# Upper bound on the number of outliers that are tested for independence from the scene. It bounds the run time.
MAX_INDEPENDENCE_TEST_COUNT = 200
# The mean and standard deviation of the halo statistic for unit Gaussian noise. The smaller of two means of two samples
# has -0.40 and 0.58, and the background's standard error of 0.39 adds in quadrature.
HALO_NOISE_MEAN = -0.4
HALO_NOISE_STD = 0.7
# A cosmic ray has a peak above this z-score, and affects at most this many bands. Empirical.
MIN_RAY_Z_SCORE = 6
MAX_RAY_BANDS = 8
# With fewer candidates than this in a section, they may be lamps and not cosmic rays. Empirical.
MIN_RAY_COUNT = 12

# (3, neighbors): the offsets in band, row and column. The slices below select groups of neighbors.
NEIGHBOR_OFFSETS = np.array(
    [
        (-1, 0, 0),  # adjacent bands
        (1, 0, 0),
        (0, 0, -1),  # same row
        (0, 0, 1),
        (0, -1, 0),  # same column
        (0, 1, 0),
        (0, -1, -1),  # diagonal
        (0, -1, 1),
        (0, 1, -1),
        (0, 1, 1),
    ]
).T
SAME_ROW_NEIGHBORS = slice(2, 4)
SAME_COLUMN_NEIGHBORS = slice(4, 6)
ADJACENT_PIXELS = slice(2, 6)
SPATIAL_NEIGHBORS = slice(2, None)


def classify_outliers(
    denoised: DenoisedScene, outlier_indices: np.ndarray, thread_pool: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Classify isolated outliers by their neighbors. An insignificant one without support is in neither class.

    Parameters
    ----------
    denoised : the denoised section.
    outlier_indices : (3, count) sample indices, from `find_point_features`.
    thread_pool : evaluates the neighbors.

    Returns
    -------
    hot_indices : (3, count) sample indices of the hot samples.
    feature_indices : (3, count) sample indices of the features, and of the neighbors that support them.
    """
    if not outlier_indices.size:
        return outlier_indices, outlier_indices
    band_count = denoised.samples.shape[0]
    outlier_bands = outlier_indices[0]
    neighbor_indices = outlier_indices[:, None] + NEIGHBOR_OFFSETS[:, :, None]
    outlier_z = _compute_z_scores(denoised, outlier_indices, thread_pool)
    residual, noise_std, scene = _evaluate_samples(denoised, neighbor_indices, thread_pool)
    neighbor_z = np.nan_to_num(residual / noise_std)
    is_significant = abs(outlier_z) > SAMPLE_Z_THRESHOLD

    # Support on both sides along one row or one column does not count, because a partial stripe has it too.
    support_mask = is_supporting(neighbor_z, outlier_z)
    line_support_count = np.maximum(support_mask[SAME_ROW_NEIGHBORS].sum(0), support_mask[SAME_COLUMN_NEIGHBORS].sum(0))
    stripe_support_count = np.where(line_support_count == 2, 2, 0)
    is_supported = support_mask.sum(0) - stripe_support_count > 1
    # If the neighbors have large residuals too, the prediction is wrong and not the sample.
    has_misfit_neighbors = abs(outlier_z) < LINE_Z_THRESHOLD * np.median(abs(neighbor_z), 0)
    halo_z = _compute_halo_z_scores(denoised, outlier_indices, thread_pool)
    is_hot = is_significant & ~is_supported & ~has_misfit_neighbors & (halo_z < LINE_Z_THRESHOLD)
    # Among saturated samples, the prediction is near the bound, and the rare unsaturated one seems to be an outlier.
    is_hot &= ~_is_saturated(denoised, neighbor_indices).any(0) | (outlier_z > 0)

    # Where a band's prediction relies on the neighboring pixels, high local contrast can cause an outlier by itself.
    leverage = 1 - denoised.model.prior.one_minus_leverage[outlier_bands, 0]
    local_contrast = np.ptp((scene / noise_std)[SPATIAL_NEIGHBORS], 0)
    is_certain = is_hot & (abs(outlier_z) > LINE_Z_THRESHOLD * leverage * local_contrast / 2)

    has_population = _is_artifact_population(denoised, outlier_indices[:, is_certain], halo_z[is_certain])
    if not has_population:
        # Only a band on each side shows that a spectrum has a spike, and not a steep slope such as that of a fire.
        is_hot &= (band_count >= MIN_HYPERSPECTRAL_BANDS) & (outlier_bands > 0) & (outlier_bands < band_count - 1)
        has_strong_support = is_supporting(neighbor_z, outlier_z, LINE_Z_THRESHOLD).any(0)
        # Only the pixel's other bands show its local variance, so the fewer they are, the larger a spike must be.
        t_threshold = compute_student_t_quantile(max(band_count - 1, 1), SAMPLE_Z_THRESHOLD)
        is_hot &= is_certain & ~has_strong_support & (halo_z < SUPPORT_Z_THRESHOLD) & (abs(outlier_z) > t_threshold)

    is_feature = (is_significant | is_supported) & ~is_hot
    feature_indices = np.concatenate(
        [outlier_indices[:, is_feature], neighbor_indices[:, support_mask & is_feature]], 1
    )
    if band_count < MIN_HYPERSPECTRAL_BANDS and not has_population and denoised.model.impulses is None:
        # With few bands, the imputation of an outlier has biased the other bands of its pixel, so all are recovered.
        spectrum_indices = np.repeat(outlier_indices[:, is_significant, None], band_count, 2)
        spectrum_indices[0] = np.arange(band_count)
        is_valid = _compute_z_scores(denoised, spectrum_indices, thread_pool) != 0
        feature_indices = np.concatenate([feature_indices, spectrum_indices[:, is_valid]], 1)
    return outlier_indices[:, is_hot], feature_indices


def classify_cosmic_rays(
    denoised: DenoisedScene, hot_indices: np.ndarray, feature_indices: np.ndarray, thread_pool: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Move cosmic rays from the features to the hot samples, if the section has many rays and hot samples.

    A ray adds charge to a few adjacent detectors in one frame. The optics would spread a lamp over adjacent frames too.

    Parameters
    ----------
    denoised : the denoised section.
    hot_indices, feature_indices : (3, count) sample indices. Features may be listed more than once.
    thread_pool : evaluates the features and their neighbors.

    Returns
    -------
    The new `hot_indices` and `feature_indices`.
    """
    shape = denoised.samples.shape
    min_hot_count = MIN_RAY_COUNT + _compute_rare_hot_count(denoised.samples)
    if hot_indices.shape[1] < min_hot_count or not feature_indices.size:
        return hot_indices, feature_indices
    flat_indices = np.unique(np.ravel_multi_index(tuple(feature_indices), shape))
    feature_indices = np.array(np.unravel_index(flat_indices, shape))
    _, rows, cols = feature_indices
    _, pixel_ids = np.unique(rows * shape[2] + cols, return_inverse=True)

    z_scores = _compute_z_scores(denoised, feature_indices, thread_pool)
    affected_band_count = np.bincount(pixel_ids, abs(z_scores) > LINE_Z_THRESHOLD)[pixel_ids]
    is_peak = (z_scores > MIN_RAY_Z_SCORE) & (affected_band_count <= MAX_RAY_BANDS)
    peak_indices = feature_indices[:, is_peak]

    def detect_spread(neighbors: slice) -> np.ndarray:
        """Return True for each peak that one of the two `neighbors` supports."""
        neighbor_indices = peak_indices[:, None] + NEIGHBOR_OFFSETS[:, neighbors, None]
        neighbor_z = _compute_z_scores(denoised, neighbor_indices, thread_pool)
        return np.logical_or.reduce(is_supporting(neighbor_z, z_scores[is_peak], LINE_Z_THRESHOLD))

    spreads_along_row = detect_spread(SAME_ROW_NEIGHBORS)
    spreads_along_column = detect_spread(SAME_COLUMN_NEIGHBORS)
    # The frames are the rows or the columns: whichever contain more short tracks.
    row_track_count = _count_tracks(peak_indices[:, spreads_along_row & ~spreads_along_column], line_axis=1)
    column_track_count = _count_tracks(peak_indices[:, spreads_along_column & ~spreads_along_row], line_axis=2)
    spreads_across_frames = spreads_along_column if row_track_count >= column_track_count else spreads_along_row
    spreads_across_frames = spreads_across_frames | (
        _compute_halo_z_scores(denoised, peak_indices, thread_pool) > LINE_Z_THRESHOLD
    )

    ray_count = np.count_nonzero(~spreads_across_frames)
    blurred_count = np.count_nonzero(spreads_along_row & spreads_along_column)
    if ray_count < MIN_RAY_COUNT or ray_count < blurred_count:
        return hot_indices, feature_indices
    peak_pixel_ids = pixel_ids[is_peak]
    has_ray_peak = np.isin(pixel_ids, peak_pixel_ids[~spreads_across_frames])
    has_blurred_peak = np.isin(pixel_ids, peak_pixel_ids[spreads_across_frames])
    is_in_ray_pixel = has_ray_peak & ~has_blurred_peak
    ray_indices = feature_indices[:, is_in_ray_pixel & (z_scores > SUPPORT_Z_THRESHOLD)]
    return np.concatenate([hot_indices, ray_indices], 1), feature_indices[:, ~is_in_ray_pixel]


def _compute_halo_z_scores(denoised: DenoisedScene, outlier_indices: np.ndarray, thread_pool: ThreadPool) -> np.ndarray:
    """Test whether the adjacent pixels, along both image axes, deviate from those at a distance of 2 like the outlier.

    The denoised scene absorbs the halo of a point source, so the residual does not show it. The test uses the part of
    the outlier's band that the other bands do not predict. It does not depend on the outlier's magnitude.

    Returns
    -------
    (count,) float64 z-scores for `outlier_indices` (3, count), 0 where the neighbors are missing.
    """
    residual, noise_std, _ = _evaluate_samples(denoised, outlier_indices, thread_pool)
    prior = denoised.model.prior
    cross_band_loadings = denoised.loadings - prior.precision @ denoised.loadings / prior.one_minus_leverage
    offsets = np.concatenate([NEIGHBOR_OFFSETS[:, ADJACENT_PIXELS], 2 * NEIGHBOR_OFFSETS[:, SPATIAL_NEIGHBORS]], 1)
    indices = outlier_indices[:, :, None] + offsets[:, None]
    innovation, _, _ = _evaluate_samples(replace(denoised, loadings=cross_band_loadings), indices, thread_pool)
    row_pair, column_pair, surrounding = np.split(innovation * np.sign(residual)[:, None], [2, 4], 1)
    # Each is the mean of the valid samples in a pair of opposite neighbors.
    row_halo, column_halo = ((np.fmin(*pair.T) + np.fmax(*pair.T)) / 2 for pair in (row_pair, column_pair))
    # For 8 Gaussian samples, these quartiles are 0.95 standard deviations apart.
    lower_quartile, upper_quartile = get_sorted_quantiles(np.sort(surrounding), (0.25, 0.75))
    local_std = np.fmax(upper_quartile - lower_quartile, noise_std)
    halo = np.minimum(row_halo, column_halo) - (lower_quartile + upper_quartile) / 2
    return np.nan_to_num((halo / local_std - HALO_NOISE_MEAN) / HALO_NOISE_STD)


def _is_artifact_population(denoised: DenoisedScene, candidate_indices: np.ndarray, halo_z: np.ndarray) -> bool:
    """Test whether the outliers at `candidate_indices` (3, count), with the z-scores `halo_z`, are detector artifacts.

    Fires, lamps or ships of one kind are outliers in the same band. Objects of many colors are not, but they have a
    faint halo, or their pixel is the most distinct of its 3 x 3 window in the other bands too.
    """
    samples = denoised.samples
    band_count, row_count, col_count = samples.shape
    band_counts = np.bincount(candidate_indices[0], minlength=band_count)
    min_count = MIN_POPULATION_SAMPLES / band_count + _compute_rare_hot_count(samples)
    if band_count < MIN_BANDS_FOR_HOT_SAMPLES or band_counts.sum() - band_counts.max() < min_count:
        return False

    tested = slice(None, None, 1 + halo_z.size // MAX_INDEPENDENCE_TEST_COUNT)
    bands, rows, cols = candidate_indices[:, tested, None]
    row_offsets, col_offsets = np.indices((3, 3)).reshape(2, 9) - 1
    window_rows = np.clip(rows + row_offsets, 0, row_count - 1)
    window_cols = np.clip(cols + col_offsets, 0, col_count - 1)
    # (bands, tested outliers, 9). The outlier's pixel has the index 4.
    windows = samples.cube[samples.band_indices[:, None, None], window_rows, window_cols]
    with np.errstate(invalid="ignore", over="ignore"):
        windows = windows / denoised.model.noise.std[:, None, None]
        contrast = (windows - np.median(windows, 2, keepdims=True)) ** 2
        is_other_band = np.arange(band_count)[:, None, None] != bands
        is_most_distinct = np.nansum(contrast, 0, where=is_other_band).argmax(1) == 4
    return bool(is_most_distinct.mean() < MAX_DISTINCT_FRACTION and np.median(halo_z) < MAX_MEDIAN_HALO_Z_SCORE)


def _is_saturated(denoised: DenoisedScene, sample_indices: np.ndarray) -> np.ndarray:
    """Return True where the sample nearest to `sample_indices` (3, neighbors, count) is at a clipped upper bound."""
    samples = denoised.samples
    value_range = denoised.model.value_range
    band, row, col = np.clip(sample_indices, 0, np.array(samples.shape)[:, None, None] - 1)
    is_at_bound = samples.cube[samples.band_indices[band], row, col] == value_range.upper_bound[band]
    return is_at_bound & value_range.is_clipped[1, band]


def _compute_rare_hot_count(samples: MaskedCube) -> float:
    """Return the number of hot samples in the section that corresponds to MAX_RARE_HOT_RATE."""
    return MAX_RARE_HOT_RATE * samples.shape[0] * samples.pixel_mask.sum()


def _count_tracks(sample_indices: np.ndarray, line_axis: int) -> int:
    """Count the distinct pairs of a band and a line, which is a row for `line_axis` 1 and a column for 2."""
    return np.unique(sample_indices[[0, line_axis]], axis=1).shape[1]


def _compute_z_scores(denoised: DenoisedScene, sample_indices: np.ndarray, thread_pool: ThreadPool) -> np.ndarray:
    """Return the residual at `sample_indices` (3, ...) over the local noise, as float64, or 0 if it is unknown."""
    residual, noise_std, _ = _evaluate_samples(denoised, sample_indices, thread_pool)
    return np.nan_to_num(residual / noise_std)


def _evaluate_samples(denoised: DenoisedScene, sample_indices: np.ndarray, thread_pool: ThreadPool) -> np.ndarray:
    """Return (3, ...) float64: the whitened residual, noise standard deviation and scene at `sample_indices` (3, ...).

    The residual is NaN outside the section, for invalid samples, and for those of dead detectors.
    """
    samples = denoised.samples
    model = denoised.model
    all_indices = sample_indices.reshape(3, -1)

    def evaluate_chunk(chunk_slice: slice) -> np.ndarray:
        indices = all_indices[:, chunk_slice]
        band, row, col = inside_indices = np.clip(indices, 0, np.array(samples.shape)[:, None] - 1)
        cube_band = samples.band_indices[band]
        is_valid = (inside_indices == indices).all(0) & samples.pixel_mask[row, col]
        if samples.invalid_sample_mask is not None:
            is_valid &= ~samples.invalid_sample_mask[cube_band, row, col]

        scene = denoised.evaluate_samples(band, row, col)
        with np.errstate(invalid="ignore", over="ignore"):
            destriped = model.destripe_samples(samples.cube[cube_band, row, col], band, row, col)
            residual = (destriped - model.mean[band]) / model.noise.std[band] - scene
        noise_std = denoised.compute_noise_std(scene[:, None], denoised.noise_scale_map[row, col, None], band)[:, 0]
        return np.array([np.where(is_valid & np.isfinite(residual), residual, np.nan), noise_std, scene])

    chunk_slices = thread_pool.split_into_chunks(max(all_indices.shape[1], 1), len(denoised.predictors))
    return np.concatenate(thread_pool.map(evaluate_chunk, chunk_slices), 1).reshape(sample_indices.shape)
