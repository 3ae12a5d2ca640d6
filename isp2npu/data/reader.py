"""The entry point of data loading: from any supported data source to a model's `Samples`.

`SampleReader.find_sources` locates the data of each input without decoding it, and
`SampleReader.load_samples` wraps those sources in a lazy dataset that preprocesses them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.array_samples import load_array_samples
from isp2npu.data.bayer import is_bayer_mosaic
from isp2npu.data.image_input import ImageInput, crop_centre, get_channel_axis
from isp2npu.data.photos import generate_photo
from isp2npu.data.samples import Samples, concatenate_datasets, zip_datasets
from isp2npu.data.sensor import Offer, Sensor
from isp2npu.data.sources import ArraySource, Data, ImageSource, Source, SourceFinder, Sources
from isp2npu.graph.source import InputSpec
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, Feed

ASSUMED_NORMALIZATIONS = (
    ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    ((0.0,), (255.0,)),
    ((127.5,), (127.5,)),
)
"""The (mean, std) of ImageNet, of 0..1 and of -1..1. Without a stated one, images cycle these."""

_DEFAULT_PHOTO_SIDE = 256
"""The side of the built-in photographs for an input of dynamic size."""
_INSPECTED_SAMPLE_COUNT = 8
"""The number of samples of an array from which its bit depth is inferred."""
_SIZE_MULTIPLE = 32
"""Common encoder-decoder models need sides that are multiples of their total stride, up to 32."""


@dataclass(frozen=True)
class SampleReader:
    """Creates datasets for the inputs of one float model.

    Attributes:
        specs: The float model's inputs.
        preprocessing: The settings for images and integer arrays.
        assume_normalization: Whether images cycle through `ASSUMED_NORMALIZATIONS` if
            `preprocessing` has no normalization. Otherwise that is an error.
        max_side: The side to crop images to if neither the model nor `preprocessing` has a size.
        max_samples: The maximum number of items to take from an iterable.
        sensors: The inputs whose samples are raw frames instead of the float model's values.
    """

    specs: Sequence[InputSpec]
    preprocessing: Preprocessing
    assume_normalization: bool = False
    max_side: int | None = None
    max_samples: int | None = None
    sensors: Mapping[str, Sensor] = field(default_factory=dict)

    def read_samples(self, data: Data) -> Samples:
        """Return the dataset for `data`, by `find_sources` and `load_samples`."""
        return self.load_samples(self.find_sources(data))

    def find_sources(self, data: Data) -> Sources:
        """Locate the samples of each input. This consumes `data` if it is an iterator."""
        return SourceFinder(self.specs, self.preprocessing, self.max_samples).find_sources(data)

    def load_samples(self, sources: Sources) -> Samples:
        """Return a lazy dataset whose feeds have a value for every input."""
        datasets = [
            concatenate_datasets([self._load_source(spec, source) for source in sources[spec.name]])
            for spec in self.specs
        ]
        return zip_datasets(datasets)

    def generate_photo_samples(self, count: int, seed: int) -> Samples:
        """Return `count` augmented built-in photographs, with a different seed for each input."""
        datasets = [
            self._load_images(spec, self._create_photo_source(spec, count, seed + index))
            for index, spec in enumerate(self.specs)
        ]
        return zip_datasets(datasets)

    def to_model_feed(self, feed: Feed) -> Feed:
        """Return `feed` with its raw frames converted to the float model's inputs."""
        return feed | {name: sensor.to_model(feed[name]) for name, sensor in self.sensors.items()}

    def describe_inputs(self, sources: Sources | None) -> list[Offer]:
        """Describe each input from its first source. None stands for the built-in photographs."""
        offers = []
        for spec in self.specs:
            settings = self.preprocessing.get_input_settings(spec.name)
            source = sources[spec.name][0] if sources else None
            is_high_bit_depth = tuple(_detect_high_bit_depth(spec, source, settings))
            offers.append(Offer(spec, settings, is_high_bit_depth, isinstance(source, ArraySource)))
        return offers

    def get_image_input(self, spec: InputSpec, composite: bool = False) -> ImageInput:
        """Return the `ImageInput` that images for `spec` are fitted to: its frame, for a sensor."""
        sensor = self.sensors.get(spec.name)
        size = None if sensor and sensor.kind == "camera" else self.preprocessing.size
        return ImageInput.from_spec(
            sensor.get_frame_spec(spec.name) if sensor else spec, size, composite
        )

    def _create_photo_source(self, spec: InputSpec, count: int, seed: int) -> ImageSource:
        height, width = self.get_image_input(spec).size
        side = height or width or _DEFAULT_PHOTO_SIDE
        return ImageSource(
            [f"photo {index}" for index in range(count)],
            lambda index: [generate_photo(index, seed, height or side, width or side)],
        )

    def _load_source(self, spec: InputSpec, source: Source) -> Samples:
        if isinstance(source, ImageSource):
            return self._load_images(spec, source)
        settings = self.preprocessing.get_input_settings(spec.name)
        return load_array_samples(spec, source, settings, self.sensors.get(spec.name))

    def _load_images(self, spec: InputSpec, source: ImageSource) -> Samples:
        """Return batches of the input's batch size. The last one wraps to the first images."""
        image_input = self.get_image_input(spec, composite=True)
        settings = self.preprocessing.get_input_settings(spec.name)
        if sensor := self.sensors.get(spec.name):
            # Frames are not normalized, and a camera's are always RGB.
            bgr = sensor.kind == "samples" and sensor.bgr
            settings = Preprocessing(resize=settings.resize, bgr=bgr)
        lacks_normalization = not settings.has_normalization and image_input.spec.dtype.kind == "f"
        if lacks_normalization and not self.assume_normalization:
            self.get_image_input(spec)  # If the input takes no images, that is the better error.
            raise make_missing_normalization_error("The model's input normalization is not known.")

        def load_image(index: int) -> Array:
            images = self._read_images(image_input, source, index)
            if not lacks_normalization:
                return image_input.preprocess_images(images, settings)
            if any(image.dtype != np.uint8 for image in images):
                raise make_missing_normalization_error(
                    f"{source.names[index]} is not an 8-bit image."
                )
            mean, std = ASSUMED_NORMALIZATIONS[index % len(ASSUMED_NORMALIZATIONS)]
            assumed = {"mean": mean[: image_input.channels], "std": std[: image_input.channels]}
            return image_input.preprocess_images(images, settings.model_copy(update=assumed))

        batch_size = spec.shape[0] or 1

        def load_batch(batch_index: int) -> Feed:
            start = batch_index * batch_size
            batch = [
                load_image((start + offset) % len(source.names)) for offset in range(batch_size)
            ]
            return {spec.name: batch[0] if batch_size == 1 else np.concatenate(batch)}

        return Samples(source.names[::batch_size], load_batch, are_images=True, files=source.files)

    def _read_images(self, image_input: ImageInput, source: ImageSource, index: int) -> list[Array]:
        """Return the images of one sample, checked, cropped, and at the sensor's bit depth."""
        images, name = source.read(index), source.names[index]
        if image_input.channels == 3 and len(images) == 1:
            _check_demosaiced(images[0], name)
        if self.max_side and image_input.size == (None, None):
            size = [
                min(side // _SIZE_MULTIPLE * _SIZE_MULTIPLE or side, self.max_side)
                for side in images[0].shape[:2]
            ]
            images = [crop_centre(image, *size) for image in images]
        if sensor := self.sensors.get(image_input.spec.name):
            images = [_convert_to_raw_values(sensor, image, name) for image in images]
        return images


def make_missing_normalization_error(cause: str) -> InputError:
    """Return the error that asks for `--mean` and `--std`, after the sentence `cause`."""
    return InputError(
        f"{cause} Add --mean and --std, in raw sample values: --mean 0 --std 1 for 0..255, "
        "--mean 0 --std 255 for 0..1, --mean 127.5 --std 127.5 for -1..1, or "
        "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 for ImageNet's."
    )


def _detect_high_bit_depth(
    spec: InputSpec, source: Source | None, preprocessing: Preprocessing
) -> list[bool]:
    """Return, for each channel of `spec`, whether `source` has more than 8 bits in it."""
    axis = get_channel_axis(spec)
    channel_count = 0 if axis is None else spec.shape[axis] or 0
    if isinstance(source, ImageSource):
        images = source.read(0)
        flags = [image.dtype != np.uint8 for image in images for _ in range(image.shape[2])]
        return flags if len(images) > 1 else flags[:1] * channel_count
    if source is None or axis is None or (values := source.load()).ndim < 3:
        return [False] * channel_count
    # The axis is counted from the end, because the array may lack the batch axis.
    values = np.moveaxis(values[:_INSPECTED_SAMPLE_COUNT], axis - 4, -1)
    maxima = values.reshape(-1, values.shape[-1]).max(0, initial=0).astype(np.float64)
    if values.dtype.kind == "f" and len(maxima) == channel_count:
        mean, std = preprocessing.get_mean_and_std(spec, channel_count)
        maxima = maxima * std + mean
    return np.resize(maxima > 256, channel_count).tolist()


def _check_demosaiced(pixels: Array, label: str) -> None:
    if pixels.shape[2] == 1 and is_bayer_mosaic(pixels[..., 0]):
        raise InputError(
            f"{label} looks like a Bayer mosaic, and the input takes RGB. Demosaic it first. If it "
            "is a grey image, save it with three channels."
        )


def _convert_to_raw_values(sensor: Sensor, pixels: Array, label: str) -> Array:
    """Shift an 8-bit image left to a camera's higher bit depth. Check any other image's range."""
    if sensor.kind == "camera" and pixels.dtype == np.uint8 and sensor.bits > 8:
        return pixels.astype(np.uint16) << sensor.bits - 8
    sensor.check_range(pixels, label)
    return pixels
