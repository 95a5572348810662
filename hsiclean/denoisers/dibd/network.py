"""The DIBD network: denoiser, DGExtractor and degenerator. Its fourth module, the noise estimator, is not learned.

Tensors are float32 batches of the fields of `NetworkInput`, in units of the noise standard deviation:

    values, noise_std, target   (batch, channels, rows, cols)
    conditioning                (batch, channels, CONDITIONING_SIZE)
    latent                      (batch, channels, rows / 4, cols / 4)
"""

from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from hsiclean.denoisers.cards import Card
from hsiclean.denoisers.dibd import paper, slim
from hsiclean.errors import ModelError

FAMILIES = {"slim": slim, "paper": paper}
# The weights of the dual task's loss and of the latent's Kullback-Leibler divergence.
DUAL_WEIGHT = 0.01
KL_WEIGHT = 0.01


class Dibd(nn.Module):
    """The network that `architecture`, a field of a model card, describes."""

    def __init__(self, architecture: dict[str, Any]) -> None:
        super().__init__()
        family = FAMILIES[architecture["family"]]
        self.size_multiple = family.SIZE_MULTIPLE
        self.compute_loss = family.compute_loss
        self.denoiser = family.Denoiser(**architecture["denoiser"])
        self.extractor = family.Extractor() if architecture["extractor"] else None
        self.degenerator = family.Degenerator() if architecture["degenerator"] else None
        # These keep their weights, so that a checkpoint of the same preset still fits.
        for name in architecture.get("dead_blocks", ()):
            cast(slim.ResidualBlock, self.denoiser.get_submodule(name)).is_dead = True

    def forward(self, values: Tensor, noise_std: Tensor, conditioning: Tensor) -> Tensor:
        """Return the denoised `values`, of any spatial size. The latent is its mean, so the result is deterministic."""
        rows, cols = values.shape[2:]
        multiple = self.size_multiple
        padded_rows = (rows + multiple - 1) // multiple * multiple
        padded_cols = (cols + multiple - 1) // multiple * multiple
        padding = (0, padded_cols - cols, 0, padded_rows - rows)
        values = functional.pad(values, padding, mode="replicate")
        noise_std = functional.pad(noise_std, padding, mode="replicate")
        latent = self.extractor.encode(values, conditioning)[0] if self.extractor else _create_zero_latent(values)
        return self.denoiser(values, noise_std, conditioning, latent)[:, :, :rows, :cols]

    def compute_losses(
        self,
        values: Tensor,
        noise_std: Tensor,
        conditioning: Tensor,
        target: Tensor | None,
        use_dual_task: bool,
        teacher_output: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the weighted terms of the paper's equation 14, as scalars by module name.

        Rows and columns must be multiples of `size_multiple`. If `target` is None, the denoiser gets no gradient.

        With a `teacher_output`, the denoiser's error is split into its distance from that output and the teacher's own
        error. Their cross term, whose mean is near 0 and which causes most of the gradient's variance, is omitted.
        """
        losses = {}
        latent = _create_zero_latent(values)
        if self.extractor:
            mean, log_variance = self.extractor.encode(values, conditioning)
            latent = mean + torch.randn_like(mean) * torch.exp(log_variance / 2)
            kl_divergence = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).mean()
            reconstruction_loss = self.extractor.compute_reconstruction_loss(latent, values, conditioning)
            losses["extractor"] = reconstruction_loss + KL_WEIGHT * kl_divergence
        with torch.set_grad_enabled(target is not None):
            denoised = self.denoiser(values, noise_std, conditioning, latent)
        if target is not None:
            estimate = denoised
            if teacher_output is not None:
                estimate, target = torch.cat([denoised, teacher_output], 2), torch.cat([teacher_output, target], 2)
            losses["denoiser"] = self.compute_loss(estimate, target, noise_std, conditioning)
        if use_dual_task and self.degenerator:
            degraded = self.degenerator(denoised, noise_std, conditioning, latent)
            losses["degenerator"] = DUAL_WEIGHT * self.compute_loss(degraded, values, noise_std, conditioning)
        return losses


def _create_zero_latent(values: Tensor) -> Tensor:
    return torch.zeros_like(values[:, :, ::4, ::4])


def load_network(card: Card) -> Dibd:
    """Return the float32 network of `card` on the CPU, in evaluation mode."""
    path = card.verify_weights("safetensors")
    try:
        network = Dibd(card.architecture)
        network.load_state_dict(load_file(path))
    except (AttributeError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"the weights in {path} do not match the architecture in {card.path.name}.") from error
    return network.eval()
