"""The default protection of methane, `--keep-gas methane`, and the recovery of faint plumes of unknown gases."""

import json

import numpy as np
import pytest
import xarray as xr
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

from hsiclean import Flag, HsicleanError, denoise
from hsiclean.api.signatures import load_protected_spectra
from hsiclean.evaluation.simulation.scenes import create_synthetic_scene
from hsiclean.io import Metadata
from hsiclean.io.spectra.methane import METHANE_TABLE_PATH

NOISE_STD = 0.01
WAVELENGTHS_NM = np.arange(1500.0, 2500, 10)
RETRIEVAL_BANDS = (WAVELENGTHS_NM > 2100) & (WAVELENGTHS_NM < 2460)
ROW, COL = np.indices((64, 64))
PLUME_PROFILE = np.exp(-((ROW - 28) ** 2 + (COL - 36) ** 2) / 32)
PLUME_CORE = PLUME_PROFILE > 0.3


def compute_methane_absorbance():
    """Return the table's weighted mean in each band. The width of 11 nm differs from the 10 nm that hsiclean infers."""
    table_wavelengths_nm, table_absorbance = np.loadtxt(METHANE_TABLE_PATH, delimiter=",", skiprows=1).T
    responses = np.exp(-4 * np.log(2) * ((table_wavelengths_nm - WAVELENGTHS_NM[:, None]) / 11) ** 2)
    return responses @ table_absorbance / responses.sum(1)


METHANE_ABSORBANCE = compute_methane_absorbance()


def denoise_with_wavelengths(cube, wavelengths_nm=WAVELENGTHS_NM, **options):
    data_array = xr.DataArray(cube, dims=("band", "y", "x"), coords={"wavelength": ("band", wavelengths_nm)})
    return denoise(data_array, **options)


def retrieve_methane(cube):
    """Return the (rows, cols) concentration from a matched filter with the cube's own covariance."""
    spectra = cube[RETRIEVAL_BANDS].reshape(RETRIEVAL_BANDS.sum(), -1).astype(float)
    mean_spectrum = spectra.mean(1)
    signature = -mean_spectrum * METHANE_ABSORBANCE[RETRIEVAL_BANDS]
    weights = np.linalg.solve(np.cov(spectra), signature)
    return (weights @ (spectra - mean_spectrum[:, None]) / (weights @ signature)).reshape(cube.shape[1:])


def add_methane_plume(cube):
    """Return `cube` with a plume of 3 standard deviations of the retrieval at its center."""
    concentration = 3 * retrieve_methane(cube).std() * PLUME_PROFILE
    return (cube * np.exp(-METHANE_ABSORBANCE[:, None, None] * concentration)).astype(np.float32)


@pytest.fixture(scope="module")
def noisy_cube():
    return add_gaussian_noise(create_clean_scene(len(WAVELENGTHS_NM), 64, 64, seed=3), NOISE_STD)


@pytest.mark.parametrize(("endmember_count", "noise_std"), [(6, 0.01), (40, 0.0003)])
def test_methane_mass_is_retrieved_by_default(endmember_count, noise_std):
    rng = np.random.default_rng(3)
    scene = create_synthetic_scene(len(WAVELENGTHS_NM), 64, 64, rng, endmember_count=endmember_count)
    plume_cube = add_methane_plume(add_gaussian_noise(scene, noise_std))
    output_mass = retrieve_methane(denoise_with_wavelengths(plume_cube).values)[PLUME_CORE].sum()
    # The refitted filter sees other noise. That of the 120 core pixels is 5% of the mass, so this allows 3 deviations.
    assert output_mass == pytest.approx(retrieve_methane(plume_cube)[PLUME_CORE].sum(), rel=0.15)


def test_detected_plume_keeps_its_input_values_except_for_artifacts(noisy_cube):
    cube = add_methane_plume(noisy_cube)
    hot_sample, missing_sample = np.s_[80, 28, 36], np.s_[82, 29, 35]
    cube[hot_sample] = 5
    cube[missing_sample] = np.nan
    result = denoise_with_wavelengths(cube, flags=True)
    output, flags = result.cube.values, np.asarray(result.flags)

    restored_mask = RETRIEVAL_BANDS[:, None, None] & PLUME_CORE
    restored_mask[hot_sample] = restored_mask[missing_sample] = False
    assert np.array_equal(output[restored_mask], cube[restored_mask])
    assert (flags[restored_mask] == Flag.PUT_BACK).all()
    assert np.isnan(output[missing_sample])
    assert not flags[:, 56:].any()


def test_scene_without_methane_is_denoised_as_without_wavelengths(noisy_cube):
    cube = noisy_cube.copy()
    # A surface with a broad absorption in methane's bands, as a carbonate has.
    cube[:, 20:32, 20:32] -= 3 * NOISE_STD * np.exp(-0.5 * ((WAVELENGTHS_NM[:, None, None] - 2320) / 60) ** 2)
    assert np.array_equal(denoise_with_wavelengths(cube).values, denoise(cube))


@pytest.mark.parametrize(
    ("wavelengths_nm", "expected_range_count"),
    [
        (WAVELENGTHS_NM, 2),
        (WAVELENGTHS_NM[::-1] / 1000, 2),
        (np.r_[WAVELENGTHS_NM, 0], 2),
        (np.arange(900, 1700, 5), 1),
        (np.full(20, 2300), 1),
        (np.arange(400, 1000, 5), 0),
        ([490, 560, 665, 842, 1610, 2190], 0),
        ([1210, 1570, 1660, 1730, 2165, 2205, 2260, 2330], 0),
    ],
)
def test_methane_is_protected_only_in_ranges_that_the_bands_resolve(wavelengths_nm, expected_range_count):
    metadata = Metadata((len(wavelengths_nm), 1, 1), np.dtype("f4"), wavelengths=list(wavelengths_nm))
    spectra = load_protected_spectra(None, None, metadata)
    assert spectra.spectrum_count == 0
    assert (len(spectra.signatures.plume_absorbances) if spectra.signatures else 0) == expected_range_count


def test_default_methane_does_not_count_against_spectrum_limit():
    metadata = Metadata((16, 1, 1), np.dtype("f4"), wavelengths=list(WAVELENGTHS_NM[-16:]))
    assert load_protected_spectra(np.eye(16)[:4], None, metadata).spectrum_count == 4


@pytest.mark.parametrize("variant", ["one row", "3 x 3 pixels", "empty absorbing bands", "zero mean", "huge values"])
def test_default_methane_accepts_degenerate_cubes(noisy_cube, variant):
    cube = noisy_cube[:, :24, :24]
    cube = {
        "one row": noisy_cube[:, :1],
        "3 x 3 pixels": cube[:, :3, :3],
        "empty absorbing bands": cube * (WAVELENGTHS_NM < 2100)[:, None, None],
        "zero mean": cube - cube.mean((1, 2), keepdims=True),
        "huge values": cube * np.float32(1e20),
    }[variant]
    assert np.array_equal(denoise_with_wavelengths(cube).values, denoise(cube))


def test_keep_gas_methane_selects_bundled_table(hsiclean, tmp_path, noisy_cube):
    cube = noisy_cube[:, :32, :32]
    save_cube(tmp_path / "in.tif", cube, wavelengths=WAVELENGTHS_NM)
    (tmp_path / "methane").write_text("1\n2\n3\n")
    expected = denoise_with_wavelengths(cube, keep_gas=METHANE_TABLE_PATH).values
    assert np.array_equal(denoise_with_wavelengths(cube, keep_gas="methane").values, expected)

    summary = json.loads(hsiclean("denoise", "in.tif", "out.tif", "--keep-gas", "methane", "--json").stdout)
    hsiclean("batch", "in.tif", "--out-dir", "out", "--keep-gas", "methane")
    assert summary["kept_spectra"] == 1
    for path in (tmp_path / "out.tif", *(tmp_path / "out").glob("*.tif")):
        output, metadata = load_cube(path)
        assert output == pytest.approx(expected, abs=1e-5)  # about 100 float32 rounding errors of values up to 1
        assert '"keep_gas": ["methane"]' in metadata.provenance["settings"]
    assert "3 values" in hsiclean("denoise", "in.tif", "local.tif", "--keep-gas", "./methane", status=1).stderr


def test_keep_gas_methane_requires_wavelengths_that_cover_table(noisy_cube):
    with pytest.raises(HsicleanError, match="no wavelengths"):
        denoise(noisy_cube, keep_gas="methane")
    with pytest.raises(HsicleanError, match=r"methane table spans .* covers none"):
        denoise_with_wavelengths(noisy_cube, WAVELENGTHS_NM / 2.5, keep_gas="methane")


@pytest.mark.parametrize(("band_count", "size"), [(31, 96), (50, 64), (100, 56)])
def test_faint_plume_that_subspace_absorbs_is_retained(band_count, size):
    cube = add_gaussian_noise(create_clean_scene(band_count, size, size, seed=5), NOISE_STD)
    line_profile = np.exp(-0.5 * ((np.arange(band_count) - 0.6 * band_count) / 1.4) ** 2)
    row, col = np.indices((size, size)) - size / 2
    amplitude = 3 * NOISE_STD * np.exp(-(row**2 + col**2) / 50)
    plume = (-line_profile[:, None, None] / np.linalg.norm(line_profile) * amplitude).astype(np.float32)
    response = denoise(cube + plume) - denoise(cube)
    # The plume totals 27 noise standard deviations, so its restored noise is under 4%. This allows 3 times that.
    assert np.sum(response * plume) / np.sum(plume**2) == pytest.approx(1, abs=0.11)
