"""Fixtures and helpers for the tests of archives and URLs."""

import os
import tarfile
import tempfile
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from loopback import serve_directory

from hsiclean.core.windows import Window
from hsiclean.io import open_raster


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path_factory, monkeypatch):
    """Redirect the temporary files of this process and its children, and check that none remains."""
    directory = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield directory
    assert not list(directory.glob("*hsiclean*"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve `tmp_path`/server, also as the only S3 endpoint. The user's credentials and proxies are hidden."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "GDAL_HTTP", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    directory = tmp_path / "server"
    directory.mkdir()
    with serve_directory(directory) as running_server:
        variables = {
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": running_server.url,
            "AWS_EC2_METADATA_DISABLED": "true",  # for botocore
            "CPL_AWS_AUTODETECT_EC2": "YES",  # GDAL then queries the address below, and only on an EC2 instance
            "CPL_AWS_EC2_API_ROOT_URL": running_server.url,
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "NETRC"), os.devnull),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield running_server


def create_archive(path, directory, prefix=""):
    """Pack the files under `directory` in the format that the name of `path` selects, and return `path`."""
    files = {prefix + file.relative_to(directory).as_posix(): file for file in sorted(directory.rglob("*"))}
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, file in files.items():
                archive.write(file, name)
    else:
        with tarfile.open(path, {".tar": "w", ".xz": "w:xz", ".bz2": "w:bz2"}.get(path.suffix, "w:gz")) as archive:
            for name, file in files.items():
                archive.add(file, name, recursive=False)
    return path


def read_scene(source, window=None):
    """Return the cube, the mask, and the metadata without its assumptions."""
    with open_raster(source) as reader:
        window = window or Window(0, 0, *reader.metadata.shape[1:])
        return reader.read(window), reader.read_mask(window), replace(reader.metadata, assumptions=())


def assert_same_scene(source, local_path, window=None):
    cube, mask, metadata = read_scene(source, window)
    expected_cube, expected_mask, expected_metadata = read_scene(local_path, window)
    np.testing.assert_array_equal(cube, expected_cube)
    np.testing.assert_array_equal(mask, expected_mask)
    assert repr(metadata) == repr(expected_metadata)  # a no-data value may be NaN
