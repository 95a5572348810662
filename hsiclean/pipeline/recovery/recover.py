"""The steps of feature recovery, in order: loadings, point and extended features, plumes, reinjection, censoring."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from hsiclean.core.images import downsample_slice, downsample_sum
from hsiclean.core.parallel import ThreadPool
from hsiclean.core.statistics import LINE_Z_THRESHOLD, compute_column_dots
from hsiclean.denoisers.tiler import detect_extreme_pixels
from hsiclean.pipeline.denoising import MAX_FILTERED_COMPONENTS
from hsiclean.pipeline.estimation.sampling import select_sample_rows, split_valid_rows
from hsiclean.pipeline.model_fit import ModelEstimate
from hsiclean.pipeline.options import ProtectedSignatures
from hsiclean.pipeline.projection import Components
from hsiclean.pipeline.recovery.censored_samples import fit_censoring
from hsiclean.pipeline.recovery.dark_samples import fit_dark_sample_weights
from hsiclean.pipeline.recovery.extended_features import ExtendedFeatures, find_extended_features
from hsiclean.pipeline.recovery.gas_plumes import find_plume_samples
from hsiclean.pipeline.recovery.hot_samples import classify_cosmic_rays, classify_outliers
from hsiclean.pipeline.recovery.loadings import MAX_EXTRA_PREDICTORS, build_predictors, refit_loadings
from hsiclean.pipeline.recovery.matched_filters import MatchedFilterBank
from hsiclean.pipeline.recovery.noise_reinjection import create_reinjection_operator
from hsiclean.pipeline.recovery.point_features import PointDetections, find_misfit_pixels, find_point_features
from hsiclean.pipeline.recovery.residual import DenoisedScene
from hsiclean.pipeline.recovery.result import Reconstruction

log = logging.getLogger(__name__)

# The matched filters are calibrated on about this many pixels. Empirical.
CALIBRATION_PIXEL_COUNT = 2500


def recover_features(
    estimate: ModelEstimate,
    components: Components,
    thread_pool: ThreadPool,
    *,
    skipped_corrections: Collection[str] = (),
    protected_signatures: ProtectedSignatures | None = None,
    out: np.ndarray | None = None,
) -> Reconstruction:
    """Refit the loadings to the denoised components, and find the signal that remains in the residual.

    Parameters
    ----------
    estimate : the section's samples and their model.
    components : the result of `denoise_components`.
    thread_pool : runs the chunks of rows.
    skipped_corrections : the artifacts that stay in the output: "stripes", "outliers".
    protected_signatures : spectra whose matched-filter scores must be preserved.
    out : (components + MAX_EXTRA_PREDICTORS, rows, cols) float32, which receives the predictors and belongs to the
        result. If `components.values` is a view of its first images, they are not copied. Allocated by default.
    """
    samples, model = estimate.samples, estimate.model
    pixel_mask = samples.pixel_mask
    if out is None:
        out = np.empty((len(components.values) + MAX_EXTRA_PREDICTORS, *pixel_mask.shape), np.float32)
    predictors = build_predictors(components, pixel_mask, thread_pool, out=out)
    denoised = DenoisedScene(samples, model, components.noise_scale_map, predictors, components.subspace.loadings)
    denoised = replace(denoised, loadings=refit_loadings(denoised, components.subspace, thread_pool))

    calibration_z = _sample_z_scores(denoised)
    filter_bank = MatchedFilterBank(model.noise.band_correlation, calibration_z)
    pixel_filter_bank = filter_bank.calibrate_tails(calibration_z)
    detections, block_sums, residual_power, packed_impulse_mask = _scan_residual(
        denoised, pixel_filter_bank, thread_pool
    )
    (hot_indices, narrow_feature_indices), extended_features, censoring = thread_pool.run_all(
        partial(classify_outliers, denoised, detections.outlier_indices, thread_pool),
        partial(find_extended_features, denoised, filter_bank, block_sums, thread_pool),
        partial(fit_censoring, denoised, thread_pool),
    )
    feature_indices = np.concatenate([detections.feature_indices, narrow_feature_indices], 1)
    hot_indices, feature_indices = classify_cosmic_rays(denoised, hot_indices, feature_indices, thread_pool)
    plume_indices = find_plume_samples(denoised, protected_signatures, block_sums, hot_indices, thread_pool)
    feature_indices = np.concatenate([feature_indices, plume_indices], 1)

    feature_scatter = _compute_feature_scatter(detections.feature_spectra, narrow_feature_indices, extended_features)
    feature_covariance = feature_scatter / np.count_nonzero(pixel_mask)
    band_count = samples.shape[0]
    areas = [extended_features.count_band_samples(band_count), np.bincount(plume_indices[0], minlength=band_count)]
    dark_sample_weights, reinjection, *passthrough_masks = thread_pool.run_all(
        partial(fit_dark_sample_weights, denoised, extended_features),
        partial(create_reinjection_operator, denoised, feature_covariance, np.array(areas), protected_signatures),
        partial(censoring.find_saturated_regions, denoised, residual_power),
        partial(find_misfit_pixels, residual_power, pixel_mask, band_count),
        partial(detect_extreme_pixels, components.values[:MAX_FILTERED_COMPONENTS], components.conditioning),
    )
    passthrough_mask = np.logical_or.reduce(passthrough_masks)
    passthrough_mask[*detections.anomalous_pixels] = True

    log.info(
        "feature recovery: %d samples and %d whole pixels restored; %d hot samples",
        feature_indices.shape[1],
        passthrough_mask.sum(),
        hot_indices.shape[1],
    )
    return Reconstruction(
        denoised=denoised,
        feature_indices=_sort_by_row(feature_indices),
        hot_indices=_sort_by_row(hot_indices),
        packed_impulse_mask=packed_impulse_mask,
        passthrough_mask=passthrough_mask,
        extended_features=extended_features,
        dark_sample_weights=dark_sample_weights,
        reinjection=reinjection,
        censoring=censoring,
        skipped_corrections=skipped_corrections,
        component_error_variance=components.error_variance,
    )


def _sample_z_scores(denoised: DenoisedScene) -> np.ndarray:
    """Return the (bands, pixels) residual over its noise standard deviation, in a sample of rows."""
    rows = select_sample_rows(denoised.samples.pixel_mask, CALIBRATION_PIXEL_COUNT)
    residual_chunk = denoised.compute_residual(rows)
    noise_std = denoised.compute_noise_std(residual_chunk.scene, denoised.noise_scale_map[rows].ravel())
    return residual_chunk.residual / noise_std


def _scan_residual(
    denoised: DenoisedScene, filter_bank: MatchedFilterBank, thread_pool: ThreadPool
) -> tuple[PointDetections, np.ndarray, np.ndarray, np.ndarray | None]:
    """Detect the point features in all rows, and sum the rest of the residual over blocks of 2 x 2 pixels.

    The other results are the `residual_power` for `find_misfit_pixels`, and `Reconstruction.packed_impulse_mask`.
    """
    band_count, row_count, col_count = denoised.samples.shape
    block_sums = np.zeros((band_count, (row_count + 1) // 2, (col_count + 1) // 2), np.float32)
    residual_power = np.zeros((row_count, col_count), np.float32)
    packed_mask = np.zeros((band_count, row_count, (col_count + 7) // 8), np.uint8) if denoised.model.impulses else None

    def scan_chunk(row_slice: slice) -> PointDetections:
        residual_chunk = denoised.compute_residual(row_slice)
        if packed_mask is not None and residual_chunk.replaced_mask is not None:
            packed_mask[:, row_slice] = np.packbits(residual_chunk.replaced_mask.reshape(band_count, -1, col_count), 2)
        residual = residual_chunk.residual
        detections = find_point_features(denoised, filter_bank, residual_chunk, row_slice, out=residual)
        block_sums[:, downsample_slice(row_slice)] = downsample_sum(residual.reshape(band_count, -1, col_count))
        power = compute_column_dots(residual, residual) / (band_count * residual_chunk.pixel_noise_std**2)
        residual_power[row_slice] = power.reshape(-1, col_count)
        return detections

    chunk_detections = thread_pool.map(scan_chunk, split_valid_rows(denoised.samples, thread_pool))
    detections = PointDetections._make(np.concatenate(arrays, 1) for arrays in zip(*chunk_detections, strict=True))
    return detections, block_sums, residual_power, packed_mask


def _compute_feature_scatter(
    point_spectra: np.ndarray, narrow_feature_indices: np.ndarray, extended_features: ExtendedFeatures
) -> np.ndarray:
    """Return the (bands, bands) sum of the outer products of all recovered spectra.

    Each sample of a single-band feature counts with an amplitude of LINE_Z_THRESHOLD, its detection threshold.
    """
    band_count = len(point_spectra)
    narrow_power = np.bincount(narrow_feature_indices[0], minlength=band_count) * LINE_Z_THRESHOLD**2
    point_scatter = point_spectra @ point_spectra.T + np.diag(narrow_power)
    return point_scatter + extended_features.compute_scatter_matrix(band_count)


def _sort_by_row(sample_indices: np.ndarray) -> np.ndarray:
    return sample_indices[:, sample_indices[1].argsort(kind="stable")]
