"""COCO mean average precision (mAP), computed by faster-coco-eval."""

from collections.abc import Sequence
from typing import Any

from isp2npu.support.typing import Array


def compute_map(ground_truth: Sequence[Array], detections: Sequence[Array]) -> tuple[float, float]:
    """Compute the mean average precision of `detections`.

    Args:
        ground_truth: For each image, rows of class, left, top, right, bottom, and 1 for a crowd
            region that is ignored or else 0.
        detections: For each image, rows of class, left, top, right, bottom and score.

    Returns:
        The mAP over IoU thresholds of 0.5 to 0.95, and the mAP at 0.5, in percent.
    """
    from faster_coco_eval import COCO, COCOeval_faster

    objects = _convert_to_coco(ground_truth, "iscrowd")
    predictions = _convert_to_coco(detections, "score")
    if not predictions:
        return 0.0, 0.0
    dataset = COCO(
        {
            "images": [{"id": image_id} for image_id in range(1, len(ground_truth) + 1)],
            "categories": [{"id": label} for label in {entry["category_id"] for entry in objects}],
            "annotations": [entry | {"iscrowd": int(entry["iscrowd"])} for entry in objects],
        }
    )
    evaluation = COCOeval_faster(dataset, dataset.loadRes(predictions), "bbox")
    evaluation.run()
    return 100 * float(evaluation.stats[0]), 100 * float(evaluation.stats[1])


def _convert_to_coco(images: Sequence[Array], last_column_key: str) -> list[dict[str, Any]]:
    """Return one COCO annotation for each row of each image."""
    annotations: list[dict[str, Any]] = []
    for image_id, rows in enumerate(images, 1):
        for label, left, top, right, bottom, last_value in rows.tolist():
            width, height = right - left, bottom - top
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": int(label),
                    "bbox": [left, top, width, height],
                    "area": width * height,
                    last_column_key: last_value,
                }
            )
    return annotations
