"""How the folder `0.1.0` was made. It runs only with commit 2508760 on the PYTHONPATH, in an empty folder.

The files stand for those that users hold, so they are never made again with a later version.
"""

import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from rasterio.crs import CRS

import hsiclean
from hsiclean import cards, formats
from hsiclean.cdl import job as cdl_job
from hsiclean.cdl.dictionaries import load_dictionaries
from hsiclean.dibd.network import Dibd, load_network
from hsiclean.training.checkpoint import tensor_bytes
from hsiclean.training.job import Job, train_dibd
from hsiclean.training.presets import PRESETS

RNG = np.random.default_rng(0)
# One layer is wide enough for Muon, so that the checkpoint holds the state of both rules.
TINY_DENOISER = {"leaders": 2, "widths": [16, 2, 2], "depths": [0, 0, 0], "branch": [2, 2]}


def waves(bands: int, side: int) -> np.ndarray:
    band, row, col = np.ogrid[:bands, :side, :side]
    clean = 0.5 + 0.2 * np.sin(row / 3 + band / 5) + 0.2 * np.cos(col / 4 - band / 3)
    return (clean + RNG.normal(0, 0.01, clean.shape)).astype(np.float32)


def network_and_checkpoint() -> dict[str, np.ndarray]:
    torch.manual_seed(0)
    architecture = PRESETS["dibd-fast"].architecture(("degenerator",)) | {"denoiser": TINY_DENOISER}
    start = cards.Card("dibd-fast", "dibd", "components", 8, architecture, takes_guide=True)
    with formats.Staging(False) as staging:
        cards.save_model(
            start, {"safetensors": tensor_bytes(Dibd(architecture).state_dict())}, Path("start.json"), staging
        )
    options = {"init": "start.json", "steps": 3, "batch_size": 2, "patch_size": 16, "threads": 1}
    card = train_dibd(
        Job([Path("cube.npy")], Path("network"), **options, credits=["Made data"], command="hsiclean train")
    )
    shapes = {"values": (1, 3, 9, 12), "noise": (1, 3, 9, 12), "traits": (1, 3, 2)}
    given = {name: RNG.uniform(0.5, 2, shape).astype(np.float32) for name, shape in shapes.items()}
    return given | {"denoised": load_network(card)(*map(torch.from_numpy, given.values())).detach().numpy()}


def dictionaries() -> dict[str, np.ndarray]:
    options = {"variable": None, "steps": 2, "minutes": None, "seed": 0, "overwrite": False, "credits": ["Made data"]}
    with patch.multiple(cdl_job, ATOM_COUNT=8, Learner=partial(cdl_job.Learner, atom_count=8)):
        card = cdl_job.train_dictionaries(
            [Path("pair.npy")], Path("dictionaries"), **options, command="hsiclean train", on_step=print
        )
    return {name: atoms.sum(0) for name, atoms in load_dictionaries(card)._asdict().items()}


def outputs() -> dict[str, dict]:
    """Each format has no place for some of this metadata. Returns what 0.1.0 reads from each output."""
    cube = (10_000 * waves(3, 12)).astype(np.int16)
    cube[:, 0, 0] = -9999
    crs = CRS.from_epsg(32633).to_wkt()
    metadata = formats.Metadata(
        *(cube.shape, cube.dtype, -9999, crs, (30, 0, 500_000, 0, -30, 5_000_000)),
        gcps=[(0, 0, 15, 45.15, 12.5), (12, 0, 15, 45.147, 14), (0, 12, 15.005, 45.15, 9)],
        gcp_crs=CRS.from_epsg(4326).to_wkt(),
        wavelengths=[450.5, 550.25, 650.125],
        wavelength_units="Nanometers",
        fwhm=[9.5, 10, 10.5],
        band_names=["blue, wide", "gr\N{LATIN SMALL LETTER U WITH DIAERESIS}n {2}", "red"],
        good_bands=[True, True, False],
        scales=[1e-4, 2e-4, 1e-4],
        offsets=[0, 0.5, 0],
        band_units=["W/m2/sr/nm"] * 3,
        description="Waves,\nin two lines",
        envi_keys={"sensor type": "Made", "Solar Irradiance": "{1.5, 1.75, 1.25}"},
        envi_comments=["; a comment"],
        tags={"": {"flight": "7"}, "SURVEY": {"pilot": "none"}},
        band_tags=[{"": {"detector": name}} for name in "abc"],
        variable="radiance",
    )
    with formats.Staging(False) as staging, formats.create_raster(Path("in.tif"), metadata, staging) as writer:
        writer.write(hsiclean.Window(0, 0, 12, 12), cube)
    Path("outputs").mkdir()
    found = {}
    for name in ("envi.hdr", "geotiff.tif", "matlab.mat"):
        hsiclean.denoise_file("in.tif", f"outputs/{name}")
        with formats.open_raster(Path("outputs", name)) as reader:
            fields = asdict(replace(reader.metadata, transform=None)) | {"transform": reader.metadata.transform[:6]}
            sums = reader.read(hsiclean.Window(0, 0, 12, 12)).sum((1, 2)).tolist()
        found[name] = {"band_sums": sums, "metadata": fields | {"dtype": cube.dtype.name}}
    return found


if __name__ == "__main__":
    np.save("cube.npy", waves(8, 24))
    np.save("pair.npy", waves(2, 32))
    np.savez("results.npz", **network_and_checkpoint(), **dictionaries())
    Path("outputs.json").write_text(json.dumps(outputs()) + "\n")
    networks = {name: Dibd(preset.architecture()) for name, preset in PRESETS.items()}
    layouts = {
        name: {
            "architecture": PRESETS[name].architecture(),
            "shapes": {key: tensor.shape for key, tensor in network.state_dict().items()},
        }
        for name, network in networks.items()
    }
    Path("presets.json").write_text(json.dumps(layouts) + "\n")
    for spent in ("in.tif", "start.json", "start.safetensors"):
        Path(spent).unlink()
