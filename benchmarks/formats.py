"""Run time and peak memory of `hsiclean denoise` for each input and output format, relative to ENVI.

python benchmarks/formats.py [--only TEXT] [--repeats N] [--io-only]

Each case changes only the input or only the output. The exit status is 1 if a case without compression takes more than
1.5 times as long as ENVI. `--io-only` copies the scene's sections without denoising, and checks no limit.
"""

import argparse
import os
import re
import shutil
import statistics
import sys
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from common import HSICLEAN_COMMAND, print_table_header, print_table_row
from timing import NODATA, Measurement, create_noisy_scene, measure_command

from hsiclean import Window
from hsiclean.io import Metadata, Staging, create_raster
from hsiclean.io.metadata.crs import parse_crs
from hsiclean.io.output_formats import resolve_output_format

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from loopback import serve_directory

MAX_TIME_RATIO = 1.5
SCENE_SHAPE = (224, 512, 614)
COPY_SCRIPT = """
import sys
from pathlib import Path
from hsiclean.cli.output_options import parse_creation_options
from hsiclean.core.parallel import count_usable_cores
from hsiclean.io import Staging, create_raster, open_raster
from hsiclean.io.output_formats import resolve_output_format
from hsiclean.pipeline.section_plan import plan_sections
source, target, options = sys.argv[1], Path(sys.argv[2]), dict(zip(sys.argv[3::2], sys.argv[4::2]))
creation_options = parse_creation_options(options.get("--co", "").split())
output_format = resolve_output_format(target, options.get("--format"), creation_options)
threads = count_usable_cores()
with open_raster(source, threads=threads) as reader, Staging(False) as staging:
    metadata = reader.metadata
    writer = create_raster(target, metadata, staging, output_format=output_format, threads=threads, source=reader)
    with writer:
        for tile in plan_sections(metadata.shape, metadata.dtype):
            writer.write(tile.core_window, reader.read(tile.read_window)[:, *tile.core_slices])
"""
NO_COMPRESSION = ("--co", "COMPRESS=NONE")


class FormatCase(NamedTuple):
    name: str
    input_name: str = "in.hdr"  # with the prefix "http:", the file is served on the loopback interface
    output_name: str = "out.hdr"
    options: tuple[str, ...] = ()
    is_compressed: bool = False


REFERENCE_CASE = FormatCase("ENVI")
FORMAT_CASES = (
    FormatCase("read npy", "in.npy"),
    FormatCase("read Zarr", "raw.zarr"),
    FormatCase("read Zarr 2, Blosc", "blosc.zarr", is_compressed=True),
    FormatCase("read Zarr 3, sharded, Zstandard", "sharded.zarr", is_compressed=True),
    FormatCase("read Zarr 3, a chunk per band, Zstandard", "bands.zarr", is_compressed=True),
    FormatCase("read COG", "raw.tif"),
    FormatCase("read COG, DEFLATE", "deflate.tif", is_compressed=True),
    FormatCase("read zip", "stored.zip"),
    FormatCase("read zip, deflated", "deflated.zip", is_compressed=True),
    FormatCase("read tar", "in.tar"),
    FormatCase("read tar.gz", "in.tar.gz", is_compressed=True),
    FormatCase("read ENVI by HTTP", "http:in.hdr"),
    FormatCase("read COG by HTTP", "http:raw.tif"),
    FormatCase("read Zarr by HTTP", "http:raw.zarr"),
    FormatCase("write npy", output_name="out.npy"),
    FormatCase("write Zarr", output_name="out.zarr", options=NO_COMPRESSION),
    FormatCase("write Zarr, Blosc", output_name="out.zarr", is_compressed=True),
    FormatCase("write COG", output_name="out.tif", options=("--format", "cog", *NO_COMPRESSION)),
    FormatCase("write COG, DEFLATE", output_name="out.tif", options=("--format", "cog"), is_compressed=True),
    FormatCase("write GeoTIFF with --co", output_name="out.tif", options=("--co", "INTERLEAVE=PIXEL")),
    FormatCase("Zarr to a copy of its store", "raw.zarr", "out.zarr"),
)
# The arguments of xarray's `to_zarr`, by the name of the store.
ZARR_ENCODINGS = {
    "raw.zarr": (2, {"chunks": (112, 128, 128), "compressors": None}),
    "blosc.zarr": (2, {}),
    "sharded.zarr": (3, {"chunks": (32, 128, 128), "shards": (224, 256, 256)}),
    "bands.zarr": (3, {"chunks": (1, *SCENE_SHAPE[1:])}),
}
TIFF_CODECS = {"raw.tif": "NONE", "deflate.tif": "DEFLATE"}
ZIP_METHODS = {"stored.zip": zipfile.ZIP_STORED, "deflated.zip": zipfile.ZIP_DEFLATED}


def write_input(path: Path, cube: np.ndarray) -> None:
    """Write the input that the name of `path` selects. An archive holds the ENVI files next to it."""
    envi_paths = (path.with_name("in.hdr"), path.with_name("in.img"))
    if path.name in ZARR_ENCODINGS:
        zarr_format, encoding = ZARR_ENCODINGS[path.name]
        dataset = xr.Dataset({"data": (("band", "y", "x"), cube)})
        warnings.filterwarnings("ignore", "Consolidated metadata")
        dataset.to_zarr(path, zarr_format=zarr_format, encoding={"data": {"_FillValue": NODATA, **encoding}})
    elif path.name in ZIP_METHODS:
        with zipfile.ZipFile(path, "w", ZIP_METHODS[path.name], compresslevel=1) as archive:
            for member in envi_paths:
                archive.write(member, member.name)
    elif ".tar" in path.suffixes:
        with tarfile.open(path, "w:gz", compresslevel=1) if path.suffix == ".gz" else tarfile.open(path, "w") as tar:
            for member in envi_paths:
                tar.add(member, member.name)
    else:
        metadata = Metadata(cube.shape, cube.dtype, NODATA, parse_crs("EPSG:32611").to_wkt(), (30, 0, 0, 0, -30, 0))
        codec = TIFF_CODECS.get(path.name)
        output_format = resolve_output_format(path, "cog", {"COMPRESS": codec}) if codec else None
        with Staging(False) as staging, create_raster(path, metadata, staging, output_format=output_format) as writer:
            writer.write(Window(0, 0, *cube.shape[1:]), cube)


def measure_case(case: FormatCase, directory: Path, base_url: str, is_io_only: bool) -> Measurement:
    """Run one case in a new process, and delete its outputs."""
    is_remote = case.input_name.startswith("http:")
    source = case.input_name.replace("http:", f"{base_url}/") if is_remote else directory / case.input_name
    output_directory = directory / "outputs"
    output_directory.mkdir()
    program = [sys.executable, "-c", COPY_SCRIPT] if is_io_only else [*HSICLEAN_COMMAND, "denoise", "--quiet"]
    measurement = measure_command([*program, str(source), str(output_directory / case.output_name), *case.options])
    shutil.rmtree(output_directory)
    return measurement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose name matches this regular expression")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, of which the median is printed")
    parser.add_argument("--io-only", action="store_true", help="copy the scene without denoising")
    arguments = parser.parse_args()
    cases = [REFERENCE_CASE, *(case for case in FORMAT_CASES if re.search(arguments.only, case.name))]

    os.environ["no_proxy"] = "127.0.0.1"
    cube = create_noisy_scene(SCENE_SHAPE[0], SCENE_SHAPE[1:], "g6", "int16")
    with tempfile.TemporaryDirectory() as directory_name, serve_directory(Path(directory_name)) as server:
        directory = Path(directory_name)
        for name in dict.fromkeys(case.input_name.removeprefix("http:") for case in cases):
            write_input(directory / name, cube)
        # The cases alternate, so that a change of the machine's load affects them all alike.
        rounds = [
            [measure_case(case, directory, server.url, arguments.io_only) for case in cases]
            for _ in range(arguments.repeats)
        ]
    medians = [Measurement(*map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]

    print_table_header(("Case", "Time, s", "Relative to ENVI", "Processor time, s", "Peak memory, MB"))
    slow_case_names = []
    for case, (wall_seconds, processor_seconds, peak_megabytes) in zip(cases, medians, strict=True):
        time_ratio = wall_seconds / medians[0].wall_seconds
        print_table_row(case.name, wall_seconds, time_ratio, processor_seconds, round(peak_megabytes))
        if time_ratio > MAX_TIME_RATIO and not case.is_compressed and not arguments.io_only:
            slow_case_names.append(case.name)
    if slow_case_names:
        sys.exit(f"over {MAX_TIME_RATIO} times as slow as ENVI: {'; '.join(slow_case_names)}")


if __name__ == "__main__":
    main()
