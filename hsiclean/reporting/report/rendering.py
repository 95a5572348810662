"""Render arrays as images.

An image is a (channels, rows, cols) float array with 1 or 3 channels. 0 is black, 1 is full intensity, and NaN is
no-data. Values outside that range are clipped on encoding.
"""

import base64
import io
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hsiclean.core.images import reduce_sliding_windows

RgbColor = tuple[int, int, int]

ANGLE_COLORMAP: tuple[RgbColor, ...] = ((16, 20, 60), (40, 90, 150), (40, 165, 150), (170, 215, 80), (255, 245, 160))
REPAIRED_COLOR = (255, 150, 30)
RECOVERED_COLOR = (60, 240, 255)
# A mask that covers a smaller fraction of an unzoomed map is dilated by one cell, to make it visible. Empirical.
MAX_DILATED_MASK_FRACTION = 0.01
# With a smaller gain, the amplified residual is omitted: it would look like the unamplified one. Empirical.
MIN_RESIDUAL_GAIN = 1.5


@dataclass(frozen=True)
class DisplayScale:
    """A linear contrast stretch between the 2nd and 98th percentiles, shared by the input, output and residual."""

    low: np.ndarray  # (channels, 1, 1) float, in the units of the data: the value that maps to 0
    extent: np.ndarray  # (channels, 1, 1) float: `low + extent` maps to 1
    residual_gain: float  # amplifies the residual to fill the display range

    @classmethod
    def from_image_pair(cls, pair: np.ndarray) -> "DisplayScale":
        """Fit the stretch to the input, because the output of a noise-only band is nearly constant.

        Parameters
        ----------
        pair : (2, channels, rows, cols) float array of input and output, with NaN for no-data.
        """
        channel_limits = np.array([_compute_quantile_range(channel, 0.02, 0.98) for channel in pair[0]])
        low, high = channel_limits.T[:, :, None, None]
        extent = np.where(high > low, high - low, 1)
        _, residual_magnitude = _compute_quantile_range(abs(pair[0] - pair[1]) / extent, 0, 0.98)
        # A residual of zero is displayed as 0.5, so its magnitude may reach 0.5.
        is_amplified = 0 < residual_magnitude < 0.5 / MIN_RESIDUAL_GAIN
        return cls(low, extent, _round_to_two_digits(0.5 / residual_magnitude) if is_amplified else 1.0)

    def render_images(self, pair: np.ndarray) -> dict[str, np.ndarray]:
        """Render the input, the output, the residual, and the amplified residual if there is a gain.

        Parameters
        ----------
        pair : (2, channels, rows, cols) float array of input and output, with NaN for no-data.

        Returns
        -------
        The (channels, rows, cols) images, keyed by caption.
        """
        input_image, output_image = (pair - self.low) / self.extent
        images = {"Input": input_image, "Output": output_image, "Residual": 0.5 + input_image - output_image}
        if self.residual_gain > 1:
            caption = f"Residual \N{MULTIPLICATION SIGN} {self.residual_gain:g}"
            images[caption] = 0.5 + self.residual_gain * (input_image - output_image)
        return images


def _round_to_two_digits(value: float) -> float:
    """Round to two significant digits."""
    return float(f"{value:.2g}")


def _compute_quantile_range(values: np.ndarray, low_probability: float, high_probability: float) -> np.ndarray:
    """Return two quantiles of the finite values, or their minimum and maximum if the quantiles are equal."""
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return np.zeros(2)
    quantiles = np.quantile(finite_values, [low_probability, high_probability])
    return quantiles if quantiles[1] > quantiles[0] else np.array([finite_values.min(), finite_values.max()])


def render_angle_map(angles: np.ndarray) -> tuple[np.ndarray, float]:
    """Apply `ANGLE_COLORMAP` from 0 to about the 99th percentile.

    Parameters
    ----------
    angles : (rows, cols) float array in degrees, with NaN for no-data.

    Returns
    -------
    The (3, rows, cols) image, and the angle in degrees at which the colormap saturates.
    """
    _, upper_quantile = _compute_quantile_range(angles, 0, 0.99)
    max_angle = _round_to_two_digits(upper_quantile) or 1.0
    stop_angles = np.linspace(0, max_angle, len(ANGLE_COLORMAP))
    stop_intensities = np.transpose(ANGLE_COLORMAP) / 255
    return np.array([np.interp(angles, stop_angles, channel) for channel in stop_intensities]), max_angle


def render_mask_overlay(mask: np.ndarray, color: RgbColor, background: np.ndarray, zoom: int) -> np.ndarray:
    """Draw a mask in one colour over a dimmed greyscale background.

    Parameters
    ----------
    mask : (rows, cols) bool array.
    color : 8-bit red, green and blue.
    background : (channels, rows, cols) image.
    zoom : the magnification at which the result is displayed.

    Returns
    -------
    (3, rows, cols) image.
    """
    if zoom == 1 and mask.mean() < MAX_DILATED_MASK_FRACTION:
        mask = reduce_sliding_windows(np.pad(mask, 1), 3, 3, np.logical_or)
    dimmed_background = 0.08 + 0.4 * background.mean(0).clip(0, 1)
    return np.where(mask, np.reshape(color, (3, 1, 1)) / 255, dimmed_background)


def encode_png_data_url(image: np.ndarray) -> str:
    """Encode a (channels, rows, cols) image as the `data:` URL of an 8-bit PNG, transparent where it has NaN."""
    is_transparent = np.isnan(image).any(0, keepdims=True)
    channels = np.concatenate([np.nan_to_num(image), ~is_transparent]) if is_transparent.any() else image
    pixels = np.rint(255 * channels.clip(0, 1)).astype(np.uint8)
    png_buffer = io.BytesIO()
    # Noise has few repeated strings, so searching for them would cost time and save only 2% of the size.
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(
        png_buffer, "PNG", compress_type=zlib.Z_RLE
    )
    return "data:image/png;base64," + base64.b64encode(png_buffer.getvalue()).decode()
