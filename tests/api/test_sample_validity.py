"""`denoise` with invalid samples, degenerate bands and every data type."""

import numpy as np
import pytest
from cubes import add_gaussian_noise, compute_mean_psnr, create_clean_scene
from hypothesis import given, settings
from hypothesis import strategies as st

import hsiclean
from hsiclean.evaluation.simulation.cases import add_noise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROW_INDICES, COL_INDICES = np.indices((96, 96))
# The fill around a rotated flight line.
BORDER_MASK = abs(COL_INDICES - 24 - ROW_INDICES / 2) > 36
# Invalid pixels may raise the RMS error of the others by at most 3.5%, relative to the same cube without them.
MAX_PSNR_LOSS_DB = 0.3
# Half of the default noise standard deviation, 0.04, which an unprocessed cube would fail.
MAX_ERROR_STD = 0.02


@pytest.mark.parametrize("band_count", [4, 40])
@pytest.mark.parametrize(
    ("fill_value", "nodata"),
    [
        (-9999, -9999),
        (-9999, None),
        (0, None),
        (-0.005, None),
        (np.nan, None),
        (np.inf, None),
        (-3e38, None),
        ("ramp", None),
    ],
)
def test_fill_border_is_unchanged_and_preserves_interior_psnr(band_count, fill_value, nodata):
    clean = create_clean_scene(band_count, 96, 96)
    cube = add_gaussian_noise(clean)
    baseline = hsiclean.denoise(cube)
    cube[:, BORDER_MASK] = np.linspace(-1, -2, band_count)[:, None] if fill_value == "ramp" else fill_value
    result = hsiclean.denoise(cube, nodata=nodata)
    assert np.array_equal(result[:, BORDER_MASK], cube[:, BORDER_MASK], equal_nan=True)
    interior = np.s_[:, ~BORDER_MASK]
    baseline_psnr = compute_mean_psnr(baseline[interior], clean[interior])
    assert compute_mean_psnr(result[interior], clean[interior]) > baseline_psnr - MAX_PSNR_LOSS_DB


@pytest.mark.parametrize("band_count", [3, 40])
def test_constant_edge_lines_are_detected_as_fill(band_count):
    cube = add_gaussian_noise(create_clean_scene(band_count))
    cube[:, 0] = 0
    cube[:, :, -2:] = 0
    assert np.array_equal(hsiclean.denoise(cube) == 0, cube == 0)


@pytest.mark.parametrize("band_count", [5, 40])
@pytest.mark.parametrize("fill_value", [np.nan, -9999])
def test_valid_samples_of_partly_invalid_pixels_are_denoised(band_count, fill_value):
    clean = create_clean_scene(band_count, 96, 96)
    cube = add_gaussian_noise(clean)
    baseline = hsiclean.denoise(cube)
    invalid_mask = np.random.default_rng(0).random(cube.shape) < 0.02
    invalid_mask[1] = True
    invalid_mask[3, :40] = True
    cube[invalid_mask] = fill_value
    result = hsiclean.denoise(cube)
    assert np.array_equal(result[invalid_mask], cube[invalid_mask], equal_nan=True)
    # With 5 bands, 30% of the samples are missing, so the error of a spectral average rises by 1 / sqrt(0.7) = 1.2.
    assert (result - clean)[~invalid_mask].std() < 1.25 * (baseline - clean)[~invalid_mask].std()


def test_masked_array_keeps_mask_and_masked_values():
    clean = create_clean_scene(20, 96, 96)
    cube = np.ma.masked_array(add_gaussian_noise(clean), np.broadcast_to(BORDER_MASK, clean.shape))
    cube.data[:, BORDER_MASK] *= 50
    result = hsiclean.denoise(cube)
    assert np.array_equal(result.mask, cube.mask)
    assert np.array_equal(result.data[cube.mask], cube.data[cube.mask])
    assert (result - clean).std() < MAX_ERROR_STD


def test_constant_and_duplicate_bands_do_not_prevent_denoising():
    clean = create_clean_scene(40)
    cube = add_gaussian_noise(clean)
    cube[5] = 0
    cube[6] = 7.5
    cube[20] = cube[19]
    result = hsiclean.denoise(cube)
    assert np.array_equal(result[5:7], cube[5:7])
    # Projection of 40 bands onto the scene's 10 endmembers alone would gain 6 dB. Spatial denoising must add to that.
    assert compute_mean_psnr(result[25:], clean[25:]) > compute_mean_psnr(cube[25:], clean[25:]) + 8


def test_saturated_region_is_unchanged():
    cube = add_gaussian_noise(create_clean_scene(30, 96, 96))
    cube[:12, 20:50, 30:60] = 1.5
    cube[12:, 20:50, 30:60] += 0.5
    assert (hsiclean.denoise(cube)[:12, 20:50, 30:60] == 1.5).all()


@pytest.mark.parametrize("band_count", [4, 40])
@pytest.mark.parametrize("magnitude", [3e2, 1e8, 1e25])
@pytest.mark.parametrize("affects_all_bands", [False, True])
def test_extreme_outliers_preserve_psnr_of_other_pixels(band_count, magnitude, affects_all_bands):
    clean = create_clean_scene(band_count, 96, 96)
    cube = add_gaussian_noise(clean)
    baseline = hsiclean.denoise(cube)
    rng = np.random.default_rng(0)
    outlier_mask = np.zeros((96, 96), bool)
    for row, col in rng.integers(96, size=(6, 2)):
        outlier_mask[row, col] = True
        affected_bands = np.arange(band_count) if affects_all_bands else rng.integers(band_count, size=1)
        cube[affected_bands, row, col] = magnitude * rng.normal(size=affected_bands.size)
    result = hsiclean.denoise(cube)
    assert np.isfinite(result).all()
    inliers = np.s_[:, ~outlier_mask]
    baseline_psnr = compute_mean_psnr(baseline[inliers], clean[inliers])
    assert compute_mean_psnr(result[inliers], clean[inliers]) > baseline_psnr - MAX_PSNR_LOSS_DB


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">i2", "u4", "i4", "u8", "i8", "f2", ">f4", "f8"])
def test_denoise_preserves_dtype_and_halves_error(dtype):
    clean = 10 + 100 * create_clean_scene(20)
    cube = np.rint(add_gaussian_noise(clean, 4)).clip(0, 127).astype(dtype)
    result = hsiclean.denoise(cube)
    assert result.dtype == cube.dtype
    assert (result - clean).std() < 0.5 * (cube - clean).std()


def test_float64_cube_with_large_offset_keeps_precision():
    offset = 1e9  # float32 resolves only steps of 64 here
    clean = create_clean_scene(20).astype(np.float64)
    result = hsiclean.denoise(offset + add_gaussian_noise(clean).astype(np.float64))
    assert (result - offset - clean).std() < MAX_ERROR_STD


def test_valid_samples_never_become_nodata():
    cube = np.rint(add_gaussian_noise(40 * create_clean_scene(20) - 8, 3)).astype(np.int16)
    assert np.array_equal(hsiclean.denoise(cube, nodata=0) == 0, cube == 0)


def add_sensor_artifacts(clean, rng):
    return add_noise(clean, str(rng.choice(["case5", "pushbroom"])), rng)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([1, 2, 5, 13, 14, 25, 60]),
    st.integers(1, 45),
    st.integers(1, 45),
    st.sampled_from(["noise", "binary", "scene", "sparse", "ramp"]),
    st.sampled_from([0, 0.05, 0.6, 0.97]),
    st.integers(0, 99),
)
def test_arbitrary_small_cube_gives_bounded_result(band_count, row_count, col_count, content, missing_fraction, seed):
    rng = np.random.default_rng(seed)
    shape = (band_count, row_count, col_count)
    generators = {
        "noise": lambda: rng.random(shape),
        "binary": lambda: rng.random(shape).round(),
        "scene": lambda: add_sensor_artifacts(create_clean_scene(*shape, seed), rng),
        "sparse": lambda: rng.random(shape) * (rng.random(shape) < 0.1),
        "ramp": lambda: np.linspace(0, 1, np.prod(shape)).reshape(shape),
    }
    cube = generators[content]().astype(np.float32)
    mask_shape = shape if seed % 2 else shape[1:]  # single samples, or entire pixels
    cube[np.broadcast_to(rng.random(mask_shape) < missing_fraction, shape)] = np.nan
    original_cube = cube.copy()
    result = hsiclean.denoise(cube)
    assert np.array_equal(cube, original_cube, equal_nan=True)
    assert np.array_equal(np.isnan(result), np.isnan(cube))
    # The signal spans 0 to 1, so a change of three times that range indicates divergence.
    assert np.nan_to_num(abs(result - cube)).max() < 3


@pytest.mark.parametrize(
    "array",
    [np.zeros(5), np.zeros((2, 2, 2, 2)), np.zeros((3, 0, 4)), np.zeros((3, 4, 4), complex)],
    ids=["1-d", "4-d", "empty", "complex"],
)
def test_denoise_rejects_invalid_shape_or_dtype(array):
    with pytest.raises(hsiclean.HsicleanError, match="bands, rows, cols"):
        hsiclean.denoise(array)


def test_class_map_band_is_unchanged():
    class_map = (ROW_INDICES // 13 + COL_INDICES // 17) % 5
    cube = np.concatenate([add_gaussian_noise(create_clean_scene(30, 96, 96)), [class_map]])
    assert np.array_equal(hsiclean.denoise(cube)[-1], class_map)
