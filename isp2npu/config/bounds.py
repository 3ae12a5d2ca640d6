"""The accuracy bounds that a user can set, on `compile`, on `verify` and in a recipe."""

from typing import Annotated

from pydantic import Field

from isp2npu.support.schema import Schema

type Percentage = Annotated[float, Field(ge=0, le=100)]


class Bounds(Schema):
    """Accuracy thresholds, named after their flags. None selects the default of the task."""

    min_snr: float | None = None
    min_agreement: Percentage | None = None
    min_iou: Percentage | None = None
    max_kl: float | None = None
    max_top1_drop: float | None = None
    max_map_drop: float | None = None
    max_detection_loss: Percentage | None = None
    max_depth_error: float | None = None
    max_runtime_noise: float | None = None

    @property
    def uses_task_defaults(self) -> bool:
        """Whether the default bounds of each task apply.

        A `min_snr` of 0 dB or less disables them, because it accepts an error as large as the
        signal, at which every task fails.
        """
        return self.min_snr is None or self.min_snr > 0
