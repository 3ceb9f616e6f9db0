"""`T.from_torchvision`, which also takes Hugging Face's image processors."""

import contextlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline import transforms as ours
from feedline.core.spec import Array
from feedline.interop.torchvision_ops import (
    Form,
    NotTranslatedError,
    Translation,
    Unchanged,
    form_of,
    in_sequence,
    name_of,
    translated,
)
from feedline.ops.step import Operation

_TRIED_SIZES = (301, 457), (450, 333), (97, 131), (611, 800), (150, 600), (600, 150)
_KNOWN_SWITCHES = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"}
_MIN_WARPED_SIDE = 384  # from which ConvNeXt does not crop

_TRIED_SHAPE = 256, 256, 3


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
            size, crop = (int(size / share), size) if size < _MIN_WARPED_SIDE else ((size, size), None)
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


def from_torchvision(transform: Any) -> Operation:
    if isinstance(transform, Operation):
        return transform
    if is_processor(transform := getattr(transform, "image_processor", transform)):
        return ours.Compose(steps_for(transform))
    parts = transform if isinstance(transform, list | tuple) else [transform]
    if not parts or not all(map(callable, parts)) or any(isinstance(each, type) for each in parts):
        raise TypeError(
            "from_torchvision takes a transform, such as v2.Compose([...]) or weights.transforms(), "
            f"or an image processor, not {transform!r:.80}"
        )
    so_far, steps = Translation(), [step for part in parts for step in in_sequence(part)]
    while steps:
        try:
            so_far = translated(replace(so_far, targets=_targets_for(steps[0])), steps[0])
        except NotTranslatedError:
            so_far = so_far.laid_out()
            if (after := _tried(so_far, steps[0])) is None:  # so the later steps are given who knows what
                return ours.Compose([*so_far.steps, ours.Lambda(Unchanged(_InTurn(steps), so_far.form))])
            so_far = after
        del steps[0]
    return ours.Compose(so_far.laid_out().steps or [ours.Identity()])


def _targets_for(step: Any) -> frozenset[str]:
    """The targets are not known yet, but a step may name them."""
    fills = getattr(step, "fill", None)
    names_mask = isinstance(fills, dict) and any(name_of(kind) == "Mask" for kind in fills)
    return frozenset(["boxes"] * ("BoundingBox" in name_of(step)) + ["masks"] * names_mask)


def _tried(so_far: Translation, step: Any) -> Translation | None:
    """With a step that stays in Python. It is run once on a blank image, to see which form it gives."""
    unchanged = Unchanged(step, so_far.form)
    blank = torch.ones(_TRIED_SHAPE if so_far.form is Form.PIL else _TRIED_SHAPE[::-1], dtype=so_far.dtype)
    try:
        with _keeping_random_state():
            made = unchanged(blank.numpy())
    except Exception:  # users' code, on an image that it was not written for
        return None
    if (form := form_of(made)) is None:
        return None
    is_planar, dtype = form is not Form.PIL, getattr(made, "dtype", torch.uint8)
    return so_far.then(
        ours.Lambda(unchanged, "CHW" if is_planar else "HWC"), form=form, dtype=dtype, is_planar=is_planar
    )


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


class _InTurn:
    def __init__(self, steps: list[Any]) -> None:
        self._steps, self.__name__ = steps, " > ".join(map(name_of, steps))

    def __call__(self, image: Any) -> Any:
        for step in self._steps:
            image = step(image)
        return image
