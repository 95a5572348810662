"""What `--polish` does to the roughness, the vegetation indices and the absorption depths of reflectance cubes.

    python benchmarks/polishing.py CUBE...

Each cube is denoised without and with polishing, and the two outputs are compared. Roughness is the RMS of the second
difference over all pixels, without the red edge, the opaque water vapor bands and the ends of the range.
`corrections.py` measures the time.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from hsiclean import Settings, denoise_file
from hsiclean.core.windows import Window
from hsiclean.io import open_raster

# In nm.
OMITTED_INTERVALS = ((0, 400), (670, 750), (1335, 1455), (1785, 1965), (2450, np.inf))
MAX_BAND_SPACING_NM = 20
# The left shoulder, the center and the right shoulder of each absorption, in nm.
ABSORPTIONS = {"chlorophyll": (550, 670, 750), "leaf water": (1070, 1200, 1280), "cellulose": (2030, 2100, 2210)}


def read_spectra(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the (bands, pixels) spectra of a file, with NaN for no-data, and the (bands,) wavelengths in nm."""
    with open_raster(path) as reader:
        metadata = reader.metadata
        spectra = reader.read(Window(0, 0, *metadata.shape[1:])).reshape(metadata.shape[0], -1).astype(float)
    spectra[spectra == metadata.nodata] = np.nan
    return spectra[:, ~np.isnan(spectra).all(0)], metadata.get_wavelengths_nm()


def compute_roughness(spectra: np.ndarray, wavelengths_nm: np.ndarray) -> float:
    spacings = np.diff(wavelengths_nm)
    is_adjacent = (spacings > 0) & (spacings < MAX_BAND_SPACING_NM)
    is_measured = is_adjacent[1:] & is_adjacent[:-1]
    for low, high in OMITTED_INTERVALS:
        is_measured &= (wavelengths_nm[1:-1] < low) | (wavelengths_nm[1:-1] > high)
    return float(np.sqrt(np.nanmean(np.diff(spectra, 2, axis=0)[is_measured] ** 2)))


def compute_vegetation_indices(spectra: np.ndarray, wavelengths_nm: np.ndarray) -> dict[str, np.ndarray]:
    """Return (pixels,) arrays by name. The red-edge position is by linear interpolation between four bands."""

    def get_band(wavelength_nm: float) -> np.ndarray:
        return spectra[abs(wavelengths_nm - wavelength_nm).argmin()]

    edge_level = (get_band(670) + get_band(780)) / 2
    indices = {
        "red-edge position (nm)": 700 + 40 * (edge_level - get_band(700)) / (get_band(740) - get_band(700)),
        "chlorophyll index (MTCI)": (get_band(754) - get_band(709)) / (get_band(709) - get_band(681)),
    }
    for name, (left, center, right) in ABSORPTIONS.items():
        continuum = (get_band(left) * (right - center) + get_band(right) * (center - left)) / (right - left)
        indices[f"{name} depth at {center} nm"] = 1 - get_band(center) / continuum
    return indices


def measure_cube(source: Path, output_directory: Path) -> None:
    """Print the measurements of one cube."""
    targets = {polish: output_directory / f"polish_{polish}.tif" for polish in (False, True)}
    for polish, target in targets.items():
        denoise_file(source, target, Settings(polish=polish), overwrite=True)
    (denoised, wavelengths_nm), (polished, _) = map(read_spectra, targets.values())

    print(source.name)
    roughness = [compute_roughness(spectra, wavelengths_nm) for spectra in (denoised, polished)]
    print(f"  {'roughness (stored units)':32}{roughness[0]:10.4g}{roughness[1]:10.4g}")
    red, infrared = (denoised[abs(wavelengths_nm - wavelength_nm).argmin()] for wavelength_nm in (670, 800))
    is_vegetation = (infrared > 3 * red) & (infrared > np.nanmedian(infrared) / 2)
    before, after = (
        compute_vegetation_indices(spectra[:, is_vegetation], wavelengths_nm) for spectra in (denoised, polished)
    )
    for name in before:
        max_change = np.nanquantile(abs(after[name] - before[name]), 0.99)
        medians_text = f"{np.nanmedian(before[name]):10.3f}{np.nanmedian(after[name]):10.3f}"
        print(f"  {name:32}{medians_text}   99% of the vegetation changes by under {max_change:.3f}")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        for name in sys.argv[1:]:
            measure_cube(Path(name), Path(directory))


if __name__ == "__main__":
    main()
