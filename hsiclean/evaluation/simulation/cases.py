"""The noise cases that `simulate --noise` accepts, each a sequence of noise steps."""

import re
from functools import partial

import numpy as np

from hsiclean.core.windows import Window
from hsiclean.errors import UsageError
from hsiclean.evaluation.simulation import sensor_artifacts
from hsiclean.evaluation.simulation.noise import (
    NoiseContext,
    NoiseStep,
    Rng,
    add_dead_lines,
    add_gaussian_noise,
    add_impulses,
    add_pushbroom_artifacts,
    add_shot_noise,
    add_stripes,
)

_add_non_iid_gaussian_noise = partial(add_gaussian_noise, min_sigma=10, max_sigma=70)

NOISE_CASES: dict[str, tuple[NoiseStep, ...]] = {
    "case1": (_add_non_iid_gaussian_noise,),
    "case2": (_add_non_iid_gaussian_noise, add_stripes),
    "case3": (_add_non_iid_gaussian_noise, add_dead_lines),
    "case4": (_add_non_iid_gaussian_noise, add_impulses),
    "case5": (_add_non_iid_gaussian_noise, add_stripes, add_dead_lines, add_impulses),
    "random-impulses": (_add_non_iid_gaussian_noise, partial(add_impulses, random_valued=True)),
    "photon": (add_shot_noise,),
    "pushbroom": (add_shot_noise, add_pushbroom_artifacts),
    "ortho-nearest": (partial(sensor_artifacts.add_orthorectified_noise, interpolation_order=0),),
    "ortho-bilinear": (partial(sensor_artifacts.add_orthorectified_noise, interpolation_order=1),),
    "ortho-cubic": (partial(sensor_artifacts.add_orthorectified_noise, interpolation_order=3),),
    "drift": (add_shot_noise, sensor_artifacts.add_offset_drift),
    "broken-stripes": (add_shot_noise, sensor_artifacts.add_partial_stripes),
    "slit": (add_shot_noise, sensor_artifacts.add_slit_stripes),
    "flat-field": (add_shot_noise, sensor_artifacts.add_flat_field_error),
    "banding": (add_shot_noise, sensor_artifacts.add_row_banding),
    "periodic": (add_shot_noise, sensor_artifacts.add_periodic_noise),
    "cosmic-rays": (add_shot_noise, sensor_artifacts.add_cosmic_rays),
    "amplifiers": (add_shot_noise, sensor_artifacts.add_odd_even_noise),
    "smile": (sensor_artifacts.add_smile_corrected_noise,),
}


def get_noise_steps(case: str) -> tuple[NoiseStep, ...]:
    """Return the steps of `case`: a key of `NOISE_CASES`, or gN for Gaussian noise of standard deviation N / 255."""
    if case in NOISE_CASES:
        return NOISE_CASES[case]
    if match := re.fullmatch(r"g(\d+(?:\.\d+)?)", case):
        sigma = float(match[1])
        return (partial(add_gaussian_noise, min_sigma=sigma, max_sigma=sigma),)
    raise UsageError(
        f"unknown noise case {case!r}. Use {', '.join(NOISE_CASES)}, "
        "or gN for Gaussian noise with a standard deviation of N / 255, as in g30."
    )


def add_noise(clean: np.ndarray, case: str, rng: Rng) -> np.ndarray:
    """Return a copy of a cube with the noise of one case.

    Parameters
    ----------
    clean : (bands, rows, cols) array, with values from about 0 to 1.
    case : a name that `get_noise_steps` accepts.
    rng : the source of all random draws.

    Returns
    -------
    (bands, rows, cols) float32 array. It is not clipped to the range of `clean`.
    """
    noisy = clean.astype(np.float32)
    scene_shape = noisy.shape[1:]
    context = NoiseContext(rng, rng, scene_shape, Window(0, 0, *scene_shape))
    for apply_step in get_noise_steps(case):
        apply_step(noisy, context)
    return noisy
