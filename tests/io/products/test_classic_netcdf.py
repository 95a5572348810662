"""Classic netCDF (CDF-1, CDF-2 and CDF-5): the cases in which netCDF-C needs a guard."""

import os
import struct
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import scipy.io
from cubes import load_cube

from hsiclean import Settings, denoise_file
from hsiclean.errors import InputError
from hsiclean.io.hdf5.classic import update_classic_attributes

CLASSIC_FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
DIMS = ("band", "y", "x")
# An odd number of 16-bit values per band, so that records need padding.
CUBE = np.arange(3 * 5 * 7, dtype="i2").reshape(3, 5, 7)


def write_classic_file(path, file_format="NETCDF3_CLASSIC", record_variable_count=0, **attrs):
    """Write `CUBE` as the last variable. With two record variables, its bands alternate with the wavelengths."""
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        dataset.title = "scene"
        dataset.createDimension("band", None if record_variable_count else len(CUBE))
        dataset.createDimension("y", CUBE.shape[1])
        dataset.createDimension("x", CUBE.shape[2])
        if record_variable_count != 1:
            dataset.createVariable("wavelength", "i2", ["band"])[:] = [400, 500, 600]
        variable = dataset.createVariable("cube", "i2", DIMS)
        variable[:] = CUBE
        variable.setncatts(attrs)
    return path


@pytest.mark.parametrize("record_variable_count", [0, 1, 2])
@pytest.mark.parametrize("file_format", CLASSIC_FORMATS)
def test_file_without_its_last_data_byte_is_rejected(tmp_path, file_format, record_variable_count):
    path = write_classic_file(tmp_path / "in.nc", file_format, record_variable_count)
    content = path.read_bytes()
    last_row = CUBE[-1, -1].astype(">i2").tobytes()
    data_end = content.rindex(last_row) + len(last_row)
    path.write_bytes(content[:data_end])
    assert np.array_equal(load_cube(path)[0], CUBE)
    path.write_bytes(content[: data_end - 1])
    with pytest.raises(InputError, match="truncated"):
        load_cube(path)


@pytest.mark.parametrize("file_format", CLASSIC_FORMATS)
def test_corrupt_header_byte_is_read_or_rejected_in_one_line(tmp_path, file_format, capfd):
    path = write_classic_file(tmp_path / "in.nc", file_format, record_variable_count=2, scale_factor=2.0)
    content = path.read_bytes()
    for offset in range(len(b"CDF\x01"), len(content) - CUBE.nbytes):
        for value in {b"\x00", b"\x7f", b"\xff"} - {content[offset : offset + 1]}:
            path.write_bytes(content[:offset] + value + content[offset + 1 :])
            try:
                load_cube(path)
            except InputError as error:
                assert "\n" not in str(error)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "name", ["file:in.nc", "[log]in.nc", "in#mode=nczarr,file.nc", "a\\in.nc", "é.nc", os.fsdecode(b"\xb5.nc")]
)
def test_relative_file_name_is_not_interpreted(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_classic_file(tmp_path / "in.nc").rename(name)
    assert np.array_equal(load_cube(Path(name))[0], CUBE)


def test_unsigned_values_above_the_signed_range_survive_a_copy(tmp_path):
    path = write_classic_file(tmp_path / "in.nc", _Unsigned="true")
    expected = CUBE.astype("u2") + 40_000
    with netCDF4.Dataset(path, "r+") as dataset:
        dataset.set_auto_maskandscale(False)
        dataset["cube"][:] = expected.view("i2")
    denoise_file(path, tmp_path / "out.nc", Settings(strength=0))
    cube, metadata = load_cube(tmp_path / "out.nc")
    assert metadata.format == "netCDF-3"
    assert cube.dtype == "u2" and np.array_equal(cube, expected)


def test_least_significant_digit_does_not_round_a_copy(tmp_path):
    path = write_classic_file(tmp_path / "in.nc", least_significant_digit=-1)
    denoise_file(path, tmp_path / "out.nc", Settings(strength=0))
    assert np.array_equal(load_cube(tmp_path / "out.nc")[0], CUBE)


def test_copy_replaces_previous_provenance(tmp_path):
    path = write_classic_file(tmp_path / "in.nc", record_variable_count=2)
    with netCDF4.Dataset(path, "r+") as dataset:
        dataset.setncatts({"hsiclean_model": "previous", "hsiclean_obsolete": "previous"})
    denoise_file(path, tmp_path / "out.nc", Settings(strength=0))
    with scipy.io.netcdf_file(tmp_path / "out.nc", mmap=False) as dataset:
        assert dataset.title == b"scene"
        assert dataset.hsiclean_model != b"previous" and not hasattr(dataset, "hsiclean_obsolete")
        assert np.array_equal(dataset.variables["cube"][:], CUBE)


def test_latin_1_attribute_value_is_readable(tmp_path):
    path = write_classic_file(tmp_path / "in.nc")
    path.write_bytes(path.read_bytes().replace(b"scene", "scène".encode("latin-1")))
    assert load_cube(path)[1].description == "sc\ufffdne"


def test_header_growth_past_the_cdf_1_offset_limit_raises(tmp_path):
    path = tmp_path / "sparse.nc"
    initial_length, padded_length = 1000, 2**31 - 1000  # CDF-1 offsets are signed 32-bit integers
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as dataset:
        dataset.createDimension("length", initial_length)
        dataset.createVariable("first", "i1", ["length"])
        dataset.createVariable("second", "i4")
    # Lengthen the first variable in the header alone, which leaves a sparse file. netCDF-C would write 2 GiB.
    header = path.read_bytes()[: -initial_length - 4]
    header = header.replace(struct.pack(">i", initial_length), struct.pack(">i", padded_length))
    second_offset = len(header) + padded_length
    path.write_bytes(header[:-4] + struct.pack(">i", second_offset))
    os.truncate(path, second_offset + 4)
    with pytest.raises(OSError, match="header cannot be extended"):
        update_classic_attributes(path, {"comment": "x" * 2000}, ())
