"""Small files with the layouts of real data products, written without the code under test."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
from affine import Affine
from cubes import add_gaussian_noise, create_clean_scene
from rasterio.crs import CRS

from hsiclean import Settings

BAND_COUNT, ROW_COUNT, COL_COUNT = 20, 30, 36
NOISE_STD = 0.02
CLEAN = create_clean_scene(BAND_COUNT, ROW_COUNT, COL_COUNT) + np.float32(0.2)
NOISY = add_gaussian_noise(CLEAN, NOISE_STD)
WAVELENGTHS = 400 + 100.0 * np.arange(BAND_COUNT)  # nm
FWHM = np.full(BAND_COUNT, 8.5)  # nm
NO_DENOISING = Settings(strength=0)

_ROW_INDICES, _COL_INDICES = np.mgrid[:ROW_COUNT, :COL_COUNT]
LATITUDES = 36 - 5e-4 * _ROW_INDICES + 2e-4 * _COL_INDICES
LONGITUDES = -116 + 5e-4 * _COL_INDICES + 2e-4 * _ROW_INDICES
UTM_CRS = CRS.from_epsg(32611)
UTM_TRANSFORM = Affine(30, 0, 480_000, 0, -30, 4_155_000)
EASTINGS = 480_015 + 30.0 * np.arange(COL_COUNT)  # of the pixel centers
NORTHINGS = 4_154_985 - 30.0 * np.arange(ROW_COUNT)
GEOGRAPHIC_TRANSFORM = Affine(5e-4, 0, -116, 0, -5e-4, 36.01)
# A one-based geometry lookup table that rotates the swath by 90 degrees, within a border of empty cells.
_GLT_ROWS = np.pad(np.rot90(_ROW_INDICES + 1), ((2, 1), (3, 4)))
_GLT_COLS = np.pad(np.rot90(_COL_INDICES + 1), ((2, 1), (3, 4)))

_DLR_GAINS = np.linspace(1e-4, 2e-4, BAND_COUNT)
DLR_OFFSET = 0.01
_DLR_DIGITAL_NUMBERS = ((NOISY - DLR_OFFSET) / _DLR_GAINS[:, None, None]).round()


@dataclass
class SyntheticProduct:
    """A written product, and what a reader is expected to find in it."""

    path: Path
    cube_paths: list[str] = field(default_factory=list)  # within a container
    bad_band_indices: tuple[int, ...] = ()
    transform: Affine | None = None  # None for a swath without a lookup table
    has_lookup_table: bool = False
    has_fwhm: bool = True


def orthorectify(cube, fill_value=-9999):
    """Apply the products' lookup table to a (bands, rows, cols) array."""
    return np.where(_GLT_ROWS > 0, cube[:, _GLT_ROWS - 1, _GLT_COLS - 1], fill_value)


def add_variable(group, path, dims, values, fill_value=None, chunks=None, **attrs):
    """Add a variable to a `netCDF4.Dataset`, and any missing dimensions. With `chunks`, it is deflated."""
    values = np.asarray(values)
    for dim, size in zip(dims, values.shape, strict=True):
        if dim not in group.dimensions:
            group.createDimension(dim, size)
    storage = {"fill_value": fill_value, "zlib": bool(chunks), "chunksizes": chunks}
    variable = group.createVariable(path, values.dtype, dims, **storage)
    variable.set_auto_maskandscale(False)
    variable.setncatts(attrs)
    variable[...] = values


def write_emit(directory, chunks=(16, 16, 7)):
    path = directory / "EMIT_L2A_RFL_001_20240101T000000_2400101_001.nc"
    swath_dims = ("downtrack", "crosstrack")
    bad_band_index = 9
    cube = NOISY.copy()
    cube[bad_band_index] = -0.01
    band_parameters = {
        "wavelengths": WAVELENGTHS,
        "fwhm": FWHM,
        "good_wavelengths": np.arange(BAND_COUNT) != bad_band_index,
    }
    with netCDF4.Dataset(path, "w") as file:
        file.setncatts({f"attribute_{number}": "as many as EMIT has" for number in range(30)})
        file.setncatts({"geotransform": GEOGRAPHIC_TRANSFORM.to_gdal(), "spatial_ref": CRS.from_epsg(4326).to_wkt()})
        add_variable(file, "reflectance", (*swath_dims, "bands"), cube.transpose(1, 2, 0), -9999, chunks)
        for name, values in band_parameters.items():
            add_variable(file, f"sensor_band_parameters/{name}", ["bands"], values.astype("f4"), units="nm")
        for name, values in (("lat", LATITUDES), ("lon", LONGITUDES)):
            add_variable(file, f"location/{name}", swath_dims, values, -9999)
        for name, values in (("glt_y", _GLT_ROWS), ("glt_x", _GLT_COLS)):
            add_variable(file, f"location/{name}", ("ortho_y", "ortho_x"), values.astype("i4"), 0)
    return SyntheticProduct(path, ["reflectance"], (bad_band_index,), GEOGRAPHIC_TRANSFORM, has_lookup_table=True)


def write_emit_mask(directory, cloud_mask):
    path = directory / "EMIT_L2A_MASK_001_20240101T000000_2400101_001.nc"
    layers = np.zeros((ROW_COUNT, COL_COUNT, 8), "f4")
    layers[..., 0] = cloud_mask
    layers[..., 5:7] = 0.3  # layers that are quantities, and not flags
    with netCDF4.Dataset(path, "w") as file:
        add_variable(file, "mask", ("downtrack", "crosstrack", "bands"), layers, -9999)
        add_variable(file, "band_mask", ("downtrack", "crosstrack", "packed_wavelength_bands"), layers.astype("u1"))
    return path


PRISMA_UNUSED_BAND_VALUE = 7


def write_prisma(directory, level):
    """Each detector stores its bands in descending order of wavelength, after two unused bands and before one."""
    path = directory / f"PRS_{level}_STD_20240101_0001.he5"
    swath_path = f"HDFEOS/SWATHS/PRS_{level}_HCO"
    unused_band_counts = (2, 1)
    cube_paths = []
    with h5py.File(path, "w") as file:
        for detector, bands, max_value in (("Vnir", slice(7, None, -1), 2.0), ("Swir", slice(None, 7, -1), 1.6)):
            if level == "L1":
                file.attrs[f"ScaleFactor_{detector}"] = np.float32(1e4 * max_value)
                file.attrs[f"Offset_{detector}"] = np.float32(0)
                stored = NOISY[bands] * 1e4 * max_value
            else:
                file.attrs[f"L2Scale{detector}Min"] = np.float32(-0.1)
                file.attrs[f"L2Scale{detector}Max"] = np.float32(max_value)
                stored = (NOISY[bands] + 0.1) / (max_value + 0.1) * 65535
            padding = (unused_band_counts, (0, 0), (0, 0))
            stored = np.pad(stored.round().astype("u2"), padding, constant_values=PRISMA_UNUSED_BAND_VALUE)
            cube_path = f"{swath_path}/Data Fields/{detector.upper()}_Cube"
            cube_paths.append(cube_path)
            compression = "gzip" if level == "L2D" else None
            cube = file.create_dataset(cube_path, data=stored.transpose(1, 0, 2), compression=compression)
            file[f"{swath_path}/Data Fields/{detector.upper()}_PIXEL_L2_ERR_MATRIX"] = np.zeros(cube.shape, "u1")
            file[cube_path.replace("HCO", "HRC")] = cube[()]
            for key, values in (("Cw", WAVELENGTHS), ("Fwhm", FWHM)):
                file.attrs[f"List_{key}_{detector}"] = np.pad(values[bands], unused_band_counts).astype("f4")
            file.attrs[f"List_Cw_{detector}_Flags"] = (file.attrs[f"List_Cw_{detector}"] > 0).astype("u1")
        suffix = "_VNIR" if level == "L1" else ""
        file[f"{swath_path}/Geolocation Fields/Latitude{suffix}"] = LATITUDES
        file[f"{swath_path}/Geolocation Fields/Longitude{suffix}"] = LONGITUDES
        if level == "L2D":
            file.attrs["Epsg_Code"] = 32611
            file.attrs["Product_ULcorner_easting"] = np.float32(EASTINGS[0])
            file.attrs["Product_ULcorner_northing"] = np.float32(NORTHINGS[0])
    return SyntheticProduct(path, cube_paths, transform=UTM_TRANSFORM if level == "L2D" else None)


def write_neon(directory):
    path = directory / "NEON_D17_SJER_DP3_480000_4154000_reflectance.h5"
    with h5py.File(path, "w") as file:
        group = file.create_group("SJER/Reflectance")
        group.attrs["Band_Window_1_Nanometers"] = [1340, 1445]  # contains band index 10
        stored = (NOISY.transpose(1, 2, 0) * 1e4).round().astype("i2")
        cube = group.create_dataset("Reflectance_Data", data=stored, compression="gzip", fletcher32=True)
        cube.attrs.update({"Scale_Factor": [1e4], "Data_Ignore_Value": [-9999.0], "Interleave": b"BSQ"})
        group["Metadata/Spectral_Data/Wavelength"] = WAVELENGTHS
        group["Metadata/Spectral_Data/FWHM"] = FWHM
        group["Metadata/Coordinate_System/EPSG Code"] = b"32611"
        group["Metadata/Coordinate_System/Map_Info"] = (
            b"UTM,  1.000,  1.000,  480000.00,  4155000.0,  30.0,  30.0,  11,  North,  WGS-84,  units=Meters, 0"
        )
        group["Metadata/Ancillary_Imagery/Weather_Quality_Indicator"] = np.zeros((ROW_COUNT, COL_COUNT, 3), "u1")
    return SyntheticProduct(path, ["SJER/Reflectance/Reflectance_Data"], (10,), UTM_TRANSFORM)


def write_aviris(directory, quantity):
    """The "radiance" product is a swath with a lookup table, and the "reflectance" product is orthorectified."""
    path = directory / f"AV320240101t000000_000_{quantity}.nc"
    is_swath = quantity == "radiance"
    map_dims = ("northing", "easting")
    image_dims = ("lines", "samples") if is_swath else map_dims
    mapping_attrs = {"spatial_ref": UTM_CRS.to_wkt(), "GeoTransform": " ".join(map(str, UTM_TRANSFORM.to_gdal()))}
    with netCDF4.Dataset(path, "w") as file:
        add_variable(file, "transverse_mercator", (), np.int32(0), **mapping_attrs)
        if is_swath:
            add_variable(file, "lat", image_dims, LATITUDES)
            add_variable(file, "lon", image_dims, LONGITUDES)
            signs = np.where(_GLT_COLS % 3, 1, -1)  # a negative index marks a cell filled from a neighbor
            for name, indices in (("line", _GLT_ROWS), ("sample", _GLT_COLS)):
                add_variable(file, f"geolocation_lookup_table/{name}", map_dims, (signs * indices).astype("f4"), 0)
        else:
            add_variable(file, "easting", ["easting"], EASTINGS, units="m")
            add_variable(file, "northing", ["northing"], NORTHINGS, units="m")
        cube_path = f"{quantity}/{quantity}"
        add_variable(file, cube_path, ("wavelength", *image_dims), NOISY, -9999, (1, ROW_COUNT, COL_COUNT))
        add_variable(file, f"{quantity}/wavelength", ["wavelength"], WAVELENGTHS, units="nm")
        add_variable(file, f"{quantity}/fwhm", ["wavelength"], FWHM)
    return SyntheticProduct(path, [cube_path], transform=UTM_TRANSFORM, has_lookup_table=is_swath)


def write_tanager(directory, geometry):
    """`geometry` is "basic" for a swath, or "ortho"."""
    path = directory / f"20240101_000000_00_4001_{geometry}_sr_hdf5.h5"
    is_orthorectified = geometry == "ortho"
    group_path = "HDFEOS/GRIDS/HYP" if is_orthorectified else "HDFEOS/SWATHS/HYP"
    bad_band_index = 3
    good_bands = np.arange(BAND_COUNT) != bad_band_index
    with h5py.File(path, "w") as file:
        group = file.create_group(group_path)
        for name in ("surface_reflectance", "surface_reflectance_uncertainty"):
            cube = group.create_dataset(f"Data Fields/{name}", data=NOISY, compression="gzip")
            cube.attrs.update(wavelengths=WAVELENGTHS, fwhm=FWHM, good_wavelengths=good_bands)
            cube.attrs["_FillValue"] = np.float32(-9999)
        if is_orthorectified:
            group.attrs["epsg_code"] = 32611
            east = UTM_TRANSFORM.c + UTM_TRANSFORM.a * COL_COUNT
            south = UTM_TRANSFORM.f + UTM_TRANSFORM.e * ROW_COUNT
            corners = f"UpperLeftPointMtrs=(480000.0,4155000.0)\n\tLowerRightMtrs=({east}, {south})\n"
            file["HDFEOS INFORMATION/StructMetadata.0"] = np.bytes_(corners)
        else:
            group["Geolocation Fields/Latitude"] = LATITUDES
            group["Geolocation Fields/Longitude"] = LONGITUDES
    cube_paths = [f"{group_path}/Data Fields/surface_reflectance"]
    return SyntheticProduct(path, cube_paths, (bad_band_index,), UTM_TRANSFORM if is_orthorectified else None)


def write_pace_l1b(directory):
    path = directory / "PACE_OCI.20240101T000000.L1B.nc"
    dims = ("scans", "pixels")
    detector_bands = {"blue": slice(0, 8), "red": slice(8, 16), "SWIR": slice(16, None)}
    with netCDF4.Dataset(path, "w") as file:
        add_variable(file, "geolocation_data/latitude", dims, LATITUDES, -999)
        add_variable(file, "geolocation_data/longitude", dims, LONGITUDES, -999)
        for detector, bands in detector_bands.items():
            band_dim = f"{detector}_bands"
            add_variable(
                file, f"observation_data/rhot_{detector}", (band_dim, *dims), NOISY[bands], -32767, (4, 16, 16)
            )
            add_variable(file, f"sensor_band_parameters/{detector}_wavelength", [band_dim], WAVELENGTHS[bands])
        add_variable(file, "sensor_band_parameters/SWIR_bandpass", ["SWIR_bands"], FWHM[16:])
    return SyntheticProduct(path, [f"observation_data/rhot_{detector}" for detector in detector_bands], has_fwhm=False)


def write_pace_l2(directory):
    path = directory / "PACE_OCI.20240101T000000.L2.nc"
    dims = ("number_of_lines", "pixels_per_line", "wavelength_3d")
    stored = ((NOISY.transpose(1, 2, 0) - 0.5) / 5e-5).round().astype("i2")
    packing = {"scale_factor": np.float32(5e-5), "add_offset": np.float32(0.5)}
    with netCDF4.Dataset(path, "w") as file:
        add_variable(file, "navigation_data/latitude", dims[:2], LATITUDES, -999)
        add_variable(file, "navigation_data/longitude", dims[:2], LONGITUDES, -999)
        add_variable(file, "geophysical_data/Rrs", dims, stored, -32767, (8, COL_COUNT, 10), **packing)
        add_variable(file, "geophysical_data/Rrs_unc", dims, stored, -32767)
        # A list of the same length, which does not belong to the cube.
        add_variable(file, "sensor_band_parameters/wavelength", ["number_of_bands"], WAVELENGTHS + 7)
        add_variable(file, "sensor_band_parameters/wavelength_3d", dims[2:], WAVELENGTHS.astype("i4"), units="nm")
    return SyntheticProduct(path, ["geophysical_data/Rrs"], has_fwhm=False)


def write_raster(path, cube, crs=UTM_CRS, transform=UTM_TRANSFORM, driver="GTiff"):
    band_count, row_count, col_count = cube.shape
    with rasterio.open(path, "w", driver, col_count, row_count, band_count, crs, transform, cube.dtype) as dataset:
        dataset.write(cube)
    return path


def _write_dlr_xml(path, band_tag, fwhm_tag, gain_tag, offset_tag):
    def format_element(tag, *children):
        return f"<{tag}>{''.join(map(str, children))}</{tag}>"

    bands = [
        format_element(
            band_tag,
            format_element("wavelengthCenterOfBand", wavelength),
            format_element(fwhm_tag, fwhm),
            format_element(gain_tag, gain),
            format_element(offset_tag, DLR_OFFSET),
        )
        for wavelength, fwhm, gain in zip(WAVELENGTHS, FWHM, _DLR_GAINS, strict=True)
    ]
    channel_lists = [
        format_element(f"{detector}ProductQuality", format_element("expectedChannelsList", ",".join(map(str, numbers))))
        for detector, numbers in (("vnir", range(1, 9)), ("swir", range(9, BAND_COUNT + 1)))
    ]
    specific = format_element("specific", *channel_lists, format_element("bandCharacterisation", *bands))
    statistics = format_element("bandStatistics", format_element(band_tag, format_element("mean", 1)))
    path.write_text(format_element("level_X", specific, format_element("product", statistics)))


def write_enmap(directory, level="L1C", suffix=".TIF"):
    """For "L1B", which has one image for each detector, the result's path is that of the SWIR image."""
    scene = f"ENMAP01-____{level}-DT0000000001_20240101T000000Z_001_V010402_20240102T000000Z"
    _write_dlr_xml(directory / f"{scene}-METADATA.XML", "bandID", "FWHMOfBand", "GainOfBand", "OffsetOfBand")
    write_raster(directory / f"{scene}-QL_QUALITY_CLOUD.TIF", np.zeros((1, ROW_COUNT, COL_COUNT), "u1"))
    cube = _DLR_DIGITAL_NUMBERS.astype("u2")
    if level == "L1B":
        write_raster(directory / f"{scene}-SPECTRAL_IMAGE_VNIR.TIF", cube[:8], "EPSG:4326", GEOGRAPHIC_TRANSFORM)
        path = write_raster(directory / f"{scene}-SPECTRAL_IMAGE_SWIR.TIF", cube[8:], "EPSG:4326", GEOGRAPHIC_TRANSFORM)
        return SyntheticProduct(path)
    driver = "ENVI" if suffix == ".BSQ" else "GTiff"
    path = write_raster(directory / f"{scene}-SPECTRAL_IMAGE{suffix}", cube, driver=driver)
    return SyntheticProduct(path, transform=UTM_TRANSFORM)


def write_desis(directory):
    scene = "DESIS-HSI-L1C-DT0000000001_001-20240101T000000-V0215"
    _write_dlr_xml(directory / f"{scene}-METADATA.xml", "band", "wavelengthWidthOfBand", "gainOfBand", "offsetOfBand")
    band_lists = {
        "wavelength": WAVELENGTHS,
        "fwhm": FWHM,
        "data gain values": _DLR_GAINS,
        "data offset values": [DLR_OFFSET] * BAND_COUNT,
    }
    (directory / f"{scene}-SPECTRAL_IMAGE.hdr").write_text(
        f"ENVI\nsamples = {COL_COUNT}\nlines = {ROW_COUNT}\nbands = {BAND_COUNT}\nfile type = ENVI Standard\n"
        "data type = 2\ninterleave = bsq\nbyte order = 0\ndata ignore value = -32768\n"
        + "".join(f"{key} = {{{', '.join(map(str, values))}}}\n" for key, values in band_lists.items())
    )
    path = write_raster(directory / f"{scene}-SPECTRAL_IMAGE.tif", _DLR_DIGITAL_NUMBERS.astype("i2"))
    return SyntheticProduct(path, transform=UTM_TRANSFORM)


def write_hyperion(directory):
    """Bands 50 to 57 and 77 to 88 hold `NOISY` x 100 as radiance. The uncalibrated bands between them are zero."""
    file_names = {number: f"EO1H0420342004245110PY_B{number:03d}_L1T.TIF" for number in range(50, 89)}
    radiances = iter(NOISY * 100)
    for number, name in file_names.items():
        is_calibrated = not 57 < number < 77
        scaling_factor = 40 if number <= 70 else 80
        image = next(radiances) * scaling_factor if is_calibrated else np.zeros((ROW_COUNT, COL_COUNT))
        write_raster(directory / name, image.round().astype("i2")[None])
    lines = [f'    BAND{number}_FILE_NAME = "{name}"' for number, name in file_names.items()]
    lines += ["    SCALING_FACTOR_VNIR = 40", "    SCALING_FACTOR_SWIR = 80"]
    path = directory / "EO1H0420342004245110PY_MTL_L1T.TXT"
    path.write_text("\r\n".join(["GROUP = L1_METADATA_FILE", *lines, "END_GROUP = L1_METADATA_FILE", "END"]))
    return SyntheticProduct(path, transform=UTM_TRANSFORM)


CONTAINER_WRITERS = {
    "emit": write_emit,
    "emit-uncompressed": partial(write_emit, chunks=None),
    **{f"prisma-{level}": partial(write_prisma, level=level) for level in ("L1", "L2C", "L2D")},
    "neon": write_neon,
    **{f"aviris-{quantity}": partial(write_aviris, quantity=quantity) for quantity in ("radiance", "reflectance")},
    **{f"tanager-{geometry}": partial(write_tanager, geometry=geometry) for geometry in ("basic", "ortho")},
    "pace-L1B": write_pace_l1b,
    "pace-L2": write_pace_l2,
}
PRODUCT_WRITERS = CONTAINER_WRITERS | {
    "enmap": write_enmap,
    "enmap-envi": partial(write_enmap, suffix=".BSQ"),
    "desis": write_desis,
}


def read_physical_values(path):
    """Read a raster with rasterio, as a masked (bands, rows, cols) array with its scales and offsets applied."""
    with rasterio.open(path) as dataset:
        scales = np.array(dataset.scales)[:, None, None]
        offsets = np.array(dataset.offsets)[:, None, None]
        return dataset.read(masked=True) * scales + offsets


def read_band_tags(path, name):
    """Return each band's tag `name` as a float, with NaN where it is absent."""
    with rasterio.open(path) as dataset:
        return [float(dataset.tags(band).get(name, "nan")) for band in dataset.indexes]


def is_denoised(values, clean=CLEAN):
    """Return whether the RMSE is 3 dB below the input's, which an unchanged or misread cube cannot reach."""
    return np.sqrt(np.mean((values - clean) ** 2)) < 0.7 * NOISE_STD


def assert_has_swath_gcps(dataset):
    """Assert that a rasterio dataset has no transform, and control points at the products' pixel centers."""
    gcps, crs = dataset.gcps
    assert dataset.transform.is_identity and crs.to_epsg() == 4326
    assert len(gcps) > 100  # a grid over the image, and not only its corners
    for gcp in gcps:
        pixel = int(gcp.row), int(gcp.col)
        assert (gcp.row % 1, gcp.x, gcp.y) == pytest.approx((0.5, LONGITUDES[pixel], LATITUDES[pixel]))
