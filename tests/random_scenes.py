"""Random scenes with known ground truth, which combine the content and defects of real files.

`python tests/random_scenes.py 0 2000` evaluates that range of seeds. Regression tests refer to scenes by seed, so the
order and the arguments of the random draws must not change. Point objects, lines, periodic ground, band misregistration
and ancillary bands are drawn from a second random stream. Without these "structures", a seed gives its base scene.
"""

import math
import sys
from typing import NamedTuple

import numpy as np
from scipy import ndimage

import hsiclean
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene, draw_endmembers, draw_texture
from hsiclean.settings import BlockSizes

# Approximate upper bound on bands * rows * cols, which limits the run time of a scene.
MAX_SAMPLE_COUNT = 500_000
# Regions with fewer valid samples are not evaluated, because their error ratio is dominated by sampling error.
MIN_REGION_SAMPLE_COUNT = 300
# A region is degraded if its squared error grows by more than this factor. Where almost nothing is removed, sampling
# error and rounding move the ratio to either side of 1.
MAX_ERROR_RATIO = 1.01
# The relative float32 rounding error of the pipeline. It is added to the input's error, which is 0 in clipped regions.
RELATIVE_ROUNDING_ERROR = 1e-6
# The probability of each kind of structure. 44% of the scenes have none of the five.
STRUCTURE_PROBABILITY = 0.15
# Point objects and lines are rendered on a grid that is this many times finer than the pixels.
SUPERSAMPLING_FACTOR = 3


class RandomScene(NamedTuple):
    noisy: np.ndarray  # (bands, rows, cols) float32, NaN for no-data
    truth: np.ndarray  # (bands, rows, cols) float64, in the same units
    regions: dict  # name -> bool mask that broadcasts to the cube
    chunk_sample_count: int  # the chunk size with which to denoise the scene
    description: list  # the shape, the noise level and the features that were drawn, as strings


class SceneScore(NamedTuple):
    error_ratios: dict  # region name -> the output's squared error divided by the input's
    gain_db: float  # the reduction of the squared error over the valid samples of the spectral bands
    preserves_nodata: bool  # whether the output has NaN exactly where the input has

    @property
    def degraded_regions(self):
        """The rounded `error_ratios` that exceed `MAX_ERROR_RATIO`."""
        return {name: round(ratio, 2) for name, ratio in self.error_ratios.items() if ratio > MAX_ERROR_RATIO}

    @property
    def worst_error_ratio(self):
        """The largest of `error_ratios`, or 0 if no region is large enough to be evaluated."""
        return max(self.error_ratios.values(), default=0)


class _SceneBuilder:
    """A scene under construction. Each `add_` method modifies it with draws from `rng`."""

    def __init__(self, rng):
        self.rng = rng
        self.band_count = int(self.draw_log_uniform(1, 501))
        max_size = min(int(np.sqrt(MAX_SAMPLE_COUNT / self.band_count)), 110) + 8
        self.row_count, self.col_count = rng.integers(28, max_size, 2)
        self.row, self.col = np.indices((self.row_count, self.col_count))
        self.truth = create_synthetic_scene(self.band_count, self.row_count, self.col_count, rng).astype(float)
        self.noisy = None
        self.noise_scale_map = np.ones((self.row_count, self.col_count))
        self.feature_masks = {}
        self.description = [f"{self.band_count} x {self.row_count} x {self.col_count}"]

    def draw_log_uniform(self, low, high):
        return np.exp(self.rng.uniform(np.log(low), np.log(high)))

    def select_feature(self, name, probability=0.22):
        """Return True with `probability`, and then add `name` to the description."""
        is_selected = self.rng.random() < probability
        if is_selected:
            self.description.append(name)
        return is_selected

    def add_mosaic_tile(self):
        if self.rng.random() < 0.5:
            mask = self.col > self.col_count * self.rng.uniform(0.2, 0.8)
        else:
            mask = self.row > self.row_count / 2
        second_scene = create_synthetic_scene(self.band_count, self.row_count, self.col_count, self.rng)
        band_gain = self.rng.normal(1, 0.02, (self.band_count, 1, 1))
        self.truth[:, mask] = (second_scene * band_gain)[:, mask]
        self.noise_scale_map[mask] = self.draw_log_uniform(0.3, 3)
        self.feature_masks["mosaic tile"] = mask

    def add_reference_panel(self):
        top_rows = self.row < self.rng.integers(3, 12)
        vertical_bar = abs(self.col - self.rng.integers(self.col_count)) < 4
        disk = np.hypot(self.row - 12, self.col - 15) < 4
        mask = (top_rows, vertical_bar, disk)[self.rng.integers(3)]
        self.truth[:, mask] = self.rng.uniform(1, 2) + 0.1 * np.sin(np.linspace(0, 3, self.band_count))[:, None]
        self.feature_masks["panel"] = mask

    def add_dark_border(self):
        radius = np.hypot(self.row / self.row_count - 0.5, self.col / self.col_count - 0.5)
        mask = radius > self.rng.uniform(0.13, 0.5)
        self.truth[:, mask] = 0.01
        self.noise_scale_map[mask] = self.rng.choice([0.2, 1])
        self.feature_masks["dark border"] = mask

    def add_poisson_noise(self):
        self.truth = self.truth * self.draw_log_uniform(0.3, 3000)
        self.description.append(f"mean count {self.truth.mean():.2g}")
        self.noisy = self.rng.poisson(np.maximum(self.truth, 0)).astype(float)

    def add_gaussian_noise(self):
        median_std = self.draw_log_uniform(0.001, 0.15)
        log_std_spread = self.rng.choice([0, 0.5])
        noise_std = median_std * np.exp(self.rng.normal(0, log_std_spread, (self.band_count, 1, 1)))
        self.description.append(f"noise std {noise_std.mean():.2g}")
        self.noisy = self.truth + noise_std * self.noise_scale_map * self.rng.standard_normal(self.truth.shape)

    def add_lower_clipping(self):
        lower_bound = np.quantile(self.truth, self.rng.uniform(0.03, 0.3), (1, 2), keepdims=True)
        lower_bound[self.rng.random(self.band_count) < 0.5] = -np.inf
        self.feature_masks["clipped"] = (self.truth <= lower_bound).any(0)
        self.noisy = np.maximum(self.noisy, lower_bound)
        self.truth = np.maximum(self.truth, lower_bound)

    def add_saturation(self):
        upper_bound = np.ceil(np.quantile(self.truth, self.rng.uniform(0.85, 0.999)) * 64) / 64
        self.feature_masks["saturated"] = (self.truth >= upper_bound).any(0)
        self.noisy = np.minimum(self.noisy, upper_bound)
        self.truth = np.minimum(self.truth, upper_bound)

    def add_nodata_pixels(self):
        random_field = ndimage.gaussian_filter(self.rng.standard_normal(self.row.shape), 5)
        cloud_mask = random_field > np.quantile(random_field, 0.7)
        outside_footprint = abs(self.col - self.row / 2 - self.col_count / 4) > self.col_count / 3
        self.noisy[:, cloud_mask if self.rng.random() < 0.5 else outside_footprint] = np.nan

    def add_missing_samples(self):
        self.noisy[self.rng.random(self.noisy.shape) < 0.01] = np.nan
        self.noisy[: self.band_count // 3, : self.row_count // 4] = np.nan

    def add_resampling(self):
        order = self.rng.integers(2)
        zoom = self.rng.choice([1, 1.3, 2])
        angle = self.rng.choice([0, 0.3])
        self.description.append(f"order {order}, zoom {zoom}, angle {angle} rad")
        y = (self.row - self.row_count / 2) / zoom + 0.2
        x = (self.col - self.col_count / 2) / zoom + 0.2
        coordinates = [
            self.row_count / 2 + y * np.cos(angle) - x * np.sin(angle),
            self.col_count / 2 + y * np.sin(angle) + x * np.cos(angle),
        ]

        def warp_image(image, interpolation_order):
            return ndimage.map_coordinates(image.astype(float), coordinates, order=interpolation_order, cval=np.nan)

        self.noisy = np.array([warp_image(band, order) for band in self.noisy])
        self.truth = np.array([warp_image(band, order) for band in self.truth])
        self.feature_masks = {name: warp_image(mask, 0) == 1 for name, mask in self.feature_masks.items()}

    def build_regions(self):
        """Return the masks of each feature, its complement, a 3 x 3 grid of blocks, and 8 groups of bands."""
        block_indices = self.row * 3 // self.row_count * 3 + self.col * 3 // self.col_count
        group_indices = (np.arange(self.band_count) * 8 // self.band_count)[:, None, None]
        regions = dict(self.feature_masks)
        regions |= {f"not {name}": ~mask for name, mask in self.feature_masks.items()}
        regions |= {f"block {index}": block_indices == index for index in range(9)}
        regions |= {f"band group {index}": group_indices == index for index in range(8)}
        return regions


class _StructureBuilder:
    """Adds scene content that resembles sensor artifacts to a `_SceneBuilder`, with draws from a separate `rng`."""

    def __init__(self, scene, rng, probability):
        self.scene = scene
        self.rng = rng
        self.probability = probability
        fine_shape = (scene.row_count * SUPERSAMPLING_FACTOR, scene.col_count * SUPERSAMPLING_FACTOR)
        self.fine_row, self.fine_col = (np.indices(fine_shape) + 0.5) / SUPERSAMPLING_FACTOR - 0.5
        self.psf_std = rng.uniform(0.35, 0.8)  # in pixels

    def select_structure(self, name):
        """Return True with the builder's `probability`, and then add `name` to the description."""
        is_selected = self.rng.random() < self.probability
        if is_selected:
            self.scene.description.append(name)
        return is_selected

    def draw_material(self):
        """Return a (bands, 1, 1) reflectance spectrum with a maximum from 0.1 to 1."""
        spectrum = draw_endmembers(1, self.scene.band_count, self.rng)[0]
        return (spectrum / spectrum.max() * self.rng.uniform(0.1, 1))[:, None, None]

    def draw_emission(self):
        """Return a (bands, 1, 1) spectrum with a peak from 0.05 to 2: a thermal tail or an emission line."""
        band_count = self.scene.band_count
        band = np.arange(band_count)
        if self.rng.random() < 0.5:
            profile = np.exp((band - band[-1]) / band_count * self.rng.uniform(3, 12))
        else:
            # The spectral response has a full width at half maximum of at least 1.2 bands.
            profile = np.exp(-0.5 * ((band - self.rng.uniform(0, band[-1])) / self.rng.uniform(0.5, 3)) ** 2)
        return (0.05 * 40 ** self.rng.random() * profile)[:, None, None]

    def add_objects(self, name, fine_mask):
        """Image the objects in `fine_mask`, a bool array on the fine grid, through the optics and the detector."""
        scene = self.scene
        blurred = ndimage.gaussian_filter(fine_mask.astype(float), self.psf_std * SUPERSAMPLING_FACTOR)
        coverage = blurred.reshape(scene.row_count, SUPERSAMPLING_FACTOR, scene.col_count, -1).mean((1, 3))
        if self.rng.random() < 0.5:
            scene.truth += coverage * (self.draw_material() - scene.truth)
        else:
            scene.description.append("emissive")
            scene.truth += coverage / coverage.max() * self.draw_emission()
        scene.feature_masks[name] = coverage > 0.1 * coverage.max()

    def add_point_objects(self):
        fine_mask = np.zeros(self.fine_row.shape, bool)
        for _ in range(int(40 ** self.rng.random())):
            row, col = self.rng.integers(fine_mask.shape)
            size = self.rng.integers(1, 2 * SUPERSAMPLING_FACTOR + 1)
            fine_mask[row : row + size, col : col + size] = True
        self.add_objects("point objects", fine_mask)

    def draw_angle(self):
        """Return an angle in radians. Two thirds of the draws are aligned with the rows or the columns."""
        return self.rng.choice([0, np.pi / 2, self.rng.uniform(0, np.pi)])

    def add_lines(self):
        fine_mask = np.zeros(self.fine_row.shape, bool)
        angle = self.draw_angle()
        for _ in range(self.rng.integers(1, 7)):
            center = tuple(self.rng.integers(fine_mask.shape))
            y, x = self.fine_row - self.fine_row[center], self.fine_col - self.fine_col[center]
            is_within_width = abs(x * np.cos(angle) - y * np.sin(angle)) < self.rng.uniform(0.2, 1.2)
            half_length = self.rng.choice([self.rng.uniform(8, 40), np.inf])
            fine_mask |= is_within_width & (abs(x * np.sin(angle) + y * np.cos(angle)) < half_length)
        self.add_objects("lines", fine_mask)

    def add_periodic_ground(self):
        """Add crop rows, with a period of 2.5 to 12 pixels, to the whole scene or to one field."""
        scene = self.scene
        angle = self.draw_angle()
        phase = 2 * np.pi * (scene.col * np.cos(angle) - scene.row * np.sin(angle)) / self.rng.uniform(2.5, 12)
        mask = scene.col >= scene.col_count * self.rng.choice([0, self.rng.uniform(0.2, 0.7)])
        coverage = mask * 0.03 * 20 ** self.rng.random() * (1 + np.sin(phase + self.rng.uniform(0, 2 * np.pi))) / 2
        scene.truth += coverage * (self.draw_material() - scene.truth)
        scene.feature_masks["periodic ground"] = mask

    def add_misregistration(self):
        """Shift the bands by up to 1 pixel: those of a second detector, or all in proportion to the band index."""
        scene = self.scene
        band_position = np.linspace(0, 1, scene.band_count)
        if self.rng.random() < 0.5:
            band_position = band_position > self.rng.uniform(0.2, 0.8)
        angle = self.draw_angle()
        max_shift = self.rng.uniform(0.2, 1) * np.array([np.sin(angle), np.cos(angle)])
        for band in np.flatnonzero(band_position):
            shift = band_position[band] * max_shift
            scene.truth[band] = ndimage.shift(scene.truth[band], shift, order=1, mode="nearest")

    def draw_ancillary_band(self):
        """Return the name and the noise-free (rows, cols) image of a band that is not a radiometric measurement."""
        scene = self.scene
        field = ndimage.gaussian_filter(draw_texture(scene.row_count, scene.col_count, self.rng).astype(float), 2)
        field /= field.std()
        images = {
            "QA_PIXEL": 21824 + 456 * (field > 1) + 2048 * (self.rng.random(field.shape) < 0.01),
            "class": np.digitize(field, [-1, -0.3, 0.4, 1.2]) + 1,
            "elevation": 800 + self.rng.uniform(5, 200) * field,
            "view_zenith": 3 + self.rng.uniform(0.01, 0.2) * scene.col + 0.002 * scene.row,
        }
        name = self.rng.choice(list(images))
        return str(name), images[name]

    def append_ancillary_bands(self, scene):
        """Return the `RandomScene` `scene` with up to 3 more bands. They are a region, and are in no other region."""
        images = dict(self.draw_ancillary_band() for _ in range(self.rng.integers(1, 4)))
        scene.description.extend(images)
        bands = np.where(np.isnan(scene.noisy).all(0), np.nan, list(images.values())).astype(np.float32)
        regions = {
            name: np.concatenate([np.broadcast_to(mask, scene.truth.shape), np.zeros(bands.shape, bool)])
            for name, mask in scene.regions.items()
        }
        regions["ancillary bands"] = np.arange(len(scene.truth) + len(bands))[:, None, None] >= len(scene.truth)
        noisy, truth = np.concatenate([scene.noisy, bands]), np.concatenate([scene.truth, bands])
        return scene._replace(noisy=noisy, truth=truth, regions=regions)


def generate_random_scene(seed, has_structures=True):
    """Generate the `RandomScene` of `seed`: 1 to 500 spectral bands, and 28 to 117 pixels along each axis."""
    builder = _SceneBuilder(np.random.default_rng(seed))
    structures = _StructureBuilder(builder, np.random.default_rng([seed, 1]), STRUCTURE_PROBABILITY * has_structures)
    if builder.select_feature("mosaic"):
        builder.add_mosaic_tile()
    if structures.select_structure("periodic ground"):
        structures.add_periodic_ground()
    if structures.select_structure("lines"):
        structures.add_lines()
    if structures.select_structure("point objects"):
        structures.add_point_objects()
    if structures.select_structure("misregistration"):
        structures.add_misregistration()
    if builder.select_feature("panel"):
        builder.add_reference_panel()
    if builder.select_feature("dark border"):
        builder.add_dark_border()
    if builder.select_feature("Poisson noise", 0.3):
        builder.add_poisson_noise()
    else:
        builder.add_gaussian_noise()
        if builder.select_feature("lower clipping"):
            builder.add_lower_clipping()
    if builder.select_feature("saturation"):
        builder.add_saturation()
    if builder.select_feature("no-data pixels"):
        builder.add_nodata_pixels()
    if builder.select_feature("missing samples", 0.1):
        builder.add_missing_samples()
    if builder.select_feature("resampling"):
        builder.add_resampling()
    unit_scale = builder.draw_log_uniform(1e-3, 1e4)
    rows_per_chunk = builder.rng.choice([2, 6, 10, 1000])
    scene = RandomScene(
        noisy=(builder.noisy * unit_scale).astype(np.float32),
        truth=builder.truth * unit_scale,
        regions=builder.build_regions(),
        chunk_sample_count=int(builder.band_count * builder.col_count * rows_per_chunk),
        description=builder.description,
    )
    return structures.append_ancillary_bands(scene) if structures.select_structure("ancillary bands") else scene


def denoise_scene(scene):
    """Denoise `scene.noisy` on one thread, with the scene's chunk size. Return a (bands, rows, cols) float32 array."""
    settings = hsiclean.Settings(threads=1, block_sizes=BlockSizes(chunk_samples=scene.chunk_sample_count))
    return hsiclean.denoise(scene.noisy, settings, axes="bands,rows,cols")


def score_output(scene, output):
    """Compare the errors of `output` and of `scene.noisy`, over the samples that are valid in the input.

    Parameters
    ----------
    scene : a `RandomScene`.
    output : (bands, rows, cols) float array, in the units of the scene. NaN at a valid sample is an infinite error.

    Returns
    -------
    A `SceneScore`.
    """
    input_error = (scene.noisy - scene.truth) ** 2 + (RELATIVE_ROUNDING_ERROR * scene.truth) ** 2
    output_error = np.where(np.isnan(output), np.inf, (output - scene.truth) ** 2)
    valid_mask = np.isfinite(input_error)

    def compute_error_ratio(mask):
        # The constant covers a region whose ground truth is 0 and has no noise.
        return float(output_error[mask].sum() / (input_error[mask].sum() + 1e-300))

    error_ratios = {}
    for name, region_mask in scene.regions.items():
        mask = region_mask & valid_mask
        if np.count_nonzero(mask) >= MIN_REGION_SAMPLE_COUNT:
            error_ratios[name] = compute_error_ratio(mask)
    # Copying an ancillary band is no gain, although its input error includes the allowance for rounding.
    gain_db = -10 * math.log10(compute_error_ratio(valid_mask & ~scene.regions.get("ancillary bands", np.False_)))
    return SceneScore(error_ratios, gain_db, np.array_equal(np.isnan(output), np.isnan(scene.noisy)))


def main():
    seeds = range(*map(int, sys.argv[1:]))
    scores = []
    for seed in seeds:
        scene = generate_random_scene(seed)
        score = score_output(scene, denoise_scene(scene))
        scores.append(score)
        if not score.preserves_nodata:
            print(seed, "has a different no-data mask after denoising", flush=True)
        if score.degraded_regions:
            print(seed, ", ".join(scene.description), score.degraded_regions, flush=True)
    failure_count = sum(bool(score.degraded_regions) for score in scores)
    print(f"{failure_count} of {len(seeds)} scenes have a degraded region")
    print(f"worst error ratio: {max(score.worst_error_ratio for score in scores):.2f}")
    print(f"mean gain: {np.mean([score.gain_db for score in scores]):.2f} dB")


if __name__ == "__main__":
    main()
