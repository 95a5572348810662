"""`--keep` and `--keep-gas`, from the command line and from Python."""

import json

import numpy as np
import pytest
import xarray as xr
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

from hsiclean import HsicleanError, denoise, denoise_file

BAND_COUNT = 32
NOISE_STD = 0.02
CLEAN_CUBE = create_clean_scene(BAND_COUNT, 48, 48)
NOISY_CUBE = add_gaussian_noise(CLEAN_CUBE, NOISE_STD)
WAVELENGTHS_NM = np.linspace(2000, 2310, BAND_COUNT)
# Uncorrelated between bands, so that most of it lies outside the subspace of the scene's smooth spectra.
TARGET_SPECTRUM = np.random.default_rng(5).uniform(0, 1, BAND_COUNT)
TARGET_PIXEL = np.s_[:, 24, 24]


def compute_matched_filter_score(spectrum, signature):
    """Project `spectrum` onto the part of `signature` outside the scene's subspace, in noise standard deviations."""
    scene_basis = np.linalg.svd(CLEAN_CUBE.reshape(BAND_COUNT, -1), full_matrices=False)[0][:, :12]
    orthogonal_signature = signature - scene_basis @ (scene_basis.T @ signature)
    return orthogonal_signature @ spectrum / np.linalg.norm(orthogonal_signature) / NOISE_STD


@pytest.mark.parametrize(("option", "provenance_key"), [("--keep", "keep"), ("--keep-gas", "keep_gas")])
def test_keep_preserves_score_of_3_sigma_target(hsiclean, tmp_path, option, provenance_key):
    target_score = 3
    signature = TARGET_SPECTRUM if option == "--keep" else -TARGET_SPECTRUM * CLEAN_CUBE.mean((1, 2))
    cube = NOISY_CUBE.copy()
    score_deficit = target_score - compute_matched_filter_score(cube[TARGET_PIXEL], signature)
    cube[TARGET_PIXEL] += score_deficit / compute_matched_filter_score(signature, signature) * signature
    scales = np.linspace(1, 1.5, BAND_COUNT)[:, None, None]
    offsets = np.linspace(-1, 1, BAND_COUNT)[:, None, None]
    stored_cube = ((cube - offsets) / scales).astype(np.float32)
    save_cube(
        tmp_path / "in.hdr", stored_cube, wavelengths=WAVELENGTHS_NM, scales=scales.ravel(), offsets=offsets.ravel()
    )
    # The file is in micrometers, in descending order, and in an arbitrary scale.
    np.savetxt(tmp_path / "target.csv", np.c_[WAVELENGTHS_NM / 1000, 50 * TARGET_SPECTRUM][::-1], delimiter=",")

    summary = json.loads(hsiclean("denoise", "in.hdr", "out.tif", option, tmp_path / "target.csv", "--json").stdout)
    stored_result, metadata = load_cube(tmp_path / "out.tif")
    result = stored_result * scales + offsets
    # The score stays within 20% with the option. Without it, less than half remains.
    assert compute_matched_filter_score(result[TARGET_PIXEL], signature) == pytest.approx(target_score, rel=0.2)
    assert abs(compute_matched_filter_score(denoise(cube)[TARGET_PIXEL], signature)) < target_score / 2
    assert summary["kept_spectra"] == 1
    assert f'"{provenance_key}": ["target.csv"]' in metadata.provenance["settings"]


@pytest.fixture
def spectrum_path(tmp_path):
    np.savetxt(tmp_path / "target.csv", np.c_[WAVELENGTHS_NM, TARGET_SPECTRUM])
    return tmp_path / "target.csv"


def test_keep_gives_same_result_from_array_and_file(tmp_path, spectrum_path):
    tolerance = 1e-5  # about 100 float32 rounding errors of values up to 1
    expected = denoise(NOISY_CUBE[2:], keep=TARGET_SPECTRUM[2:])
    assert not np.array_equal(expected, denoise(NOISY_CUBE[2:]))
    data_array = xr.DataArray(NOISY_CUBE, dims=("band", "y", "x"), coords={"wavelength": ("band", WAVELENGTHS_NM)})
    assert denoise(data_array[2:], keep=[spectrum_path]).values == pytest.approx(expected, abs=tolerance)
    denoise_file(save_cube(tmp_path / "in.tif", NOISY_CUBE), tmp_path / "out.tif", keep=TARGET_SPECTRUM, bands="3-")
    assert load_cube(tmp_path / "out.tif")[0] == pytest.approx(expected, abs=tolerance)


def test_keep_gas_rejects_spectra_that_do_not_match_cube(spectrum_path):
    invalid_arguments = [
        (spectrum_path, "no wavelengths"),
        (TARGET_SPECTRUM[1:], "31 values"),
        ({"a": 1}, "a file, or a numeric array"),
    ]
    for argument, message_pattern in invalid_arguments:
        with pytest.raises(HsicleanError, match=message_pattern):
            denoise(NOISY_CUBE, keep_gas=argument)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("denoise in.tif out.tif --keep short.csv", "3 values"),
        ("batch in.tif --out-dir out --keep-gas missing.csv", "does not exist"),
        ("denoise in.tif out.tif --keep valid.csv --report valid.csv --overwrite", "destroy"),
    ],
)
def test_spectra_file_error_leaves_no_output(hsiclean, tmp_path, arguments, expected_message):
    save_cube(tmp_path / "in.tif", NOISY_CUBE)
    np.savetxt(tmp_path / "short.csv", TARGET_SPECTRUM[:3])
    np.savetxt(tmp_path / "valid.csv", TARGET_SPECTRUM)
    assert expected_message in hsiclean(*arguments.split(), status=1).stderr
    assert {path.name for path in tmp_path.iterdir()} == {"in.tif", "short.csv", "valid.csv"}
