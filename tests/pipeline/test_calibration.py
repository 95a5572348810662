"""The values that calibration gives for imperfect references and detectors, through the array API."""

from dataclasses import replace

import numpy as np
import pytest
from captures import (
    BAND_COUNT,
    COL_COUNT,
    FULL_SCALE,
    NO_DENOISING,
    REFLECTANCE,
    ROW_COUNT,
    assert_is_reflectance,
    compute_rms,
    create_camera,
)

from hsiclean import Flag, HsicleanError, Settings, Window, denoise
from hsiclean.pipeline.calibration.fit import References, fit_calibration
from hsiclean.pipeline.calibration.references import create_array_source
from hsiclean.settings import BlockSizes

CAMERA = create_camera()
NOISY_CAMERA = create_camera(noise_std=20)


def calibrate(raw, dark, white, **options):
    return denoise(raw, NO_DENOISING, dark=dark, white=white, axes="bands,rows,cols", flags=True, **options)


def compute_stripes(camera, raw, dark, white, strength=1):
    """Return the (bands, cols) error that the fitted calibration has for a reflectance of 0.5."""
    scene, *references = (create_array_source(cube.astype(np.float32)) for cube in (raw, dark, white))
    calibration = fit_calibration(
        scene, References(*references, None, np.ones(BAND_COUNT)), Settings(strength=strength)
    )
    gray = (camera.dark + 0.5 * camera.response).astype(np.float32)
    calibration.apply(gray, Window(0, 0, 1, COL_COUNT))
    return gray[:, 0] - 0.5


@pytest.mark.parametrize("line_count", [1, 2, ROW_COUNT, 700])
def test_references_may_have_any_line_count(line_count):
    result = calibrate(*CAMERA.capture_all(line_count))
    assert_is_reflectance(result.cube)
    assert not result.flags.any()


def test_lines_are_averaged_even_if_they_equal_the_scenes_rows():
    raw, dark, white = NOISY_CAMERA.capture_all(ROW_COUNT)
    dark_mean = dark.mean(1, keepdims=True)
    expected = (raw - dark_mean) / (white.mean(1, keepdims=True) - dark_mean)
    assert compute_rms(calibrate(raw, dark, white).cube - expected) < 1e-4


def test_constant_references_are_not_saturated():
    raw = (100 + 3900 * REFLECTANCE).round().astype(np.uint16)
    frame = np.ones((BAND_COUNT, COL_COUNT))
    assert_is_reflectance(calibrate(raw, 100 * frame, 4000 * frame).cube)


def test_dark_alone_is_subtracted():
    raw, dark, _ = CAMERA.capture_all()
    np.testing.assert_array_equal(calibrate(raw, dark, None).cube, raw - CAMERA.dark)


@pytest.mark.parametrize("line_count", [3, 100])
def test_outliers_in_references_are_ignored(line_count):
    raw, dark, white = NOISY_CAMERA.capture_all(line_count)
    expected_error = compute_rms(compute_stripes(NOISY_CAMERA, raw, dark, white, strength=0))
    rng = np.random.default_rng(3)
    dark[:, 1][rng.random(dark[:, 1].shape) < 0.05] = 60000
    white[:, 0, 10:14] //= 2  # dust that passes under the camera
    white[:, 2, 20] = FULL_SCALE
    assert compute_rms(compute_stripes(NOISY_CAMERA, raw, dark, white, strength=0)) < 1.1 * expected_error


def test_lines_beside_the_panel_are_ignored():
    raw, dark, white = CAMERA.capture_all(ROW_COUNT)
    white[:, 14:] = CAMERA.capture(0.3)[:, 14:]
    assert_is_reflectance(calibrate(raw, dark, white).cube)


# With gains that are equal to 0.1%, nearly all of a reference's detail is noise. With 5%, it must stay.
@pytest.mark.parametrize(("gain_std", "max_error_ratio"), [(0.001, 0.7), (0.05, 1.02)])
def test_noise_of_one_line_references_is_filtered(gain_std, max_error_ratio):
    camera = create_camera(noise_std=20, gain_std=gain_std)
    errors = [compute_rms(compute_stripes(camera, *camera.capture_all(1), strength)) for strength in (0, 1)]
    assert errors[1] < max_error_ratio * errors[0]


def test_spikes_in_one_line_references_are_removed_and_hot_detectors_are_corrected():
    camera = create_camera(noise_std=5, gain_std=0.005)
    camera.dark[6, 0, 8] += 500
    camera.response[9, 0, 30] *= 0.6
    raw, dark, white = camera.capture_all(1)
    dark[4, 0, 20] += 500
    white[12, 0, 35] += 900
    white[0, 0, 15] -= 400
    assert abs(compute_stripes(camera, raw, dark, white)).max() < 0.03  # each would be a stripe of more than 0.1


@pytest.mark.parametrize("averaged_frame_count", [1, 16])
def test_no_more_than_the_measured_noise_is_removed(averaged_frame_count):
    """Texture that one band has is indistinguishable from noise, except by the references, unless they are averages."""
    reflectance = REFLECTANCE.copy()
    reflectance[12] += np.random.default_rng(5).normal(0, 0.02, reflectance[12].shape)
    _, dark, white = NOISY_CAMERA._replace(noise_std=20 / averaged_frame_count**0.5).capture_all(20)
    result = denoise(NOISY_CAMERA.capture(reflectance), Settings(threads=1), dark=dark, white=white)
    assert compute_rms(np.delete(result - reflectance, 12, 0)) < 0.005  # the noise is 0.014
    if averaged_frame_count == 1:
        assert compute_rms((result - reflectance)[12]) < 0.008  # the noise in this band is 0.0075


def test_dust_on_the_panel_is_removed_and_dust_on_the_slit_is_corrected():
    camera = create_camera(noise_std=5, gain_std=0.005)
    camera.response[..., 30:32] *= 0.8
    panel = np.ones(COL_COUNT)
    panel[10:13] = 0.8
    stripes = compute_stripes(camera, camera.capture(REFLECTANCE), camera.capture(0, 8, 1), camera.capture(panel, 8, 2))
    assert abs(stripes.mean(0)).max() < 0.01  # either kind of dust is a stripe of 0.1 if it is mistaken for the other


def test_panel_that_covers_part_of_the_line_is_refused():
    raw, dark, _ = NOISY_CAMERA.capture_all()
    white = NOISY_CAMERA.capture(np.where(np.arange(COL_COUNT) < 30, 1, 0.3), 6)
    with pytest.raises(HsicleanError, match="only in columns 0 to 29"):
        calibrate(raw, dark, white)


@pytest.mark.parametrize("kind", ["snapshot", "illumination"])
def test_full_frame_white_is_applied_to_each_pixel(kind):
    camera = create_camera(pattern_row_count=ROW_COUNT) if kind == "snapshot" else CAMERA
    if kind == "illumination":
        camera = camera._replace(response=camera.response * (1 - 0.3 * np.linspace(-1, 1, ROW_COUNT)[:, None] ** 2))
    raw, dark, white = camera.capture_all(ROW_COUNT)
    white[5, 20, 7] = dark[5, 20, 7]
    settings = replace(NO_DENOISING, block_sizes=BlockSizes(max_section_rows=16, max_section_cols=32))
    result = denoise(raw, settings, dark=dark, white=white, flags=True)
    assert np.argwhere(result.flags == Flag.REPLACED).tolist() == [[5, 20, 7]]
    assert abs(result.cube - REFLECTANCE)[5, 20, 7] < 0.03
    assert_is_reflectance(np.where(result.flags, REFLECTANCE, result.cube))


def test_dead_detectors_are_interpolated_and_flagged():
    raw, dark, white = NOISY_CAMERA.capture_all()
    dead_mask = np.zeros((BAND_COUNT, 1, COL_COUNT), bool)
    dead_mask[3, :, 5] = dead_mask[0, :, 0] = dead_mask[10:12, :, 20:22] = True
    dead_mask[15] = dead_mask[..., 40] = True  # a band and a column, which cross
    raw, white = (np.where(dead_mask, NOISY_CAMERA.capture(0, cube.shape[1], 4), cube) for cube in (raw, white))
    raw[7, :, 9] = white[7, :, 9] = FULL_SCALE
    dead_mask[7, :, 9] = True
    result = denoise(raw, Settings(threads=1), dark=dark, white=white, flags=True)
    is_dead = np.broadcast_to(dead_mask, raw.shape)
    assert (result.flags[is_dead] == Flag.REPLACED).all()
    assert (result.flags[~is_dead] == Flag.REPLACED).mean() < 0.001
    assert compute_rms((result.cube - REFLECTANCE)[is_dead]) < 0.02
    assert compute_rms((result.cube - REFLECTANCE)[~is_dead]) < 0.006  # the noise is 0.014


def test_overexposed_white_keeps_the_scenes_measurements():
    camera = create_camera(gain_std=0.005)
    camera = camera._replace(response=1.45 * camera.response)
    raw, dark, white = camera.capture_all()
    result = calibrate(raw, dark, white)
    is_saturated = np.broadcast_to(white[:, :1] == FULL_SCALE, raw.shape)
    assert is_saturated.mean() > 0.1
    np.testing.assert_array_equal(result.flags == Flag.REPLACED, is_saturated)
    assert compute_rms((result.cube - REFLECTANCE)[is_saturated]) < 0.006


def test_saturated_samples_are_flagged_and_unchanged_and_impulses_are_repaired():
    _, dark, white = NOISY_CAMERA.capture_all()
    reflectance = REFLECTANCE.copy()
    reflectance[:, 13:16, 20:24] = 1.8
    raw = NOISY_CAMERA.capture(reflectance)
    is_clipped = raw == FULL_SCALE
    raw[3, 30, 30] = FULL_SCALE
    result = denoise(raw, Settings(threads=1), dark=dark, white=white, flags=True)
    assert (result.flags[is_clipped] == Flag.CLIPPED).all()
    lower_bound = np.broadcast_to((FULL_SCALE - CAMERA.dark) / CAMERA.response, raw.shape)
    np.testing.assert_allclose(result.cube[is_clipped], lower_bound[is_clipped], rtol=0.03)
    assert abs(result.cube - REFLECTANCE)[3, 30, 30] < 0.03


def test_invalid_samples_and_dropped_lines_become_nan():
    raw, dark, white = CAMERA.capture_all()
    raw[:, 9] = 0
    raw[2, 20, 20] = 9999
    white = np.ma.masked_array(white, np.zeros(white.shape, bool))
    white[:, 0] = np.ma.masked
    result = calibrate(raw, dark, white, nodata=9999)
    is_invalid = (raw == 0) | (raw == 9999)
    assert_is_reflectance(result.cube, np.where(is_invalid, np.nan, REFLECTANCE))
    np.testing.assert_array_equal(result.flags == Flag.NO_DATA, is_invalid)


def test_files_in_wrong_roles_are_refused():
    raw, dark, white = CAMERA.capture_all()
    with pytest.raises(HsicleanError, match="not swapped"):
        calibrate(raw, white, dark)
    with pytest.raises(HsicleanError, match="not calibrated already"):
        calibrate(REFLECTANCE, dark, white)
    with pytest.raises(HsicleanError, match="no uniform panel"):
        calibrate(raw, dark, CAMERA.capture(REFLECTANCE[:, ::-1] ** 2))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 3), (2, 1, COL_COUNT), (BAND_COUNT, 3, 2)])
def test_tiny_captures_are_calibrated(shape):
    raw, dark, white = (cube[: shape[0], : shape[1], : shape[2]] for cube in CAMERA.capture_all(ROW_COUNT))
    assert_is_reflectance(calibrate(raw, dark, white).cube, REFLECTANCE[: shape[0], : shape[1], : shape[2]])
