"""Calibration of files: formats, metadata, exposures, panel spectra, and the layouts that `--calibrate` knows."""

import json

import numpy as np
import pytest
import scipy.io
import xarray as xr
from captures import (
    BAND_COUNT,
    COL_COUNT,
    NO_DENOISING,
    REFLECTANCE,
    ROW_COUNT,
    WAVELENGTHS,
    assert_is_reflectance,
    calibrate_file,
    compute_rms,
    create_camera,
    save_capture,
    save_hyspex_capture,
)
from cubes import load_cube

from hsiclean import HsicleanError, Settings, Window, denoise_file

CAMERA = create_camera()
RAW, DARK, WHITE = CAMERA.capture_all()
HEADWALL = "[HEADWALL Hyperspec III]"


@pytest.fixture
def files(tmp_path):
    """The paths of a capture and its references, as keyword arguments of `calibrate_file`."""
    cubes = {"source": RAW, "dark": DARK, "white": WHITE}
    paths = {name: save_capture(tmp_path / f"in/{name[0]}.hdr", cube) for name, cube in cubes.items()}
    return {**paths, "output_directory": tmp_path}


@pytest.mark.parametrize("suffix", [".bip", ".tif", ".nc", ".mat"])
def test_references_may_have_any_format(files, tmp_path, suffix):
    dark = save_capture(tmp_path / f"d{suffix}", DARK[:, :1].astype(np.float64))
    white = save_capture(tmp_path / f"w{suffix}", 2 * WHITE - 100, scales=[0.5] * BAND_COUNT, offsets=[50] * BAND_COUNT)
    assert_is_reflectance(calibrate_file(**files | {"dark": dark, "white": white})[0])


@pytest.mark.parametrize("array", [WHITE, WHITE.transpose(1, 2, 0), WHITE[:, 0], WHITE[:, 0].T])
def test_axes_of_a_bare_reference_follow_from_its_shape(files, tmp_path, array):
    np.save(tmp_path / "w.npy", array)
    assert_is_reflectance(calibrate_file(**files | {"white": tmp_path / "w.npy"})[0])


def save_variables(path, cubes):
    """Write the (bands, rows, cols) `cubes`, by name, to one MAT or netCDF file."""
    if path.suffix == ".mat":
        scipy.io.savemat(path, {name: cube.transpose(1, 2, 0) for name, cube in cubes.items()})
    else:
        xr.Dataset({name: (("band", f"y_{name}", "x"), cube) for name, cube in cubes.items()}).to_netcdf(path)
    return path


@pytest.mark.parametrize("suffix", [".mat", ".nc"])
def test_references_are_selected_among_variables_by_name(tmp_path, suffix):
    path = save_variables(tmp_path / f"scan{suffix}", {"counts": RAW, "darkRef": DARK, "white": WHITE})
    for options in ({"dark": path, "white": path}, {"calibrate": True}):
        cube, _, summary = calibrate_file(path, tmp_path, variable="counts", **options)
        assert_is_reflectance(cube)
        assert summary.calibration == {"dark": f"{path.name} (darkRef)", "white": f"{path.name} (white)"}


def test_variable_option_applies_to_references_in_batch(hsiclean, tmp_path):
    for name, cube in {"s": RAW, "d": DARK, "w": WHITE}.items():
        save_variables(tmp_path / f"{name}.mat", {"vnir": cube, "swir": cube // 2})
    options = ("--variable", "vnir", "--dark", "d.mat", "--white", "w.mat", "--strength", 0, "--format", "tif")
    hsiclean("batch", "s.mat", "--out-dir", "out", *options)
    assert_is_reflectance(load_cube(tmp_path / "out/s.tif")[0])


@pytest.mark.parametrize("name", ["dark", "white"])
def test_scene_is_refused_as_its_own_reference(files, name):
    save_capture(files["source"], CAMERA.capture(0.5 + 0.05 * REFLECTANCE))  # as uniform as a panel
    with pytest.raises(HsicleanError, match=f"the {name} reference has the scene's own samples"):
        calibrate_file(**files | {name: files["source"]})


@pytest.mark.parametrize("suffix", [".hdr", ".tif", ".nc"])
def test_metadata_describes_reflectance(files, tmp_path, suffix):
    source = save_capture(
        tmp_path / f"raw{suffix}",
        RAW.astype(np.float32),
        nodata=0,
        scales=[0.1] * BAND_COUNT,
        offsets=[3] * BAND_COUNT,
        band_units=["DN"] * BAND_COUNT,
        reflectance_scale_factor=4095,
        envi_keys={"ceiling": "4095", "z plot range": "{0, 4095}", "operator": "A"},
    )
    target = tmp_path / f"out{suffix}"
    denoise_file(source, target, NO_DENOISING, dark=files["dark"], white=files["white"], white_reflectance="50%")
    cube, metadata = load_cube(target)
    assert_is_reflectance(cube, REFLECTANCE / 2)
    assert not any(np.any(values) for values in np.subtract(metadata.get_scales_and_offsets(), [[1], [0]]))
    assert not any(metadata.band_units or ())
    assert (metadata.reflectance_scale_factor, metadata.envi_keys) == (1, {"operator": "A"})
    assert np.isnan(metadata.nodata)
    assert json.loads(f"{{{metadata.provenance['calibration']}}}") == {
        "dark": "d.hdr",
        "white": "w.hdr",
        "white_reflectance": 0.5,
    }


def test_subset_equals_that_of_the_full_scene(files):
    options = {"window": Window(5, 30, 20, 10), "bands": "3-8,20", "white_reflectance": np.linspace(0.5, 1, BAND_COUNT)}
    expected = REFLECTANCE * options["white_reflectance"][:, None, None]
    assert_is_reflectance(calibrate_file(**files, **options)[0], expected[[*range(2, 8), 19], 5:25, 30:40])


def test_command_writes_all_outputs_in_reflectance(hsiclean, tmp_path):
    raw, dark, white = create_camera(noise_std=20).capture_all(50)
    white[15] = dark[15]
    for name, cube in {"raw": raw, "d": dark, "w": white}.items():
        save_capture(tmp_path / f"{name}.hdr", cube)
    options = ("--residual", "r.tif", "--uncertainty", "u.tif", "--report", "r.html", "--json", "--threads", 1)
    summary = json.loads(
        hsiclean("denoise", "raw.hdr", "o.hdr", "--dark", "d.hdr", "--white", "w.hdr", *options).stdout
    )
    output, metadata = load_cube(tmp_path / "o.hdr")
    assert np.flatnonzero(~np.array(metadata.good_bands)).tolist() == [15]
    error, residual, uncertainty = (
        compute_rms(np.delete(cube, 15, 0))
        for cube in (output - REFLECTANCE, load_cube(tmp_path / "r.tif")[0], load_cube(tmp_path / "u.tif")[0])
    )
    assert error < 0.006  # the noise is 0.014
    assert 0.01 < residual < 0.016
    assert 0.5 < uncertainty / error < 2
    assert summary["calibration"] == {"dark": "d.hdr", "white": "w.hdr"}
    assert "w.hdr" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("cube", "wavelengths", "message"),
    [
        (WHITE[1:], WAVELENGTHS[1:], "23 bands and 48 columns"),
        (WHITE[..., 1:], WAVELENGTHS, "24 bands and 47 columns"),
        (WHITE, WAVELENGTHS + 600, "other bands"),
    ],
)
def test_reference_with_other_detectors_is_refused(files, tmp_path, cube, wavelengths, message):
    save_capture(files["white"], cube, wavelengths=wavelengths)
    with pytest.raises(HsicleanError, match=message):
        calibrate_file(**files)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_zeros_of_a_dark_are_measurements_despite_its_nodata_value(files):
    camera = CAMERA._replace(dark=np.maximum(CAMERA.dark - 200, 0))
    for name, cube in zip(("source", "dark", "white"), camera.capture_all(), strict=True):
        save_capture(files[name], cube, nodata=0)
    assert_is_reflectance(calibrate_file(**files)[0])


def test_reference_is_never_overwritten(files):
    with pytest.raises(HsicleanError):
        denoise_file(files["source"], files["dark"], NO_DENOISING, dark=files["dark"], overwrite=True)
    np.testing.assert_array_equal(load_cube(files["dark"])[0], DARK)


@pytest.mark.parametrize(
    ("scene_fields", "white_fields", "ratio"),
    [
        ({"envi_keys": {"tint": "20"}}, {"envi_keys": {"tint": "10.0"}}, 0.5),
        (
            {"envi_keys": {"tint1": "20", "tint2": "4", "vimg2": "{11, 24}"}},
            {"envi_keys": {"tint1": "10", "tint2": "3", "vimg2": "{11, 24}"}},
            np.where(np.arange(BAND_COUNT) < 10, 0.5, 0.75)[:, None, None],
        ),
        ({"envi_keys": {"shutter": "4", "gain": "20"}}, {"envi_keys": {"shutter": "30", "gain": "0"}}, 0.75),
        ({"envi_comments": ["Exposure (ms) = 8"]}, {"envi_comments": ["Exposure (ms) = 6"]}, 0.75),
        ({"description": "Integration time = 9000"}, {"description": "Integration time = 4500"}, 0.5),
        ({"envi_keys": {"exposure time": "0.02 s"}}, {"envi_keys": {"Exposure_Time": "10 ms"}}, 0.5),
    ],
)
def test_whites_exposure_is_corrected_only_with_its_own_dark(files, tmp_path, scene_fields, white_fields, ratio):
    short_camera = CAMERA._replace(dark=CAMERA.dark - 50)
    save_capture(files["source"], RAW, **scene_fields)
    save_capture(files["dark"], DARK, **scene_fields)
    save_capture(files["white"], short_camera.capture(ratio, 3), **white_fields)
    white_dark = save_capture(tmp_path / "wd.hdr", short_camera.capture(0, 3), **white_fields)
    assert_is_reflectance(calibrate_file(**files, white_dark=white_dark)[0])
    with pytest.raises(HsicleanError, match="--white-dark"):
        calibrate_file(**files)
    with pytest.raises(HsicleanError, match="Record a dark with the scene's settings"):
        calibrate_file(**files | {"dark": white_dark})


@pytest.mark.parametrize(
    "text",
    [
        "wavelength,reflectance\n350,0.45\n700,0.8\n1000,1.1\n",
        "Certificate 7\nWavelength (µm);R (%);Uncertainty\n0,35;45;0,5\n0,70;80;0,5\n1,00;110;0,5\n",
        "1000\t110%\n700\t80%\n350\t45%\n",
        "\n".join(f"{wavelength / 1000 + 0.1:.6f}" for wavelength in WAVELENGTHS),
    ],
)
def test_panel_spectrum_is_resampled(files, tmp_path, text):
    (tmp_path / "panel.csv").write_text(text, encoding="utf-8")
    cube, *_ = calibrate_file(**files, white_reflectance=str(tmp_path / "panel.csv"))
    assert_is_reflectance(cube, REFLECTANCE * (WAVELENGTHS / 1000 + 0.1)[:, None, None])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nm,r\n350,0.9\n700,0.9\n", "spans 350 to 700 nm"),
        ("nm,a,b\n350,0.9,0.5\n1000,0.9,0.5\n", "2 spectra"),
        ("nm,r\n350,9900\n1000,9900\n", "the value 9900"),
        ("nm,r\n350,0\n1000,0\n", "the value 0"),
    ],
)
def test_unusable_panel_spectrum_is_refused(files, tmp_path, text, message):
    (tmp_path / "panel.csv").write_text(text)
    with pytest.raises(HsicleanError, match=message):
        calibrate_file(**files, white_reflectance=tmp_path / "panel.csv")


def save_specim_scan(directory, camera=CAMERA):
    """Write the directory of a Specim IQ capture, whose white has half of the scene's exposure."""
    name = directory.name
    for prefix, reflectance in {"": REFLECTANCE, "DARKREF_": 0, "WHITEREF_": 0.5, "WHITEDARKREF_": 0}.items():
        cube = camera.capture(reflectance, 1 if prefix else ROW_COUNT)
        exposure = "10" if prefix.startswith("WHITE") else "20"
        save_capture(directory / f"capture/{prefix}{name}.raw", cube, envi_keys={"tint": exposure})
    save_capture(directory / f"results/REFLECTANCE_{name}.dat", REFLECTANCE.astype(np.float32))
    return directory


@pytest.mark.parametrize("subdirectory", ["", "capture"])
def test_specim_directory_is_one_scene(tmp_path, subdirectory):
    source = save_specim_scan(tmp_path / "444") / subdirectory
    cube, _, summary = calibrate_file(source, tmp_path, calibrate=True)
    assert_is_reflectance(cube)
    assert all(f"{prefix}_444.hdr" in summary.notes[0] for prefix in ("DARKREF", "WHITEREF", "WHITEDARKREF"))
    np.testing.assert_array_equal(calibrate_file(source, tmp_path)[0], RAW)


@pytest.mark.parametrize(
    ("capture_path", "dark_path", "white_path", "unrelated_paths"),
    [
        ("leaf/raw", "leaf/darkReference", "leaf/whiteReference", ["stem/raw", "stem/darkReference"]),
        ("2_field/raw_0", "0_dark_2021/raw_0", "1_white_2021/raw_0", ["0_dark_2021/raw_2000"]),
        ("leaf.bil", "Dark Current.bil", "Response Cube.bil", ["white_calcite"]),
        ("leaf", "leaf_dark", "leaf_white", ["stem", "stem_dark", "stem_white", "white"]),
        ("scans/leaf", "calibration/dark/0001", "calibration/white/0001", ["other/white"]),
        ("leaf_reflectance", "DARKREF_leaf_reflectance", "white", ["stem", "WHITEREF_stem"]),
    ],
)
def test_references_are_found(tmp_path, capture_path, dark_path, white_path, unrelated_paths):
    def save(name, cube):
        return save_capture(tmp_path / "day" / (name if name.endswith(".bil") else f"{name}.hdr"), cube)

    for name, cube in {dark_path: DARK, white_path: WHITE, **dict.fromkeys(unrelated_paths, RAW)}.items():
        save(name, cube)
    assert_is_reflectance(calibrate_file(save(capture_path, RAW), tmp_path, calibrate=True)[0])


def test_exposure_selects_among_darks_and_equal_ones_are_ambiguous(tmp_path):
    def save(directory, cube, milliseconds):
        path = save_capture(tmp_path / f"day/{directory}/raw_0.hdr", cube, description=HEADWALL)
        path.with_name("settings.txt").write_text(f"Exposure (ms) = {milliseconds}\n")
        return path

    source = save("3_field", RAW, 6)
    save("0_dark", DARK + 90, 12)
    save("1_dark", DARK, 6)
    with pytest.raises(HsicleanError, match="found no white reference"):
        calibrate_file(source, tmp_path, calibrate=True)
    white = save("2_panel", WHITE, 6)
    assert_is_reflectance(calibrate_file(source, tmp_path, calibrate=True, white=white)[0])
    save("0_dark", DARK, 6)
    with pytest.raises(HsicleanError, match="several dark references"):
        calibrate_file(source, tmp_path, calibrate=True, white=white)


def test_hyspex_header_has_the_dark_and_the_flat_field(tmp_path):
    spectrum = CAMERA.response[..., COL_COUNT // 2, None]
    response = CAMERA.response / spectrum
    source = save_hyspex_capture(tmp_path / "line.hdr", RAW, CAMERA.dark, response)
    cube, metadata, _ = calibrate_file(source, tmp_path, calibrate=True)
    assert_is_reflectance((cube / spectrum).astype(np.float32))
    assert metadata.reflectance_scale_factor is None
    white = save_hyspex_capture(tmp_path / "panel.hdr", CAMERA.capture(0.5, 3) + 9, CAMERA.dark + 9, response, 4500)
    assert_is_reflectance(calibrate_file(source, tmp_path, white=white)[0])


def test_dark_lines_at_the_end_are_used_and_omitted(files, tmp_path):
    source = save_capture(tmp_path / "line.hdr", np.hstack([RAW, DARK]), envi_keys={"autodarkstartline": "40"})
    cube, metadata, _ = calibrate_file(source, tmp_path, white=files["white"])
    assert_is_reflectance(cube)
    assert not metadata.envi_keys


@pytest.mark.parametrize(
    ("start_row", "stop_row", "dark_line"), [(4, 46, "36"), (0, 43, "40"), (0, 40, None), (41, 46, None)]
)
def test_crop_updates_the_index_of_the_dark_lines(tmp_path, start_row, stop_row, dark_line):
    source = save_capture(tmp_path / "line.hdr", np.hstack([RAW, DARK]), envi_keys={"autodarkstartline": "40"})
    _, metadata, _ = calibrate_file(source, tmp_path, window=Window(start_row, 0, stop_row - start_row, COL_COUNT))
    assert metadata.envi_keys.get("autodarkstartline") == dark_line


@pytest.mark.parametrize(
    ("name", "description"), [("soil reflectance test", None), ("plot", "Comment = radiance trial")]
)
def test_counts_labeled_as_calibrated_are_ambiguous_beside_references(tmp_path, name, description):
    source = save_capture(tmp_path / f"day/in/{name}.hdr", RAW, description=description)
    assert "calibrated already" in calibrate_file(source, tmp_path, calibrate=True)[2].notes[0]
    save_capture(source.with_name("dark.hdr"), DARK)
    white = save_capture(source.with_name("white.hdr"), WHITE)
    with pytest.raises(HsicleanError, match="its name or description says"):
        calibrate_file(source, tmp_path, calibrate=True)
    assert_is_reflectance(calibrate_file(source, tmp_path, calibrate=True, white=white)[0])


def test_no_output_is_calibrated_twice(tmp_path):
    source = save_capture(tmp_path / "leaf.hdr", RAW)
    dark = save_capture(tmp_path / "dark.hdr", DARK)
    save_capture(tmp_path / "white.hdr", WHITE)
    for name in ("first.tif", "second.hdr", "third.tif"):
        denoise_file(source, source := tmp_path / name, NO_DENOISING, calibrate=True)
        assert_is_reflectance(load_cube(source)[0])
    with pytest.raises(HsicleanError, match="calibrated already"):
        calibrate_file(source, tmp_path, dark=dark)


def test_polishing_requires_a_white(files):
    with pytest.raises(HsicleanError, match="--polish requires reflectance"):
        calibrate_file(**files | {"white": None}, settings=Settings(polish=True))
    assert calibrate_file(**files, settings=Settings(strength=0, polish=True))[2].polish_gain is not None


def test_batch_calibrates_each_scene_with_its_own_references(hsiclean, tmp_path):
    save_specim_scan(tmp_path / "in/1")
    save_specim_scan(tmp_path / "in/2", CAMERA._replace(dark=CAMERA.dark + 100))
    save_capture(tmp_path / "in/3/capture/3.raw", RAW)
    process = hsiclean("batch", "in", "--out-dir", "out", "--calibrate", "--strength", 0, "--format", "tif", status=1)
    assert "found no dark or white reference" in process.stderr
    outputs = sorted((tmp_path / "out").rglob("*.tif"))
    assert [path.name for path in outputs] == ["1.tif", "2.tif"]
    for path in outputs:
        assert_is_reflectance(load_cube(path)[0])


def test_batch_omits_the_specified_references(hsiclean, files, tmp_path):
    options = ("--dark", "in/d.hdr", "--white", "in/w.hdr", "--white-reflectance", "50", "--strength", 0)
    hsiclean("batch", *(tmp_path / "in").iterdir(), "--out-dir", "out", *options)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["s.hdr", "s.img"]
    assert_is_reflectance(load_cube(tmp_path / "out/s.hdr")[0], REFLECTANCE / 2)
