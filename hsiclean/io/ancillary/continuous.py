"""Recognition of terrain, angle, coordinate and index bands by their content. All thresholds are empirical.

A spectral band has noise, and the other bands predict its signal. A band of gas emission or of one dye may meet neither
condition, so only the bands at the ends of a cube are tested, where tools append their layers.
"""

import numpy as np

from hsiclean.core.statistics import compute_row_dots, get_sorted_quantiles

# Upper bound on the number of such bands at one end.
MAX_APPENDED_BANDS = 16
# Upper bound on the number of those bands that have noise, and whose only evidence is their spatial structure.
MAX_STRUCTURED_BANDS = 3
# Such a band is spectral if an adjacent band with noise explains at least this fraction of its variance.
MAX_ADJACENT_R_SQUARED = 0.25
# The order of the spatial difference that isolates noise, and its gain on white noise over that of a first difference.
NOISE_DIFFERENCE_ORDER = 6
WHITE_NOISE_GAIN = 462**0.5
# A band is noise-free if its roughness is below the first bound, and below this fraction of the spectral bands'.
MAX_NOISE_FREE_ROUGHNESS = 0.15
MAX_ROUGHNESS_RATIO = 0.25
# The number of nearest spectral bands in that comparison. One alone can be rough because of stripes.
COMPARED_BAND_COUNT = 4
# A band is structured if its lag ratio is below this fraction of that of the cube's noise.
MAX_STRUCTURED_LAG_RATIO = 0.8
# With fewer spectral bands, a structured band that they do not predict can be a thermal or a near-infrared band.
MIN_PREDICTOR_BANDS = 14
# The number of evenly spaced bands that serve as predictors, besides those near the tested end.
SPACED_PREDICTOR_COUNT = 16
# Values and gradients are winsorized at these quantiles, because hot samples would dominate their variance.
WINSORIZING_QUANTILES = (0.05, 0.95)
# Upper bounds on the fractions of a band's variance that the spectral bands explain, in its values and its gradients.
MAX_NOISE_FREE_R_SQUARED = (0.9, 0.5)
MAX_STRUCTURED_R_SQUARED = (0.5, 0.2)
# The factors by which products scale a normalized difference, and the error that rounding gives an unscaled one.
INDEX_SCALES = (1, 1000, 10_000)
INDEX_TOLERANCE = 0.002
# A normalized difference is tested in this many pixels. It must match in this fraction of them, and its interquartile
# range must be this many tolerances, so that no constant matches.
INDEX_PIXEL_COUNT = 32
MIN_INDEX_MATCH_FRACTION = 0.8
MIN_INDEX_RANGE = 10
# The search over pairs of bands is quadratic in memory, so it is skipped above this number of bands.
MAX_INDEX_SEARCH_BANDS = 1024


def count_trailing_continuous_bands(images: np.ndarray, has_wavelengths: bool) -> int:
    """Count the bands at the end of a cube that are noise-free, unrelated to the spectra, or computed from them.

    Parameters
    ----------
    images : (bands, rows, cols) float array in stored units, with NaN for invalid samples. No band is constant.
    has_wavelengths : whether the bands are declared as spectral, which outweighs a lack of correlation alone.
    """
    band_count = len(images)
    if band_count < 2 or _is_last_band_spectral(images):
        return 0
    first_candidate = band_count
    index_bands, noise_free_bands = set(), set()
    for band in range(band_count - 1, max(band_count - 1 - MAX_APPENDED_BANDS, 0), -1):
        if _is_normalized_difference(images[band], images[:band]):
            index_bands.add(band)
        elif _compute_roughness(images[band]) < MAX_NOISE_FREE_ROUGHNESS:
            noise_free_bands.add(band)
        elif has_wavelengths or not _compute_lag_ratio(images[band]) < MAX_STRUCTURED_LAG_RATIO:
            break
        first_candidate = band
    if first_candidate == band_count:
        return 0
    regression = _BandRegression(images, first_candidate)
    derived_bands = index_bands | noise_free_bands

    def is_ancillary(band: int, spectral_band_count: int) -> bool:
        if band in index_bands:
            return True
        r_squared = regression.compute_r_squared(band, spectral_band_count)
        if band in noise_free_bands and (r_squared < MAX_NOISE_FREE_R_SQUARED).all():
            spectral_roughness = min(map(_compute_roughness, images[:spectral_band_count][-COMPARED_BAND_COUNT:]))
            if _compute_roughness(images[band]) < MAX_ROUGHNESS_RATIO * spectral_roughness:
                return True
        if spectral_band_count < MIN_PREDICTOR_BANDS or not (r_squared < MAX_STRUCTURED_R_SQUARED).all():
            return False
        adjacent_bands = {band - 1, min(band + 1, band_count - 1)} - {band} - derived_bands
        if not all(regression.compute_pair_r_squared(band, other) < MAX_ADJACENT_R_SQUARED for other in adjacent_bands):
            return False
        # Resampling gives structure to a band of pure noise too.
        noise_lag_ratio = _compute_lag_ratio(regression.compute_noise_image(spectral_band_count))
        return _compute_lag_ratio(images[band]) < MAX_STRUCTURED_LAG_RATIO * noise_lag_ratio

    for spectral_band_count in range(first_candidate, band_count):
        trailing_bands = range(spectral_band_count, band_count)
        has_few_structured_bands = len(set(trailing_bands) - derived_bands) <= MAX_STRUCTURED_BANDS
        if has_few_structured_bands and all(is_ancillary(band, spectral_band_count) for band in trailing_bands):
            return len(trailing_bands)
    return 0


def _is_last_band_spectral(images: np.ndarray) -> bool:
    """Apply the test that ends the search in most cubes: the last two bands have noise, and are correlated."""
    last_values, adjacent_values = _standardize_robustly(images[:-3:-1].reshape(2, -1), is_centered=False)
    r_squared = (last_values @ adjacent_values) ** 2 / (last_values @ last_values * (adjacent_values @ adjacent_values))
    return r_squared >= MAX_ADJACENT_R_SQUARED and not any(
        _compute_roughness(images[band]) < MAX_NOISE_FREE_ROUGHNESS
        or (band > 0 and _is_normalized_difference(images[band], images[:band]))
        for band in (len(images) - 1, len(images) - 2)
    )


class _BandRegression:
    """Least-squares prediction of the bands from `first_candidate` on, by a subset of the bands before them."""

    def __init__(self, images: np.ndarray, first_candidate: int) -> None:
        spaced_bands = np.linspace(0, first_candidate - 1, SPACED_PREDICTOR_COUNT).astype(int)
        self._bands = np.union1d(spaced_bands, np.arange(max(first_candidate - 2, 0), len(images)))
        selected_images = images[self._bands]
        values = _standardize_robustly(selected_images.reshape(self._bands.size, -1), is_centered=False)
        self._value_gram = values @ values.T
        is_undefined = np.isnan(selected_images) | (self._value_gram.diagonal() == 0)[:, None, None]
        self._images = np.where(is_undefined, np.nan, values.reshape(selected_images.shape))
        self._gradient_grams = []
        for lines in (selected_images, selected_images.swapaxes(1, 2)):
            padded_lines = np.pad(lines, ((0, 0), (0, 2), (0, 0)), constant_values=np.nan)
            gradients = (padded_lines[:, 2:] - lines).reshape(self._bands.size, -1)
            gradients = _standardize_robustly(gradients, is_centered=True)
            self._gradient_grams.append(gradients @ gradients.T)

    def compute_r_squared(self, band: int, spectral_band_count: int) -> np.ndarray:
        """Return the (2,) fractions of the variance of `band` that the first bands explain: values, then gradients."""
        target, predictor_count = np.searchsorted(self._bands, (band, spectral_band_count))
        fractions = []
        for gram in (self._value_gram, *self._gradient_grams):
            cross_products = gram[:predictor_count, target]
            coefficients = np.linalg.lstsq(gram[:predictor_count, :predictor_count], cross_products)[0]
            fractions.append(float(cross_products @ coefficients / gram[target, target]))
        # The larger fraction of the two axes counts, because stripes and dead lines hide the scene along only one.
        value_fraction, *gradient_fractions = fractions
        return np.array([value_fraction, np.fmax.reduce(gradient_fractions)])

    def compute_pair_r_squared(self, band: int, other_band: int) -> float:
        """Return the squared correlation of the values of `band` and `other_band`."""
        first, second = np.searchsorted(self._bands, (band, other_band))
        gram = self._value_gram
        return float(gram[first, second] ** 2 / (gram[first, first] * gram[second, second]))

    def compute_noise_image(self, spectral_band_count: int) -> np.ndarray:
        """Return the (rows, cols) principal component of median variance of the first bands, which is mostly noise."""
        predictor_count = np.searchsorted(self._bands, spectral_band_count)
        _, axes = np.linalg.eigh(self._value_gram[:predictor_count, :predictor_count])
        return np.tensordot(axes[:, predictor_count // 2], self._images[:predictor_count], 1)


def _standardize_robustly(samples: np.ndarray, *, is_centered: bool) -> np.ndarray:
    """Winsorize each band of `samples` (bands, samples), subtract its mean unless `is_centered`, and scale it to 1.

    The result is float64. It is 0 for NaN, and in a band without variation.
    """
    lower_bound, upper_bound = get_sorted_quantiles(np.sort(samples), WINSORIZING_QUANTILES)
    is_valid = ~np.isnan(samples)
    valid_counts = np.count_nonzero(is_valid, 1, keepdims=True)
    clipped = np.where(is_valid, samples.clip(lower_bound[:, None], upper_bound[:, None]), 0).astype(np.float64)
    if not is_centered:
        np.subtract(clipped, clipped.sum(1, keepdims=True) / valid_counts, out=clipped, where=is_valid)
    rms = np.sqrt(compute_row_dots(clipped, clipped)[:, None] / valid_counts)
    clipped *= np.where(rms > 0, 1 / rms, 0)
    return clipped


def _compute_mean_magnitude(*differences: np.ndarray) -> np.float64:
    """Return the mean absolute value of all elements that are not NaN, or NaN if there is none."""
    magnitudes = abs(np.concatenate([difference[~np.isnan(difference)] for difference in differences]))
    return magnitudes.sum(dtype=np.float64) / magnitudes.size


def _compute_roughness(image: np.ndarray) -> float:
    """Return the size of high-order differences relative to first differences: 1 for white noise, 0 for a plane."""
    high_order_size, first_order_size = (
        _compute_mean_magnitude(np.diff(image, order, 0), np.diff(image, order, 1))
        for order in (NOISE_DIFFERENCE_ORDER, 1)
    )
    return float(high_order_size / first_order_size / WHITE_NOISE_GAIN)


def _compute_lag_ratio(image: np.ndarray) -> float:
    """Return the size of differences over 1 pixel relative to 2 pixels: 1 for white noise, 0.5 for a plane.

    It is the larger ratio of the two axes, because stripes and dead lines have structure along one axis only.
    """
    ratios = [
        _compute_mean_magnitude(lines[1:] - lines[:-1]) / _compute_mean_magnitude(lines[2:] - lines[:-2])
        for lines in (image, image.T)
    ]
    return float(np.fmax.reduce(ratios))


def _is_normalized_difference(image: np.ndarray, other_images: np.ndarray) -> bool:
    """Test whether `image` is (a - b) / (a + b), as NDVI is, for two bands a and b of `other_images`."""
    pixel_indices = np.flatnonzero(~np.isnan(image))
    if pixel_indices.size < INDEX_PIXEL_COUNT or len(other_images) > MAX_INDEX_SEARCH_BANDS:
        return False
    rows, cols = np.unravel_index(pixel_indices[:: pixel_indices.size // INDEX_PIXEL_COUNT], image.shape)
    spectra = other_images[:, rows, cols].T
    # Pairs are screened in the brightest pixel, where rounding matters least.
    pixel = np.nansum(spectra, 1).argmax()
    first, second = spectra[pixel, :, None], spectra[pixel]
    screening_ratios = (first - second) / (first + second)
    stored_values = image[rows, cols]
    interquartile_range = np.ptp(np.quantile(stored_values, (0.25, 0.75)))
    for scale in INDEX_SCALES:
        if interquartile_range / scale < MIN_INDEX_RANGE * INDEX_TOLERANCE:
            break
        index_values = stored_values / scale
        pair_indices = np.flatnonzero(abs(screening_ratios - index_values[pixel]) < INDEX_TOLERANCE)
        first_bands, second_bands = np.divmod(pair_indices, len(other_images))
        first, second = spectra[:, first_bands], spectra[:, second_bands]
        errors = abs((first - second) / (first + second) - index_values[:, None])
        if (np.mean(errors < INDEX_TOLERANCE, 0) > MIN_INDEX_MATCH_FRACTION).any():
            return True
    return False
