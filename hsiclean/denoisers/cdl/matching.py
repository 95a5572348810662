"""Local linear regression of the target on the guide, which gives one single-channel guide patch per target patch.

A shared sparse code requires an edge to have about the same amplitude in both patches. A spectral component can follow
the guide with any sign and gain, so the guide's channels are combined by weighted least squares over nearby patches.
"""

import numpy as np
from scipy import ndimage

from hsiclean.denoisers.cdl.patches import PATCH_PIXELS, PatchGrid, center_patches

# The standard deviation, in pixels, of the Gaussian weights of the local regression. Empirical.
WINDOW_STD = 6.0
# Guide detail with a variance below this is not amplified. The guide's first channel has a variance of 256.
RIDGE = 0.1


class GuideMatcher:
    """The terms of the regression that depend only on the guide.

    Parameters
    ----------
    guide : (channels, rows, cols) float32 array, scaled by `add_guide_channels`. It may have no channels.
    grid : the patch positions.
    """

    def __init__(self, guide: np.ndarray, grid: PatchGrid) -> None:
        self.grid = grid
        self.patches = np.empty((grid.patch_count, len(guide), PATCH_PIXELS), np.float32)
        for index, channel in enumerate(guide):
            self.patches[:, index] = center_patches(grid.extract_patches(channel))
        patches_float64 = self.patches.astype(np.float64)
        covariance = self._compute_local_mean(patches_float64 @ patches_float64.transpose(0, 2, 1))
        self.precision = np.linalg.inv(covariance + RIDGE * np.eye(len(guide)))

    def predict_patches(self, targets: np.ndarray) -> np.ndarray:
        """Return the regression's prediction of the centered `targets`; both are (patches, PATCH_PIXELS) float32."""
        coefficients = self.precision @ self._compute_local_mean(self.patches @ targets[:, :, None])
        return np.einsum("ng,ngp->np", coefficients[:, :, 0].astype(np.float32), self.patches)

    def _compute_local_mean(self, products: np.ndarray) -> np.ndarray:
        gridded = products.reshape(*self.grid.shape, *products.shape[1:]) / PATCH_PIXELS
        sigma = WINDOW_STD / self.grid.stride
        return ndimage.gaussian_filter(gridded, (sigma, sigma, 0, 0), truncate=3).reshape(products.shape)
