"""Reading of spectra from CSV files and ENVI spectral libraries, and their resampling to a cube's bands."""

import os

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene, save_cube
from spectral.io import envi

from hsiclean.api.signatures import load_protected_spectra
from hsiclean.errors import InputError
from hsiclean.io import Metadata

CENTERS_NM = np.arange(1000.0, 1200, 10)
FWHM_NM = 12
METADATA = Metadata((20, 1, 1), np.dtype("i2"), wavelengths=CENTERS_NM, fwhm=[FWHM_NM] * 20)
METADATA_WITHOUT_WAVELENGTHS = Metadata((20, 1, 1), np.dtype("i2"))
SPECTRUM = np.round(0.3 + 0.2 * np.sin(np.arange(20)), 4)


def format_samples(template, wavelengths=CENTERS_NM, values=SPECTRUM):
    """Concatenate `template` for each sample. Field 0 is the wavelength, 1 the value, and 2 the sample's index."""
    samples = zip(wavelengths, values, strict=True)
    return "".join(template.format(wavelength, value, index) for index, (wavelength, value) in enumerate(samples))


def load_csv_spectra(directory, content, metadata=METADATA, band_indices=None, is_gas=False):
    """Save text or bytes as a CSV file, and return its (spectra, bands) values on the cube's bands."""
    path = directory / "spectra.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    if is_gas:
        return load_protected_spectra(None, path, metadata, band_indices).signatures.gas_absorbances
    return load_protected_spectra(path, None, metadata, band_indices).signatures.material_spectra


def save_library(path, spectra, **header):
    envi.SpectralLibrary(np.array(spectra, np.float32), header).save(str(path.with_suffix("")))
    return path


TWO_COLUMN_CSV = format_samples("{},{}\n")
VALUE_COLUMN_CSV = format_samples("{1}\n")
CSV_DIALECTS = {
    "two_columns": TWO_COLUMN_CSV,
    "bom_and_crlf": "\N{ZERO WIDTH NO-BREAK SPACE}" + format_samples("{},{}\r\n"),
    "cp1252": ("Wellenlänge (µm);Wert\r\n" + format_samples("{};{}\r\n", CENTERS_NM / 1000)).encode("cp1252"),
    "decimal_commas": format_samples("{};{}\n").replace(".", ","),
    "quoted_decimal_commas": format_samples('"{}","{}"\n').replace(".", ","),
    "thousands_separator": format_samples('"{:,.1f}",{}\n'),
    "percent": format_samples("{}\t{:.2%}\n"),
    "titles_and_footnote": (
        "Sample 12,,\nScans,25,\n,,\nWavelength,Kaolinite,\n" + format_samples("{},{},\n") + ",,\nBy us\n"
    ),
    "space_aligned": "# wavelength value\n" + format_samples("  {:10.1f}   {:e}\n"),
    "unsorted": format_samples("{},{}\n", *np.random.default_rng(0).permutation([CENTERS_NM, SPECTRUM], 1)),
    "wavenumbers": "Wavenumber (cm-1),R\n" + format_samples("{},{}\n", 1e7 / CENTERS_NM),
    "pandas": ",value,wavelength,fwhm\n" + format_samples("{2},{1},{0},12\n"),
    "label_column": format_samples("soil,{},{}\n"),
    "spectra_in_rows": "wavelength" + format_samples(",{0}") + "\nsoil" + format_samples(",{1}"),
    "single_column": "value\n" + VALUE_COLUMN_CSV,
    "single_column_with_decimal_commas": format_samples("{1}\r\n").replace(".", ","),
    "single_row": format_samples("{1},"),
    "band_numbers": "band,value\n" + format_samples("{2},{1}\n"),
}


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_csv_dialects_yield_same_spectrum(tmp_path, dialect):
    assert load_csv_spectra(tmp_path, CSV_DIALECTS[dialect]) == pytest.approx(SPECTRUM[None])


@pytest.mark.parametrize("delimiter", [" ", ","])
@pytest.mark.parametrize(
    "rows",
    [[SPECTRUM], [SPECTRUM, SPECTRUM[::-1]], [CENTERS_NM / 1000, SPECTRUM, SPECTRUM[::-1]]],
    ids=["one_spectrum", "two_spectra", "wavelengths_and_two_spectra"],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_numpy_savetxt_output_is_read(tmp_path, rows, delimiter, is_transposed):
    path = tmp_path / "saved.txt"
    np.savetxt(path, np.transpose(rows) if is_transposed else rows, delimiter=delimiter, header="made 2024, run 3")
    assert load_csv_spectra(tmp_path, path.read_bytes()) == pytest.approx(np.array(rows[-2:]))


@pytest.mark.parametrize("template", ["{1}\n", "{} {}\n", "{1},"])
def test_nan_values_keep_their_band_indices(tmp_path, template):
    values = np.where((CENTERS_NM > 1020) & (CENTERS_NM < 1100), SPECTRUM, np.nan)
    (spectrum,) = load_csv_spectra(tmp_path, format_samples(template, values=values))
    assert spectrum == pytest.approx(values, nan_ok=True)


def test_narrow_absorption_line_is_convolved_with_band_responses(tmp_path):
    line_center_nm = 1103
    line_std_nm = 0.1
    wavelengths_nm = np.arange(1040, 1160, 0.02)
    absorbance = np.exp(-0.5 * ((wavelengths_nm - line_center_nm) / line_std_nm) ** 2)
    # The convolution of two Gaussians is a Gaussian whose variance is the sum of theirs.
    convolved_std_nm = np.hypot(FWHM_NM / 2.3548, line_std_nm)
    expected = line_std_nm / convolved_std_nm * np.exp(-0.5 * ((CENTERS_NM - line_center_nm) / convolved_std_nm) ** 2)
    (spectrum,) = load_csv_spectra(tmp_path, format_samples("{},{}\n", wavelengths_nm, absorbance), is_gas=True)
    assert spectrum == pytest.approx(expected, abs=2e-5)  # 0.1% of the convolved peak of 0.02, for quadrature error


def test_uncovered_bands_are_nan_for_material_and_zero_for_gas(tmp_path):
    wavelengths_nm = np.r_[1025:1066, 1135:1176]
    content = format_samples("{},{}\n", wavelengths_nm, np.full(wavelengths_nm.size, 0.5))
    is_covered = np.isin(CENTERS_NM, wavelengths_nm)
    (material,) = load_csv_spectra(tmp_path, content)
    assert material == pytest.approx(np.where(is_covered, 0.5, np.nan), nan_ok=True)
    (gas,) = load_csv_spectra(tmp_path, content, is_gas=True)
    # Band 4 is 3 standard deviations from the end of the data, so about 0.2% of its response is not covered.
    assert gas[[0, 4, 10]] == pytest.approx([0, 0.5, 0], abs=0.002)


def test_coarse_spectrum_is_linearly_interpolated(tmp_path):
    (spectrum,) = load_csv_spectra(tmp_path, "1000,1\n1100,2\n1190,2.9\n")
    # The minimum kernel width of 0.001 nm, at a slope of 0.01 per nm, biases the two end bands by less than 1e-5.
    assert spectrum == pytest.approx(1 + (CENTERS_NM - 1000) / 100, abs=1e-4)


@pytest.mark.parametrize(
    "content",
    [TWO_COLUMN_CSV, VALUE_COLUMN_CSV, format_samples("{1}\n", CENTERS_NM[4:12], SPECTRUM[4:12])],
    ids=["wavelengths", "value_per_band", "value_per_selected_band"],
)
def test_spectrum_follows_band_subset(tmp_path, content):
    (spectrum,) = load_csv_spectra(tmp_path, content, band_indices=np.arange(4, 12))
    assert spectrum == pytest.approx(SPECTRUM[4:12])


def test_material_is_converted_to_stored_units_and_gas_is_not():
    scales = np.linspace(0.01, 0.02, 20)
    offset = -3
    metadata = Metadata((20, 1, 1), np.dtype("i2"), scales=scales, offsets=[offset] * 20)
    signatures = load_protected_spectra(SPECTRUM, [list(SPECTRUM)], metadata).signatures
    assert (signatures.material_spectra[0] + signatures.dark_level) * scales + offset == pytest.approx(SPECTRUM)
    assert signatures.dark_level * scales + offset == pytest.approx(0)
    assert signatures.gas_absorbances[0] == pytest.approx(SPECTRUM)


@pytest.mark.parametrize("suffix", [".hdr", ".sli"])
def test_deleted_library_channels_are_nan(tmp_path, suffix):
    spectra = np.array([SPECTRUM, 2 * SPECTRUM])
    spectra[0, 3] = -1.23e34
    path = save_library(tmp_path / f"soils{suffix}", spectra, wavelength=CENTERS_NM / 1000)
    result = load_protected_spectra(path, None, METADATA)
    assert result.signatures.material_spectra == pytest.approx(np.where(spectra < 0, np.nan, spectra), nan_ok=True)
    assert {file.name for file in result.files} == {"soils.hdr", "soils.sli"}


# Lines such as 300,41 whose integer parts are unordered and mostly distinct, and whose fractions have no leading zero.
AMBIGUOUS_COMMA_CSV = format_samples("{:.2f}\n", 1001 * SPECTRUM + 0.11).replace(".0", ".1").replace(".", ",")
INVALID_CSV_CASES = {
    "disjoint_wavelengths": (format_samples("{},{}\n", CENTERS_NM + 900), "spans 1900 to 2090 nm"),
    "wrong_length": (VALUE_COLUMN_CSV + "0.5\n", "21 values and no wavelengths, and the cube has 20 bands"),
    "all_zero": (format_samples("{},0\n"), "zero or unknown in every band"),
    "prose": ("Dear all,\nhere it is.\n", "contains no numbers"),
    "all_nan": ("nan\n" * 20, "contains no numbers"),
    "empty": ("", "contains no numbers"),
    "text_in_first_value": ("ca. " + TWO_COLUMN_CSV, "line 1 .* 'ca. 1000.0'"),
    "letter_in_number": (TWO_COLUMN_CSV.replace("1050.0", "1O50"), "line 6 .* '1o50'"),
    "only_wavelengths": ("wavelength\n" + format_samples("{}\n"), "no column of values"),
    "utf16": (TWO_COLUMN_CSV.encode("utf-16"), "UTF-16"),
    "mixed_decimal_marks": ("990;0,5\n1.000;0,5\n1.010;0,6\n", "one decimal mark"),
    "ambiguous_comma": (AMBIGUOUS_COMMA_CSV, "one number or two"),
    "ambiguous_first_column": (format_samples("{},{}\n", np.sort(SPECTRUM)), "wavelengths or a spectrum"),
    "too_many_spectra": (format_samples("{}" + ",1" * 6 + "\n"), "limit for 20 bands is 5.*Select fewer"),
}


@pytest.mark.parametrize("case", INVALID_CSV_CASES)
def test_invalid_csv_is_rejected_with_cause(tmp_path, case):
    content, pattern = INVALID_CSV_CASES[case]
    with pytest.raises(InputError, match=pattern):
        load_csv_spectra(tmp_path, content)


def test_csv_with_wavelengths_is_rejected_for_cube_without_wavelengths(tmp_path):
    with pytest.raises(InputError, match="the cube has no wavelengths"):
        load_csv_spectra(tmp_path, TWO_COLUMN_CSV, METADATA_WITHOUT_WAVELENGTHS)


def test_image_truncated_library_and_missing_file_are_rejected(tmp_path):
    image = save_cube(tmp_path / "image.hdr", add_gaussian_noise(create_clean_scene(20, 8, 8)))
    truncated_library = save_library(tmp_path / "truncated.sli", [SPECTRUM])
    os.truncate(truncated_library, 40)
    patterns_by_path = {
        image: "is an image",
        truncated_library: "cannot read .* as an ENVI spectral library",
        tmp_path / "missing.csv": "does not exist",
    }
    for path, pattern in patterns_by_path.items():
        with pytest.raises(InputError, match=pattern):
            load_protected_spectra(path, None, METADATA)


def test_library_with_more_than_32_spectra_is_rejected(tmp_path):
    path = save_library(tmp_path / "soils.sli", [SPECTRUM] * 40)
    with pytest.raises(InputError, match="limit for 400 bands is 32"):
        load_protected_spectra(path, None, Metadata((400, 1, 1), np.dtype("i2")))


def test_library_larger_than_32_mib_is_rejected(tmp_path):
    path = save_library(tmp_path / "soils.sli", [SPECTRUM])
    os.truncate(path, (32 << 20) + 1)  # extends the file
    with pytest.raises(InputError, match="exceeds the limit of 32 MiB"):
        load_protected_spectra(path, None, METADATA)
