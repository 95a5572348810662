"""Self-supervised adaptation to noisy cubes, by Recorrupted-to-Recorrupted (Pang, Zheng, Quan and Ji, 2021).

    risk = |f(y + a z) - (y - z / a)|**2 - (1 + 1 / a**2) |noise|**2,    z drawn like the noise in y

The two recorrupted copies have independent noise, so this is an unbiased estimate of the error against the unknown
clean image. Each z is used with both signs (antithetic sampling), which cancels most of the estimate's variance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from hsiclean.core.atomic_write import Staging
from hsiclean.core.windows import Window
from hsiclean.denoisers.dibd.network import Dibd
from hsiclean.errors import TrainingError
from hsiclean.training.corpus import Source
from hsiclean.training.dibd.checkpoint import Progress, serialize_tensors
from hsiclean.training.dibd.loop import Trainer
from hsiclean.training.dibd.presets import STAGES

BEST_WEIGHTS_NAME = "best.safetensors"
# The formula's a. It raises the standard deviation of the network's input noise by 3%.
RECORRUPTION = 0.25
# Estimating a window's noise costs as much as several steps, and a cube has few distinct windows.
STEPS_PER_SCENE = 12
VALIDATION_BATCH_COUNT = 8
# The fraction of each cube that is held out, and the minimum number of lines on either side of the split.
HOLDOUT_FRACTION = 0.25
MIN_LINE_COUNT = 24
# New weights are accepted if their gain exceeds this many standard errors: a one-sided false-alarm rate of 2%.
GAIN_Z_THRESHOLD = 2


def split_holdout(sources: Sequence[Source]) -> tuple[list[Source], list[Source]]:
    """Split each cube along its longer axis, and return the training regions and the held-out regions."""
    training_sources, holdout_sources = [], []
    for source in sources:
        _, rows, cols = source.shape
        length = max(rows, cols)
        if length < 2 * MIN_LINE_COUNT:
            raise TrainingError(
                f"{source.name} has {rows} x {cols} pixels; a validation split requires {2 * MIN_LINE_COUNT} lines."
            )
        holdout_length = max(int(HOLDOUT_FRACTION * length), MIN_LINE_COUNT)
        split = length - holdout_length
        if rows >= cols:
            training_region, holdout_region = Window(0, 0, split, cols), Window(split, 0, holdout_length, cols)
        else:
            training_region, holdout_region = Window(0, 0, rows, split), Window(0, split, rows, holdout_length)
        training_sources.append(source.crop(training_region))
        holdout_sources.append(source.crop(holdout_region))
    return training_sources, holdout_sources


def estimate_risk(
    network: Dibd, values: Tensor, noise_std: Tensor, conditioning: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Return the (batch,) estimates of the mean squared error of `network`, in units of the noise variance.

    The tensors are the noisy inputs of `Dibd.forward`.
    """
    noise = _draw_correlated_noise(values, conditioning[:, :, 1, None, None], generator) * noise_std
    added_noise = torch.cat([noise, -noise])
    values = values.repeat(2, 1, 1, 1)
    noise_std = noise_std.repeat(2, 1, 1, 1)
    recorrupted = values + RECORRUPTION * added_noise
    change = network(recorrupted, noise_std * math.hypot(1, RECORRUPTION), conditioning.repeat(2, 1, 1)) - values
    # The formula is expanded, so that its large terms cancel exactly. The last term corrects for the power of z.
    risk = change**2 + 2 * added_noise * (change / RECORRUPTION - added_noise) + noise_std**2
    return risk.unflatten(0, (2, -1)).mean((0, 2, 3, 4))


def _draw_correlated_noise(values: Tensor, correlation: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return unit-variance noise like `values`, whose adjacent pixels have the coefficient `correlation`."""
    noise = torch.randn(values.shape, generator=generator).to(values.device)
    # The kernel (w, 1, w) gives a correlation of 2 w / (1 + 2 w**2), whose maximum is 0.707.
    correlation = correlation.clamp(1e-3, 0.7)
    weight = (1 - torch.sqrt(1 - 2 * correlation**2)) / (2 * correlation)
    for axis in (2, 3):
        noise = (noise + weight * (noise.roll(1, axis) + noise.roll(-1, axis))) / torch.sqrt(1 + 2 * weight**2)
    return noise


@dataclass
class AdaptationTrainer(Trainer):
    """Trains on `data.unlabeled`, and validates on `data.validation`, which is noisy too.

    It ends with the weights that had the best significant validation gain, or else with the initial weights.
    """

    def train(self, resume: bool = False) -> Progress:
        progress = super().train(resume)
        self.network.load_state_dict(load_file(self.best_weights_path))
        self.last_record = {"validation_self_supervised_gain_db": round(self.best_gain_db, 3)}
        return progress

    def _prepare_data(self, resume: bool) -> None:
        validation = self._create_unlabeled_generator(self.data.validation, 0, 1 / STEPS_PER_SCENE)
        self.validation_batches = [
            validation.get_batch(STEPS_PER_SCENE * index, STAGES[-1]) for index in range(VALIDATION_BATCH_COUNT)
        ]
        self.unlabeled = self._create_unlabeled_generator(self.data.unlabeled, self.seed + 1, 1 / STEPS_PER_SCENE)
        self.initial_risks = self._estimate_validation_risks()
        self.best_weights_path = self.output_directory / BEST_WEIGHTS_NAME
        self.best_gain_db = 0.0
        if resume and self.best_weights_path.exists():
            self.network.load_state_dict(load_file(self.best_weights_path))
            self.best_gain_db, _ = self._measure_gain()
        else:
            self._save_best_weights()

    def _accumulate_gradients(self, step: int, stage: str) -> dict[str, float]:
        values, noise_std, conditioning, _ = self._to_tensors(self.unlabeled.get_batch(step, STAGES[-1]))
        with self._create_autocast(values):
            risk = estimate_risk(self.network, values, noise_std, conditioning).mean()
        risk.backward()
        return {"self_supervised": risk.item()}

    def _validate(self) -> float:
        gain_db, is_significant = self._measure_gain()
        if is_significant and gain_db > self.best_gain_db:
            self.best_gain_db = gain_db
            self._save_best_weights()
        return gain_db

    def _estimate_validation_risks(self) -> np.ndarray:
        generator = torch.Generator().manual_seed(0)
        risks = []
        with torch.no_grad():
            for values, noise_std, conditioning, _ in map(self._to_tensors, self.validation_batches):
                risks.append(estimate_risk(self.network, values, noise_std, conditioning, generator))
        return torch.cat(risks).numpy(force=True).astype(np.float64)

    def _measure_gain(self) -> tuple[float, bool]:
        """Return the gain over the initial weights in dB, and whether a paired z-test finds it significant."""
        reductions = self.initial_risks - self._estimate_validation_risks()
        mean_reduction = reductions.mean()
        # An unbiased estimate can be negative where the true error is near zero.
        initial_risk = max(self.initial_risks.mean(), 2 * mean_reduction, 1e-3)
        is_significant = mean_reduction > GAIN_Z_THRESHOLD * reductions.std() / math.sqrt(reductions.size)
        return 10 * math.log10(initial_risk / (initial_risk - mean_reduction)), bool(is_significant)

    def _save_best_weights(self) -> None:
        with Staging(overwrite=True) as staging:
            staging.reserve(self.best_weights_path).write_bytes(serialize_tensors(self.network.state_dict()))
