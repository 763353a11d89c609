"""From a trained network to the ONNX file that `depth.learned.model` loads, and back."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from esvo_py.depth.learned.model import FORMAT, Model, digest

OPSET = 17  # onnxruntime has read it since 1.13
HALVED = ".half"  # marks a weight that is stored in 16 bits


class _FirstOutputs(nn.Module):
    def __init__(self, network: nn.Module, count: int) -> None:
        super().__init__()
        self.network, self._count = network, count

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network(*inputs))[: self._count]


def export(
    example: Mapping[str, Tensor], outputs: Sequence[str], about: Mapping[str, str], network: nn.Module, path: Path
) -> None:
    """Images may have any height and width, and tables any number of rows. The file appears only when it is whole."""
    free = {name: {2: f"{name}_rows", 3: f"{name}_columns"} if x.ndim == 4 else {0: "n"} for name, x in example.items()}
    partial = path.with_name(f"{path.name}.partial")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that tracing is the older exporter; it needs no further package
        torch.onnx.export(
            _FirstOutputs(network.cpu(), len(outputs)).eval(),
            tuple(example.values()),
            partial,
            input_names=list(example),
            output_names=list(outputs),
            dynamic_axes=free,
            opset_version=OPSET,
            training=torch.onnx.TrainingMode.PRESERVE,  # keeps every weight under its name, for `load_weights`
            do_constant_folding=False,
            dynamo=False,
        )
    model = onnx.load_from_string(partial.read_bytes())
    _halve(model.graph)
    onnx.helper.set_model_props(model, {**about, "format": FORMAT})
    seal = onnx.ModelProto()  # a protocol buffer that follows another is merged into it
    onnx.helper.set_model_props(seal, {"sha256": digest(b"").decode()})
    content = model.SerializeToString() + seal.SerializeToString().removesuffix(digest(b""))
    partial.write_bytes(content + digest(content))
    partial.replace(path)


def load_weights(network: nn.Module, model: Model) -> None:
    """Gives a network the weights of a model file, to train on from there."""
    graph = onnx.load_from_string(model.content).graph
    stored = {weight.name.removesuffix(HALVED): numpy_helper.to_array(weight) for weight in graph.initializer}
    state = network.state_dict()
    wanted = [name for name in state if not name.endswith("num_batches_tracked")]
    network.load_state_dict(state | {name: torch.tensor(stored[f"network.{name}"]) for name in wanted})


def _halve(graph: onnx.GraphProto) -> None:
    """Stores the matrices in 16 bits. The runtime widens them when it loads the file."""
    for weight in graph.initializer:
        if len(weight.dims) > 1:
            name = weight.name
            weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float16), name + HALVED))
            graph.node.insert(0, onnx.helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT))
