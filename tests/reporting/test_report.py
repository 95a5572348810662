"""`hsiclean denoise --report`."""

import base64
import json
import re
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube
from rasterio.io import MemoryFile

from hsiclean import Settings, denoise_file
from hsiclean.core.windows import Window
from hsiclean.pipeline.recovery.result import Reconstruction
from hsiclean.reporting import report
from hsiclean.reporting.report.display_grid import DisplayGrid
from hsiclean.reporting.report.rendering import REPAIRED_COLOR
from hsiclean.settings import DEFAULT_BLOCK_SIZES, BlockSizes

PAGE_TITLE = "in.hdr \N{RIGHTWARDS ARROW} out.hdr"


class ParsedPage(HTMLParser):
    """The start tags and the non-blank text nodes of an HTML file, in document order."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text_nodes = []
        self.feed(path.read_text("utf-8"))
        self.text = "\n".join(self.text_nodes)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip():
            self.text_nodes.append(data)

    def decode_images(self, caption_pattern):
        """Decode with GDAL the images whose caption matches, each as (channels + alpha, rows, cols) from 0 to 255."""
        images = []
        for tag, attributes in self.tags:
            if tag == "img" and re.fullmatch(caption_pattern, attributes["alt"]):
                png_bytes = base64.b64decode(attributes["src"].split(",")[1])
                with MemoryFile(png_bytes) as memory_file, memory_file.open() as dataset:
                    colors = dataset.read([1] if dataset.count <= 2 else [1, 2, 3])
                    images.append(np.concatenate([colors, dataset.read_masks([1])]).astype(int))
        return images

    def get_line_paths(self):
        """Return the SVG path data of every chart line."""
        return [attributes["d"] for _, attributes in self.tags if attributes.get("class", "").startswith("line ")]

    def get_text_after(self, label):
        return self.text_nodes[self.text_nodes.index(label) + 1]

    def get_noisiest_band_index(self):
        return int(re.match(r"Band (\d+)", self.get_text_after("Noisiest band"))[1]) - 1


def create_report(directory, cube, block_sizes=DEFAULT_BLOCK_SIZES, **metadata):
    source = save_cube(directory / "in.hdr", cube, **metadata)
    denoise_file(
        source, directory / "out.hdr", Settings(threads=1, block_sizes=block_sizes), report=directory / "page.html"
    )
    return ParsedPage(directory / "page.html")


def test_report_is_self_contained_and_escapes_markup(hsiclean, tmp_path):
    markup = '"><script>alert(1)</script><img src=x>'
    source = save_cube(
        tmp_path / "a&b.tif",
        add_gaussian_noise(create_clean_scene()),
        wavelengths=np.linspace(400, 1000, 40),
        band_names=[markup] * 40,
        band_units=[markup] * 40,
        description=markup,
    )
    options = ("--report", "page.html", "--strength", 0.9, "--threads", 1, "--json")
    process = hsiclean("denoise", source, "out.tif", *options)
    page = ParsedPage(tmp_path / "page.html")
    expected_headings = {"True-colour composite", "Noisiest band", "SNR of the input", "Spectra", "Wavelength (nm)"}
    assert expected_headings <= set(page.text_nodes)
    assert page.get_text_after("Strength") == "0.9"
    assert page.get_text_after("Skip") == "none"
    assert page.get_text_after("SHA-256") == json.loads(process.stdout)["model_sha256"]
    assert page.get_text_after("Description") == markup
    assert f"Noise ({markup})" in page.text_nodes
    assert "a&b.tif" in page.text
    assert str(tmp_path) not in page.text
    assert "script" not in {tag for tag, _ in page.tags}
    urls = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert all(url.startswith("data:") for url in urls)
    assert "url(" not in page.text


def test_report_images_and_statistics_match_files(tmp_path):
    cube = add_gaussian_noise(create_clean_scene())
    cube[:, :10, :20] = -9999
    page = create_report(tmp_path, cube, nodata=-9999, scales=[2] * 40, offsets=[1] * 40)
    valid_mask = cube[0] != -9999
    output_cube, _ = load_cube(tmp_path / "out.hdr")
    inputs = 2 * cube[:, valid_mask].astype(float) + 1
    outputs = 2 * output_cube[:, valid_mask].astype(float) + 1

    band = page.get_noisiest_band_index()
    low, high = np.quantile(inputs[band], [0.02, 0.98])
    for caption, expected_intensities in (
        ("Input", (inputs[band] - low) / (high - low)),
        ("Output", (outputs[band] - low) / (high - low)),
        ("Residual", 0.5 + (inputs[band] - outputs[band]) / (high - low)),
    ):
        gray, alpha = page.decode_images(caption)[1]  # index 0 is the colour composite
        assert np.array_equal(alpha > 0, valid_mask)
        # Rounding to 8 bits changes a value by at most 0.5.
        assert abs(gray[valid_mask] - 255 * expected_intensities.clip(0, 1)).max() < 1

    cosines = (inputs * outputs).sum(0) / np.linalg.norm(inputs, axis=0) / np.linalg.norm(outputs, axis=0)
    median_angle = float(re.match(r"median ([\d.]+)", page.get_text_after("Spectral angle"))[1])
    # The histogram's bins are 1% wide, and three significant digits add up to 0.5%.
    assert median_angle == pytest.approx(np.degrees(np.median(np.arccos(cosines))), rel=0.02)

    first_cell = page.text_nodes.index("Mean shift") + 1
    table_cells = np.reshape(page.text_nodes[first_cell : first_cell + 7 * 40], (40, 7))
    mean_shifts = table_cells[:, -1].astype(float)
    residual_rms = table_cells[:, -2].astype(float)
    # Cells have three significant digits. The RMS also exceeds the standard deviation slightly, through the mean shift.
    assert mean_shifts == pytest.approx((outputs - inputs).mean(1), rel=0.01)
    assert residual_rms == pytest.approx((outputs - inputs).std(1), rel=0.02)


@pytest.mark.parametrize("max_buffered_samples", [0, 10**9], ids=["unbuffered", "buffered"])
def test_downsampled_report_spans_sections_and_shows_one_repaired_pixel(tmp_path, monkeypatch, max_buffered_samples):
    monkeypatch.setattr(report, "Report", partial(report.Report, max_buffered_samples=max_buffered_samples))
    cube = add_gaussian_noise(create_clean_scene(16, 24, 2560), 0.01)
    cube[:, :, :1000] = np.nan
    cube[7, 12, 2000] += 5
    page = create_report(tmp_path, cube, BlockSizes(max_section_cols=1024))
    alpha = page.decode_images("Input")[0][-1]
    assert alpha.shape == (12, 1280)
    assert not alpha[:, :500].any()
    assert alpha[:, 500:].all()
    assert np.array_equal(page.decode_images("Component 2: Output")[0][-1], alpha)
    assert page.decode_images("Component 2: Output, detail")
    assert tuple(page.decode_images("Repaired.*")[0][:3, 6, 1000]) == REPAIRED_COLOR

    col, row, width, height = map(int, re.search(r"--window (\d+),(\d+),(\d+),(\d+)", page.text).groups())
    displayed = page.decode_images("Input, detail")[1][0]
    stored = cube[page.get_noisiest_band_index(), row : row + height, col : col + width]
    unclipped_mask = (displayed > 0) & (displayed < 255)
    # The stretch is linear, so only 8-bit rounding lowers the correlation.
    assert np.corrcoef(displayed[unclipped_mask], stored[unclipped_mask])[0, 1] > 0.999


def test_component_images_of_input_and_output_share_axes_and_stretch(tmp_path):
    noise_std = np.geomspace(0.005, 0.08, 40)[:, None, None]
    cube = add_gaussian_noise(create_clean_scene(), noise_std)
    page = create_report(tmp_path, cube)
    output_cube, _ = load_cube(tmp_path / "out.hdr")
    whitened_pair = (np.array([cube, output_cube]) - cube.mean((1, 2), keepdims=True)) / noise_std
    first_axis = np.linalg.svd(whitened_pair[0].reshape(40, -1), full_matrices=False)[0][:, 0]
    input_component, output_component = np.tensordot(first_axis * np.sign(first_axis.sum()), whitened_pair, (0, 1))
    low, high = np.quantile(input_component, [0.02, 0.98])
    for caption, values in (
        ("Input", input_component),
        ("Output", output_component),
        ("Residual", (low + high) / 2 + input_component - output_component),
    ):
        ((gray, _),) = page.decode_images(f"Component 1: {caption}")
        expected_gray = 255 * ((values - low) / (high - low)).clip(0, 1)
        # The report whitens by the estimated noise and this test by the true noise. The tolerance is 0.8% of the range.
        assert abs(gray - expected_gray).mean() < 2

    # Component 40 contains only noise. With a stretch of its own, the output would vary as much as the input.
    ((input_gray, _),) = page.decode_images("Component 40: Input")
    ((output_gray, _),) = page.decode_images("Component 40: Output")
    assert output_gray.std() < 0.5 * input_gray.std()


def test_component_images_impute_missing_samples(tmp_path):
    cube = add_gaussian_noise(create_clean_scene(), 0.005)
    missing_mask = np.random.default_rng(0).random(cube.shape) < 0.005
    page = create_report(tmp_path, np.where(missing_mask, np.nan, cube))
    ((gray, alpha),) = page.decode_images("Component 40: Input")
    assert alpha.all()
    # An imputation error would add variance to this noise-only component. The margin over a ratio of 1 is empirical.
    is_incomplete = missing_mask.any(0)
    assert gray[is_incomplete].std() < 1.3 * gray[~is_incomplete].std()


def test_assessment_lists_corrected_artifacts(tmp_path):
    cube = add_gaussian_noise(create_clean_scene(), 0.02)
    cube[9] += np.random.default_rng(2).normal(0, 0.1, 64).astype(np.float32)
    cube[14, :, 20] = 0
    page = create_report(tmp_path, cube)
    assert page.get_text_after(PAGE_TITLE).startswith("Denoised. In every band")
    assert "over 1.5 times in bands 10, 15. Artifacts were detected there" in page.text
    assert "Stripes were removed from 1 band." in page.text_nodes
    # The dead column has 64 pixels.
    assert re.search(r"replaced in 6\d pixels", page.text)


def test_assessment_warns_when_residual_validation_fails(tmp_path, monkeypatch):
    reconstruct_rows = Reconstruction.reconstruct_rows
    # An offset of 25 noise standard deviations fails the validation in the first 3 bands.
    offset = np.float32(np.arange(16) < 3)[:, None, None]
    monkeypatch.setattr(Reconstruction, "reconstruct_rows", lambda *arguments: reconstruct_rows(*arguments) + offset)
    page = create_report(tmp_path, add_gaussian_noise(create_clean_scene(16, 24, 24)))
    assert "validation failed in 3 bands" in page.get_text_after(PAGE_TITLE)
    assert "Residual validation failed in bands 1-3." in page.text


def test_display_grid_of_huge_scene_is_bounded_and_preserves_one_pixel():
    grid = DisplayGrid(10_000_000, 3_000_000)
    cell_map = grid.create_empty_map()
    mask = np.zeros((512, 512), bool)
    mask[100, 100] = True
    grid.pool_maximum(cell_map, Window(5_000_000, 0, 512, 512), mask)
    grid.pool_maximum(cell_map, Window(5_000_512, 0, 512, 512), np.zeros_like(mask))
    # An image of a tall scene has at most 320 x 1280 = 409,600 cells.
    assert cell_map.size < 500_000
    assert np.nansum(cell_map) == 1


@pytest.mark.parametrize(
    ("wavelengths", "expected_axis_label", "expected_segment_count"),
    [
        (None, "Band", 1),
        ([500] * 30, "Band", 1),
        ([*range(1000, 400, -20)], "Wavelength (nm)", 1),
        ([*range(400, 700, 20), *range(650, 950, 20)], "Wavelength (nm)", 2),
        ([*range(400, 700, 20), *range(1650, 1950, 20)], "Wavelength (nm)", 2),
    ],
    ids=["no-wavelengths", "constant", "descending", "overlap", "gap"],
)
def test_chart_lines_split_at_spectral_gaps_and_overlaps(
    tmp_path, wavelengths, expected_axis_label, expected_segment_count
):
    page = create_report(tmp_path, add_gaussian_noise(create_clean_scene(30, 24, 24)), wavelengths=wavelengths)
    assert expected_axis_label in page.text_nodes
    assert {path.count("M") for path in page.get_line_paths()} == {expected_segment_count}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("cube", "expected_bands_text", "expected_image_count"),
    [
        (add_gaussian_noise(create_clean_scene(1, 40, 40)), "1 of 1 band", 1),
        (add_gaussian_noise(create_clean_scene(20, 8, 8))[:, :1, :1], "0 of 20 bands", 2),
        (np.full((3, 30, 30), np.nan, np.float32), "0 of 3 bands", 0),
        (np.ones((3, 30, 30), np.uint8), "0 of 3 bands", 0),
    ],
    ids=["one-band", "one-pixel", "all-nan", "constant"],
)
def test_report_renders_for_degenerate_cube(tmp_path, cube, expected_bands_text, expected_image_count):
    page = create_report(tmp_path, cube)
    assert page.get_text_after("Denoised").startswith(expected_bands_text)
    assert ("copied unchanged:" in page.text) == expected_bands_text.startswith("0")
    assert len(page.decode_images("Input")) == expected_image_count
    assert "Spectral angle" not in page.text_nodes
    assert not any("nan" in path for path in page.get_line_paths())


def test_denoise_writes_nothing_when_report_file_exists(hsiclean, tmp_path):
    save_cube(tmp_path / "in.tif", add_gaussian_noise(create_clean_scene(4, 20, 20)))
    (tmp_path / "page.html").write_text("existing")
    assert "--overwrite" in hsiclean("denoise", "in.tif", "out.tif", "--report", "page.html", status=1).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.tif", "page.html"]
    assert (tmp_path / "page.html").read_text() == "existing"


def test_notes_follow_assessment_and_are_escaped(tmp_path):
    source = save_cube(tmp_path / "in.tif", 1000 * add_gaussian_noise(create_clean_scene(4, 20, 20)))
    summary = denoise_file(source, tmp_path / "<i>.tif", dtype="uint8", report=tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    assert page.get_text_after("in.tif \N{RIGHTWARDS ARROW} <i>.tif").startswith("Denoised")
    assert summary.notes
    nodes_before_statistics = page.text_nodes[: page.text_nodes.index("Denoised")]
    assert nodes_before_statistics[-len(summary.notes) :] == [f"Note: {note}" for note in summary.notes]


def test_report_escapes_undecodable_bytes_and_control_characters(tmp_path):
    cube = add_gaussian_noise(create_clean_scene(4, 20, 20))
    # Python represents a file name's non-UTF-8 byte 0xE9 as the surrogate U+DCE9.
    source = save_cube(tmp_path / "\udce9.hdr", cube, band_names=["a\x1bb", "c", "d", "e"])
    denoise_file(source, tmp_path / "out.hdr", Settings(threads=1), report=tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    assert {"\\udce9.hdr \N{RIGHTWARDS ARROW} out.hdr", "a\\x1bb"} <= set(page.text_nodes)
