"""Statistical acceptance test on random scenes: denoising rarely degrades a region, and reduces the error on average.

The bounds follow from the requirement that under 0.5% of the scenes have a degraded region, and none by a factor above
2. The test runs a range that was not used for tuning, with no seed selected or excluded. Do not tune thresholds on
these seeds, or change the range to make the test pass: either would invalidate the bounds.
"""

import numpy as np
import pytest
from random_scenes import denoise_scene, generate_random_scene, score_output
from scipy import stats

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SEEDS = range(17_000, 17_100)
# The tests of the criteria themselves need fewer scenes.
CONTROL_SEEDS = SEEDS[:20]
MAX_FAILURE_RATE = 0.005
# Upper bound on the probability that a denoiser with MAX_FAILURE_RATE exceeds the limit on the number of failures.
FALSE_ALARM_PROBABILITY = 0.01
MAX_WORST_ERROR_RATIO = 2
# The mean gain over SEEDS is 8.5 dB, with a standard error of 0.6 dB. A loss of one standard error is allowed.
MIN_MEAN_GAIN_DB = 7.9

# Scenes that provoke false stripes, patterns or dead lines, or errors in saturated areas and clipped bands.
ARTIFACT_REGRESSION_SEEDS = [157, 182, 241, 269, 382, 784, 858, 929, 1059, 1146, 1206, 1714, 1951, 2188, 2219, 2834]
ARTIFACT_REGRESSION_SEEDS += [2901, 2932, 4444, 5746]
# Scenes with few, nearly noise-free bands, whose texture resembles noise or hot samples.
TEXTURE_REGRESSION_SEEDS = [4573, 6386, 7904, 8253, 8524, 8751, 100402]
# Scenes with few bands and a region of low noise: a mosaic tile, a dark border, or the rim of a clipped area.
LOW_NOISE_REGRESSION_SEEDS = [6407, 10427, 12035, 12068, 12138, 12582]
# Scenes with few bands, whose texture resembles resampled noise.
RESAMPLING_REGRESSION_SEEDS = [10551, 14482, 50063]
# Scenes with their structures: peaks just below saturation, a rare clipped spectrum, a low-noise mosaic tile, and
# faint point objects.
STRUCTURE_REGRESSION_SEEDS = [20551, 20583, 50267, 274, 14898, 21312, 20224, 30603]
# An outline that resembles impulses, and saturated areas in 17 bands with a high SNR.
STRUCTURE_REGRESSION_SEEDS += [201223, 202077]
# Scene content that resembles impulses in a column, row stripes, periodic column stripes and shared oblique stripes.
STRUCTURE_REGRESSION_SEEDS += [300898, 300200, 302510, 200992]
# Ancillary bands beside low counts, and a single band of low counts whose zeros resemble fill.
STRUCTURE_REGRESSION_SEEDS += [300180, 300721, 302385]
# Small objects in 20 bands, rare saturated pixels, a clipped single band, and the edges of low-noise regions.
STRUCTURE_REGRESSION_SEEDS += [200013, 202968, 300766, 201166, 302948]
# Clipped strips that resemble dead rows, duplicated pixels beside ancillary bands, and saturation near one count.
STRUCTURE_REGRESSION_SEEDS += [401385, 500906, 402678, 400108]


def compute_max_failure_count(scene_count):
    """Return the smallest k with P(X > k) <= FALSE_ALARM_PROBABILITY, for X ~ Binomial(scene_count, failure rate)."""
    return int(stats.binom.isf(FALSE_ALARM_PROBABILITY, scene_count, MAX_FAILURE_RATE))


def find_violations(denoise, seeds):
    """Apply `denoise`, a function from a `RandomScene` to a cube, and return a message for each violated criterion."""
    scores = {}
    for seed in seeds:
        scene = generate_random_scene(seed)
        scores[seed] = score_output(scene, denoise(scene))
    violations = {}

    changed_mask_seeds = [seed for seed, score in scores.items() if not score.preserves_nodata]
    if changed_mask_seeds:
        violations["no-data mask"] = f"the mask changed for the seeds {changed_mask_seeds}"

    failures = {seed: score.degraded_regions for seed, score in scores.items() if score.degraded_regions}
    max_failure_count = compute_max_failure_count(len(seeds))
    if len(failures) > max_failure_count:
        violations["failure rate"] = f"{len(failures)} scenes are degraded, limit {max_failure_count}: {failures}"

    worst_seed = max(seeds, key=lambda seed: scores[seed].worst_error_ratio)
    worst_ratio = scores[worst_seed].worst_error_ratio
    if worst_ratio > MAX_WORST_ERROR_RATIO:
        violations["worst ratio"] = f"seed {worst_seed} has the ratio {worst_ratio:.2f}, limit {MAX_WORST_ERROR_RATIO}"

    mean_gain_db = np.mean([score.gain_db for score in scores.values()])
    if mean_gain_db < MIN_MEAN_GAIN_DB:
        violations["mean gain"] = f"{mean_gain_db:.2f} dB, at least {MIN_MEAN_GAIN_DB} dB required"
    return violations


def test_denoiser_meets_failure_rate_worst_ratio_and_mean_gain():
    assert find_violations(denoise_scene, SEEDS) == {}


@pytest.mark.parametrize(
    "seed",
    [
        *ARTIFACT_REGRESSION_SEEDS,
        *TEXTURE_REGRESSION_SEEDS,
        *LOW_NOISE_REGRESSION_SEEDS,
        *RESAMPLING_REGRESSION_SEEDS,
        *STRUCTURE_REGRESSION_SEEDS,
    ],
)
def test_regression_scene_has_no_degraded_region(seed):
    scene = generate_random_scene(seed, has_structures=seed in STRUCTURE_REGRESSION_SEEDS)
    score = score_output(scene, denoise_scene(scene))
    assert score.preserves_nodata
    assert score.degraded_regions == {}


def test_maximum_of_low_counts_is_not_treated_as_saturation():
    # The mean count is 0.24. Excluding the largest counts from the noise estimate lowers the gain from 9 dB to 2.
    scene = generate_random_scene(20260)
    assert score_output(scene, denoise_scene(scene)).gain_db > 6


def test_failure_limit_is_3_of_100_scenes():
    # P(X > 2) = 1.4% and P(X > 3) = 0.2%.
    assert compute_max_failure_count(100) == 3


def test_identity_function_violates_mean_gain():
    assert set(find_violations(lambda scene: scene.noisy, CONTROL_SEEDS)) == {"mean gain"}


def test_all_nan_output_violates_every_criterion():
    violations = find_violations(lambda scene: np.full_like(scene.noisy, np.nan), CONTROL_SEEDS)
    assert set(violations) == {"no-data mask", "failure rate", "worst ratio", "mean gain"}


@pytest.mark.parametrize(
    ("degraded_count", "noise_factor", "expected_violations"),
    [(1, 1.1, set()), (2, 1.1, {"failure rate"}), (1, 3, {"worst ratio"})],
    ids=["at-failure-limit", "above-failure-limit", "one-severe-failure"],
)
def test_amplified_noise_violates_matching_criterion(degraded_count, noise_factor, expected_violations):
    """The noise is multiplied by `noise_factor` in `degraded_count` scenes, and reduced by 20 dB in the others.

    The limit for 20 scenes is 1 failure, and a factor of 3 is an error ratio of 9.
    """
    noise_factors = iter([noise_factor] * degraded_count + [0.1] * (len(CONTROL_SEEDS) - degraded_count))

    def scale_noise(scene):
        return scene.truth + next(noise_factors) * (scene.noisy - scene.truth)

    assert set(find_violations(scale_noise, CONTROL_SEEDS)) == expected_violations
