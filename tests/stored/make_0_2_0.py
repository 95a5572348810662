"""Generate the directory `0.2.0`. It runs only with commit bcce21a on the PYTHONPATH, in an empty directory.

The files represent those that users have stored, so they are never regenerated with a later version.
"""

import json
import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import hsiclean
from hsiclean.denoisers.cards import Card, save_model
from hsiclean.denoisers.cdl.dictionaries import load_dictionaries
from hsiclean.denoisers.dibd.network import Dibd, load_network
from hsiclean.io import Staging, open_raster
from hsiclean.training import bookkeeping
from hsiclean.training.cdl import job as cdl_job
from hsiclean.training.dibd.checkpoint import tensor_bytes
from hsiclean.training.dibd.job import NetworkJob, train_dibd
from hsiclean.training.dibd.presets import PRESETS

PREVIOUS_RELEASE = Path(__file__).parent / "0.1.0"
RNG = np.random.default_rng(0)
# In each network, one layer is wide enough for Muon.
SMALL_DENOISERS = {
    "dibd-fast": {"leaders": 2, "widths": [16, 2, 2], "depths": [0, 0, 0], "branch": [2, 2]},
    "dibd-paper": {"width": 4, "growth": 1},
}


def train_small_network(preset: str, output_directory: str, without: tuple[str, ...]) -> Card:
    torch.manual_seed(0)
    architecture = PRESETS[preset].architecture(without) | {"denoiser": SMALL_DENOISERS[preset]}
    initial_card = Card(preset, "dibd", PRESETS[preset].takes, 8, architecture)
    with Staging(True) as staging:
        weights = {"safetensors": tensor_bytes(Dibd(architecture).state_dict())}
        save_model(initial_card, weights, Path("initial.json"), staging)
    options = {"init": "initial.json", "steps": 3, "batch_size": 2, "patch_size": 16, "threads": 1}
    options |= {"credits": ["Synthetic data"], "command": "hsiclean train"}
    return train_dibd(NetworkJob(data=[Path("cube.npy")], out=Path(output_directory), **options))


def train_networks() -> dict[str, np.ndarray]:
    """Return an input of the networks, and the output of each."""
    shapes = {"values": (1, 3, 9, 12), "noise": (1, 3, 9, 12), "traits": (1, 3, 2)}
    inputs = {name: RNG.uniform(0.5, 2, shape).astype(np.float32) for name, shape in shapes.items()}
    cards = {
        "denoised": train_small_network("dibd-fast", "network", ("degenerator",)),
        "paper_denoised": train_small_network("dibd-paper", "paper_network", ("extractor", "degenerator")),
    }
    tensors = [torch.from_numpy(array) for array in inputs.values()]
    return inputs | {key: load_network(card)(*tensors).detach().numpy() for key, card in cards.items()}


def train_dictionaries() -> dict[str, np.ndarray]:
    """Return the sum of each dictionary's atoms."""
    job = bookkeeping.Job(data=[PREVIOUS_RELEASE / "pair.npy"], out=Path("dictionaries"), steps=2)
    with patch.multiple(cdl_job, ATOM_COUNT=8, Learner=partial(cdl_job.Learner, atom_count=8)):
        card = cdl_job.train_dictionaries(replace(job, credits=["Synthetic data"], command="hsiclean train"))
    return {name: atoms.sum(0) for name, atoms in load_dictionaries(card)._asdict().items()}


def write_outputs() -> dict[str, dict]:
    """Write an output with extras in each format, and return what 0.2.0 reads from each."""
    Path("outputs").mkdir()
    shutil.copy(PREVIOUS_RELEASE / "outputs/geotiff.tif", "in.tif")
    for name in ("envi.hdr", "geotiff.tif", "matlab.mat"):
        hsiclean.denoise_file("in.tif", f"outputs/{name}")
    hsiclean.denoise_file("in.tif", "outputs/netcdf.nc", flags="outputs/flags.tif", uncertainty="outputs/error.tif")
    contents = {}
    for name in ("envi.hdr", "geotiff.tif", "matlab.mat", "netcdf.nc", "flags.tif", "error.tif"):
        with open_raster(Path("outputs", name)) as reader:
            metadata = reader.metadata
            fields = asdict(replace(metadata, transform=None))
            fields |= {"transform": metadata.transform[:6], "dtype": metadata.dtype.name}
            band_sums = np.nansum(reader.read(hsiclean.Window(0, 0, 12, 12)), (1, 2), np.float64).tolist()
        contents[name] = {"band_sums": band_sums, "metadata": fields}
    return contents


if __name__ == "__main__":
    shutil.copy(PREVIOUS_RELEASE / "cube.npy", "cube.npy")
    np.savez("results.npz", **train_networks(), **train_dictionaries())
    Path("outputs.json").write_text(json.dumps(write_outputs()) + "\n")
    for temporary_name in ("in.tif", "cube.npy", "initial.json", "initial.safetensors"):
        Path(temporary_name).unlink()
