"""List the residual blocks that a trained network does not use in its card, and export its ONNX graph without them.

python mark_dead_blocks.py MODEL CUBE_DIRECTORY...
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hsiclean.core.atomic_write import Staging
from hsiclean.denoisers.cards import find_card, save_model
from hsiclean.denoisers.dibd.export import export_model
from hsiclean.denoisers.dibd.network import load_network
from hsiclean.denoisers.dibd.slim import ResidualBlock
from hsiclean.training.corpus import Corpus
from hsiclean.training.dibd.batches import BatchGenerator, draw_scene
from hsiclean.training.dibd.presets import get_preset
from hsiclean.training.sources import list_cube_paths, open_sources

BATCH_COUNT = 12
# A block is dead if skipping it changes the output by less than this RMS, in noise standard deviations.
MAX_OUTPUT_CHANGE = 0.02


@torch.no_grad()
def main() -> None:
    model, *cube_directories = sys.argv[1:]
    card = find_card(model)
    network = load_network(card)
    preset = replace(get_preset(card.name), scenes_per_step=12)
    corpus = Corpus(open_sources(list_cube_paths(list(map(Path, cube_directories))), None, None))
    generator = BatchGenerator(partial(draw_scene, corpus, preset), preset, seed=0)
    batches = [list(map(torch.tensor, generator.get_batch(step, "complex")[:3])) for step in range(BATCH_COUNT)]

    def compute_output() -> torch.Tensor:
        return torch.cat([network(*batch).flatten() for batch in batches])

    expected = compute_output()
    blocks = {name: module for name, module in network.denoiser.named_modules() if isinstance(module, ResidualBlock)}
    for name, block in blocks.items():
        block.is_dead = True
        change = float((compute_output() - expected).square().mean().sqrt())
        block.is_dead = change < MAX_OUTPUT_CHANGE
        print(f"{name}: the output changes by {change:.5f}")

    dead_blocks = [name for name, block in blocks.items() if block.is_dead]
    with Staging(overwrite=True) as staging:
        save_model(replace(card, architecture=card.architecture | {"dead_blocks": dead_blocks}), {}, card.path, staging)
    export_model(card.path, card.path.with_suffix(".onnx"), overwrite=True)


if __name__ == "__main__":
    main()
