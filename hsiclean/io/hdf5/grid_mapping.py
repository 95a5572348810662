"""Convert between a CRS and the attributes of a CF grid mapping, with GDAL's netCDF driver."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.io import DatasetReader

from hsiclean.io.common.deferred import fetch_file
from hsiclean.io.gdal_env import suppress_rasterio_warnings, use_gdal_env
from hsiclean.io.hdf5.cf_variables import add_variable, open_netcdf4
from hsiclean.io.hdf5.classic import open_classic, use_netcdf_library
from hsiclean.io.metadata.crs import parse_crs


def read_grid_mapping_crs(path: Path, variable_path: str) -> str | None:
    """Return the WKT of the grid mapping of the variable at `variable_path`, or None if GDAL finds no CRS."""
    subdataset = f'NETCDF:"{fetch_file(path).absolute()}":{variable_path}'
    with use_gdal_env(), suppress_rasterio_warnings(), DatasetReader(subdataset) as dataset:
        return dataset.crs.to_wkt() if dataset.crs else None


def parse_grid_mapping_attrs(attrs: Mapping[str, Any]) -> str | None:
    """Return the WKT for the attributes of a grid mapping that is not in a netCDF file, or None if GDAL finds none."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "mapping.nc")
        with open_netcdf4(path, "w") as file:
            file.dimensions = {"y": 2, "x": 2}
            add_variable(file, "crs", (), attrs, data=np.int32(0))
            add_variable(file, "image", ("y", "x"), {"grid_mapping": "crs"}, dtype="u1")
        return read_grid_mapping_crs(path, "image")


def build_grid_mapping_attrs(wkt: str) -> dict[str, Any]:
    """Return the grid mapping attributes that GDAL writes for a one-pixel image. CF defines none for some CRSs."""
    profile = {"width": 1, "height": 1, "count": 1, "dtype": "uint8", "transform": rasterio.Affine.scale(1, -1)}
    with tempfile.TemporaryDirectory() as directory, use_gdal_env(GDAL_PAM_ENABLED="NO"), suppress_rasterio_warnings():
        path = Path(directory, "pixel.nc")
        with rasterio.open("", "w+", driver="MEM", crs=parse_crs(wkt), **profile) as image:
            rasterio.shutil.copy(image, path, driver="netCDF", FORMAT="NC")
        with open_classic(path) as dataset, use_netcdf_library():
            attribute_sets = [vars(variable) for variable in dataset.variables.values()]
    return next((attrs for attrs in attribute_sets if "grid_mapping_name" in attrs), {})
