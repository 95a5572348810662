"""Validation and provenance of `--skip`."""

import pytest
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

from hsiclean import Settings
from hsiclean.errors import UsageError


@pytest.mark.parametrize(
    ("skip", "expected"),
    [("stripes", ("stripes",)), (iter(["stripes", "outliers", "stripes"]), ("outliers", "stripes"))],
    ids=["string", "iterator"],
)
def test_settings_normalizes_skip_to_sorted_tuple(skip, expected):
    assert Settings(skip=skip).skip == expected


@pytest.mark.parametrize("skip", ["noise", ["stripes", 3], None])
def test_settings_rejects_unknown_correction(skip):
    with pytest.raises(UsageError, match="stripes or outliers"):
        Settings(skip=skip)


@pytest.mark.parametrize("arguments", [("denoise", "in.tif", "out/in.tif"), ("batch", "in.tif", "--out-dir", "out")])
def test_skip_is_recorded_in_provenance(tmp_path, hsiclean, arguments):
    save_cube(tmp_path / "in.tif", add_gaussian_noise(create_clean_scene(16, 24, 24)))
    (tmp_path / "out").mkdir()
    hsiclean(*arguments, "--skip", "stripes", "--skip", "outliers")
    _, metadata = load_cube(tmp_path / "out/in.tif")
    assert '"skip": ["outliers", "stripes"]' in metadata.provenance["settings"]
