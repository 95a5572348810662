"""A file with an ambiguous layout or ambiguous metadata is read correctly, or rejected with the cause."""

import gzip

import h5py
import numpy as np
import pytest
import rasterio
import scipy.io
import tifffile
from cubes import add_gaussian_noise, create_clean_scene
from raster_fixtures import (
    INTERLEAVE_AXES,
    edit_header,
    load_metadata,
    load_raster,
    make_cube,
    read_header_numbers,
    save_envi,
    save_gdal,
)

from hsiclean import Settings, denoise_file
from hsiclean.core.windows import Window
from hsiclean.errors import InputError, UsageError
from hsiclean.io import find_rasters, open_raster

CUBE = make_cube()  # 210 bytes
SCENE = add_gaussian_noise(create_clean_scene(30, 64, 72), 0.01)


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize(("dtype", "size_ratio"), [("f4", 2), ("f8", 4)])
def test_envi_binary_with_multiple_of_declared_size_is_rejected(tmp_path, dtype, size_ratio, is_gzipped):
    header = save_envi(tmp_path / "in.hdr", extra_lines=f"file compression = {int(is_gzipped)}")
    content = CUBE.astype(dtype).tobytes()
    header.with_suffix(".img").write_bytes(gzip.compress(content) if is_gzipped else content)
    with pytest.raises(InputError, match=f"{size_ratio} times the 210"):
        open_raster(header)


def pad_frame(content, padding):
    leading_bytes, trailing_bytes = padding
    return b"\xff" * leading_bytes + content + b"\xff" * trailing_bytes


@pytest.mark.parametrize("interleave", INTERLEAVE_AXES)
@pytest.mark.parametrize(("major", "minor"), [((16, 0), (0, 0)), ((0, 0), (3, 1)), ((5, 2), (0, 4))])
def test_envi_frame_offsets_are_skipped(tmp_path, interleave, major, minor):
    offset_lines = (
        "header offset = 3\n"
        f"major frame offsets = {{{major[0]}, {major[1]}}}\n"
        f"minor frame offsets = {{{minor[0]}, {minor[1]}}}"
    )
    header = save_envi(tmp_path / "in.hdr", extra_lines=offset_lines, interleave=interleave)
    content = b"abc"
    for plane in CUBE.transpose(INTERLEAVE_AXES[interleave]):
        minor_frames = [pad_frame(line.tobytes(), minor) for line in plane]
        content += pad_frame(b"".join(minor_frames), major)
    header.with_suffix(".img").write_bytes(content)
    with open_raster(header) as reader:
        assert np.array_equal(reader.read(Window(0, 0, 5, 7)), CUBE)
        assert np.array_equal(reader.read(Window(1, 2, 3, 4)), CUBE[:, 1:4, 2:6])
        assert reader.metadata.assumptions == ()


def test_denoise_command_prints_assumptions_despite_quiet(tmp_path, hsiclean):
    header = save_envi(tmp_path / "in.hdr", extra_lines="wavelength = {1200, 1208, 1216}\nfwhm = {a, b}")
    edit_header(header, "byte order = 0", "")
    stderr = hsiclean("denoise", "in.hdr", "out.tif", "--quiet").stderr
    assert "little-endian" in stderr
    assert "nanometres" in stderr
    assert "'fwhm'" in stderr


def save_hdf5(path, array):
    with h5py.File(path, "w") as file:
        file["array"] = array


# Writers of files that do not declare their axis order, by file name.
UNLABELED_ARRAY_WRITERS = {
    "in.npy": np.save,
    "column-major.npy": lambda path, array: np.save(path, np.asfortranarray(array)),
    "in.mat": lambda path, array: scipy.io.savemat(path, {"array": array}),
    "in.h5": save_hdf5,
    "in.tif": tifffile.imwrite,
    "compressed.tif": lambda path, array: tifffile.imwrite(path, array, compression="zlib"),
}


@pytest.mark.parametrize("name", UNLABELED_ARRAY_WRITERS)
@pytest.mark.parametrize(
    ("axis_order", "axis_labels", "axes_option"),
    [
        ((0, 1, 2), "bands,rows,cols", "chw"),
        ((1, 0, 2), "rows,bands,cols", "bil"),
        ((1, 2, 0), "rows,cols,bands", "rows,cols,bands"),
    ],
)
def test_non_default_axis_order_requires_axes_option(tmp_path, name, axis_order, axis_labels, axes_option):
    path = tmp_path / name
    UNLABELED_ARRAY_WRITERS[name](path, SCENE.transpose(axis_order).copy())
    default_order = (1, 2, 0) if path.suffix == ".mat" else (0, 1, 2)
    if axis_order == default_order:
        assert "--axes" in load_metadata(path).assumptions[0]
    else:
        with pytest.raises(InputError, match=f"--axes {axis_labels}"):
            open_raster(path)
    with open_raster(path, axes=axes_option) as reader:
        assert np.array_equal(reader.read(Window(3, 5, 20, 30)), SCENE[:, 3:23, 5:35])
        assert reader.metadata.assumptions == ()


@pytest.mark.parametrize("axes", ["rows,cols", "y,y,band", "abc", ""])
def test_invalid_axes_option_is_rejected(tmp_path, axes):
    with pytest.raises(UsageError, match="invalid --axes"):
        open_raster(tmp_path / "in.npy", axes=axes)


def test_band_axis_detection_accepts_stripes_noise_and_zeros(tmp_path):
    rng = np.random.default_rng(0)
    striped_scene = SCENE + rng.normal(0, 1, (30, 1, 72))
    for cube in (striped_scene, rng.normal(size=SCENE.shape), np.zeros(SCENE.shape)):
        np.save(tmp_path / "in.npy", cube)
        assert load_metadata(tmp_path / "in.npy").shape == SCENE.shape


def create_dataset_tag_setter(domain=None, **tags):
    return lambda dataset: dataset.update_tags(ns=domain, **tags)


def create_band_tag_setter(domain=None, **values_by_tag):
    def set_band_tags(dataset):
        for index, band_number in enumerate(dataset.indexes):
            dataset.update_tags(band_number, domain, **{tag: values[index] for tag, values in values_by_tag.items()})

    return set_band_tags


def create_band_name_setter(*band_names):
    return lambda dataset: setattr(dataset, "descriptions", band_names)


@pytest.mark.parametrize(
    "set_metadata",
    [
        create_dataset_tag_setter("ENVI", wavelength="{0.45, 0.55, 0.65}", wavelength_units="Micrometers"),
        create_dataset_tag_setter(wavelengths="[450. 550. 650.]", wavelength_unit="nm"),
        create_band_tag_setter(WAVELENGTH=[0.45, 0.55, 0.65], WAVELENGTH_UNIT=["micrometers"] * 3),
        create_band_tag_setter(Wavelength=["450 nm", "550 nm", "650 nm"]),
        create_band_tag_setter("vendor", center_wavelength_nm=[450, 550, 650]),
        create_band_name_setter("450.0 Nanometers", "550.0 Nanometers", "650.0 Nanometers"),
        create_band_name_setter("band 1 (0.45 µm)", "band 2 (0.55 µm)", "band 3 (0.65 µm)"),
        create_band_name_setter("Band_450", "Band_550", "Band_650"),
    ],
)
def test_wavelengths_are_read_from_tags_and_band_names(tmp_path, set_metadata):
    metadata = load_metadata(save_gdal(tmp_path / "in.tif", prepare=set_metadata))
    assert metadata.get_wavelengths_nm() == pytest.approx([450, 550, 650])
    assert not any("unit" in assumption for assumption in metadata.assumptions)


@pytest.mark.parametrize("band_names", [("Band_401", "Band_402", "Band_403"), ("a 10 nm", "b 10 nm", "c 10 nm")])
def test_band_numbers_and_bandwidths_in_names_are_not_wavelengths(tmp_path, band_names):
    path = save_gdal(tmp_path / "in.tif", prepare=create_band_name_setter(*band_names))
    assert load_metadata(path).wavelengths is None


def test_bad_bands_and_fwhm_are_read_under_alternative_names(tmp_path):
    set_envi_tags = create_dataset_tag_setter("ENVI", bbl="{0, 1, 1}", fwhm="{5, 5, 5}")
    set_band_tags = create_band_tag_setter(bad_band_multiplier=[0, 1, 1], BANDWIDTH=[5, 5, 5])
    mat_path = tmp_path / "d.mat"
    scipy.io.savemat(mat_path, {"cube": CUBE.transpose(1, 2, 0), "good_bands": [0, 1, 1], "bandwidth": [5, 5, 5]})
    paths = [
        save_gdal(tmp_path / "a.tif", prepare=set_envi_tags),
        save_gdal(tmp_path / "b.tif", prepare=set_band_tags),
        save_envi(tmp_path / "c.hdr", extra_lines="bad band list = {0, 1, 1}\nbandwidths = {5, 5, 5}"),
        mat_path,
    ]
    for metadata in map(load_metadata, paths):
        assert metadata.good_bands == (False, True, True)
        assert metadata.fwhm == (5, 5, 5)


def test_bad_band_list_of_wrong_length_is_ignored_with_note(tmp_path):
    path = save_gdal(tmp_path / "in.tif", prepare=create_dataset_tag_setter("ENVI", bbl="{0, 1, 1, 1}"))
    metadata = load_metadata(path)
    assert metadata.good_bands is None
    assert "invalid count" in metadata.assumptions[0]


@pytest.mark.parametrize("name", ["out.hdr", "out.tif", "out.mat", "out.nc"])
@pytest.mark.parametrize("options", [{}, {"nodata": -32768}, {"nodata": -32768, "compress": "deflate"}])
def test_empty_band_is_marked_bad_in_output(tmp_path, name, options):
    fill_value = options.get("nodata", 0)
    cube = make_cube((4, 5, 7))
    cube[1] = fill_value
    cube[2, 1:] = fill_value  # one row has data, so this band is not empty
    denoise_file(save_gdal(tmp_path / "in.tif", cube, **options), tmp_path / name, Settings(strength=0))
    output_cube, metadata, _ = load_raster(tmp_path / name)
    assert metadata.good_bands == (True, False, True, True)
    assert np.array_equal(output_cube, cube)
    if name == "out.hdr":
        assert read_header_numbers(tmp_path / name, "bbl") == [1, 0, 1, 1]


@pytest.mark.parametrize("file_type", ["PCI", "ENVI Standard"])
@pytest.mark.parametrize(("name", "driver"), [("in.pix", "PCIDSK"), ("in.ntf", "NITF"), ("in.tif", "GTiff")])
def test_envi_header_supplies_metadata_for_other_formats(tmp_path, name, driver, file_type):
    image = save_gdal(tmp_path / name, driver=driver)
    header_lines = f"file type = {file_type}\nwavelength = {{400, 500, 600}}"
    header = save_envi(tmp_path / f"{name}.hdr", extra_lines=header_lines, binary=tmp_path / "unrelated")
    for path in (image, header):
        cube, metadata, _ = load_raster(path)
        assert np.array_equal(cube, CUBE)
        assert metadata.wavelengths == (400, 500, 600)
    assert len(find_rasters(tmp_path)) == 1


PDS_LABEL = """PDS_VERSION_ID = PDS3
INSTRUMENT_ID = CRISM
^IMAGE = "in.img"
RECORD_TYPE = FIXED_LENGTH
RECORD_BYTES = 28
OBJECT = IMAGE
  LINES = 5
  LINE_SAMPLES = 7
  SAMPLE_TYPE = PC_REAL
  SAMPLE_BITS = 32
  BANDS = 3
  BAND_STORAGE_TYPE = LINE_INTERLEAVED
  BAND_BIN_CENTER = (1.0, 1.5,
                     2.0)
  BAND_BIN_UNIT = MICROMETER
END_OBJECT = IMAGE
END
"""


@pytest.mark.parametrize("pointer", ['"in.img"', "IN.IMG", "(in.img, 1)"])
def test_pds3_image_opens_by_data_file_or_label(tmp_path, pointer):
    CUBE.astype("<f4").transpose(INTERLEAVE_AXES["bil"]).tofile(tmp_path / "in.img")
    (tmp_path / "in.lbl").write_text(PDS_LABEL.replace('"in.img"', pointer), newline="\r\n")
    (tmp_path / "table.lbl").write_text('PDS_VERSION_ID = PDS3\n^TABLE = "table.tab"\nEND\n')
    for name in ("in.img", "in.lbl"):
        cube, metadata, _ = load_raster(tmp_path / name)
        assert np.array_equal(cube, CUBE)
        assert metadata.nodata == 65535  # CRISM's fill value
        assert metadata.get_wavelengths_nm().tolist() == [1000, 1500, 2000]
    assert find_rasters(tmp_path) == [tmp_path / "in.lbl"]


@pytest.mark.parametrize(
    ("label_name", "driver", "options"),
    [("in.xml", "PDS4", {}), ("in.lbl", "ISIS3", {"DATA_LOCATION": "EXTERNAL"}), ("in.ers", "ERS", {})],
)
def test_data_file_opens_through_detached_label(tmp_path, label_name, driver, options):
    with rasterio.Env(GDAL_PAM_ENABLED="NO"):
        label = save_gdal(tmp_path / label_name, driver=driver, **options)
    (data_file,) = (path for path in tmp_path.iterdir() if path != label and "History" not in path.name)
    cube, _, _ = load_raster(data_file)
    assert np.array_equal(cube, CUBE)
    assert find_rasters(tmp_path) == [label]
