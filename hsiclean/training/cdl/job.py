"""A dictionary-learning job, from input files to a stored model."""

import time
from collections.abc import Callable

import numpy as np

from hsiclean.denoisers.cards import DEFAULT_DICTIONARIES, Card
from hsiclean.denoisers.cdl.dictionaries import WEIGHTS_FORMAT, serialize_dictionaries
from hsiclean.denoisers.cdl.patches import PATCH_SIZE
from hsiclean.training.cdl.learning import ATOM_COUNT, SPARSITY_WEIGHT, DictionaryLearner
from hsiclean.training.cdl.pairs import draw_pairs
from hsiclean.training.run_state import Budget, Job
from hsiclean.training.sources import list_cube_paths, open_sources

DEFAULT_STEPS = 150
# The tile overlap, in pixels: a patch, and most of the window in which the guide is regressed for it.
TILE_MARGIN = 16


def train_dictionaries(job: Job, on_step: Callable[[float], None] = lambda fraction_done: None) -> Card:
    """Learn from clean image pairs, and write the dictionaries and their card to `job.out`.

    The last band of each file is the target, and the other bands are its guide.
    """
    sources = open_sources(list_cube_paths(job.data), job.variable, job.axes)
    rng = np.random.default_rng(job.seed)
    pairs = draw_pairs(sources, rng)
    job.prepare_output_directory()
    learner = DictionaryLearner(pairs, rng)
    budget = job.get_budget(DEFAULT_STEPS)
    start_time = time.monotonic()
    spent = Budget(0, 0.0)
    while budget.compute_fraction_spent(*spent) < 1:
        objective = learner.step()
        spent = Budget(spent.steps + 1, time.monotonic() - start_time)
        on_step(budget.compute_fraction_spent(*spent))
    card = Card(
        name=DEFAULT_DICTIONARIES,
        method="cdl",
        input_space="components",
        margin=TILE_MARGIN,
        architecture={"patch_side": PATCH_SIZE, "atoms": ATOM_COUNT, "sparsity_weight": SPARSITY_WEIGHT},
        supports_guide=True,
        scores={"last_batch_objective": round(objective, 5)},
    )
    weights = {WEIGHTS_FORMAT: serialize_dictionaries(learner.dictionaries)}
    source_names = [source.name for source in sources]
    return job.publish_model(card, weights, spent, data=source_names, patch_pairs=len(pairs), device="cpu")
