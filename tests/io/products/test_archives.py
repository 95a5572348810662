"""Inputs in zip and tar archives."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import rasterio.shutil
from cubes import load_cube, save_cube
from source_fixtures import assert_same_scene, create_archive, temporary_directory  # noqa: F401
from synthetic_products import (
    NO_DENOISING,
    NOISY,
    write_desis,
    write_emit,
    write_enmap,
    write_hyperion,
    write_prisma,
    write_raster,
)

from hsiclean import denoise_file
from hsiclean.batch import BatchOptions, OutputLayout
from hsiclean.batch.jobs import run_job
from hsiclean.batch.plan import plan_jobs
from hsiclean.errors import InputError, OutputError
from hsiclean.io import open_raster

PRODUCT_WRITERS = {
    "emit": lambda directory: write_emit(directory).path,
    "prisma": lambda directory: write_prisma(directory, "L2D").path,
    "enmap": lambda directory: write_enmap(directory).path,
    "enmap-envi": lambda directory: write_enmap(directory, suffix=".BSQ").path,
    "desis": lambda directory: write_desis(directory).path,
    "hyperion": lambda directory: write_hyperion(directory).path,
    **{name: lambda directory, name=name: save_cube(directory / name, NOISY) for name in ("a.hdr", "a.mat", "a.zarr")},
}


def save_scenes(directory, *relative_paths):
    """Write `NOISY` plus 1, 2, ... under `directory`, and return it."""
    for number, relative_path in enumerate(relative_paths, 1):
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        save_cube(directory / relative_path, NOISY + number)
    return directory


def create_tar_member(name, **attributes):
    member = tarfile.TarInfo(name)
    for attribute, value in attributes.items():
        setattr(member, attribute, value)
    return member


@pytest.mark.parametrize("product", PRODUCT_WRITERS)
def test_archived_product_equals_extracted_product(tmp_path, product):
    directory = tmp_path / "product"
    directory.mkdir()
    path = PRODUCT_WRITERS[product](directory)
    for name, prefix in (("a.ZIP", ""), ("a.tar", "./"), ("a.tar.gz", "product/")):
        assert_same_scene(create_archive(tmp_path / name, directory, prefix), path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.lbl", {"driver": "ISIS3", "DATA_LOCATION": "GEOTIFF"}),
        ("a.xml", {"driver": "PDS4", "IMAGE_FORMAT": "GEOTIFF"}),
        ("a.img", {"driver": "HFA", "USE_SPILL": "YES"}),
        ("a.rst", {"driver": "RST"}),
    ],
)
def test_all_files_of_zipped_dataset_are_extracted(tmp_path, name, options):
    (tmp_path / "in").mkdir()
    path = tmp_path / "in" / name
    rasterio.shutil.copy(write_raster(tmp_path / "source.tif", NOISY[:1]), path, **options)
    archive = create_archive(tmp_path / "a.zip", path.parent)
    assert_same_scene(archive / name if name == "a.rst" else archive, path)  # a search does not list Idrisi files


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zip_member_is_decoded(tmp_path, method):
    path = save_cube(tmp_path / "a.tif", NOISY)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.write(path, path.name)
    assert_same_scene(tmp_path / "a.zip", path)


def test_highly_compressible_product_is_read(tmp_path):
    cube = np.zeros((8, 512, 512), "f4")
    cube[:, :4, :4] = NOISY[:8, :4, :4]
    (tmp_path / "in").mkdir()
    path = save_cube(tmp_path / "in/a.hdr", cube, nodata=0)
    for name in ("a.zip", "a.tar.gz"):
        archive = create_archive(tmp_path / name, path.parent)
        assert archive.stat().st_size < cube.nbytes / 500
        assert_same_scene(archive, path)


def test_member_is_named_by_path_or_virtual_path(tmp_path):
    directory = save_scenes(tmp_path / "in", "a.tif", "day 2/b.hdr")
    zip_path, tar_path = (create_archive(tmp_path / name, directory) for name in ("a.zip", "a.tar.xz"))
    unsuffixed_path = shutil.copy(zip_path, tmp_path / "download")
    for prefix in (zip_path, f"/vsizip/{zip_path}", f"/vsitar/{tar_path}", f"/vsizip/{{{unsuffixed_path}}}"):
        assert_same_scene(f"{prefix}/day 2/b.hdr", directory / "day 2/b.hdr")
    (tmp_path / "a.tif.gz").write_bytes(gzip.compress((directory / "a.tif").read_bytes()))
    assert_same_scene(f"/vsigzip/{tmp_path}/a.tif.gz", directory / "a.tif")
    with pytest.raises(InputError, match=f"^{zip_path} is an archive with 2 scenes .* such as {zip_path}/a.tif"):
        open_raster(zip_path)
    with pytest.raises(InputError, match=f"^{zip_path}/c.tif does not exist"):
        open_raster(zip_path / "c.tif")


def test_nested_delivery_with_resource_forks_is_one_scene(tmp_path):
    product, delivery = tmp_path / "product", tmp_path / "delivery"
    (product / "__MACOSX").mkdir(parents=True)
    (delivery / "ENMAP.HSI.L1C").mkdir(parents=True)
    image = write_enmap(product).path
    for path in (product / f"._{image.name}", product / "__MACOSX/other.tif", delivery / "._product.ZIP"):
        path.write_bytes(b"\0\5\26\7")
    create_archive(delivery / "ENMAP.HSI.L1C/product.ZIP", product, "ENMAP01/")
    archive = create_archive(tmp_path / "dims_op.tar.gz", delivery)

    summary = denoise_file(archive, tmp_path / "out.tif", NO_DENOISING)
    denoise_file(image, tmp_path / "expected.tif", NO_DENOISING)
    assert (tmp_path / "out.tif").read_bytes() == (tmp_path / "expected.tif").read_bytes()
    assert summary.source == str(archive)
    with pytest.raises(OutputError, match="would destroy the input"):
        denoise_file(archive, tmp_path / "dims_op.hdr", NO_DENOISING, report=archive, overwrite=True)


def test_error_in_nested_member_names_both_archives(tmp_path):
    directory = save_scenes(tmp_path / "in", "a.hdr")
    (directory / "a.img").write_bytes(bytes(10))
    (tmp_path / "outer").mkdir()
    create_archive(tmp_path / "outer/inner.zip", directory)
    archive = create_archive(tmp_path / "outer.tar", tmp_path / "outer")
    with pytest.raises(InputError, match=f"^{archive}/inner.zip/a.img has 10 bytes"):
        open_raster(archive)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_truncated_or_corrupt_archive_is_rejected(tmp_path, name):
    archive = create_archive(tmp_path / name, save_scenes(tmp_path / "in", "a.hdr"))
    content = archive.read_bytes()
    middle = len(content) // 2
    damaged_contents = [content[:middle], b"", b"<html>Log in</html>"]
    if name == "a.tar":
        with tarfile.open(archive) as file:
            damaged_contents.append(content[: file.getmembers()[-1].offset])
    else:
        damaged_contents.append(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
    for damaged_content in damaged_contents:
        archive.write_bytes(damaged_content)
        with pytest.raises(InputError, match=f"{archive}.* download it again"):
            denoise_file(archive, tmp_path / "out.tif", NO_DENOISING)
    assert {path.name for path in tmp_path.iterdir()} == {"in", name}


@pytest.mark.parametrize("member_name", ["../a.txt", "a/../../../../a.txt", "..\\a.txt"])
def test_member_outside_archive_is_rejected(tmp_path, member_name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member_name, "text")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(create_tar_member(member_name))
    for name in ("a.zip", "a.tar.gz"):
        with pytest.raises(InputError, match="leads outside"):
            open_raster(tmp_path / name)


def test_links_and_absolute_names_stay_inside_archive(tmp_path):
    directory = save_scenes(tmp_path / "in", "a.hdr")
    outside = tmp_path / "outside"
    outside.mkdir()
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(create_tar_member("link", type=tarfile.SYMTYPE, linkname=str(outside)))
        archive.addfile(create_tar_member("link/a.txt", size=1), io.BytesIO(b"1"))
        archive.addfile(create_tar_member(f"{outside}/b.txt", size=1), io.BytesIO(b"1"))
        archive.addfile(create_tar_member("b.hdr", type=tarfile.SYMTYPE, linkname=str(directory / "a.hdr")))
        archive.addfile(create_tar_member("a.img", type=tarfile.SYMTYPE, linkname="data/pixels"))
        archive.add(directory / "a.img", "data/pixels")
        archive.add(directory / "a.hdr", "a.hdr")
    assert_same_scene(tmp_path / "a.tar.gz", directory / "a.hdr")
    assert not list(outside.iterdir())


def test_archive_over_limit_is_rejected_from_its_headers(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.img", "")
        archive.infolist()[0].file_size = 5 << 30
    header = create_tar_member("a.img", size=5 << 30).tobuf()
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(header))
    for name in ("a.zip", "a.tar.gz"):
        with pytest.raises(InputError, match="more than its limit of 4,294,967,296 bytes"):
            open_raster(tmp_path / name)

    directory = save_scenes(tmp_path / "0", "a.tif")
    for depth in range(1, 6):
        (tmp_path / str(depth)).mkdir()
        directory = create_archive(tmp_path / f"{depth}/a.zip", directory).parent
    assert_same_scene(tmp_path / "4/a.zip", tmp_path / "0/a.tif")
    with pytest.raises(InputError, match="limit of 4 nested archives"):
        open_raster(tmp_path / "5/a.zip")


def test_batch_treats_archives_as_directories(tmp_path, hsiclean):
    inputs = save_scenes(tmp_path / "in", "plain.tif")
    delivery = save_scenes(tmp_path / "delivery", "day1/a.hdr", "bad.hdr")
    (delivery / "bad.img").write_bytes(bytes(10))
    create_archive(delivery / "inner.zip", save_scenes(tmp_path / "inner", "b.tif", "c.nc"))
    create_archive(inputs / "delivery.tar.gz", delivery)
    (inputs / "partial.zip").write_bytes((delivery / "inner.zip").read_bytes()[:100])

    arguments = ["batch", "in", "delivery/inner.zip", "--out-dir", "out", "--strength", 0, "--jobs", 1, "--json"]
    result = hsiclean(*arguments, status=1)
    records = {record["source"]: record for record in map(json.loads, result.stdout.splitlines())}
    assert {source: record["target"] for source, record in records.items() if record["status"] == "done"} == {
        "in/plain.tif": "out/plain.tif",
        "in/delivery.tar.gz/day1/a.hdr": "out/delivery/day1/a.hdr",
        "in/delivery.tar.gz/inner.zip/b.tif": "out/delivery/inner/b.tif",
        "in/delivery.tar.gz/inner.zip/c.nc": "out/delivery/inner/c.nc",
        "delivery/inner.zip/b.tif": "out/b.tif",
        "delivery/inner.zip/c.nc": "out/c.nc",
    }
    assert records["in/delivery.tar.gz/bad.hdr"]["error"].startswith("in/delivery.tar.gz/bad.img has 10 bytes")
    assert records["in/partial.zip"]["error"].startswith("cannot unpack in/partial.zip")
    assert ".partial" not in result.stdout + result.stderr
    np.testing.assert_array_equal(load_cube(tmp_path / "out/delivery/inner/c.nc")[0], NOISY + 2)


def test_batch_omits_extracted_copy_and_archived_mask(tmp_path):
    extracted = save_scenes(tmp_path / "in", "a.tif", "other.tif", "b.tif")  # this b.tif has other values
    (extracted / "other.tif").unlink()
    archive = create_archive(tmp_path / "in/flight.zip", save_scenes(tmp_path / "flight", "a.tif", "b.tif", "mask.tif"))
    notes = []
    jobs = plan_jobs([tmp_path / "in"], OutputLayout(tmp_path / "out"), [archive / "mask.tif"], notes.append)
    assert [job.source for job in jobs] == [extracted / "a.tif", extracted / "b.tif", archive / "b.tif"]
    assert notes == [f"{archive}/a.tif is ignored, because {extracted}/a.tif is its extracted copy."]


def test_batch_treats_zipped_zarr_store_as_one_scene(tmp_path):
    inputs = save_scenes(tmp_path / "in", "a.zarr")
    create_archive(inputs / "a.zarr.zip", inputs / "a.zarr")
    create_archive(inputs / "b.zip", inputs / "a.zarr")
    jobs = plan_jobs([inputs], OutputLayout(tmp_path / "out"), [], print)
    assert {job.source.name: job.target for job in jobs} == {
        "a.zarr": tmp_path / "out/a.zarr",
        "b.zip": tmp_path / "out/b.zarr",
    }
    result = run_job(jobs[1], BatchOptions(NO_DENOISING, variable="absent"))
    assert result.status == "failed" and "absent" in result.error


def test_info_describes_each_scene_of_archive(tmp_path, hsiclean):
    create_archive(tmp_path / "a.tgz", save_scenes(tmp_path / "in", "a.tif", "day2/b.hdr"))
    lines = hsiclean("info", "a.tgz", "--json").stdout.splitlines()
    assert [json.loads(line)["source"] for line in lines] == ["a.tgz/a.tif", "a.tgz/day2/b.hdr"]
