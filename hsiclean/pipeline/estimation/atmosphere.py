"""The atmosphere's absorption bands: their depth in radiance, and their residuals in a reflectance product."""

from typing import NamedTuple

import numpy as np

# The lower and upper bound of a wavelength interval, in nm.
Interval = tuple[float, float]


class GasAbsorption(NamedTuple):
    """An absorption band that is deep in any radiance measured under sunlight."""

    name: str
    core: Interval
    continuum: tuple[Interval, ...]
    min_depth: float  # 1 - (level in `core`) / (lowest of the mean levels in `continuum`)
    core_quantile: float = 0.0  # selects the level in `core`


# Measured on the mean spectra of nine reflectance cubes and on AVIRIS-NG radiance. The depths of oxygen are at most 0
# and 0.44, and those of carbon dioxide at most 0.41 and 0.81. Water vapor's can be as deep in reflectance.
OXYGEN = GasAbsorption("oxygen at 760 nm", (755, 769), ((744, 755), (772, 790)), 0.1)
WATER_VAPOR = GasAbsorption("water vapor at 940 nm", (928, 962), ((855, 890),), 0.3)
SECOND_WATER_VAPOR = GasAbsorption("water vapor at 1130 nm", (1112, 1150), ((1030, 1085), (1220, 1255)), 0.35)
GAS_ABSORPTIONS = (
    OXYGEN,
    WATER_VAPOR,
    SECOND_WATER_VAPOR,
    GasAbsorption("water vapor at 1380 nm", (1360, 1400), ((1220, 1290), (1550, 1700)), 0.85, core_quantile=0.75),
    GasAbsorption("water vapor at 1880 nm", (1830, 1910), ((1550, 1700), (2085, 2200)), 0.85, core_quantile=0.75),
    GasAbsorption("carbon dioxide at 2010 nm", (1998, 2020), ((2028, 2042), (2085, 2140)), 0.5),
)
# Sunlight is about 20 times weaker in the first interval than in the second. Among surfaces, only snow and water have
# a ratio below the limit.
SOLAR_SLOPE_INTERVALS = ((2100, 2250), (500, 600))
MAX_SOLAR_SLOPE_RATIO = 0.2
# A feature is not tested where the spectrum is below this fraction of its 90th percentile, as water's infrared
# reflectance is. Empirical.
MIN_RELATIVE_CONTINUUM = 0.03

# Atmospheric correction leaves residuals in these intervals, and common surfaces have no narrow features there.
GAS_INTERVALS = ((752, 772), (810, 835), (890, 985), (1095, 1175), (1255, 1280), (1990, 2075))
# It leaves residuals in these too, but hydrous minerals have narrow features there.
SHARED_INTERVALS = ((1310, 1500), (1780, 1990), (2400, 2550))
# The atmosphere is opaque in these. Bands there contain no signal, unless they were measured at close range.
OPAQUE_INTERVALS = ((1350, 1420), (1810, 1930))


def select_interval(wavelengths_nm: np.ndarray, interval: Interval) -> np.ndarray:
    """Return a bool array with the shape of `wavelengths_nm`, True inside `interval`."""
    return (wavelengths_nm >= interval[0]) & (wavelengths_nm <= interval[1])


def find_radiance_evidence(spectrum: np.ndarray, wavelengths_nm: np.ndarray) -> list[str]:
    """Test a scene's mean spectrum for the gas absorptions and the solar slope.

    A poor atmospheric correction can leave deep water vapor bands in reflectance, so those at 940 and 1130 nm are not
    sufficient.

    Parameters
    ----------
    spectrum : (bands,) positive float array in physical units, NaN where unknown.
    wavelengths_nm : (bands,) float array, in any order.

    Returns
    -------
    The names of the features that are present, if they are more than half of those that the bands cover and include
    a gas and a feature other than those two bands, or if they include both `OXYGEN` and `WATER_VAPOR`. Otherwise, an
    empty list.
    """

    def select_values(interval: Interval) -> np.ndarray:
        return spectrum[select_interval(wavelengths_nm, interval) & ~np.isnan(spectrum)]

    if np.isnan(spectrum).all():
        return []
    min_level = MIN_RELATIVE_CONTINUUM * np.nanquantile(spectrum, 0.9)
    is_present = {}
    for absorption in GAS_ABSORPTIONS:
        core, *continuum = map(select_values, (absorption.core, *absorption.continuum))
        if core.size and all(values.size and values.mean() > min_level for values in continuum):
            depth = 1 - np.quantile(core, absorption.core_quantile) / min(values.mean() for values in continuum)
            is_present[absorption.name] = depth > absorption.min_depth
    if not any(is_present.values()):
        return []
    infrared, visible = map(select_values, SOLAR_SLOPE_INTERVALS)
    if infrared.size and visible.size and infrared.mean() > min_level:
        is_present["the solar slope"] = infrared.mean() < MAX_SOLAR_SLOPE_RATIO * visible.mean()
    names = [name for name in is_present if is_present[name]]
    if set(names) <= {WATER_VAPOR.name, SECOND_WATER_VAPOR.name}:
        return []
    is_conclusive = 2 * len(names) > len(is_present) or {OXYGEN.name, WATER_VAPOR.name} <= set(names)
    return names if is_conclusive else []
