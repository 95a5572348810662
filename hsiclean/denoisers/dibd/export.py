"""Export of a network to an ONNX graph with a dynamic channel count, height and width."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch

from hsiclean.core.atomic_write import Staging
from hsiclean.denoisers.cards import Card, find_card, save_model
from hsiclean.denoisers.dibd.network import Dibd, load_network
from hsiclean.denoisers.network_input import CONDITIONING_SIZE, ONNX_INPUT_NAMES
from hsiclean.errors import ModelError, UsageError, get_first_line

# At later opsets, Pad and Resize have no CUDA kernels in some releases of ONNX Runtime, and would run on the CPU.
OPSET = 18
# Distinct sizes, none a multiple of the networks' strides, so that the exporter assumes nothing about them.
EXAMPLE_SHAPE = (1, 11, 45, 61)


def export_model(model: str | Path, output_path: Path, overwrite: bool = False) -> Card:
    """Write the ONNX graph of `model` to `output_path`, and a card beside it. Returns that card.

    If the card replaces the model's own, it retains its entries for the other weight files.
    """
    card = find_card(model)
    if card.method != "dibd":
        raise UsageError(f"export requires a DIBD network, but {card.path} is a {card.method} model.")
    if output_path.suffix != ".onnx":
        raise UsageError(f"the output of export must end in .onnx, not {output_path.name!r}.")
    network = load_network(card)
    card_path = output_path.with_suffix(".json")
    with Staging(overwrite, [card.verify_weights("safetensors")]) as staging:
        staging.check_writable(output_path)
        staging.check_writable(card_path)
        if not (card_path.exists() and card_path.samefile(card.path)):
            card = replace(card, files={})
        try:
            graph_bytes = serialize_onnx(network)
        except Exception as error:  # the exporter propagates the exceptions of three libraries
            raise ModelError(f"PyTorch cannot export {card.path} to ONNX ({get_first_line(error)}).") from error
        return save_model(card, {"onnx": graph_bytes}, card_path, staging)


def serialize_onnx(network: Dibd) -> bytes:
    """Return `network` as an ONNX model whose inputs are the fields of `NetworkInput`, with a batch size of 1."""
    dynamic = torch.export.Dim.DYNAMIC
    image_axes = {1: dynamic, 2: dynamic, 3: dynamic}
    conditioning = torch.zeros(*EXAMPLE_SHAPE[:2], CONDITIONING_SIZE)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            network.eval(),
            (torch.zeros(EXAMPLE_SHAPE), torch.ones(EXAMPLE_SHAPE), conditioning),
            input_names=list(ONNX_INPUT_NAMES),
            output_names=["denoised"],
            dynamic_shapes=(image_axes, image_axes, {1: dynamic}),
            opset_version=OPSET,
            dynamo=True,
            external_data=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter's metadata contains stack traces, with paths of the machine that ran it.
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del element.metadata_props[:]
    # Shapes inferred from the example would fix sizes that must stay dynamic.
    del graph.value_info[:]
    _compress_float16_weights(graph)
    return bytes(model.SerializeToString())


def _compress_float16_weights(graph: onnx.GraphProto) -> None:
    """Store as float16 each convolution kernel that loses nothing by it. ONNX Runtime folds the Cast when it loads."""
    for initializer in graph.initializer:
        if initializer.data_type != onnx.TensorProto.FLOAT or len(initializer.dims) < 4:
            continue
        weights = onnx.numpy_helper.to_array(initializer)
        half_precision = weights.astype(np.float16)
        if np.array_equal(half_precision, weights):
            name = initializer.name
            initializer.CopyFrom(onnx.numpy_helper.from_array(half_precision, f"{name}.float16"))
            graph.node.insert(0, onnx.helper.make_node("Cast", [initializer.name], [name], to=onnx.TensorProto.FLOAT))
