"""A raw capture keeps the fixed pattern that its calibration removes, and a batch leaves its references alone."""

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

import hsiclean
from hsiclean.batch import OutputLayout
from hsiclean.batch.plan import plan_jobs
from hsiclean.errors import InputError
from hsiclean.io import open_raster
from hsiclean.io.calibration_frames import find_calibration_source

BAND_COUNT = 30
COL_COUNT = 40
NOISE_STD = 10
FIXED_PATTERN = np.random.default_rng(0).normal(300, 40, (BAND_COUNT, 1, COL_COUNT))
FRAME = FIXED_PATTERN.repeat(3, 1).astype(np.uint16)
WAVELENGTHS = np.linspace(400, 1000, BAND_COUNT)


def save_nested_cube(path, cube=FRAME, **metadata_fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    return save_cube(path, cube, **metadata_fields)


def find_source(path):
    with open_raster(path) as reader:
        return find_calibration_source(path, reader)


@pytest.mark.parametrize(
    ("capture_path", "frame_path", "is_reference"),
    [
        ("day/leaf.hdr", "day/frames/darkReference.hdr", True),
        ("day/leaf.hdr", "day/calibration/dark/0001.hdr", True),
        ("day/scans/leaf.hdr", "day/references/WHITEREF_leaf.hdr", True),
        ("day/scans/leaf.hdr", "day/dark_current.tif", True),
        ("day/leaf/capture/leaf.hdr", "day/calib/white.hdr", True),
        ("day/100002_field_2021/raw_0.hdr", "day/100001_dark_2021/raw_0.hdr", True),
        ("day/leaf.hdr", "day/references/leaf_truth.hdr", False),
        ("day/leaf.hdr", "day/white_calcite.hdr", False),
        ("day/scans/leaf.hdr", "day/other_project/darkReference.hdr", False),
    ],
)
def test_reference_is_found_near_capture(tmp_path, capture_path, frame_path, is_reference):
    save_nested_cube(tmp_path / frame_path)
    assert (find_source(save_nested_cube(tmp_path / capture_path)) is not None) == is_reference


@pytest.mark.parametrize("wavelength_shift", [0, 1])
def test_reference_in_any_sibling_directory_requires_equal_wavelengths(tmp_path, wavelength_shift):
    save_nested_cube(tmp_path / "morning/DARKREF_1.hdr", wavelengths=WAVELENGTHS + wavelength_shift)
    capture = save_nested_cube(tmp_path / "noon/leaf.hdr", wavelengths=WAVELENGTHS)
    assert (find_source(capture) is not None) == (wavelength_shift == 0)


@pytest.mark.parametrize(
    ("binary_header", "extra_key", "expected"), [(b"HYSPEX\0\0", "", "HySpex"), (b"", "autodarkstartline = 2", "dark")]
)
def test_references_inside_capture_are_found(tmp_path, binary_header, extra_key, expected):
    (tmp_path / "line.raw").write_bytes(binary_header + FRAME.astype("<u2").tobytes())
    (tmp_path / "line.hdr").write_text(
        f"ENVI\nbands = {BAND_COUNT}\nlines = 3\nsamples = {COL_COUNT}\ndata type = 12\ninterleave = bsq\n"
        f"byte order = 0\nheader offset = {len(binary_header)}\n{extra_key}\n"
    )
    assert expected in find_source(tmp_path / "line.hdr")


@pytest.mark.parametrize(
    ("metadata_fields", "camera"),
    [
        ({"envi_keys": {"tint": "12.5"}}, "Specim"),
        ({"envi_keys": {"shutter": "8", "ceiling": "4095"}, "reflectance_scale_factor": 4095}, "Resonon"),
        ({"description": "[HEADWALL Hyperspec III]"}, "Headwall"),
        ({"description": "[HEADWALL Hyperspec III],RADIANCE"}, None),
        ({"envi_keys": {"shutter": "8", "ceiling": "10000"}, "reflectance_scale_factor": 10000}, None),
        ({"envi_keys": {"tint": "12.5"}, "transform": (2, 0, 500, 0, -2, 900)}, None),
    ],
)
def test_camera_header_identifies_raw_capture_without_references(tmp_path, metadata_fields, camera):
    expected = camera and f"the {camera} camera's references"
    assert find_source(save_nested_cube(tmp_path / "day/line.hdr", **metadata_fields)) == expected


@pytest.mark.parametrize(("reference_dtype", "expected"), [("float32", "leaf_dark.tif"), ("uint16", None)])
def test_float_capture_is_raw_if_its_references_are_floats_too(tmp_path, reference_dtype, expected):
    save_nested_cube(tmp_path / "leaf_dark.tif", FRAME.astype(reference_dtype))
    assert find_source(save_nested_cube(tmp_path / "leaf.tif", FRAME.astype("float32"))) == expected


# Denoising must halve the error of 40 rows, and must not increase that of a capture too short to show its pattern.
@pytest.mark.parametrize(("row_count", "max_error_ratio"), [(2, 1), (7, 1), (40, 0.5)])
def test_calibration_error_does_not_grow(tmp_path, row_count, max_error_ratio):
    expected = 3000 * create_clean_scene(BAND_COUNT, 40, COL_COUNT)[:, :row_count] + FIXED_PATTERN
    raw = add_gaussian_noise(expected, NOISE_STD).round().astype(np.uint16)
    save_nested_cube(tmp_path / "calibration/darkReference.hdr")
    summary = hsiclean.denoise_file(save_cube(tmp_path / "leaf.hdr", raw), tmp_path / "out.hdr")
    assert any("darkReference.hdr" in note for note in summary.notes)
    assert (load_cube(tmp_path / "out.hdr")[0] - expected).std() <= max_error_ratio * (raw - expected).std()


def plan_job_names(input_paths, output_directory, notes):
    return sorted(job.source.stem for job in plan_jobs(input_paths, OutputLayout(output_directory), [], notes.append))


def test_batch_omits_references_and_names_them(tmp_path):
    scene_names = ["chocolate_dark", "leaf", "whitehall"]
    reference_names = ["DARKREF_leaf", "calibration/whiteReference", "leaf_white", "0001_dark/raw_0"]
    for name in (*scene_names, *reference_names):
        save_nested_cube(tmp_path / f"in/{name}.hdr")
    notes = []
    assert plan_job_names([tmp_path / "in"], tmp_path / "out", notes) == scene_names
    assert all(name.split("/")[-1] in " ".join(notes) for name in reference_names)


def test_batch_processes_reference_only_if_it_is_sole_input_file(tmp_path):
    reference = save_nested_cube(tmp_path / "in/darkReference.hdr")
    assert plan_job_names([reference], tmp_path / "out", []) == ["darkReference"]
    with pytest.raises(InputError, match="all dark or white references"):
        plan_job_names([tmp_path / "in"], tmp_path / "out", [])
