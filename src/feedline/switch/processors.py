"""Hugging Face's image processors. Any model may override any part, so the steps are tried against the processor."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from feedline import transforms as ours
from feedline.core.spec import Array
from feedline.steps.step import Operation

_TRIED_SIZES = (301, 457), (450, 333), (97, 131), (611, 800), (150, 600), (600, 150)
_KNOWN_SWITCHES = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"}
_LEAST_WARPED_SIDE = 384  # from which ConvNeXt does not crop


def is_processor(given: object) -> bool:
    return any(each.__name__ == "BaseImageProcessor" for each in type(given).__mro__)


@dataclass(frozen=True)
class _Processing:
    processor: Any

    def __call__(self, image: Array) -> Array:
        return np.asarray(self.processor(Image.fromarray(image), return_tensors="pt")["pixel_values"][0])

    @property
    def __name__(self) -> str:
        return type(self.processor).__name__


def steps_for(processor: Any) -> list[Operation]:
    """Ours if all its settings are known and they give the same pixels, and otherwise the processor itself."""
    switches = {name for name, value in processor.to_dict().items() if name.startswith("do_") and value}
    if not switches <= _KNOWN_SWITCHES:
        return [ours.Lambda(_Processing(processor))]
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        steps = [*_geometry(processor), *_numbers(processor)]
        level = np.ptp(
            [ours.Compose([*_numbers(processor)])(np.full((1, 1, 3), each, np.uint8)) for each in (0, 1)], 0
        )
        if all(_agree(ours.Compose(steps)(each), _Processing(processor)(each), level) for each in _trials()):
            return steps
    return [ours.Lambda(_Processing(processor))]


def _geometry(processor: Any) -> Iterator[Operation]:
    crop = getattr(processor, "do_center_crop", False) and _size(processor.crop_size)
    if processor.do_resize:
        size, share = _size(processor.size), getattr(processor, "crop_pct", None)
        if share and isinstance(size, int):
            size, crop = (int(size / share), size) if size < _LEAST_WARPED_SIDE else ((size, size), None)
        yield ours.Resize(size, processor.resample)
    if crop:
        yield ours.CenterCrop(crop, round_down=True)


def _numbers(processor: Any) -> Iterator[Operation]:
    factor = processor.rescale_factor if processor.do_rescale else 1
    yield from [ours.ToTensor()] if factor == 1 / 255 else [ours.PILToTensor(), ours.Rescale(factor, 0)]
    if processor.do_normalize:
        yield ours.Normalize(processor.image_mean, processor.image_std)


def _size(given: Any) -> int | tuple[int, int]:
    if given.get("longest_edge"):
        raise ValueError("its rounding is the processor's own")
    return given.get("shortest_edge") or (given["height"], given["width"])


def _trials() -> Iterator[Array]:
    """Fine enough to show a shift of one pixel, or another filter."""
    for height, width in _TRIED_SIZES:
        blots = np.random.default_rng(0).integers(32, 224, (height // 3, width // 3, 3), np.uint8)
        yield np.array(Image.fromarray(blots).resize((width, height), Image.Resampling.BILINEAR))


def _agree(made: Array, expected: Array, level: Array) -> bool:
    if made.shape != expected.shape:
        return False
    levels = np.abs(made - expected) / level
    return bool(levels.max() < 2.5 and levels.mean() < 0.5)
