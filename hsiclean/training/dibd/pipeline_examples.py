"""Training scenes whose noise is estimated by the code that estimates it at inference."""

import math
from collections.abc import Sequence

import numpy as np

from hsiclean.core.masks import create_masked_cube
from hsiclean.core.parallel import ThreadPool
from hsiclean.denoisers.network_input import NetworkInput
from hsiclean.denoisers.tiler import inpaint_network_input
from hsiclean.errors import TrainingError
from hsiclean.evaluation.simulation.cases import NOISE_CASES, add_noise
from hsiclean.evaluation.simulation.noise import Rng
from hsiclean.pipeline.band_normalization import normalize_bands
from hsiclean.pipeline.model_fit import ModelEstimate
from hsiclean.pipeline.projection import project_components
from hsiclean.pipeline.section import estimate_section_models
from hsiclean.training.corpus import SCENE_SIZE, Source
from hsiclean.training.dibd.examples import MAX_COMPONENTS, TrainingScene

# Bound the time to create a scene. An uncorrected one needs little more than the bands of one patch.
MAX_PIPELINE_BANDS = 100
MAX_UNCORRECTED_BANDS = 48
# The fraction of pipeline scenes without artifacts: most real cubes have none, and their estimates have errors too.
ARTIFACT_FREE_FRACTION = 0.4
# The probability of each noise case in uncorrected scenes. "high" is Gaussian noise at the paper's levels, and "low"
# is at the levels of operational sensors, which trains the network to preserve nearly clean data.
UNCORRECTED_CASES = {
    "high": 0.25,
    "low": 0.1,
    "photon": 0.05,
    "case1": 0.1,
    "case2": 0.06,
    "case3": 0.06,
    "case4": 0.08,
    "case5": 0.3,
}
MAX_WINDOW_ATTEMPTS = 100


def create_pipeline_scene(clean: np.ndarray, input_space: str, rng: Rng) -> TrainingScene | None:
    """Add a random noise case to `clean`, and apply the pipeline's estimation, artifact correction and projection.

    Parameters
    ----------
    clean : (bands, rows, cols) float32 array, with values from 0 to 1.
    input_space : "components" or "bands".

    Returns
    -------
    The scene with its target, or None if the pipeline finds no noise to remove or masks some pixels.
    """
    clean = clean[:: math.ceil(len(clean) / MAX_PIPELINE_BANDS)]
    artifact_free_cases = (f"g{rng.uniform(5, 80):.1f}", "case1", "photon")
    cases = artifact_free_cases if rng.random() < ARTIFACT_FREE_FRACTION else tuple(NOISE_CASES)
    estimate = _estimate_first_model(add_noise(clean, str(rng.choice(cases)), rng))
    if estimate is None or not estimate.samples.pixel_mask.all():
        return None
    network_input, projection_matrix = _project(estimate, input_space)
    samples, model = estimate
    spectra = clean[samples.band_indices].reshape(len(samples.band_indices), -1)
    whitened = ((spectra - model.mean[:, None]) / model.noise.std[:, None]).astype(np.float32)
    target = (projection_matrix @ whitened).reshape(network_input.values.shape)
    return TrainingScene(network_input, len(target), target)


def create_uncorrected_scene(clean: np.ndarray, rng: Rng) -> TrainingScene:
    """Add a random noise case to adjacent bands of `clean`, and normalize them as `--network-only` does.

    Parameters
    ----------
    clean : (bands, rows, cols) float32 array, with values from 0 to 1.
    """
    first_band = rng.integers(max(len(clean) - MAX_UNCORRECTED_BANDS, 0) + 1)
    clean = clean[first_band : first_band + MAX_UNCORRECTED_BANDS]
    gaussian_cases = {"high": f"g{rng.uniform(10, 75):.1f}", "low": f"g{10 ** rng.uniform(-0.5, 1):.2f}"}
    case = str(rng.choice(list(UNCORRECTED_CASES), p=list(UNCORRECTED_CASES.values())))
    noisy = add_noise(clean, gaussian_cases.get(case, case), rng)
    network_input, mean, noise_std = normalize_bands(noisy, np.ones(clean.shape[1:], bool))
    return TrainingScene(network_input, len(clean), ((clean - mean) / noise_std).astype(np.float32))


def draw_unlabeled_scene(sources: Sequence[Source], input_space: str, rng: Rng) -> TrainingScene:
    """Return a random window of one of the noisy `sources`. Its `target` is a placeholder, equal to its values."""
    for _ in range(MAX_WINDOW_ATTEMPTS):
        source = sources[int(rng.integers(len(sources)))]
        estimate = _estimate_first_model(source.read_random_window(SCENE_SIZE, rng))
        if estimate is not None:
            network_input, _ = _project(estimate, input_space)
            network_input = inpaint_network_input(network_input, estimate.samples.pixel_mask)
            return TrainingScene(network_input, len(network_input.values), network_input.values)
    raise TrainingError(f"the unlabeled cubes have no data in {MAX_WINDOW_ATTEMPTS} random windows.")


def _estimate_first_model(noisy: np.ndarray) -> ModelEstimate | None:
    estimates = estimate_section_models(create_masked_cube(noisy), ThreadPool())
    return estimates[0] if estimates else None


def _project(estimate: ModelEstimate, input_space: str) -> tuple[NetworkInput, np.ndarray]:
    """Return the channels to train on, and the (channels, bands) matrix that maps whitened spectra to them."""
    components = project_components(estimate, input_space, ThreadPool(), max_network_count=MAX_COMPONENTS)
    return components.network_input, components.subspace.projection_matrix[: len(components.noise_std)]
