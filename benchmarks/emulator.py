"""Exactness and speed of the emulator, and Vela's cycle estimates. Needs the `vela` extra.

The emulator is compared with Arm's TOSA reference model, and with onnxruntime on the float model.
"""

import time
from collections.abc import Callable

import numpy as np
from tosa_tools import tosa_reference_model

import isp2npu
import suite
from isp2npu.graph.session import Session
from isp2npu.graph.source import read_model

IMAGE_COUNT = 20
MODELS = ["resnet18", "mobilenetv2", "mobilenetv3-small", "efficientnet-b0", "yolox_nano", "espcn"]


def measure_milliseconds(run_images: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the time per image, in the fastest of `repeat_count` calls of `run_images`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        run_images()
        durations.append(time.perf_counter() - start_time)
    return 1000 * min(durations) / IMAGE_COUNT


def compare_with_reference(
    model: isp2npu.CompiledModel, tosa: bytes, feeds: list[dict]
) -> tuple[int, float]:
    """Return the number of bit-identical results, and the reference model's time per image."""
    (segment,) = model.emulator.segments
    port_tensors = [port.tensor for port in segment.inputs + segment.outputs]
    traces = list(model.run_samples(feeds, extra_outputs=port_tensors))
    inputs = [[np.ascontiguousarray(port.of(trace)) for port in segment.inputs] for trace in traces]
    reference_outputs: list[list[np.ndarray]] = []

    def run_reference() -> None:
        reference_outputs.extend(tosa_reference_model.run(tosa, arrays)[0] for arrays in inputs)

    milliseconds = measure_milliseconds(run_reference, 1)
    identical_count = sum(
        [array.tobytes() for array in expected]
        == [port.of(trace).tobytes() for port in segment.outputs]
        for expected, trace in zip(reference_outputs, traces, strict=True)
    )
    return identical_count, milliseconds


def measure_case(case: suite.Case, target: str, passes: list[str]) -> list[str]:
    """Compile `case` for `target`, and return the cells of its row."""
    settings = case.preprocessing.model_dump()
    result = isp2npu.compile(
        case.model, target, calib=case.calibration_directory, passes=passes, **settings
    )
    model, (tosa,) = isp2npu.CompiledModel(result.model), result.artifacts.values()
    feeds = list(case.read_scored_samples().select(range(IMAGE_COUNT)))
    identical_count, reference_ms = compare_with_reference(model, tosa, feeds)
    session = Session(read_model(case.model))
    float_ms = measure_milliseconds(lambda: list(map(session, feeds)))
    batched_ms = measure_milliseconds(lambda: list(model.run_samples(feeds)))
    single_ms = measure_milliseconds(lambda: list(map(model, feeds)))
    cycles = [f"{metrics['cycles']:,}" for metrics in result.vendor.values()]
    return [
        f"{identical_count} of {IMAGE_COUNT}",
        *(cycles or result.warnings[-1:]),
        *(f"{milliseconds:.2f}" for milliseconds in (batched_ms, single_ms, float_ms)),
        f"{reference_ms:.0f}",
        f"{batched_ms / float_ms:.2f}",
        f"{reference_ms / batched_ms:.0f}",
    ]


def main() -> None:
    """Print one row for each target and model."""
    parser = suite.create_parser(__doc__, MODELS)
    parser.add_argument("--targets", nargs="+", default=["ethos-u85", "ethos-u55"])
    parser.add_argument("--passes", nargs="+", default=[])
    options = parser.parse_args()
    suite.print_header(
        *("Model", "Target", "Identical", "Vela cycles", "Emulator ms", "One at a time ms"),
        *("Float ms", "Reference ms", "Emulator / float", "Reference / emulator"),
    )
    for target in options.targets:
        for name in options.models:
            case = suite.load_case(name, options)
            suite.print_row(name, target, *measure_case(case, target, options.passes))


if __name__ == "__main__":
    main()
