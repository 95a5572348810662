"""The modules of `dibd-paper`: Tables 1 to 4 of the DIBD paper, with 3-D convolutions over bands, rows and columns.

Tensors are described in `network.py`. The attribute names of the modules are the keys of stored weights.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

# The denoiser downsamples twice.
SIZE_MULTIPLE = 4
SPATIAL_STRIDE = (1, 2, 2)
# The paper scales images to a range of 1. A band's range is taken to be this many of its standard deviations.
RANGE_IN_STDS = 5.0


def _create_conv(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Conv3d:
    return nn.Conv3d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)


def _create_downsampler(width: int) -> nn.Conv3d:
    return nn.Conv3d(width, width, SPATIAL_STRIDE, stride=SPATIAL_STRIDE)


def _create_upsampler(in_channels: int, out_channels: int) -> nn.ConvTranspose3d:
    return nn.ConvTranspose3d(in_channels, out_channels, SPATIAL_STRIDE, stride=SPATIAL_STRIDE)


def _compute_range_scale(conditioning: Tensor) -> Tensor:
    """Return the (batch, bands, 1, 1) factors that convert noise standard deviations to the paper's range of 1."""
    return torch.exp(-conditioning[..., 0, None, None]) / RANGE_IN_STDS


def _stack_inputs(values: Tensor, noise_std: Tensor, conditioning: Tensor, latent: Tensor) -> Tensor:
    """Return the image and the paper's joint auxiliary information, as a (batch, 3, bands, rows, cols) volume."""
    range_scale = _compute_range_scale(conditioning)
    upsampled_latent = functional.interpolate(latent, scale_factor=4, mode="bilinear")
    return torch.stack([values * range_scale, noise_std * range_scale, upsampled_latent], 1)


class DenseBlock(nn.Module):
    """A residual dense block: each layer receives the outputs of all previous layers."""

    def __init__(self, width: int, growth: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_create_conv(width + index * growth, growth) for index in range(depth))
        self.fuse = _create_conv(width + depth * growth, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        concatenated = features
        for layer in self.layers:
            concatenated = torch.cat([concatenated, functional.relu(layer(concatenated))], 1)
        return features + self.fuse(concatenated)


class Denoiser(nn.Module):
    """A residual U-Net with `width` channels at full resolution, and dense blocks with the growth rate `growth`."""

    def __init__(self, width: int, growth: int) -> None:
        super().__init__()

        def create_stage(in_channels: int, out_channels: int, depth: int) -> nn.Sequential:
            conv = _create_conv(in_channels, out_channels)
            return nn.Sequential(conv, nn.ReLU(), DenseBlock(out_channels, growth, depth))

        self.full_down = nn.Sequential(_create_conv(3, width), nn.ReLU(), _create_conv(width, width), nn.ReLU())
        self.half_down = nn.Sequential(_create_downsampler(width), create_stage(width, 2 * width, 2))
        self.quarter = nn.Sequential(
            _create_downsampler(2 * width),
            create_stage(2 * width, 4 * width, 3),
            _create_upsampler(4 * width, 2 * width),
        )
        self.half_up = nn.Sequential(create_stage(4 * width, 2 * width, 3), _create_upsampler(2 * width, width))
        self.full_up = create_stage(2 * width, width, 2)
        self.out = _create_conv(width, 1)

    def forward(self, values: Tensor, noise_std: Tensor, conditioning: Tensor, latent: Tensor) -> Tensor:
        full_features = self.full_down(_stack_inputs(values, noise_std, conditioning, latent))
        half_features = self.half_down(full_features)
        upsampled = self.half_up(torch.cat([self.quarter(half_features), half_features], 1))
        correction = self.out(self.full_up(torch.cat([upsampled, full_features], 1)))[:, 0].float()
        return values + correction / _compute_range_scale(conditioning)


class Extractor(nn.Module):
    """The DGExtractor: a variational autoencoder of the noisy cube, with a latent at a quarter of the resolution."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()

        def create_layer(in_channels: int = width) -> nn.Sequential:
            return nn.Sequential(_create_conv(in_channels, width), nn.LeakyReLU())

        self.encoder = nn.Sequential(
            create_layer(1),
            _create_downsampler(width),
            create_layer(),
            _create_downsampler(width),
            create_layer(),
            create_layer(),
            _create_conv(width, 2, 1),
        )
        self.decoder = nn.Sequential(
            create_layer(1),
            create_layer(),
            _create_upsampler(width, width),
            create_layer(),
            _create_upsampler(width, width),
            _create_conv(width, 1),
        )

    def encode(self, values: Tensor, conditioning: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of the latent, each (batch, bands, rows / 4, cols / 4)."""
        moments = self.encoder((values * _compute_range_scale(conditioning))[:, None]).float()
        return moments[:, 0], moments[:, 1]

    def compute_reconstruction_loss(self, latent: Tensor, values: Tensor, conditioning: Tensor) -> Tensor:
        """Return the mean absolute error of `values` as decoded from `latent`, on the paper's scale."""
        return (self.decoder(latent[:, None])[:, 0] - values * _compute_range_scale(conditioning)).abs().mean()


class Degenerator(nn.Module):
    """The dual task: predicts the noisy cube from the denoised one and the auxiliary information."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()

        def create_block(in_channels: int, out_channels: int) -> nn.Sequential:
            return nn.Sequential(
                _create_conv(in_channels, width),
                nn.LeakyReLU(),
                _create_conv(width, width),
                _create_conv(width, out_channels, 1),
            )

        self.first = create_block(3, width)
        self.second = create_block(width, 1)

    def forward(self, denoised: Tensor, noise_std: Tensor, conditioning: Tensor, latent: Tensor) -> Tensor:
        inputs = _stack_inputs(denoised, noise_std, conditioning, latent)
        degradation = self.second(self.first(inputs) + inputs[:, :1])[:, 0].float()
        return denoised + degradation / _compute_range_scale(conditioning)


def compute_loss(estimate: Tensor, target: Tensor, noise_std: Tensor, conditioning: Tensor) -> Tensor:
    """Return the paper's loss, a scalar: the mean absolute error on its scale."""
    return ((estimate - target) * _compute_range_scale(conditioning)).abs().mean()
