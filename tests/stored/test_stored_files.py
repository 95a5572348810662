"""Files stored by each release open without loss. The `make_*.py` scripts generated them. PyTorch is not required."""

import json
from pathlib import Path

import numpy as np
import pytest
from cubes import add_gaussian_noise, create_clean_scene, load_cube, save_cube

from hsiclean.denoisers.cards import FIELD_BY_KEY, find_card
from hsiclean.denoisers.cdl.dictionaries import load_dictionaries
from hsiclean.denoisers.engines import load_engine
from hsiclean.denoisers.network_input import NetworkInput

STORED_DIRECTORY = Path(__file__).parent
RELEASES = ("0.1.0", "0.2.0")
EXPECTED_OUTPUTS = {
    f"{release}/outputs/{name}": contents
    for release in RELEASES
    for name, contents in json.loads((STORED_DIRECTORY / release / "outputs.json").read_text()).items()
}
# Each format stores at least one of these fields in its extras.
EXTRA_FIELDS = ("band_names", "band_units", "band_tags", "gcps", "envi_comments", "variable", "scales", "wavelengths")
# Network outputs are float32 values near 1, whose last digits depend on the processor's order of summation.
FLOAT32_TOLERANCE = 1e-5


def serialize_fields(metadata, names):
    """Return the fields `names` as JSON text, in which NaN equals NaN."""
    converted = {"dtype": metadata.dtype.name, "transform": metadata.transform[:6]}
    return json.dumps({name: converted.get(name, getattr(metadata, name)) for name in names}, default=dict)


@pytest.mark.parametrize("path", EXPECTED_OUTPUTS)
def test_output_samples_and_metadata_are_unchanged(path):
    cube, metadata = load_cube(STORED_DIRECTORY / path)
    # Assumptions are the reader's messages, and are not stored in the file.
    expected = {key: value for key, value in EXPECTED_OUTPUTS[path]["metadata"].items() if key != "assumptions"}
    assert np.nansum(cube, (1, 2), np.float64).tolist() == EXPECTED_OUTPUTS[path]["band_sums"]
    assert serialize_fields(metadata, expected) == json.dumps(expected)


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("0.1.0/outputs/envi.hdr", "out.mat"),
        ("0.1.0/outputs/geotiff.tif", "out.hdr"),
        ("0.1.0/outputs/matlab.mat", "out.tif"),
        ("0.2.0/outputs/envi.hdr", "out.nc"),
        ("0.2.0/outputs/netcdf.nc", "out.tif"),
    ],
)
def test_extras_are_converted_to_another_format(hsiclean, tmp_path, path, target):
    hsiclean("denoise", STORED_DIRECTORY / path, target)
    expected = {key: EXPECTED_OUTPUTS[path]["metadata"][key] for key in EXTRA_FIELDS}
    assert json.loads(serialize_fields(load_cube(tmp_path / target)[1], EXTRA_FIELDS)) == expected


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("model", ["network", "dictionaries"])
def test_card_retains_every_field(release, model):
    directory = STORED_DIRECTORY / release / model
    card, fields = find_card(directory), json.loads((directory / "model.json").read_text())
    assert fields.pop("format_version") == 1
    assert {name: getattr(card, FIELD_BY_KEY.get(name, name)) for name in fields} == fields


@pytest.mark.parametrize(
    ("release", "model", "output_key"),
    [("0.1.0", "network", "denoised"), ("0.2.0", "network", "denoised"), ("0.2.0", "paper_network", "paper_denoised")],
)
def test_onnx_graph_output_is_unchanged(release, model, output_key):
    results = np.load(STORED_DIRECTORY / release / "results.npz")
    engine = load_engine(find_card(STORED_DIRECTORY / release / model), "onnx", "cpu")
    network_input = NetworkInput(results["values"], results["noise"], results["traits"])
    np.testing.assert_allclose(engine(network_input), results[output_key], atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("release", RELEASES)
def test_dictionary_atoms_are_unchanged(release):
    results = np.load(STORED_DIRECTORY / release / "results.npz")
    for name, atoms in load_dictionaries(find_card(STORED_DIRECTORY / release / "dictionaries"))._asdict().items():
        np.testing.assert_allclose(atoms.sum(0), results[name], atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("model", "weights_kind", "arguments"),
    [("network", "onnx", ["--engine", "onnx"]), ("dictionaries", "npz", ["--method", "cdl", "--guide", "guide.tif"])],
)
def test_stored_model_denoises_file(hsiclean, tmp_path, release, model, weights_kind, arguments):
    clean, directory = create_clean_scene(40, 32, 32), STORED_DIRECTORY / release / model
    save_cube(tmp_path / "in.tif", add_gaussian_noise(clean))
    save_cube(tmp_path / "guide.tif", clean[::16])
    summary = json.loads(hsiclean("denoise", "in.tif", "out.tif", "--model", directory, *arguments, "--json").stdout)
    assert summary["model_sha256"] == find_card(directory).files[weights_kind]["sha256"]
    assert np.std(load_cube(tmp_path / "out.tif")[0] - clean) < np.std(add_gaussian_noise(clean) - clean)
