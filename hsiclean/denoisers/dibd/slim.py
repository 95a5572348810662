"""The modules of `dibd-fast`: 2-D networks on whitened spectral components.

A wide trunk processes the leading components once, because the scene's spatial structure has the highest SNR there. A
narrow branch, whose weights all components share, is gated by the trunk's features, so that strong components guide
weak ones at a low cost per component.

Tensors are described in `network.py`. The attribute names of the modules are the keys of stored weights, and the
parameters of `Denoiser` are keys of stored cards.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsiclean.denoisers.network_input import CONDITIONING_SIZE

# The denoiser downsamples three times.
SIZE_MULTIPLE = 8
# Per component at half resolution: the 2 x 2 pixels of the detail image and of the noise map.
FINE_CHANNELS = 8
# Per component at quarter resolution: local contrast, local mean, the latent and the conditioning.
COARSE_CHANNELS = 3 + CONDITIONING_SIZE
# Added to a patch's squared error, in noise variances, so that the gradient of its logarithm is bounded.
LOSS_OFFSET = 0.05


def _create_conv(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)


def _create_downsampler(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 2, stride=2)


def _create_upsampler(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(_create_conv(in_channels, out_channels, 1), nn.Upsample(scale_factor=2))


def _compress_range(values: Tensor, knee: float) -> Tensor:
    """Compand `values`, which span 0.1 to 1000 times the noise: linear below `knee`, and a square root above it."""
    return values * torch.rsqrt(1 + values.abs() / knee)


def _flatten_components(components: Tensor) -> Tensor:
    """Reshape (batch, components, rows, cols) to a batch of single-channel images."""
    return components.reshape(-1, 1, *components.shape[2:])


def _split_frequencies(components: Tensor) -> tuple[Tensor, Tensor]:
    """Return each component's companded high-pass detail at full resolution, and its means over 4 x 4 pixels."""
    images = _flatten_components(components)
    means = functional.avg_pool2d(images, 4)
    detail = images - functional.interpolate(means, scale_factor=4, mode="bilinear")
    return _compress_range(detail, 8) / 2, means


def _to_channels_last(images: Tensor) -> Tensor:
    return images if torch.compiler.is_exporting() else images.contiguous(memory_format=torch.channels_last)


def _convolve_unshuffled(conv: nn.Conv2d, images: Tensor, block_size: int) -> Tensor:
    """Return `conv(pixel_unshuffle(images, block_size))`, computed as a strided convolution without the copy."""
    padding = block_size * (conv.kernel_size[0] // 2)
    weight = functional.pixel_shuffle(conv.weight, block_size)
    return functional.conv2d(_to_channels_last(images), weight, conv.bias, block_size, padding)


def _combine_with_trunk(
    operation: Callable[[Tensor, Tensor], Tensor], branch_features: Tensor, trunk_features: Tensor
) -> Tensor:
    """Apply `operation` to each component's `branch_features` and the `trunk_features` of the same tile."""
    if torch.compiler.is_exporting():
        # An exported graph takes one tile per call, so broadcasting suffices.
        return operation(branch_features, trunk_features)
    features_by_tile = branch_features.permute(0, 2, 3, 1).unflatten(0, (len(trunk_features), -1))
    combined = operation(features_by_tile, trunk_features.permute(0, 2, 3, 1)[:, None])
    return combined.flatten(0, 1).permute(0, 3, 1, 2)


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions with a skip connection, initialized near the identity."""

    is_dead = False  # whether training has left no ReLU active, so that the convolutions can be skipped

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _create_conv(width, width)
        self.second = _create_conv(width, width)
        with torch.no_grad():
            self.second.weight *= 0.3

    def forward(self, features: Tensor) -> Tensor:
        if self.is_dead:
            return features + cast(Tensor, self.second.bias)[:, None, None]
        return features + self.second(functional.relu(self.first(features)))


def _create_blocks(width: int, block_count: int) -> nn.Sequential:
    return nn.Sequential(*(ResidualBlock(width) for _ in range(block_count)))


def _create_bottleneck(outer_width: int, inner_width: int, block_count: int) -> nn.Sequential:
    return nn.Sequential(
        _create_downsampler(outer_width, inner_width),
        _create_blocks(inner_width, block_count),
        _create_upsampler(inner_width, outer_width),
    )


class Trunk(nn.Module):
    """A U-Net at a half, a quarter and an eighth of the resolution. It returns the features of the first two."""

    def __init__(self, component_count: int, widths: list[int], depths: list[int]) -> None:
        super().__init__()
        half_width, quarter_width, eighth_width = widths
        half_depth, quarter_depth, eighth_depth = depths
        self.fine_in = _create_conv(component_count * FINE_CHANNELS, half_width)
        self.coarse_in = _create_conv(component_count * COARSE_CHANNELS, quarter_width, 1)
        self.half_down = _create_blocks(half_width, half_depth)
        self.half_up = _create_blocks(half_width, half_depth)
        self.to_quarter = _create_downsampler(half_width, quarter_width)
        self.from_quarter = _create_upsampler(quarter_width, half_width)
        self.quarter_down = _create_blocks(quarter_width, quarter_depth)
        self.quarter_up = _create_blocks(quarter_width, quarter_depth)
        self.eighth = _create_bottleneck(quarter_width, eighth_width, eighth_depth)

    def forward(self, fine_inputs: Tensor, coarse_inputs: Tensor) -> tuple[Tensor, Tensor]:
        half = self.half_down(_convolve_unshuffled(self.fine_in, fine_inputs, 2))
        quarter = self.quarter_down(self.to_quarter(half) + self.coarse_in(coarse_inputs))
        quarter = self.quarter_up(quarter + self.eighth(quarter))
        return self.half_up(half + self.from_quarter(quarter)), quarter


class Denoiser(nn.Module):
    """The trunk and the branch.

    Parameters
    ----------
    leaders : number of leading components that the trunk processes.
    widths, depths : the trunk's channel and block counts at a half, a quarter and an eighth of the resolution.
    branch : the branch's channel counts at a half and a quarter of the resolution.
    """

    def __init__(self, leaders: int, widths: list[int], depths: list[int], branch: list[int]) -> None:
        super().__init__()
        self.trunk_component_count = leaders
        self.trunk = Trunk(leaders, widths, depths)
        half_width, quarter_width = branch
        self.gates = nn.ModuleList(_create_conv(widths[0], half_width, 1) for _ in range(3))
        self.context = _create_conv(widths[1], quarter_width, 1)
        self.fine_in = _create_conv(FINE_CHANNELS, half_width)
        self.coarse_in = _create_conv(COARSE_CHANNELS, quarter_width)
        self.to_quarter = _create_downsampler(half_width, quarter_width)
        self.from_quarter = _create_upsampler(quarter_width, half_width)
        self.quarter = _create_blocks(quarter_width, 1)
        self.eighth = _create_bottleneck(quarter_width, quarter_width, 1)
        self.shrink = _create_conv(quarter_width, quarter_width, 1)
        self.refine = nn.Sequential(
            _create_conv(half_width, half_width), nn.ReLU(), _create_conv(half_width, half_width, 1)
        )
        self.branch_out = _create_conv(half_width, 4, 1)
        self.trunk_out = _create_conv(widths[0], 4 * leaders, 1)
        with torch.no_grad():
            self.branch_out.weight *= 0.1
            self.trunk_out.weight *= 0.1

    def forward(self, values: Tensor, noise_std: Tensor, conditioning: Tensor, latent: Tensor) -> Tensor:
        batch_size, component_count = values.shape[:2]
        fine_inputs, coarse_inputs = _compute_input_features(values, noise_std, conditioning, latent)
        trunk_half, trunk_quarter = self.trunk(
            self._stack_trunk_components(fine_inputs, batch_size),
            self._stack_trunk_components(coarse_inputs, batch_size),
        )
        branch_noise = self._run_branch(fine_inputs, coarse_inputs, trunk_half, trunk_quarter).reshape(values.shape)
        trunk_noise = functional.pixel_shuffle(self.trunk_out(trunk_half), 2).float()
        # Zero-pad or crop the component axis to `component_count`.
        trunk_noise = functional.pad(trunk_noise, (0, 0, 0, 0, 0, component_count))[:, :component_count]
        return values - branch_noise.float() - trunk_noise

    def _stack_trunk_components(self, features: Tensor, batch_size: int) -> Tensor:
        """Concatenate the `features` of each tile's leading components as channels, with zeros for absent ones."""
        count = self.trunk_component_count
        leading = features.reshape(batch_size, -1, *features.shape[1:])[:, :count]
        leading = functional.pad(leading, (0, 0, 0, 0, 0, 0, 0, count))[:, :count]
        return _to_channels_last(leading.reshape(batch_size, count * features.shape[1], *features.shape[2:]))

    def _run_branch(
        self, fine_inputs: Tensor, coarse_inputs: Tensor, trunk_half: Tensor, trunk_quarter: Tensor
    ) -> Tensor:
        """Return the noise that the branch predicts, (batch * components, 1, rows, cols)."""
        down_gate, up_gate, skip_gate = (torch.tanh(gate(trunk_half)) for gate in self.gates)
        half = _convolve_unshuffled(self.fine_in, fine_inputs, 2)
        quarter = self.to_quarter(_combine_with_trunk(torch.mul, half, 2 * down_gate + 1))
        quarter = quarter + self.coarse_in(_to_channels_last(coarse_inputs))
        quarter = self.quarter(_combine_with_trunk(torch.add, quarter, self.context(trunk_quarter)))
        quarter = quarter + self.eighth(quarter)
        quarter = quarter * torch.sigmoid(self.shrink(quarter))
        skip = _combine_with_trunk(torch.mul, half, skip_gate + 1)
        upsampled = _combine_with_trunk(torch.mul, self.from_quarter(quarter), 2 * up_gate + 1)
        return functional.pixel_shuffle(self._compute_branch_output(skip + upsampled), 2)

    def _compute_branch_output(self, half: Tensor) -> Tensor:
        """Return `branch_out(half + refine(half))`, with the two 1 x 1 convolutions fused to reduce memory traffic."""
        refine_out = cast(nn.Conv2d, self.refine[2])
        out_matrix = self.branch_out.weight[:, :, 0, 0]
        fused_weight = (out_matrix @ refine_out.weight[:, :, 0, 0])[:, :, None, None]
        fused_bias = out_matrix @ cast(Tensor, refine_out.bias)
        return self.branch_out(half) + functional.conv2d(self.refine[:2](half), fused_weight, fused_bias)


def _compute_input_features(
    values: Tensor, noise_std: Tensor, conditioning: Tensor, latent: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each component's features at full and at quarter resolution, with components along the batch axis."""
    detail, means = _split_frequencies(values)
    neighborhood_means = functional.avg_pool2d(functional.pad(means, (1, 1, 1, 1), mode="replicate"), 3, stride=1)
    constants = conditioning.reshape(-1, CONDITIONING_SIZE, 1, 1).expand(-1, -1, *means.shape[2:])
    fine_inputs = torch.cat([detail, _flatten_components(noise_std) - 1], 1)
    local_contrast = _compress_range(means - neighborhood_means, 2)
    coarse_inputs = torch.cat([local_contrast, 2 * torch.tanh(means / 2), _flatten_components(latent), constants], 1)
    return fine_inputs, coarse_inputs


class Extractor(nn.Module):
    """The DGExtractor: a variational autoencoder of each component's detail, with a latent at quarter resolution."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.encoder = nn.Sequential(_create_conv(16, width, 1), nn.LeakyReLU(), _create_conv(width, 2))
        self.decoder = nn.Sequential(_create_conv(1, width), nn.LeakyReLU(), _create_conv(width, 16, 1))

    def encode(self, values: Tensor, conditioning: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of the latent, each (batch, components, rows / 4, cols / 4)."""
        detail, _ = _split_frequencies(values)
        moments = self.encoder[1:](_convolve_unshuffled(cast(nn.Conv2d, self.encoder[0]), detail, 4)).float()
        latent_shape = (*values.shape[:2], *moments.shape[2:])
        return moments[:, 0].reshape(latent_shape), moments[:, 1].reshape(latent_shape)

    def compute_reconstruction_loss(self, latent: Tensor, values: Tensor, conditioning: Tensor) -> Tensor:
        """Return the mean absolute error of the detail of `values`, as decoded from `latent`."""
        detail, _ = _split_frequencies(values)
        return (self.decoder(_flatten_components(latent)) - functional.pixel_unshuffle(detail, 4)).abs().mean()


class Degenerator(nn.Module):
    """The dual task: predicts the noisy components from the denoised ones and the auxiliary information."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.layers = nn.Sequential(_create_conv(18, width, 1), _create_blocks(width, 2), _create_conv(width, 16, 1))

    def forward(self, denoised: Tensor, noise_std: Tensor, conditioning: Tensor, latent: Tensor) -> Tensor:
        detail, _ = _split_frequencies(denoised)
        mean_noise_std = functional.avg_pool2d(_flatten_components(noise_std), 4)
        inputs = torch.cat([functional.pixel_unshuffle(detail, 4), mean_noise_std, _flatten_components(latent)], 1)
        return denoised + functional.pixel_shuffle(self.layers(_to_channels_last(inputs)), 4).reshape(denoised.shape)


def compute_loss(estimate: Tensor, target: Tensor, noise_std: Tensor, conditioning: Tensor) -> Tensor:
    """Return the mean log of each patch's squared error, a scalar that weights patches as PSNR does."""
    is_noisy_channel = noise_std[:, :, 0, 0] > 0  # False for the channels of a guide
    squared_error = (((estimate - target) ** 2).mean((2, 3)) * is_noisy_channel).sum(1)
    return torch.log(squared_error + LOSS_OFFSET).mean()
