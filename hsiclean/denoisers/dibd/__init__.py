"""The DIBD networks and their ONNX export. The modules of this package require torch."""

from hsiclean.errors import require_extra


def require_exporter() -> None:
    """Raise an error with the install command unless the `torch` extra is present. Call it before any import here."""
    require_extra("torch", "torch", "safetensors", "onnx", "onnxscript")
