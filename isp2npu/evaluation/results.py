"""The results of comparing a compiled model with its float model.

Field names are the keys of the `--json` output.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

from isp2npu.evaluation.layer_errors import LayerError


@dataclass
class OutputScore:
    """The metrics of one output. A metric that does not apply to its task is None.

    Attributes:
        name: The output's name.
        snr: The signal-to-noise ratio against the float model, in dB.
        worst_error: The maximum absolute error against the float model.
        agreement: The percentage of predicted classes that equal the float model's.
        kl: The mean KL divergence from the float model's class distribution, in nats.
        top1: The compiled model's top-1 accuracy against the labels, in percent.
        float_top1: The float model's top-1 accuracy, in percent.
        onnxruntime_snr: The SNR of the compiled file in onnxruntime against the emulator, in dB.
        onnxruntime_worst_error: The maximum absolute error of onnxruntime against the emulator.
        iou: The IoU of a class map in percent, excluding its most frequent class.
    """

    name: str
    snr: float
    worst_error: float
    agreement: float | None = None
    kl: float | None = None
    top1: float | None = None
    float_top1: float | None = None
    onnxruntime_snr: float | None = None
    onnxruntime_worst_error: float | None = None
    iou: float | None = None


@dataclass
class QuantityScore:
    """The SNR in dB of one slice of an output that concatenates several quantities."""

    name: str
    snr: float


@dataclass
class ThresholdScore:
    """Counts of the detections whose score is at least `threshold`.

    Attributes:
        threshold: The confidence threshold.
        float_count: The float model's detections.
        compiled_count: The compiled model's detections.
        missed: Float detections without a match in the compiled model (false negatives).
        spurious: Compiled detections without a match in the float model (false positives).
    """

    threshold: float
    float_count: int
    compiled_count: int
    missed: int
    spurious: int


@dataclass
class BoundCheck:
    """The comparison of one metric with one bound.

    Attributes:
        subject: What was measured, such as "Output 'y'".
        metric: The name of the metric.
        value: The measurement.
        flag: The command-line flag that sets the bound.
        bound: The user's bound, or the default.
        limit: `bound`, widened by the sampling error if it is a default.
        passed: Whether `value` is within `limit`.
    """

    subject: str
    metric: str
    value: float
    flag: str
    bound: float
    limit: float
    passed: bool

    @property
    def margin(self) -> float:
        """The distance from `value` to `limit`, negative if the check failed."""
        return abs(self.value - self.limit) * (1 if self.passed else -1)


@dataclass
class DetectionScore:
    """COCO mean average precision (mAP), in percent.

    Without labels, the float model's detections are the ground truth and its fields are None.

    Attributes:
        decoder: The name of the head's decoder.
        map: The compiled model's mAP over IoU thresholds of 0.5 to 0.95.
        map50: The compiled model's mAP at an IoU of 0.5.
        float_map: `map` of the float model.
        float_map50: `map50` of the float model.
    """

    decoder: str
    map: float
    map50: float
    float_map: float | None = None
    float_map50: float | None = None


@dataclass
class DepthScore:
    """The errors of a depth output in one range of depths, averaged over frames.

    Attributes:
        output: The output's name.
        of: The evaluated model: "compiled" or "float".
        against: The reference: "float", or "truth" for the ground truth.
        range: The range of reference depths, or "all".
        mae: The mean absolute error, in the sensor's or the output's units.
        rmse: The root mean squared error, in the same units.
        psnr: The peak signal-to-noise ratio, in dB.
        relative: The mean absolute relative error, in percent.
    """

    output: str
    of: str
    against: str
    range: str
    mae: float
    rmse: float
    psnr: float
    relative: float


@dataclass
class Verification:
    """The metrics of a compiled model against its float model, and the verdict.

    Attributes:
        samples: The number of samples.
        engine: What ran the compiled model: "emulator" or "onnxruntime".
        outputs: The metrics of each measured output.
        layers: The error of each layer, in execution order.
        failures: One message for each violated bound, and for whatever could not be measured.
        warnings: Messages that do not affect the verdict.
        detection: A detector's mAP.
        depth: The errors of the depth outputs.
        quantities: The SNR of each slice of the outputs that concatenate several quantities.
        thresholds: A detector's counts at each confidence threshold.
        bounds: Every bound that was applied.
        extra_samples: The calibration samples added to `samples` in the check that ends `compile`.
    """

    samples: int
    engine: str
    outputs: list[OutputScore]
    layers: list[LayerError] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    detection: DetectionScore | None = None
    depth: list[DepthScore] = field(default_factory=list)
    quantities: list[QuantityScore] = field(default_factory=list)
    thresholds: list[ThresholdScore] = field(default_factory=list)
    bounds: list[BoundCheck] = field(default_factory=list)
    extra_samples: int = 0

    @property
    def passed(self) -> bool:
        """Whether there are no failures."""
        return not self.failures

    def worst_layers(self, count: int = 5) -> list[LayerError]:
        """Return the `count` layers that add the most noise, in descending order."""
        return sorted(self.layers, key=lambda layer: -layer.added)[:count]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        worst_layers = [asdict(layer) for layer in self.worst_layers()]
        return {"passed": self.passed, **asdict(self), "worst_layers": worst_layers}

    def list_tightest_bounds(self) -> list[BoundCheck]:
        """Return the check with the smallest margin, for each flag and bound."""
        by_margin = sorted(self.bounds, key=lambda check: -check.margin)
        tightest = {(check.flag, check.bound): check for check in by_margin}
        return [check for check in self.bounds if tightest[check.flag, check.bound] is check]
