"""The options and arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from hsiclean.core.windows import Window
from hsiclean.errors import UsageError
from hsiclean.settings import DeviceName, EngineName, MethodName, Settings

FLAGS_DESCRIPTION = (
    "a uint8 quality mask per sample, the sum of 1 no_data, 2 clipped, 4 replaced (imputed), "
    "8 put_back (recovered feature) and 16 stepped_back (failed validation)"
)

# Input rasters are `str`, because a `Path` would collapse the "//" of a URL.
InputArgument = Annotated[
    str, typer.Argument(metavar="IN", help="Input raster, or a product's file, directory or archive. It may be a URL.")
]
OutputArgument = Annotated[
    Path,
    typer.Argument(metavar="OUT", help="Output. Its suffix selects the format: .hdr, .tif, .nc, .zarr, .mat or .npy."),
]
AxesOption = Annotated[
    str | None,
    typer.Option(metavar="ORDER", help="Axis order of an array without dimension metadata, such as rows,cols,bands."),
]
DeviceOption = Annotated[
    DeviceName,
    typer.Option(help="Device for the network. auto selects a usable GPU if the work repays its start-up time."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ModelOption = Annotated[
    str | None, typer.Option(help="A bundled model (dibd-fast or dibd-paper), or the path of a trained one.")
]
NetworkOnlyOption = Annotated[
    bool,
    typer.Option(
        "--network-only",
        help="Apply only a noise estimate and the network, as the DIBD paper does. For benchmarks.",
    ),
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.")]
QuietOption = Annotated[bool, typer.Option("--quiet", "-q", help="Suppress the progress bar and the summary.")]
SeedOption = Annotated[int, typer.Option(min=0, help="Seed of the random number generator.")]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="Maximum number of CPU cores to use. Default: all.")]
VariableOption = Annotated[
    str | None, typer.Option(help="Name of the cube in a MAT, netCDF or HDF5 file that contains several.")
]
VerboseOption = Annotated[
    bool, typer.Option("--verbose", "-v", help="Log the estimated parameters and the processing steps.")
]
WindowOption = Annotated[
    str | None,
    typer.Option("--window", metavar="COL,ROW,WIDTH,HEIGHT", help="Spatial subset, in pixels. Offsets start at 0."),
]


@dataclass(frozen=True)
class DenoisingOptions:
    """The options of both `denoise` and `batch`. Each is a field of `Settings` or a parameter of `denoise_file`."""

    model: ModelOption = None
    engine: Annotated[
        EngineName, typer.Option(help="Inference engine. auto selects PyTorch on a GPU, and otherwise ONNX Runtime.")
    ] = "auto"
    device: DeviceOption = "auto"
    threads: ThreadsOption = None
    tile: Annotated[int | None, typer.Option(help="Side length of the network's tiles, in pixels.")] = None
    overlap: Annotated[int | None, typer.Option(help="Margin around each tile, in pixels.")] = None
    dtype: Annotated[
        str | None,
        typer.Option(
            help="Output data type, such as float32. Default: the input's, or float if rounding would bias the means."
        ),
    ] = None
    nodata: Annotated[
        float | None, typer.Option(help="Output no-data value. It also applies to an input that declares none.")
    ] = None
    variable: VariableOption = None
    axes: AxesOption = None
    window: WindowOption = None
    bands: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help="Spectral subset, by band number (1-50,60) or by wavelength (400-900nm,2.2um)."
        ),
    ] = None
    exclude: Annotated[
        str | None,
        typer.Option(
            metavar="RASTER",
            help="Mask, such as a cloud mask. Pixels where it is nonzero are excluded and written unchanged.",
        ),
    ] = None
    swath: Annotated[
        bool,
        typer.Option(
            "--swath", help="Keep the sensor grid instead of orthorectifying with the product's lookup table."
        ),
    ] = False
    dark: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Dark reference of a raw capture, which is subtracted before denoising."),
    ] = None
    white: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="White reference of a raw capture. The output is float32 reflectance."),
    ] = None
    white_dark: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Dark reference with the white's exposure, if that is not the scene's."),
    ] = None
    white_reflectance: Annotated[
        str | None,
        typer.Option(
            metavar="VALUE|FILE",
            help="Reflectance of the white panel, as a fraction or a percentage: a number or a spectrum. Default: 1.",
        ),
    ] = None
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Find each raw capture's dark and white references, and apply them.")
    ] = False
    strength: Annotated[float, typer.Option(help="Blend between the input (0) and the full result (1).")] = 1.0
    polish: Annotated[
        bool,
        typer.Option(
            "--polish",
            help="Smooth reflectance spectra: divide out the jagged gain that all pixels share. Requires wavelengths.",
        ),
    ] = False
    skip: Annotated[
        list[str] | None, typer.Option(metavar="stripes|outliers", help="Disable this artifact correction. Repeatable.")
    ] = None
    keep: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="SPECTRA",
            help="Material spectra to preserve without attenuation: an ENVI spectral library or CSV file. Repeatable.",
        ),
    ] = None
    keep_gas: Annotated[
        list[str] | None,  # a `Path` would not distinguish ./methane from methane
        typer.Option(
            metavar="FILE|methane",
            help="Gas absorption spectrum to preserve in every pixel: a CSV file of the fraction of light absorbed, or "
            "methane for the bundled table. Repeatable. Detectable methane plumes are preserved by default.",
        ),
    ] = None
    guide: Annotated[str | None, typer.Option(help="Low-noise image of the same area, for guided denoising.")] = None
    method: Annotated[
        MethodName,
        typer.Option(help="dibd is the neural network. cdl and cdl-group are coupled dictionaries, and need --guide."),
    ] = "dibd"
    network_only: NetworkOnlyOption = False

    def to_keyword_arguments(self) -> dict[str, Any]:
        """Validate the options, and return them as keyword arguments of `denoise_file`."""
        arguments: dict[str, Any] = vars(self) | {"window": parse_window(self.window), "skip": self.skip or ()}
        settings = Settings(
            **{field.name: arguments.pop(field.name) for field in fields(Settings) if field.name in arguments}
        )
        return {"settings": settings, **arguments}


def add_denoising_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command`, so that Typer sees the fields of `DenoisingOptions` instead of its `denoising_options`."""
    shared_parameters = inspect.signature(DenoisingOptions).parameters

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        shared_arguments = {name: arguments.pop(name) for name in shared_parameters}
        command(denoising_options=DenoisingOptions(**shared_arguments), **arguments)

    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        parameters += shared_parameters.values() if parameter.name == "denoising_options" else [parameter]
    keyword_parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    vars(run_command)["__signature__"] = inspect.Signature(keyword_parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in keyword_parameters}
    return run_command


def parse_window(text: str | None) -> Window | None:
    """Parse the value of `--window`, which has the order of `gdal_translate -srcwin`: COL,ROW,WIDTH,HEIGHT."""
    if text is None:
        return None
    try:
        col, row, width, height = map(int, text.replace(",", " ").split())
    except ValueError:
        raise UsageError(f"--window must be four integers, COL,ROW,WIDTH,HEIGHT, not {text!r}.") from None
    return Window(row, col, height, width)
