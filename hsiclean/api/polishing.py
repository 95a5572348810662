"""Preparation of `--polish` for one scene: the checks of the input, the sample of its pixels, and the gain."""

import re
from collections.abc import Iterable

import numpy as np

from hsiclean.core.blas_limit import limit_blas_threads
from hsiclean.core.formatting import sanitize_text
from hsiclean.core.masks import CONVENTIONAL_FILL_VALUE, find_declared_invalid, get_float_dtype
from hsiclean.core.tiles import plan_tiles
from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io import Metadata
from hsiclean.io.ancillary.detection import WindowReader, plan_sample_windows
from hsiclean.pipeline.estimation.atmosphere import find_radiance_evidence
from hsiclean.pipeline.estimation.reference_spectrum import estimate_reference_spectrum
from hsiclean.pipeline.estimation.sampling import MIN_VALID_PIXELS
from hsiclean.pipeline.options import ProtectedSignatures
from hsiclean.pipeline.polishing import (
    MAX_BAND_SPACING_NM,
    MIN_SEGMENT_BANDS,
    Polisher,
    estimate_gain,
    find_segments,
)

# Windows are read until they contain this many valid pixels, of which at most MAX_SAMPLE_PIXELS are used. The mean of
# those has 1/64 of the noise of one pixel.
TARGET_PIXEL_COUNT = 12_000
MAX_SAMPLE_PIXELS = 4096
# If the windows have fewer valid pixels than this, the scene is scanned in tiles of this size, in pixels.
MIN_PIXELS_WITHOUT_SCAN = 256
SCAN_TILE_SIZE = 128

# Matches the units of radiance and irradiance, such as "W m-2 sr-1 um-1" and "uW/cm^2/sr/nm".
_RADIANCE_UNIT_PATTERN = re.compile(
    r"(?<![a-z])(([mnuµμ]|micro|milli)?w(atts?)?|(micro)?flicks?)(?![a-z])|radiance", re.I
)
_RADIANCE_VARIABLE_PATTERN = re.compile(r"(?<![a-z])(radiance|rdn)(?![a-z])", re.IGNORECASE)
_REFLECTANCE_REMEDY = "Convert it to surface reflectance first, or omit --polish."


def create_polisher(
    metadata: Metadata,
    read_window: WindowReader,
    nodata: float | None,
    passthrough_bands: np.ndarray,
    signatures: ProtectedSignatures | None,
    *,
    may_scan_scene: bool = True,
) -> Polisher:
    """Estimate a scene's gain from a sample of its pixels.

    Parameters
    ----------
    metadata : the scene's metadata.
    read_window : reads a window of the scene. Its mask must also be False for excluded pixels.
    nodata : the no-data value, in stored units.
    passthrough_bands : (bands,) bool array, True for the bands that keep a gain of 1.
    signatures : the spectra whose features must not be taken for a gain.
    may_scan_scene : whether windows other than those of `plan_sample_windows` may be read, if those have little data.

    Raises
    ------
    InputError
        If the scene has no wavelengths, has too few adjacent bands, or is radiance.
    """
    wavelengths_nm = validate_polishing_input(metadata)
    scales, offsets = metadata.get_scales_and_offsets()
    polisher = Polisher(np.ones(len(scales)), -offsets / scales, nodata)

    _, row_count, col_count = metadata.shape
    windows = plan_sample_windows(row_count, col_count)
    spectra = _read_spectra(windows, read_window, nodata, passthrough_bands)
    if spectra.shape[1] < MIN_PIXELS_WITHOUT_SCAN and len(windows) > 1 and may_scan_scene:
        tiles = plan_tiles(row_count, col_count, (SCAN_TILE_SIZE, SCAN_TILE_SIZE), 0)
        spectra = _read_spectra((tile.core_window for tile in tiles), read_window, nodata, passthrough_bands)
    if spectra.shape[1] < MIN_VALID_PIXELS:
        note = f"the spectra were not polished: the sample has fewer than {MIN_VALID_PIXELS} pixels with data."
        return polisher._replace(notes=(note,))

    reference = estimate_reference_spectrum((spectra * scales[:, None] + offsets[:, None]).astype(np.float32))
    if evidence := find_radiance_evidence(reference.values, wavelengths_nm):
        raise InputError(
            "--polish requires surface reflectance, but the input's mean spectrum has the features of radiance: "
            f"{', '.join(evidence)}. {_REFLECTANCE_REMEDY}"
        )
    with limit_blas_threads():
        gain = estimate_gain(reference, wavelengths_nm, _compute_protected_features(signatures, scales))
    if (gain == 1).all():
        note = "the spectra were not polished: the sample has no measurable gain error."
        return polisher._replace(notes=(note,))
    return polisher._replace(gain=gain)


def validate_polishing_input(metadata: Metadata) -> np.ndarray:
    """Raise `InputError` if the metadata rules out polishing. Return the (bands,) wavelengths in nm."""
    spectral_bands = np.flatnonzero(~metadata.get_passthrough_bands()).tolist()
    units = [metadata.band_units[index] for index in spectral_bands] if metadata.band_units else []
    variable = (metadata.variable or "").rpartition("/")[2]
    for label, texts, pattern in (
        ("unit", units, _RADIANCE_UNIT_PATTERN),
        ("variable", [variable], _RADIANCE_VARIABLE_PATTERN),
    ):
        if text := next(filter(pattern.search, texts), None):
            raise InputError(
                f"--polish requires reflectance, but the input is radiance: its {label} is "
                f"{sanitize_text(text, 60)!r}. {_REFLECTANCE_REMEDY}"
            )
    wavelengths_nm = metadata.get_wavelengths_nm()
    if wavelengths_nm is None:
        raise InputError("--polish requires wavelengths, and the input has none. Add them, or omit --polish.")
    if not find_segments(wavelengths_nm, ~metadata.get_passthrough_bands()):
        raise InputError(
            f"--polish requires at least {MIN_SEGMENT_BANDS} consecutive good bands whose wavelengths are at most "
            f"{MAX_BAND_SPACING_NM:g} nm apart, and the input or its --bands subset has none. Omit --polish."
        )
    return wavelengths_nm


def _read_spectra(
    windows: Iterable[Window], read_window: WindowReader, nodata: float | None, passthrough_bands: np.ndarray
) -> np.ndarray:
    """Return a (bands, pixels) float sample of `windows` in stored units, NaN where invalid or passed through."""
    samples = [np.zeros((len(passthrough_bands), 0), np.float32)]
    pixel_count = 0
    for window in windows:
        cube, valid_mask = read_window(window)
        spectra = cube.astype(get_float_dtype(cube.dtype))
        if (invalid_mask := find_declared_invalid(cube, nodata, valid_mask)) is not None:
            spectra[invalid_mask] = np.nan
        spectra[spectra == CONVENTIONAL_FILL_VALUE] = np.nan
        spectra[passthrough_bands] = np.nan
        # A flat spectrum is undeclared fill. Fill in single bands is left to the outlier rejection of the estimate.
        spectra = spectra[:, np.fmax.reduce(spectra) > np.fmin.reduce(spectra)]
        samples.append(spectra)
        pixel_count += spectra.shape[1]
        if pixel_count >= TARGET_PIXEL_COUNT:
            break
    # A regular stride could select the same few columns in every row.
    pixel_indices = np.sort(np.random.default_rng(0).permutation(pixel_count)[:MAX_SAMPLE_PIXELS])
    return np.hstack(samples)[:, pixel_indices]


def _compute_protected_features(signatures: ProtectedSignatures | None, scales: np.ndarray) -> np.ndarray:
    """Return the (spectra, bands) shapes that the protected materials and gases add to a log spectrum."""
    band_indices = np.arange(len(scales))
    features = []
    if signatures is not None:
        for spectrum in signatures.material_spectra * scales:
            is_known = np.isfinite(spectrum)
            values = np.interp(band_indices, band_indices[is_known], spectrum[is_known])
            # A signature that is not positive, such as a difference of spectra, has no logarithm.
            features.append(np.log(values / values.max()) if values.min() > 0 else values / abs(values).max())
        features += [absorbance / abs(absorbance).max() for absorbance in signatures.gas_absorbances]
    return np.reshape(features, (len(features), len(scales)))
