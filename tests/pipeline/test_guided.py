"""Denoising with a guide image."""

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene, load_cube, save_cube

import hsiclean

ONE_BAND = slice(35, 36)
ALL_BANDS = slice(None)


@pytest.fixture(scope="module")
def clean_cube():
    return create_clean_scene(40, 128, 128, seed=6)


@pytest.fixture(scope="module")
def guide(clean_cube):
    """Three noiseless broad bands, each the mean of eight of the first 24 bands."""
    return np.stack([bands.mean(0) for bands in np.split(clean_cube[:24], 3)])


def measure_guide_gain(clean, noise_std, guide):
    """Return the PSNR with the guide minus that without it, in dB."""
    cube = add_gaussian_noise(clean, noise_std)
    guided_psnr = compute_mean_psnr(hsiclean.denoise(cube, guide=guide), clean)
    return guided_psnr - compute_mean_psnr(hsiclean.denoise(cube), clean)


# The required gains are empirical. A cube gains less, because its bands already guide each other.
@pytest.mark.parametrize(("bands", "min_gain_db"), [(ONE_BAND, 2), (ALL_BANDS, 1.5)], ids=["one_band", "all_bands"])
def test_guide_increases_psnr(clean_cube, guide, bands, min_gain_db):
    assert measure_guide_gain(clean_cube[bands], 0.15, guide) > min_gain_db


def test_result_is_invariant_to_guide_scale_and_offset(clean_cube, guide):
    cube = add_gaussian_noise(clean_cube[-1], 0.1)
    rescaled_guide = guide * np.float32([1e4, -3, 1e-3])[:, None, None] + np.float32([500, 2, 0])[:, None, None]
    difference = hsiclean.denoise(cube, guide=rescaled_guide) - hsiclean.denoise(cube, guide=guide)
    # 5% of the noise. The results are not equal, because a negative scale can flip a principal component's sign.
    assert difference.std() < 0.005


@pytest.mark.parametrize("bands", [ONE_BAND, ALL_BANDS], ids=["one_band", "all_bands"])
@pytest.mark.parametrize("noise_std", [0.02, 0.15])
@pytest.mark.parametrize("defect", ["misregistered", "unrelated", "constant"])
def test_defective_guide_costs_less_than_0_2_db(clean_cube, guide, bands, noise_std, defect):
    defective_guides = {
        "misregistered": np.roll(guide, 2, 2),
        "unrelated": create_clean_scene(3, 128, 128, 9),
        "constant": np.zeros_like(guide),
    }
    # 0.2 dB is 5% of the squared error.
    assert measure_guide_gain(clean_cube[bands], noise_std, defective_guides[defect]) > -0.2


@pytest.mark.parametrize("method", ["dibd", "cdl"])
@pytest.mark.parametrize("bands", [ONE_BAND, slice(20, 40)], ids=["one_band", "20_bands"])
def test_result_is_unguided_where_guide_has_no_data(clean_cube, guide, method, bands):
    clean = clean_cube[bands, :64]
    partial_guide = guide[:, :64].copy()
    partial_guide[:, :, 64:] = np.nan
    cube = add_gaussian_noise(clean, 0.15)
    unguided = hsiclean.denoise(cube)
    difference = hsiclean.denoise(cube, hsiclean.Settings(method=method), guide=partial_guide) - unguided
    unguided_error_std = (unguided - clean).std()
    # The two halves share their loadings and noise estimate, so the half without a guide changes a little too. The
    # bounds are empirical, and a factor of 2 apart.
    assert difference[..., 64:].std() < 0.15 * unguided_error_std
    assert difference[..., :64].std() > 0.3 * unguided_error_std


@pytest.mark.parametrize("method", ["dibd", "cdl", "cdl-group"])
def test_command_denoises_with_each_method(hsiclean, tmp_path, clean_cube, guide, method):
    clean = clean_cube[-1:, :64, :64]
    save_cube(tmp_path / "in.tif", add_gaussian_noise(clean, 0.1))
    save_cube(tmp_path / "guide.hdr", guide[:, :64, :64].copy())
    hsiclean("denoise", "in.tif", "out.tif", "--guide", "guide.hdr", "--method", method)
    output, _ = load_cube(tmp_path / "out.tif")
    # The input has 20 dB, so this requires half of its error amplitude.
    assert compute_mean_psnr(output, clean) > 26


def test_cdl_without_guide_is_a_usage_error(hsiclean, tmp_path):
    save_cube(tmp_path / "in.tif", add_gaussian_noise(create_clean_scene(1)))
    assert "requires --guide" in hsiclean("denoise", "in.tif", "out.tif", "--method", "cdl", status=2).stderr
