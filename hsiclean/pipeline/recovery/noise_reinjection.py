"""Residual reinjection: adding part of the residual back in every pixel, along selected spectral directions.

    result += band_fraction * residual + synthesis @ analysis @ ((1 - band_fraction) * residual)

Detectors whiten by the cube's own covariance. In a direction that contains only recovered features, whitening would
amplify these without bound, and a matched filter would cancel the feature that it is meant to find.
"""

from typing import NamedTuple

import numpy as np

from hsiclean.core.images import reduce_centered_windows
from hsiclean.core.statistics import (
    EPSILON,
    SAMPLE_Z_THRESHOLD,
    compute_column_dots,
    compute_principal_axes,
    compute_reduced_chi_square_quantile,
)
from hsiclean.pipeline.estimation.sampling import select_sample_rows
from hsiclean.pipeline.options import ProtectedSignatures
from hsiclean.pipeline.recovery.residual import DenoisedScene

# Power is in units of one band's noise variance. A gain is a fraction of the noise's standard deviation.

# Upper bound on the power reinjected in a direction, over that of the recovered features in it. Empirical.
MAX_NOISE_TO_FEATURE_RATIO = 240
# Below this total feature power per pixel, reinjection costs more than it gains, and is tapered off. Empirical.
FULL_REINJECTION_FEATURE_POWER = 0.1
# Without requested signatures, the total power is at most (strong components / BUDGET_COMPONENT_COUNT)**3. A scene with
# dozens of strong components is far above its noise and tolerates some; in one with few, the noise dominates the error.
# A component is strong if its signal variance exceeds MIN_STRONG_VARIANCE. Empirical.
BUDGET_COMPONENT_COUNT = 8
MIN_STRONG_VARIANCE = 4
# A further upper bound on that total, as a fraction of the noise power of all bands. Empirical.
MAX_POWER_FRACTION = 0.2
# Bounds on a direction's gain. A smaller one is not worth the computation, and a larger one would undo the denoising.
# Empirical.
MIN_GAIN = 0.1
MAX_GAIN = 0.6
# With fewer directions outside the subspace, the recovered features fill them by themselves, and MAX_GAIN shrinks in
# proportion. Empirical.
FULL_GAIN_DIRECTION_COUNT = 80
# A total power of at most this is not worth the computation. Empirical.
MIN_TOTAL_POWER = 0.5
# Lower bound on the gain in all directions, if there are requested signatures. It makes the inevitable mismatch between
# a protected signature and that of the user's filter harmless. Empirical.
MIN_BAND_FRACTION_WITH_SIGNATURES = 0.1
# If any direction is reinjected, all others get this fraction of the gains' root mean square over the bands. They would
# otherwise be empty in a float output. Empirical, on six AVIRIS scenes with labelled targets.
BASE_GAIN_FRACTION = 0.5
# A band's reinjected power is then also at least this multiple of the fraction of its pixels that extended features
# cover. Without it, a matched filter cancels a plume by means of the noise in its recovered block means. Empirical: on
# four scenes in which a plume lost most, it raises the retrieved mass from 0.43 to about 0.6.
POWER_PER_COVERAGE = 2
# The total of that power is at most these multiples of the selected directions' power: for extended features, which are
# seldom a gas, and for the plumes of known gases. Empirical.
MAX_COVERAGE_POWER_RATIOS = (0.35, 3)
# The coverage is extended by this fraction of the bands on each side, to include a retrieval's continuum. Empirical.
COVERAGE_MARGIN_FRACTION = 0.04
# The power budget from which the default gases are protected in every pixel, and not only in detected plumes. It takes
# 13 strong components, beside whose error one more direction of noise is small.
MIN_BUDGET_FOR_DEFAULT_GASES = 4
# From that budget, a gas's bands count as covered in at least this many pixels, because a plume of this size may escape
# detection in a small section. In a full section it has no effect. Empirical.
UNDETECTED_PLUME_AREA = 300
# Upper bound on the factor that equalizes a pixel's residual. Empirical, on the same six scenes.
MAX_EQUALIZER_GAIN = 1.4
# The typical residual is measured on about this many pixels. Empirical.
EQUALIZER_PIXEL_COUNT = 2500


class FeatureSamples(NamedTuple):
    """The samples of a chunk that keep their input values, and so bypass reinjection. All arrays are (count,)."""

    band_indices: np.ndarray  # int
    pixel_indices: np.ndarray  # int: flat indices into the chunk
    residual: np.ndarray  # whitened float32


class PixelEqualizer(NamedTuple):
    """Scales each pixel's residual toward a common power, except for the scores of the protected signatures.

    Detectors assume one covariance for all pixels. Noise that follows the brightness would cause false alarms. So would
    point features, which are restored with a gain of 1 while the residual of all other pixels is attenuated.
    """

    typical_power: np.float32  # the median squared norm of a pixel's residual
    max_noise_power: np.float32  # a larger squared norm indicates an anomaly, which is not scaled
    inverse_operator: np.ndarray  # (bands, bands) float32: the inverse of the reinjection operator
    signature_filters: np.ndarray  # (signatures, bands) float32
    signature_synthesis: np.ndarray  # (bands, signatures) float32: a right inverse of `signature_filters`

    def equalize_residual(self, residual: np.ndarray, features: FeatureSamples) -> None:
        """Scale `residual`, (bands, pixels) whitened float32, in place. It is 0 at the samples of `features`."""
        gains = self._compute_gains(residual, features)
        score_deficit = self.signature_filters @ residual * (1 - gains)
        residual *= gains
        if score_deficit.size:
            residual += self.signature_synthesis @ score_deficit

    def _compute_gains(self, residual: np.ndarray, features: FeatureSamples) -> np.ndarray:
        """Return the (pixels,) float32 gains that give each pixel its target power, with its features included."""
        feature_pixels, columns = np.unique(features.pixel_indices, return_inverse=True)
        feature_spectra = np.zeros((len(residual), feature_pixels.size), np.float32)
        feature_spectra[features.band_indices, columns] = features.residual

        residual_power = compute_column_dots(residual, residual)
        input_power = residual_power.copy()
        input_power[feature_pixels] += compute_column_dots(feature_spectra, feature_spectra)
        target_power = np.where(input_power > self.max_noise_power, input_power, self.typical_power)
        # Restoring a feature is equivalent to reinjecting this residual, so its power counts toward the target.
        equivalent_residual = self.inverse_operator @ feature_spectra
        target_power[feature_pixels] -= compute_column_dots(equivalent_residual, equivalent_residual)
        target_power = np.clip(target_power, 0, MAX_EQUALIZER_GAIN**2 * residual_power)
        return np.sqrt(target_power / (residual_power + EPSILON))


class ReinjectionOperator(NamedTuple):
    """A diagonal plus a low-rank operator on the whitened residual. All arrays are float32."""

    band_fraction: np.ndarray  # (bands, 1), from 0 to 1
    matrix: np.ndarray  # (bands, bands): the whole operator
    synthesis: np.ndarray  # (bands, directions): with `analysis`, the factors of `matrix` minus `band_fraction`
    analysis: np.ndarray  # (directions, bands)
    equalizer: PixelEqualizer | None  # applied first

    @property
    def is_zero(self) -> bool:
        return not self.band_fraction.any() and not self.analysis.size

    def add_residual(self, residual: np.ndarray, features: FeatureSamples, out: np.ndarray) -> None:
        """Add the reinjected part of `residual` to `out`. Both are (bands, pixels); `residual` is overwritten.

        `residual` must be 0 at the samples of `features`, which the caller restores.
        """
        if self.equalizer:
            self.equalizer.equalize_residual(residual, features)
        if 2 * len(self.analysis) > len(self.matrix):
            out += self.matrix @ residual
            return
        if self.analysis.size:
            out += self.synthesis @ (self.analysis @ residual)
        if self.band_fraction.any():
            out += np.multiply(residual, self.band_fraction, out=residual)


def create_reinjection_operator(
    denoised: DenoisedScene,
    feature_covariance: np.ndarray,
    feature_areas: np.ndarray,
    signatures: ProtectedSignatures | None,
) -> ReinjectionOperator:
    """Choose the directions and gains of the reinjection.

    Parameters
    ----------
    denoised : the denoised section.
    feature_covariance : (bands, bands) whitened float64: of the recovered features, over all valid pixels.
    feature_areas : (2, bands) int: the numbers of pixels that extended features and gas plumes cover.
    signatures : spectra whose matched-filter scores must be preserved.
    """
    model = denoised.model
    band_count = len(denoised.loadings)
    signal_basis, _ = np.linalg.qr(denoised.loadings[:, : len(model.subspace.signal_variance)])
    complement_projector = np.eye(band_count) - signal_basis @ signal_basis.T
    feature_power, directions = compute_principal_axes(complement_projector @ feature_covariance @ complement_projector)

    complement_rank = band_count - signal_basis.shape[1]
    max_gain = MAX_GAIN * min(complement_rank / FULL_GAIN_DIRECTION_COUNT, 1)
    strong_count = np.count_nonzero(model.subspace.signal_variance > MIN_STRONG_VARIANCE)
    power_budget = min((strong_count / BUDGET_COMPONENT_COUNT) ** 3, MAX_POWER_FRACTION * band_count)
    is_requested = signatures is not None and signatures.requested_count > 0
    gains = _allocate_gains(feature_power, max_gain, np.inf if is_requested else power_budget)
    analysis = directions[:, gains > 0].T
    synthesis = analysis.T * gains[gains > 0]

    # The added directions restore the part of each filter's score that the other directions do not.
    has_budget_for_gases = bool(gains.any() and power_budget >= MIN_BUDGET_FOR_DEFAULT_GASES)
    spectra = _whiten_signatures(denoised, signatures, has_budget_for_gases)
    filters, signature_synthesis = _compute_signature_filters(denoised, spectra, signal_basis)
    analysis = np.concatenate([analysis, filters - filters @ synthesis @ analysis], dtype=np.float32)
    synthesis = np.concatenate([synthesis, signature_synthesis], 1, dtype=np.float32)

    coverage = feature_areas.astype(float)
    if signatures is not None and has_budget_for_gases:
        is_absorbing = signatures.plume_absorbances[:, denoised.samples.band_indices].any(0)
        coverage[1] = np.maximum(coverage[1], UNDETECTED_PLUME_AREA * is_absorbing)
    coverage /= np.count_nonzero(denoised.samples.pixel_mask)
    band_fraction = _compute_band_fractions(gains, coverage, max_gain)
    if is_requested:
        band_fraction = np.maximum(band_fraction, MIN_BAND_FRACTION_WITH_SIGNATURES)
    if model.noise.removable_fraction is not None:
        # The part of the estimated noise that may be texture is restored too, and must not be rescaled.
        band_fraction = np.maximum(1 - model.noise.removable_fraction, band_fraction)
    analysis *= 1 - band_fraction
    matrix = np.diag(band_fraction) + synthesis @ analysis
    equalizer = None
    if model.noise.removable_fraction is None and gains.any():
        typical_power = _estimate_typical_power(denoised)
        # Gaussian noise of the typical power exceeds this multiple of it with a probability of 3e-7.
        max_power_ratio = np.float32(compute_reduced_chi_square_quantile(complement_rank, SAMPLE_Z_THRESHOLD))
        equalizer = PixelEqualizer(
            typical_power=typical_power,
            max_noise_power=max_power_ratio * typical_power,
            inverse_operator=np.linalg.inv(matrix).astype(np.float32),
            signature_filters=filters,
            signature_synthesis=signature_synthesis,
        )
    return ReinjectionOperator(
        band_fraction.astype(np.float32)[:, None], matrix.astype(np.float32), synthesis, analysis, equalizer
    )


def _compute_band_fractions(gains: np.ndarray, coverage: np.ndarray, max_gain: float) -> np.ndarray:
    """Return the (bands,) gains in all directions. They are 0 if the selected directions' (bands,) `gains` are."""
    radius = int(COVERAGE_MARGIN_FRACTION * len(gains))
    power = np.minimum(POWER_PER_COVERAGE * reduce_centered_windows(coverage, 0, radius, np.maximum), max_gain**2)
    max_total_power = np.array(MAX_COVERAGE_POWER_RATIOS) * np.sum(gains**2)
    power *= np.minimum(max_total_power / (power.sum(1) + EPSILON), 1)[:, None]
    return np.sqrt(np.maximum(power.max(0), BASE_GAIN_FRACTION**2 * np.mean(gains**2)))


def _estimate_typical_power(denoised: DenoisedScene) -> np.float32:
    """Return the median squared norm of the valid pixels' whitened residuals, in a sample of rows."""
    pixel_mask = denoised.samples.pixel_mask
    rows = select_sample_rows(pixel_mask, EQUALIZER_PIXEL_COUNT)
    residual = denoised.compute_residual(rows).residual
    return np.median(compute_column_dots(residual, residual)[pixel_mask[rows].ravel()])


def _allocate_gains(feature_power: np.ndarray, max_gain: float, power_budget: float) -> np.ndarray:
    """Return each direction's gain, for the largest noise-to-feature ratio on a grid that fits `power_budget`."""
    taper = min(feature_power.sum() / FULL_REINJECTION_FEATURE_POWER, 1) ** 3
    ratios = MAX_NOISE_TO_FEATURE_RATIO * taper * np.geomspace(1, 1e-4, 60)[:, None]
    candidate_powers = np.clip(ratios * feature_power, 0, max_gain**2)
    candidate_powers *= candidate_powers > MIN_GAIN**2
    affordable_indices = np.flatnonzero(candidate_powers.sum(1) <= power_budget)
    if not affordable_indices.size:
        return np.zeros_like(feature_power)
    gains = np.sqrt(candidate_powers[affordable_indices[0]])
    return gains if (gains**2).sum() > MIN_TOTAL_POWER else np.zeros_like(gains)


def _compute_signature_filters(
    denoised: DenoisedScene, spectra: np.ndarray, signal_basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the matched filters of whitened `spectra`, (signatures, bands), and a right inverse of them, in float32.

    The inverse spans what denoising removes from an isolated pixel of each signature.
    """
    filters = denoised.compute_matched_filters(spectra)
    posterior_means = spectra - denoised.model.prior.precision @ spectra
    lost_spectra = _normalize_columns(spectra - signal_basis @ (signal_basis.T @ posterior_means))
    synthesis = lost_spectra @ np.linalg.pinv(filters @ lost_spectra, 1e-8)
    return filters, synthesis.astype(np.float32)


def _whiten_signatures(
    denoised: DenoisedScene, signatures: ProtectedSignatures | None, includes_default_gases: bool
) -> np.ndarray:
    """Return (bands, signatures) unit vectors that span the whitened change that each material or gas causes."""
    if signatures is None:
        return np.zeros((len(denoised.loadings), 0))
    bands = denoised.samples.band_indices
    background = denoised.model.mean - signatures.dark_level[bands]

    # Where a material's spectrum is unknown, it is filled with the background, scaled by least squares.
    materials = signatures.material_spectra[:, bands]
    is_finite = np.isfinite(materials)
    background_power = np.sum(is_finite * background**2, 1).clip(1e-300)
    background_scale = np.nansum(materials * background, 1) / background_power
    materials = np.where(is_finite, materials, background_scale[:, None] * background)
    # A material replaces the background and has an unknown scale, so the background is protected along with it.
    backgrounds = np.tile(background, (min(len(materials), 1), 1))
    # A requested gas may be a default one. Nearly dependent signatures would amplify rounding errors.
    uses_default_gases = includes_default_gases and not signatures.gas_absorbances.size
    absorbances = signatures.plume_absorbances if uses_default_gases else signatures.gas_absorbances
    gases = np.nan_to_num(absorbances[:, bands]) * background

    spectra = (np.concatenate([materials, backgrounds, gases]) / denoised.model.noise.std).T
    return _normalize_columns(spectra[:, spectra.any(0)])


def _normalize_columns(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=0)
