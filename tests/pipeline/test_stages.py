"""The stage boundaries: each stage reads its arguments, and writes only to `out`."""

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene

import hsiclean
from hsiclean.core.masks import FULL_SLICE, create_masked_cube
from hsiclean.core.parallel import ThreadPool, create_thread_pool
from hsiclean.denoisers.engines import get_engine
from hsiclean.denoisers.tiler import Tiler
from hsiclean.pipeline.denoising import denoise_components
from hsiclean.pipeline.estimation.imputation import impute_samples
from hsiclean.pipeline.model_fit import estimate_model, initialize_model
from hsiclean.pipeline.options import OutputOptions
from hsiclean.pipeline.projection import project_components
from hsiclean.pipeline.reconstruction import reconstruct_section
from hsiclean.pipeline.recovery.loadings import MAX_EXTRA_PREDICTORS
from hsiclean.pipeline.recovery.recover import recover_features
from hsiclean.pipeline.section import estimate_section_models
from hsiclean.pipeline.validation import validate_residual

SETTINGS = hsiclean.Settings(threads=1)


@pytest.mark.parametrize("band_count", [4, 40])
def test_stages_with_separate_buffers_match_the_in_place_pipeline(band_count):
    cube = add_gaussian_noise(create_clean_scene(band_count, 48, 56))
    expected = hsiclean.denoise(cube, SETTINGS)
    # A write to a stage's input raises an error, and NaN exposes a read of an unwritten part of `out`.
    cube.flags.writeable = False
    output = np.full_like(cube, np.nan)

    with create_thread_pool(SETTINGS.threads) as thread_pool:
        tiler = Tiler(get_engine(SETTINGS, has_guide=False), thread_pool)
        initial_estimate = initialize_model(create_masked_cube(cube), thread_pool)
        estimate = estimate_model(initial_estimate, thread_pool)
        noisy = project_components(estimate, "components", thread_pool)
        noisy.values.flags.writeable = False
        denoised = denoise_components(noisy, estimate.samples.pixel_mask, tiler, thread_pool)
        denoised.values.flags.writeable = False
        workspace = np.full((len(denoised.values) + MAX_EXTRA_PREDICTORS, *cube.shape[1:]), np.nan, np.float32)
        reconstruction = recover_features(estimate, denoised, thread_pool, out=workspace)
        validation = validate_residual(reconstruction, thread_pool)
        reconstruct_section(
            initial_estimate.samples,
            reconstruction,
            validation,
            OutputOptions(),
            thread_pool,
            strength=1,
            nodata=None,
            out=output,
        )

    assert validation.reasons == []
    assert np.array_equal(output, expected)


@pytest.mark.parametrize("cols", [FULL_SLICE, slice(10, 40), np.array([3, 11, 30, 31])], ids=["all", "slice", "array"])
def test_dead_columns_get_their_conditional_mean(cols):
    cube = add_gaussian_noise(create_clean_scene(80, 48, 56))
    dead_bands, dead_cols = [5, 6, 40, 70], [11, 11, 11, 30]
    cube[dead_bands, :, dead_cols] = 0.3
    (samples, model), *_ = estimate_section_models(create_masked_cube(cube), ThreadPool())
    assert model.columns.dead_mask[dead_bands, dead_cols].all()

    whitened = model.whiten_chunk(samples.get_chunk(slice(4, 10), cols))
    imputed = impute_samples(model, whitened).values

    basis = model.prior.basis.astype(float)
    covariance = basis @ (model.prior.marginal_variance * basis.T) + np.eye(len(basis))
    for pixel in np.flatnonzero(whitened.missing_mask.any(0)):
        is_dead = whitened.missing_mask[:, pixel]
        weights = np.linalg.solve(covariance[~is_dead][:, ~is_dead], covariance[~is_dead][:, is_dead])
        np.testing.assert_allclose(imputed[is_dead, pixel], whitened.values[~is_dead, pixel] @ weights, atol=1e-3)
