"""Finding the input, and its channels, whose samples have more than 8 bits."""

from collections.abc import Sequence

from isp2npu.data.image_input import get_channel_axis
from isp2npu.data.reader import make_missing_normalization_error
from isp2npu.data.sensor import Offer, Sensor
from isp2npu.support.errors import InputError, make_unknown_name_error
from isp2npu_passes.depth.config import HighBitDepthOptions


def select_sensor(
    offers: Sequence[Offer], options: HighBitDepthOptions, required: bool
) -> dict[str, Sensor]:
    """Return the high-bit-depth input's sensor by input name.

    If there is no such input, this raises InputError if `required`, and otherwise returns nothing.
    """
    offer = _select_input(offers, options)
    if offer is None:
        if required:
            raise InputError(
                "No input has samples of more than 8 bits. Give the sensor's 16-bit files with "
                "--calib, and --mean and --std for them; or name the input with input=NAME."
            )
        return {}
    spec, channel_count = offer.spec, len(offer.deep)
    depth_channels = options.channel or [
        n for n in range(channel_count) if offer.deep[n] or not any(offer.deep)
    ]
    if not channel_count or not set(depth_channels) <= set(range(channel_count)):
        raise InputError(f"Input {spec} is not a frame with the channel(s) {depth_channels}.")
    if spec.dtype.kind == "f" and not offer.how.has_normalization and not offer.are_arrays:
        raise make_missing_normalization_error(
            "For millimetres into a model of metres, add --mean 0 --std 1000."
        )
    mean, std = offer.how.get_mean_and_std(spec, channel_count)
    default_missing = (1 << options.bits) - 1 if len(depth_channels) == 1 else 0
    sensor = Sensor(
        kind="samples",
        bits=options.bits,
        channel_axis=get_channel_axis(spec) or 1,
        frame_shape=spec.shape,
        model_shape=spec.shape,
        model_dtype=spec.dtype.name,
        mean=mean.tolist(),
        std=std.tolist(),
        bgr=offer.how.bgr,
        depth_channels=tuple(sorted(set(depth_channels))),
        missing=(default_missing if options.missing is None else options.missing) or None,
    )
    return {spec.name: sensor}


def _select_input(offers: Sequence[Offer], options: HighBitDepthOptions) -> Offer | None:
    by_name = {offer.spec.name: offer for offer in offers}
    if options.input is not None:
        if options.input not in by_name:
            raise make_unknown_name_error("input", options.input, by_name)
        return by_name[options.input]
    candidates = [offer for offer in offers if any(offer.deep)]
    if len(candidates) > 1:
        names = " or ".join(f"input={offer.spec.name}" for offer in candidates)
        raise InputError(f"Several inputs have more than 8 bits. Choose one, with {names}.")
    return (
        candidates[0] if candidates else offers[0] if options.channel and len(offers) == 1 else None
    )
