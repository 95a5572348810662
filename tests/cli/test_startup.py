"""What a plain run loads and allocates."""

import platform
import subprocess
import sys

import pytest
from cubes import add_gaussian_noise, create_clean_scene, save_cube

LIST_MODULES_SCRIPT = """
import atexit, sys
from hsiclean.cli.main import main
atexit.register(lambda: print(*sys.modules))
main()
"""
UNUSED_MODULES = {
    *("scipy", "h5py", "netCDF4", "zarr", "dask", "xarray", "torch", "jinja2", "PIL", "rich", "tqdm", "psutil"),
    *("asyncio", "multiprocessing", "tarfile", "urllib.request"),
    *("hsiclean.batch", "hsiclean.evaluation", "hsiclean.training", "hsiclean.reporting.report", "hsiclean.io.warp"),
    *("hsiclean.pipeline.calibration", "hsiclean.pipeline.polishing", "hsiclean.io.sources.archives"),
}
PRELOAD_SCRIPT = """
import sys, threading
from hsiclean import Settings
from hsiclean.denoisers import engines

def record_load(*arguments):
    print("main" if threading.current_thread() is threading.main_thread() else "background")
    return object()

engines.load_engine = record_load
settings = Settings(threads=int(sys.argv[1]))
engines.preload_default_engine(settings)
for thread in set(threading.enumerate()) - {threading.main_thread()}:
    thread.join()
engines.get_engine(settings, has_guide=False)
"""
COUNT_PAGE_FAULTS_SCRIPT = """
import resource, sys
import numpy as np
from hsiclean.core import allocator

def count_page_faults():
    start_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    arrays = [np.ones(1 << 20, np.uint8) for _ in range(16)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_count

getattr(allocator, sys.argv[1])()
count_page_faults()
print(count_page_faults())
"""


def run_script(script, *arguments, directory=None):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=directory, text=True)


@pytest.mark.parametrize(
    ("output_name", "unused_libraries"), [("out.hdr", {"rasterio", "tifffile"}), ("out.tif", set())]
)
def test_denoising_envi_imports_no_module_of_another_format_or_option(tmp_path, output_name, unused_libraries):
    save_cube(tmp_path / "in.hdr", add_gaussian_noise(create_clean_scene(16, 32, 32)))
    module_names = run_script(LIST_MODULES_SCRIPT, "denoise", "in.hdr", output_name, directory=tmp_path).split()
    assert "onnxruntime" in module_names
    assert not (UNUSED_MODULES | unused_libraries) & set(module_names)


@pytest.mark.parametrize(("thread_count", "expected_thread"), [(2, "background"), (1, "main")])
def test_default_engine_is_loaded_once_and_in_background_unless_threads_is_1(thread_count, expected_thread):
    assert run_script(PRELOAD_SCRIPT, str(thread_count)).split() == [expected_thread]


def test_broken_onnx_runtime_gives_error_without_traceback(tmp_path):
    save_cube(tmp_path / "in.hdr", add_gaussian_noise(create_clean_scene(16, 32, 32)))
    script = "import sys; sys.modules['onnxruntime'] = None; from hsiclean.cli.main import main; main()"
    command = [sys.executable, "-c", script, "denoise", "in.hdr", "out.hdr"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("error: cannot import ONNX Runtime")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
@pytest.mark.parametrize("function_name", ["configure_allocator", "raise_mmap_threshold"])
def test_freed_arrays_are_reused_without_page_faults(function_name):
    page_count_per_array = 256  # of 4 KiB. Untuned, each of the 16 arrays takes this many faults.
    assert int(run_script(COUNT_PAGE_FAULTS_SCRIPT, function_name)) < page_count_per_array
