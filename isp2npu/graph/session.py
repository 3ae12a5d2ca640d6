"""Execution of models and subgraphs in onnxruntime."""

from collections.abc import Iterable, Sequence

import onnx
import onnxruntime

from isp2npu.support import threads
from isp2npu.support.errors import InputError, get_first_line
from isp2npu.support.typing import Feed


class Session:
    """An onnxruntime session on the CPU that reports failures as `InputError`."""

    def __init__(
        self,
        model: onnx.ModelProto,
        label: str = "the model",
        optimize: bool = True,
        default_kernels: bool = False,
    ):
        """Load `model`.

        Args:
            model: The model to run.
            label: The name of the model in error messages.
            optimize: Whether onnxruntime applies its graph optimizations.
            default_kernels: Whether to use onnxruntime's default kernels, as the user's application
                does. Otherwise the session avoids the 8-bit kernels that saturate on x86 without
                VNNI.

        Raises:
            InputError: If onnxruntime rejects the model.
        """
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads.get_thread_count()
        # Idle threads that spin would compete for cores with the emulator and torch.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not default_kernels:
            options.add_session_config_entry("session.x64quantprecision", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._label = label
        self._outputs = [output.name for output in model.graph.output]
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            raise InputError(f"onnxruntime cannot load {label}: {get_first_line(error)}") from error

    def __call__(self, feed: Feed) -> Feed:
        """Run the model on `feed`, and return its outputs by name."""
        try:
            return dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        except Exception as error:
            shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in feed.items())
            raise InputError(
                f"onnxruntime cannot run {self._label} on {shapes}: {get_first_line(error)}"
            ) from error


class Fragment:
    """A subgraph that runs in onnxruntime without graph optimizations.

    The first call creates the session, and its feed determines the names and types of the inputs.
    """

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        constants: Iterable[onnx.TensorProto],
        outputs: Iterable[str],
        opsets: Iterable[onnx.OperatorSetIdProto],
    ):
        """Store `nodes`, their `constants`, the names of the `outputs`, and the opset imports."""
        output_infos = [onnx.helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = onnx.helper.make_graph(nodes, "fragment", [], output_infos, list(constants))
        self._model = onnx.helper.make_model(graph, opset_imports=list(opsets), ir_version=10)
        self._label = f"{nodes[0].op_type} '{nodes[0].name}'" if nodes else "the model"
        self._session: Session | None = None

    def __call__(self, feed: Feed) -> Feed:
        """Run the nodes on `feed`, and return the outputs by name."""
        if self._session is None:
            model = onnx.ModelProto()
            model.CopyFrom(self._model)
            for name, value in feed.items():
                element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
                model.graph.input.append(
                    onnx.helper.make_tensor_value_info(name, element_type, None)
                )
            self._session = Session(model, self._label, optimize=False)
        return self._session(feed)


def expose_tensors(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """Return a copy of `model` that has the intermediate tensors `names` as additional outputs."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    output_names = {output.name for output in model.graph.output}
    exposed.graph.output.extend(
        onnx.helper.make_empty_tensor_value_info(name)
        for name in dict.fromkeys(names)
        if name not in output_names
    )
    return exposed
