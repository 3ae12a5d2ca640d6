"""Prints the result of each command as text and tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from isp2npu.cli.terminal import print_lines, print_table
from isp2npu.support.formatting import format_number, format_value

if TYPE_CHECKING:
    from isp2npu.api.compilation import Compilation
    from isp2npu.api.inference import Result
    from isp2npu.api.inspection import Inspection
    from isp2npu.config.profile import Target
    from isp2npu.evaluation.cost import Cost
    from isp2npu.evaluation.results import DetectionScore, Verification
    from isp2npu.training import Training

_COST_LABELS = ("MACs", "weight bytes", "peak activation bytes", "host round trips")
"""The row label of each field of `Cost`, in order."""
_MAX_LISTED_NODES = 3
_MAX_LISTED_CLASSES = 5


def print_compilation(result: Compilation) -> None:
    """Print the summary of `compile`: the partition, the cost, the metrics and the files."""
    print_lines(
        f"Compiled for {result.target} in {result.seconds:.1f} s, on {result.calibration_samples} "
        f"samples: {result.accelerator_layers} layers on the accelerator, "
        f"{len(result.host)} nodes on the host"
        + (f", {result.isp_nodes} in the ISP." if result.isp_nodes else "."),
        *result.notes,
        "",
    )
    _print_host_nodes(result.host)
    _print_costs(result.before, result.after, result.target)
    for title, rows in result.tables.items():
        _print_pass_table(title, rows)
    for tool, estimates in result.vendor.items():
        print_table(
            (tool, ""), ((key.replace("_", " "), f"{value:,}") for key, value in estimates.items())
        )
    print_lines(f"Check on {_describe_samples(result.check)}, on the emulator:")
    _print_metrics(result.check)
    _print_verdict(result.check)
    print_lines(*(f"Wrote {path}" for path in result.files))


def print_training(result: Training) -> None:
    """Print the summary of `train`: the validation loss of each phase, and the files."""
    print_lines(
        f"Trained {result.what} on {result.samples} samples, "
        f"with {result.held_out} validation samples.",
        "",
    )
    rows = [
        (
            phase["phase"],
            phase["steps"],
            f"{phase['before']:.4g}",
            f"{phase['after']:.4g}" if phase["after"] < phase["before"] else "no gain, discarded",
        )
        for phase in result.phases
    ]
    print_table(("Phase", "steps", "validation loss before", "after"), rows)
    print_lines(*(f"Wrote {path}" for path in result.files))


def print_verification(result: Verification) -> None:
    """Print the summary of `verify`: the metrics, the runtime agreement and the verdict."""
    print_lines(f"{result.samples} samples on the {result.engine}, against the float model:")
    _print_metrics(result)
    rows = [
        (
            score.name,
            format_number(score.onnxruntime_snr, ".1f"),
            format_number(score.onnxruntime_worst_error, ".4g"),
        )
        for score in result.outputs
    ]
    print_table(("onnxruntime against the emulator", "SNR dB", "max abs error"), rows)
    _print_verdict(result)


def print_inspection(result: Inspection) -> None:
    """Print the summary of `inspect`: the interface, the operators, the cost and the partition."""
    inputs = [("input", *item) for item in result.inputs.items()]
    outputs = [("output", *item) for item in result.outputs.items()]
    print_table(("", "name", "type"), inputs + outputs)
    counts = ", ".join(f"{count} {op_type}" for op_type, count in result.operators.items())
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in result.input_shapes.items())
    print_lines(f"Opset {result.opset}: {counts}", "", f"For {shapes}:")
    _print_costs(result.before, result.after, result.target)
    _print_host_nodes(result.host)
    print_table(("Compiled with", ""), (result.recipe or {}).items())
    if result.violations:
        print_lines(
            f"The model violates the constraints of {result.target}:",
            *(f"  {line}" for line in result.violations),
        )
    elif result.target and not result.host:
        print_lines("Everything runs on the accelerator.")


def summarize_outputs(result: Result) -> list[dict[str, Any]]:
    """Return the shape, the range and any top-5 classes of each output of one sample."""
    import numpy as np

    from isp2npu.evaluation.metrics import count_classes

    rows = []
    for name, value in result.outputs.items():
        values = np.asarray(value)
        row = {"sample": result.name, "output": name, "shape": list(values.shape)}
        if values.size and values.dtype.kind in "fiu":
            row |= {"min": values.min().item(), "max": values.max().item()}
        if count_classes(values, 1):
            ranking = np.argsort(-values.reshape(-1), kind="stable")
            row["top"] = ranking[:_MAX_LISTED_CLASSES].tolist()
        rows.append(row)
    return rows


def print_output_summaries(rows: list[dict[str, Any]]) -> None:
    """Print the rows that `summarize_outputs` returns, as the summary of `run`."""
    print_table(
        ("Sample", "output", "shape", "min", "max", "top classes"),
        (
            (
                *(row[key] for key in ("sample", "output", "shape")),
                *(format_number(row.get(key), ".4g") for key in ("min", "max")),
                row.get("top"),
            )
            for row in rows
        ),
    )


def print_targets(targets: Sequence[Target]) -> None:
    """Print one line for each of `targets`."""
    rows = [(target.name, target.status, target.description) for target in targets]
    print_table(("Target", "status", ""), rows)


def print_profiles(targets: Sequence[Target]) -> None:
    """Print every hardware field of each of `targets`, with the source of its value."""
    for target in targets:
        print_lines(f"{target.name}: {target.description} ({target.status})", "")
        fields = target.get_hardware_fields() | {"operators": ", ".join(target.operators)}
        rows = [
            (name, "none" if value is None else value, target.get_field_source(name) or "assumed")
            for name, value in fields.items()
        ]
        print_table(("Field", "value", "source"), rows)


def print_passes(descriptions: Sequence[Mapping[str, Any]]) -> None:
    """Print the pass descriptions that `isp2npu.passes` returns."""
    rows = [
        (
            description["name"],
            "always" if description["always"] else "on request",
            description["summary"],
            "\n".join(f"{key}={value}" for key, value in description["options"].items()),
        )
        for description in descriptions
    ]
    print_table(("Pass", "runs", "description", "options"), rows)


def _print_host_nodes(host: Mapping[str, str]) -> None:
    names_by_reason = defaultdict(list)
    for name, reason in host.items():
        names_by_reason[reason].append(name)
    rows = [
        (
            reason,
            len(names),
            ", ".join(names[:_MAX_LISTED_NODES]) + ", ..." * (len(names) > _MAX_LISTED_NODES),
        )
        for reason, names in names_by_reason.items()
    ]
    print_table(("On the host because", "nodes", "names"), rows)


def _print_costs(float_cost: Cost | None, target_cost: Cost | None, target: str | None) -> None:
    columns = [
        [f"{value:,}" for value in astuple(cost)] if cost else [None] * len(_COST_LABELS)
        for cost in (float_cost, target_cost)
    ]
    print_table(("Cost", "float", target or ""), zip(_COST_LABELS, *columns, strict=True))


def _print_pass_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print one of `Context.tables`. Its first column labels the rows, and `title` heads it."""
    print_table(
        (title, *list(rows[0])[1:]), (list(map(format_value, row.values())) for row in rows)
    )


def _describe_samples(check: Verification) -> str:
    """Return the counts of validation and calibration samples in the check that ends `compile`."""
    validation = f"{check.samples} validation samples"
    if not check.extra_samples:
        return validation
    return f"{validation} (insufficient alone) and {check.extra_samples} calibration samples"


def _print_verdict(result: Verification) -> None:
    rows = [
        (
            f"{check.flag} {check.bound:g}",
            None if check.limit == check.bound else f"{check.limit:.3g}",
            f"{check.subject}: {check.metric}",
            f"{check.value:.4g}",
            "met" if check.passed else "MISSED",
        )
        for check in result.list_tightest_bounds()
    ]
    print_table(("Bound", "with sampling error", "smallest margin", "value", ""), rows)
    print_lines("Passed." if result.passed else "Failed.")


def _print_metrics(result: Verification) -> None:
    """Print one table for each group of metrics that `result` has."""
    _print_output_metrics(result)
    print_table(
        ("Quantity", "SNR dB"), ((score.name, f"{score.snr:.1f}") for score in result.quantities)
    )
    print_table(
        ("Detections at", "float", "compiled", "missed", "spurious"),
        map(astuple, result.thresholds),
    )
    if result.detection:
        _print_detection_metrics(result.detection)
    print_table(
        ("Depth", "of", "against", "range", "MAE", "RMSE", "PSNR dB", "relative %"),
        (list(map(format_value, astuple(score))) for score in result.depth),
    )
    print_table(
        ("Layers that add the most noise", "SNR dB", "noise added"),
        ((layer.name, f"{layer.snr:.1f}", f"{layer.added:.2%}") for layer in result.worst_layers()),
    )


def _print_output_metrics(result: Verification) -> None:
    rows = [
        (
            score.name,
            f"{score.snr:.1f}",
            f"{score.worst_error:.4g}",
            format_number(score.agreement, ".1f"),
            format_number(score.iou, ".1f"),
            format_number(score.kl, ".4f"),
            format_number(score.top1, ".1f"),
            format_number(score.float_top1, ".1f"),
        )
        for score in result.outputs
    ]
    headings = ("Output", "SNR dB", "max abs error", "agreement %", "IoU %", "KL")
    print_table((*headings, "top-1 %", "float top-1 %"), rows)


def _print_detection_metrics(score: DetectionScore) -> None:
    ground_truth = "the float model's detections" if score.float_map is None else "the labels"
    rows = [("compiled", f"{score.map:.1f}", f"{score.map50:.1f}")]
    if score.float_map is not None:
        rows.append(("float", f"{score.float_map:.1f}", f"{score.float_map50:.1f}"))
    print_table((f"Against {ground_truth} ({score.decoder} head)", "mAP", "mAP at 0.5"), rows)
