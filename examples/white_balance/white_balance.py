"""An example pass: `isp2npu compile model.onnx --pass white-balance:red=1.1,blue=0.9`."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu import Context, InputError, Pass
from isp2npu.graph import edit


@dataclass(frozen=True)
class WhiteBalance(Pass):
    """Scale the red and blue channels of the input, to correct a camera's colour cast."""

    red: float = 1.0
    blue: float = 1.0

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Insert a Mul by the channel gains between the input and its consumers."""
        image = graph.inputs[0]
        if len(image.shape) != 4 or image.shape[1] != 3:
            raise InputError(f"white-balance needs an NCHW colour input, not {image.shape}.")
        gains = [self.blue, 1.0, self.red] if context.recipe.bgr else [self.red, 1.0, self.blue]
        consumers = list(image.outputs)
        balanced = edit.add(graph, "Mul", [image, np.reshape(gains, (3, 1, 1))], "balanced")
        edit.move_readers(image, balanced, consumers)
        # Canonicalization runs again after this pass, and folds the Mul into the first convolution.
        context.notes.append(f"White balance: red x {self.red:g}, blue x {self.blue:g}.")
