"""Accuracy, time and peak memory of isp2npu, NNCF, AIMET and onnxruntime's quantizer.

Each tool runs as a separate process, from the image directory to the saved model. Every result is
scored in a default onnxruntime session. The verdict is that of `isp2npu compile`, under its default
bounds.
"""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import suite
from isp2npu.data.class_labels import read_class_labels
from isp2npu.data.reader import SampleReader
from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.evaluation.tasks.classification import ClassAccumulator
from isp2npu.graph.session import Session
from isp2npu.graph.source import get_input_specs, read_model

PEER_TOOLS = ("nncf", "aimet", "onnxruntime")
COLUMNS = (
    "Model", "Tool", "SNR dB", "KL", "Top-1 (float)", "Agreement", "Seconds", "GB", "Verdict",
)  # fmt: skip


def run_tool(tool: str, case: suite.Case, output: Path, peer_python: str) -> suite.Measurement:
    """Quantize the model of `case` to the file `output`.

    Args:
        tool: One of `PEER_TOOLS`, "bare" for isp2npu without data or flags, or a target of isp2npu
            followed by flags.
        case: The model and its calibration data.
        output: The quantized model's path.
        peer_python: The interpreter of the environment that has the peer tools.
    """
    if tool in PEER_TOOLS:
        shape = get_input_specs(read_model(case.model))[0].shape
        layout = {"grey": shape[1] == 1, "nhwc": shape[3] == 3}
        settings = json.dumps(case.preprocessing.model_dump() | layout)
        arguments = [tool, case.model, case.calibration_directory, settings, output]
        return suite.measure_process([peer_python, suite.PEERS_SCRIPT, *arguments])
    if tool == "bare":
        return suite.measure_compilation(case.model, output, "--target=int8-npu")
    target, *flags = tool.split()
    return suite.measure_compilation(
        case.model, output, f"--target={target}", *flags, *case.build_flags()
    )


def score_model(model: Path, case: suite.Case, float_outputs: list[dict]) -> list[str]:
    """Return the cells for SNR, KL, top-1 and agreement. Without labels, only SNR is filled."""
    session, samples = Session(read_model(model), default_kernels=True), case.read_scored_samples()
    errors: dict[str, ErrorAccumulator] = defaultdict(ErrorAccumulator)
    predictions = ClassAccumulator()
    for expected, actual in zip(float_outputs, map(session, list(samples)), strict=True):
        for name, values in expected.items():
            errors[name].add(values, actual[name])
            if case.labels:
                predictions.add(values, actual[name])
    snr = _format_min_snr(errors)
    if not case.labels:
        return [snr, "", "", ""]
    ground_truth = read_class_labels(case.labels, samples, suite.IMAGENET_CLASS_COUNT)
    top1, float_top1 = (
        100 * np.mean(ground_truth == classes)
        for classes in (predictions.actual, predictions.expected)
    )
    accuracy = f"{top1:.1f} ({float_top1:.1f})"
    return [snr, f"{predictions.kl:.4f}", accuracy, f"{predictions.agreement:.1f}"]


def score_output_rounding(case: suite.Case, float_outputs: list[dict]) -> str:
    """Return the SNR if only the outputs are quantized, to 8 bits over their calibration range."""
    model = read_model(case.model)
    reader = SampleReader(get_input_specs(model), case.preprocessing)
    calibration_outputs = list(map(Session(model), reader.read_samples(case.calibration_directory)))
    errors: dict[str, ErrorAccumulator] = defaultdict(ErrorAccumulator)
    for name in float_outputs[0]:
        low = min(outputs[name].min() for outputs in calibration_outputs)
        high = max(outputs[name].max() for outputs in calibration_outputs)
        scale = (np.float32(high) - low) / 255
        for expected in float_outputs:
            quantized = np.rint((expected[name] - low) / scale).clip(0, 255)
            errors[name].add(expected[name], quantized * scale + low)
    return _format_min_snr(errors)


def format_verdict(measurement: suite.Measurement) -> str:
    """Return the cell for the verdict of `isp2npu compile`, which is empty for a peer tool."""
    return {True: "passed", False: "FAILED", None: ""}[measurement.passed]


def _format_min_snr(errors: dict[str, ErrorAccumulator]) -> str:
    return f"{min(error.snr for error in errors.values()):.1f}"


def _print_padded_row(*cells: str) -> None:
    suite.print_row(*cells, *[""] * (len(COLUMNS) - len(cells)))


def main() -> None:
    """Print one row for each model and tool."""
    parser = suite.create_parser(__doc__, [*suite.CLASSIFIERS, *suite.THIRD_PARTY_MODELS])
    parser.add_argument(
        "--tools",
        nargs="+",
        default=["int8-npu", *PEER_TOOLS],
        help="'TARGET [FLAG...]', bare (no data and no flags), nncf, aimet or onnxruntime",
    )
    parser.add_argument(
        "--every", type=int, default=1, metavar="N", help="score every N-th labelled image"
    )
    options = parser.parse_args()
    suite.print_header(*COLUMNS)
    for name in options.models:
        case = replace(suite.load_case(name, options), stride=options.every)
        float_outputs = list(map(Session(read_model(case.model)), list(case.read_scored_samples())))
        if not case.labels:
            _print_padded_row(name, "float, rounded", score_output_rounding(case, float_outputs))
        for tool in options.tools:
            output = options.output_directory / f"{case.model.stem}.quantized.onnx"
            try:
                measurement = run_tool(tool, case, output, options.peers)
                scores = score_model(output, case, float_outputs)
            except (RuntimeError, ValueError) as error:
                _print_padded_row(name, tool, f"error: {str(error).strip().splitlines()[-1][:80]}")
                continue
            resources = f"{measurement.seconds:.1f}", f"{measurement.gigabytes:.2f}"
            suite.print_row(name, tool, *scores, *resources, format_verdict(measurement))


if __name__ == "__main__":
    main()
