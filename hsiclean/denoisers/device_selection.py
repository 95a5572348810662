"""`--device auto`: a GPU is used only if the time that it saves exceeds its start-up time."""

from hsiclean.core.parallel import count_usable_cores
from hsiclean.denoisers.cards import Card
from hsiclean.settings import DeviceName, Settings

# Inference time on one AVX2 core, tile overlap included: per pixel for `dibd-fast` with 16 components, and per sample
# for `dibd-paper`.
CPU_SECONDS_PER_PIXEL = 6e-6
CPU_SECONDS_PER_SAMPLE = 50e-6
# The time to import PyTorch, create a CUDA context and load cuDNN. An estimate: `make test-gpu` measures it.
GPU_STARTUP_SECONDS = 6.0


def select_device(settings: Settings, card: Card, shape: tuple[int, ...]) -> DeviceName:
    """Return `settings.device`, with "auto" replaced by "cpu" if the CPU would finish before a GPU has started.

    Parameters
    ----------
    shape : the scene's (bands, rows, cols). The process is assumed to denoise `settings.scenes_per_process` like it.
    """
    if settings.device != "auto":
        return settings.device
    band_count, row_count, col_count = shape
    seconds_per_pixel = CPU_SECONDS_PER_SAMPLE * band_count if card.input_space == "bands" else CPU_SECONDS_PER_PIXEL
    pixel_count = row_count * col_count * settings.scenes_per_process
    cpu_seconds = seconds_per_pixel * pixel_count / (settings.threads or count_usable_cores())
    return "auto" if cpu_seconds > GPU_STARTUP_SECONDS else "cpu"
