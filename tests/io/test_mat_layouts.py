"""MAT files in the layouts of benchmark datasets and of MATLAB users."""

import h5py
import numpy as np
import pytest
import scipy.io
from cubes import create_clean_scene
from raster_fixtures import convert_raster, load_raster, make_cube, save_raster

from hsiclean import Settings, denoise_file
from hsiclean.core.windows import Window
from hsiclean.errors import InputError
from hsiclean.io import Metadata, open_raster

CUBE = make_cube(dtype="f8")  # 3 bands of 5 x 7 pixels
MATLAB_CUBE = CUBE.transpose(1, 2, 0)
BANDS_BY_PIXELS = MATLAB_CUBE.reshape(35, 3, order="F").T
WAVELENGTHS = (400.0, 410.0, 420.0)


def save_v5(path, variables):
    scipy.io.savemat(path, variables, do_compression=True)
    return path


def write_v73_variables(group, variables):
    for name, value in variables.items():
        if isinstance(value, dict):
            write_v73_variables(group.create_group(name), value)
            group[name].attrs["MATLAB_class"] = np.bytes_("struct")
            continue
        array = np.atleast_2d(value)
        matlab_class = "double" if array.dtype in ("f8", "c16") else array.dtype.name
        if array.dtype.kind == "c":
            array = np.rec.fromarrays([array.real, array.imag], names="real,imag")
        dataset = group.create_dataset(name, data=array.T, compression="gzip")
        dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)


def save_v73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        write_v73_variables(file, variables)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


@pytest.fixture(params=[save_v5, save_v73], ids=["v5", "v7.3"])
def save_mat(request, tmp_path):
    """A function that saves its keyword arguments as the variables of a MAT file, and returns the path."""
    return lambda **variables: request.param(tmp_path / "in.mat", variables)


@pytest.mark.parametrize(
    ("variables", "expected_wavelengths"),
    [
        pytest.param({"scene": MATLAB_CUBE, "gt": np.ones((5, 7), "u1")}, None, id="with-ground-truth"),
        pytest.param(
            {"rad": MATLAB_CUBE, "rgb": MATLAB_CUBE * 2, "bands": WAVELENGTHS}, WAVELENGTHS, id="with-preview"
        ),
        pytest.param({"Y": BANDS_BY_PIXELS, "nRow": 5.0, "nCol": 7.0}, None, id="bands-by-pixels"),
        pytest.param({"Y": BANDS_BY_PIXELS.T, "nRow": 5.0, "nCol": 7.0}, None, id="pixels-by-bands"),
        pytest.param({"cube": CUBE, "Wavelengths": WAVELENGTHS}, WAVELENGTHS, id="bands-first"),
    ],
)
def test_cube_is_selected_automatically(save_mat, variables, expected_wavelengths):
    with open_raster(save_mat(**variables)) as reader:
        assert reader.metadata.shape == CUBE.shape
        for _ in range(2):
            data = reader.read(Window(1, 2, 3, 4))
            assert np.array_equal(data, CUBE[:, 1:4, 2:6])
            data[:] = 0  # must not affect the next read
        assert reader.metadata.wavelengths == expected_wavelengths


def test_two_cubes_require_the_variable_option(save_mat):
    path = save_mat(clean=MATLAB_CUBE, noisy=MATLAB_CUBE + 1)
    with pytest.raises(InputError, match=r"2 cubes \(clean, noisy\)\. Select one with --variable"):
        load_raster(path)
    with pytest.raises(InputError, match="Its variables: clean"):
        load_raster(path, "dirty")
    assert np.array_equal(load_raster(path, "noisy")[0], CUBE + 1)


def test_matrix_is_read_as_one_band_only_if_named(save_mat):
    path = save_mat(band=CUBE[0])
    with pytest.raises(InputError, match=r"no cube\. Its variables: band \(5 x 7 double\)"):
        load_raster(path)
    assert np.array_equal(load_raster(path, "band")[0], CUBE[:1])


def test_complex_cube_is_rejected(save_mat):
    with pytest.raises(InputError, match="complex"):
        load_raster(save_mat(scene=MATLAB_CUBE * 1j))


def test_output_keeps_the_variable_name(save_mat, tmp_path):
    output = convert_raster(save_mat(paviaU=MATLAB_CUBE), tmp_path / "out.mat")
    assert scipy.io.whosmat(output) == [("paviaU", (5, 7, 3), "double")]


def test_truncated_file_is_rejected(save_mat):
    path = save_mat(scene=MATLAB_CUBE)
    content = path.read_bytes()
    for length in (50, 130, 150, len(content) - 20):
        path.write_bytes(content[:length])
        with pytest.raises(InputError):
            load_raster(path)


def test_double_stored_as_uint8_is_read_as_float64(tmp_path):
    path = tmp_path / "in.mat"
    scipy.io.savemat(path, {"scene": MATLAB_CUBE.astype("u1")})
    content = bytearray(path.read_bytes())
    content[144] = 6  # sets the class code in the array flags to mxDOUBLE_CLASS
    path.write_bytes(content)
    cube, metadata, _ = load_raster(path)
    assert cube.dtype == metadata.dtype == "f8"
    assert np.array_equal(cube, CUBE)


@pytest.mark.parametrize(
    ("row_count_name", "col_count_name"), [("H", "W"), ("height", "width"), ("lines", "samples"), ("nr", "nc")]
)
@pytest.mark.parametrize("pixel_order", ["F", "C"])
def test_pixel_matrix_for_each_size_name_and_pixel_order(save_mat, row_count_name, col_count_name, pixel_order):
    cube = create_clean_scene(6, 20, 32).astype("f8")
    image_size = {row_count_name: 20.0, col_count_name: 32.0}
    path = save_mat(Y=cube.reshape(6, -1, order=pixel_order), A=np.ones((3, 640)), **image_size)
    with open_raster(path) as reader:
        assert np.array_equal(reader.read(Window(2, 3, 10, 20)), cube[:, 2:12, 3:23])


def test_cube_in_nested_struct_is_written_to_the_same_field(save_mat, tmp_path):
    struct = {"before": np.eye(3), "scene": {"Data": MATLAB_CUBE, "wl": WAVELENGTHS}, "after": np.ones((2, 2))}
    path = save_mat(hsi=struct, labels=np.eye(5, 7, dtype="u1"))
    cube, metadata, _ = load_raster(path)
    assert np.array_equal(cube, CUBE) and metadata.wavelengths == WAVELENGTHS
    assert np.array_equal(load_raster(path, "hsi.scene.Data")[0], CUBE)

    output = tmp_path / "out.mat"
    denoise_file(path, output, Settings(strength=0), dtype="float32")
    if h5py.is_hdf5(path):
        with h5py.File(output) as file:
            arrays = [file[name][()].T for name in ("hsi/scene/Data", "hsi/before", "hsi/after", "labels")]
    else:
        variables = scipy.io.loadmat(output, simplify_cells=True)
        hsi = variables["hsi"]
        arrays = [hsi["scene"]["Data"], hsi["before"], hsi["after"], variables["labels"]]
    assert arrays[0].dtype == "f4"
    for actual, expected in zip(arrays, (MATLAB_CUBE, np.eye(3), np.ones((2, 2)), np.eye(5, 7)), strict=True):
        assert np.array_equal(actual, expected)


def test_other_variables_are_copied_to_mat_and_reported_for_other_formats(save_mat, tmp_path):
    path = save_mat(clean=MATLAB_CUBE, noisy=MATLAB_CUBE + 1, wl=WAVELENGTHS)
    denoise_file(path, tmp_path / "out.mat", variable="noisy", bands=[2, 3])
    assert np.array_equal(load_raster(tmp_path / "out.mat", "clean")[0], CUBE)
    assert load_raster(tmp_path / "out.mat", "noisy")[1].wavelengths == WAVELENGTHS[1:]
    notes = denoise_file(path, tmp_path / "out.tif", variable="noisy").notes
    assert "These variables are not copied to the output: clean." in notes


def test_non_ascii_text_is_written_as_utf_16(tmp_path):
    metadata = Metadata(CUBE.shape, CUBE.dtype, description="Scène µm test", band_names=["é", "", "𝄞"])
    path = save_raster(tmp_path / "out.mat", CUBE, metadata)
    assert scipy.io.loadmat(path)["description"] == "Scène µm test"
    # Octave would read only one byte of UTF-8 per character. The slice removes the byte order mark.
    assert "Scène µm test".encode("utf-16")[2:] in path.read_bytes()
    assert load_raster(path)[1].band_names == ("é", "", "𝄞")
