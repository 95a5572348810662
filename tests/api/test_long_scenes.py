"""Scenes of several sections: concurrent processing, progress, and the choice of the output's data type."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

from hsiclean import Settings, denoise, denoise_file
from hsiclean.pipeline.scene import SectionDenoiser
from hsiclean.settings import BlockSizes

CLEAN_CUBE = create_clean_scene(16, 192, 64)
THREE_SECTIONS = Settings(threads=1, block_sizes=BlockSizes(max_section_rows=64))
# The rows that each section reads.
SECTION_ROWS = [slice(0, 80), slice(48, 144), slice(112, 192)]


def create_counts(dark_index, dark_count=0.3):
    """Return uint16 photon counts with a mean of 1000, except for `dark_count` at the (rows, cols) `dark_index`."""
    mean_counts = np.full(CLEAN_CUBE.shape[1:], 1000.0)
    mean_counts[dark_index] = dark_count
    return np.random.default_rng(0).poisson(CLEAN_CUBE / CLEAN_CUBE.mean() * mean_counts).astype(np.uint16)


@pytest.fixture
def section_spy():
    denoise_tile = SectionDenoiser.denoise_tile
    with mock.patch.object(SectionDenoiser, "denoise_tile", autospec=True, side_effect=denoise_tile) as spy:
        yield spy


def test_files_and_arrays_are_independent_of_thread_count(tmp_path):
    cube = add_gaussian_noise(CLEAN_CUBE)
    cube[:, SECTION_ROWS[1]] = np.nan  # this section is complete before the first
    source = save_cube(tmp_path / "in.tif", cube, compressed=True)
    output_bytes = []
    for thread_count in (1, 5):
        settings = replace(THREE_SECTIONS, threads=thread_count)
        fractions = []
        denoise_file(source, tmp_path / "out.tif", settings, overwrite=True, progress=fractions.append)
        assert fractions == sorted(fractions)
        assert fractions[0] < 0.5
        assert fractions[-1] == 1
        output_bytes.append((tmp_path / "out.tif").read_bytes())
    assert output_bytes[0] == output_bytes[1]
    np.testing.assert_array_equal(denoise(cube, settings), load_cube(tmp_path / "out.tif")[0])


def test_exception_in_a_section_leaves_no_output(tmp_path):
    def raise_error(fraction):
        if fraction > 0.2:
            raise ZeroDivisionError

    source = save_cube(tmp_path / "in.npy", add_gaussian_noise(CLEAN_CUBE))
    with pytest.raises(ZeroDivisionError):
        denoise_file(source, tmp_path / "out.hdr", replace(THREE_SECTIONS, threads=2), progress=raise_error)
    assert [path for path in tmp_path.iterdir() if "out" in path.name] == []


@pytest.mark.parametrize(("name", "section_index"), [("in.hdr", 1), ("in.hdr", 2), ("in.tif", 2)])
def test_late_section_of_low_counts_gives_floats_without_a_restart(tmp_path, section_spy, name, section_index):
    counts = create_counts(SECTION_ROWS[section_index])
    source = save_cube(tmp_path / name, counts, compressed=name == "in.tif")
    summary = denoise_file(source, tmp_path / "out.hdr", THREE_SECTIONS)
    assert (summary.dtype, section_spy.call_count) == ("float32", 3)
    assert any("the output is float32" in note for note in summary.notes)
    core = np.s_[:, 64 * section_index : 64 * (section_index + 1)]
    # The core has about 20,000 counts, so this is 4 standard deviations of its total.
    assert load_cube(tmp_path / "out.hdr")[0][core].sum() / counts[core].sum() == pytest.approx(1, abs=0.03)


def test_low_counts_that_were_not_sampled_still_give_floats(tmp_path):
    source = save_cube(tmp_path / "in.tif", create_counts(SECTION_ROWS[0]), compressed=True)
    assert denoise_file(source, tmp_path / "out.hdr", THREE_SECTIONS).dtype == "float32"


def test_array_of_low_counts_is_denoised_once(section_spy):
    counts = create_counts(np.s_[:])[:, :64]
    counts[:, :, :20] = 65535
    assert denoise(counts, nodata=65535).dtype == np.float32
    assert section_spy.call_count == 1


@pytest.mark.parametrize("dark_index", [np.s_[:0], np.s_[:, 12:52]], ids=["bright", "partly-dark"])
def test_ordinary_counts_keep_their_dtype(dark_index):
    assert denoise(create_counts(dark_index), Settings(threads=1)).dtype == np.uint16


@pytest.mark.parametrize("suffix", [".bip", ".mat"])
def test_output_and_residual_are_independent_of_the_memory_layout(tmp_path, suffix):
    cube = add_gaussian_noise(CLEAN_CUBE[:, :40])
    cube[:, :5, :9] = np.nan
    source = save_cube(tmp_path / f"in{suffix}", cube)
    denoise_file(source, tmp_path / f"out{suffix}", Settings(threads=1), residual=tmp_path / "residual.tif")
    output, _ = load_cube(tmp_path / f"out{suffix}")
    # The order of float32 sums depends on the layout. The tolerance is 0.1% of the peak value.
    np.testing.assert_allclose(output, denoise(cube, Settings(threads=1)), atol=1e-3)
    np.testing.assert_array_equal(load_cube(tmp_path / "residual.tif")[0], cube - output)
