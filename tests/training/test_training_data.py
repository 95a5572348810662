"""Sources, scenes and batches for training."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from cubes import create_clean_scene, save_cube
from scipy import ndimage

from hsiclean.core.windows import Window
from hsiclean.denoisers.band_groups import MAX_COMPONENT_SNR
from hsiclean.training.corpus import Corpus, Source, select_usable_bands
from hsiclean.training.dibd.batches import BatchGenerator, draw_scene
from hsiclean.training.dibd.examples import create_gaussian_scene
from hsiclean.training.dibd.patches import extract_band_patch
from hsiclean.training.dibd.presets import PRESETS
from hsiclean.training.sources import open_sources


def test_constant_noise_only_and_incomplete_bands_are_excluded():
    cube = ndimage.gaussian_filter(create_clean_scene(6), (0, 1, 1))
    cube[1] = 0
    cube[2] = np.random.default_rng(0).random((64, 64))
    cube[4, 3, 3] = np.nan
    assert np.array_equal(select_usable_bands(cube), cube[[0, 3, 5]])


@pytest.mark.parametrize("name", ["a.hdr", "b.tif", "c.mat", "d.npy"])
def test_uncached_source_reads_same_window_as_cached_source(tmp_path, name):
    save = np.save if name.endswith(".npy") else save_cube
    save(tmp_path / name, create_clean_scene(16, 32, 32))
    (cached,) = open_sources([tmp_path / name], None)
    (uncached,) = open_sources([tmp_path / name], None, max_cache_bytes=0)
    assert np.array_equal(cached.read(Window(3, 5, 9, 11)), uncached.read(Window(3, 5, 9, 11)))


def test_source_returns_nan_for_nodata(tmp_path):
    raw_values = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    (source,) = open_sources([save_cube(tmp_path / "in.tif", raw_values, nodata=7)], None)
    np.testing.assert_array_equal(source.read(Window(0, 0, 3, 4)), np.where(raw_values == 7, np.nan, raw_values))


def test_uncorrected_band_batches_contain_impulses_and_correlated_bands():
    preset = replace(PRESETS["dibd-paper"], batch_size=4, patch_size=32, uncorrected_fraction=1)
    corpus = Corpus([Source.from_array("clean", create_clean_scene(40))])
    generator = BatchGenerator(partial(draw_scene, corpus, preset), preset, seed=0)
    batches = [generator.get_batch(step, "complex") for step in range(10)]
    errors = np.concatenate([(batch.values - batch.target).reshape(-1, 32 * 32) for batch in batches])
    standardized = (errors - errors.mean(1, keepdims=True)) / errors.std(1, keepdims=True)
    # The kurtosis of 1024 Gaussian samples is 3, with a standard error of 0.15.
    assert (standardized**4).mean(1).max() > 4
    targets = [patch for batch in batches for patch in batch.target if len(patch) > 8]
    correlations = [np.diag(np.corrcoef(patch.reshape(len(patch), -1)), 1).mean() for patch in targets]
    assert np.median(correlations) > 0.8  # random signs per band would give 0


def test_band_patch_of_nearly_clean_scene_is_attenuated():
    rng = np.random.default_rng(0)
    scene = create_gaussian_scene(create_clean_scene(20), np.full(20, 1e-4, np.float32), "bands", False, rng)
    patch = extract_band_patch(scene, np.arange(20), 64, rng)
    max_component_std = np.sqrt(np.linalg.eigvalsh(np.cov(patch.values.reshape(20, -1))).max())
    # The attenuation is estimated from a quarter of these pixels.
    assert max_component_std == pytest.approx(MAX_COMPONENT_SNR, rel=0.2)
