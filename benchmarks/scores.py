"""The effect of quantization on rare, high confidence scores: isp2npu, NNCF and onnxruntime.

"Over" counts the scores above a threshold, before NMS. "Kept" is the fraction of the float model's
detections at a threshold, after NMS, for which the quantized model has a box of the same class
with an IoU of at least 0.7 and a score at that threshold. Scoring uses a default onnxruntime
session.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

import accuracy
import suite
from isp2npu.evaluation.detection import decoders
from isp2npu.evaluation.detection.boxes import select_detections
from isp2npu.evaluation.detection.thresholds import Matches, match_scores
from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.graph.session import Session
from isp2npu.graph.source import read_model

FIRST_SCORE_CHANNEL = {"yolov8n": 4, "ppocr_det": 0}
DECODERS = {"yolov8n": decoders.yolov8}
THRESHOLDS = (0.5, 0.8)


def run_model(model: Path, case: suite.Case) -> list[np.ndarray]:
    """Return the first output of `model` for each scored image."""
    session = Session(read_model(model), default_kernels=True)
    return [next(iter(session(feed).values())) for feed in case.read_scored_samples()]


def compare_scores(
    case: suite.Case, float_outputs: list[np.ndarray], quantized_outputs: list[np.ndarray]
) -> list[str]:
    """Return the cells for the scores' SNR, their maximum, and their count above each threshold."""
    expected, actual = (
        [output[:, FIRST_SCORE_CHANNEL[case.name] :] for output in outputs]
        for outputs in (float_outputs, quantized_outputs)
    )
    error = ErrorAccumulator()
    for float_scores, scores in zip(expected, actual, strict=True):
        error.add(float_scores, scores)
    return [
        f"{error.snr:.1f}",
        f"{max(map(np.max, actual)):.3f} ({max(map(np.max, expected)):.3f})",
        *(
            f"{_count_scores(actual, threshold)} ({_count_scores(expected, threshold)})"
            for threshold in THRESHOLDS
        ),
    ]


def compare_detections(
    case: suite.Case, float_outputs: list[np.ndarray], quantized_outputs: list[np.ndarray]
) -> list[str]:
    """Return the cells for the kept fraction at each threshold. They are empty for a mask."""
    decoder, size = DECODERS.get(case.name), case.preprocessing.size
    if decoder is None or size is None:
        return [""] * len(THRESHOLDS)

    def decode_output(output: np.ndarray) -> decoders.Candidates:
        return decoder({"output": output}, size) or (np.zeros((0, 4)), np.zeros((0, 1)))

    score_pairs = []
    for expected, actual in zip(float_outputs, quantized_outputs, strict=True):
        detections = select_detections(*decode_output(expected), min(THRESHOLDS))
        counterpart_scores = match_scores(detections, decode_output(actual))
        score_pairs.append(np.stack([detections[:, 5], counterpart_scores]))
    matches = Matches(*np.hstack(score_pairs))
    return [_format_kept_fraction(matches, threshold) for threshold in THRESHOLDS]


def _count_scores(scores: list[np.ndarray], threshold: float) -> int:
    return sum(int((values > threshold).sum()) for values in scores)


def _format_kept_fraction(matches: Matches, threshold: float) -> str:
    float_count = matches.count_detections(threshold)
    kept_count = float_count - matches.count_unmatched(threshold, threshold)
    return f"{kept_count / float_count:.1%} of {float_count}" if float_count else "none in float"


def main() -> None:
    """Print one row for each model and tool."""
    parser = suite.create_parser(__doc__, list(FIRST_SCORE_CHANNEL))
    parser.add_argument("--tools", nargs="+", default=["int8-npu", "nncf", "onnxruntime"])
    parser.add_argument("--count", type=int, help="number of scored images; default 12")
    options = parser.parse_args()
    if options.count is not None and options.count < 1:
        parser.error(f"--count must be at least 1, not {options.count}")
    suite.print_header(
        *("Model", "Tool", "Scores' SNR dB", "Top score (float)"),
        *(f"Over {threshold} (float)" for threshold in THRESHOLDS),
        *(f"Kept at {threshold}" for threshold in THRESHOLDS),
        "Verdict",
    )
    for name in options.models:
        case = suite.load_case(name, options)
        case = replace(case, scored_count=options.count or case.scored_count)
        float_outputs = run_model(case.model, case)
        for tool in options.tools:
            output = options.output_directory / f"{name}.quantized.onnx"
            measurement = accuracy.run_tool(tool, case, output, options.peers)
            quantized_outputs = run_model(output, case)
            suite.print_row(
                name,
                tool,
                *compare_scores(case, float_outputs, quantized_outputs),
                *compare_detections(case, float_outputs, quantized_outputs),
                accuracy.format_verdict(measurement),
            )


if __name__ == "__main__":
    main()
