"""The DIBD paper's evaluation protocol on arrays: its scaling, its noise cases and its three metrics."""

import math
import zlib
from typing import NamedTuple

import numpy as np

from hsiclean.errors import UsageError
from hsiclean.evaluation.metrics import SSIM_WINDOW_SIZE, compute_psnr, compute_spectral_angles, compute_ssim_map
from hsiclean.evaluation.simulation.cases import add_noise, get_noise_steps

# In the case "blind", each cube gets Gaussian noise of one standard deviation from this range, out of 255.
BLIND_SIGMA_RANGE = (30, 70)


class Scores(NamedTuple):
    """Metrics against a clean cube with a range of 1. Each is NaN where it is undefined."""

    psnr: float  # in dB, averaged over the bands
    ssim: float  # averaged over the bands; undefined for an image smaller than its window
    sam: float  # the spectral angle in radians, averaged over the pixels; undefined for a single band


def validate_noise_case(case: str) -> None:
    """Raise `UsageError` unless `add_protocol_noise` accepts `case`."""
    try:
        get_noise_steps("g50" if case == "blind" else case)
    except UsageError as error:
        raise UsageError(f"{error} The case blind is Gaussian noise from g30 to g70.") from None


def add_protocol_noise(clean: np.ndarray, case: str, seed: int, cube_index: int) -> np.ndarray:
    """Return `clean` with the noise of `case`, which depends only on the case, `seed` and `cube_index`.

    Parameters
    ----------
    clean : (bands, rows, cols) float32 array from 0 to 1, NaN in every band of a pixel without data.
    case : "blind", or a noise case of `simulate`.

    Returns
    -------
    float32 array like `clean`. As in the paper, it is not clipped.
    """
    rng = np.random.default_rng([seed, cube_index, zlib.crc32(case.encode())])
    if case == "blind":
        case = f"g{rng.uniform(*BLIND_SIGMA_RANGE):.4f}"
    noisy = add_noise(np.nan_to_num(clean), case, rng)
    noisy[np.isnan(clean)] = np.nan
    return noisy


def compute_scores(estimate: np.ndarray, clean: np.ndarray) -> Scores:
    """Score `estimate` over the pixels in which `clean` has data.

    Parameters
    ----------
    estimate, clean : (bands, rows, cols) float arrays, on a scale where `clean` spans 0 to 1.
    """
    pixel_mask = np.isfinite(clean).all(0)
    has_ssim_window = min(pixel_mask.shape) >= SSIM_WINDOW_SIZE
    band_psnr, band_ssim = [], []
    for estimate_band, clean_band in zip(estimate, clean, strict=True):
        image = np.where(pixel_mask, estimate_band, 0).astype(np.float64)
        reference = np.where(pixel_mask, clean_band, 0).astype(np.float64)
        band_psnr.append(compute_psnr(float(np.mean((image - reference) ** 2, where=pixel_mask)), peak=1))
        if has_ssim_window:
            band_ssim.append(_average_defined(compute_ssim_map(image, reference, pixel_mask, peak=1)))
    angles = np.radians(compute_spectral_angles(estimate, clean)) if len(clean) > 1 else np.empty(0)
    return Scores(float(np.mean(band_psnr)), _average_defined(np.array(band_ssim)), _average_defined(angles))


def _average_defined(values: np.ndarray) -> float:
    defined_values = values[~np.isnan(values)]
    return float(defined_values.mean()) if defined_values.size else math.nan
