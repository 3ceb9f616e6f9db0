"""`T.from_torchvision`, which also takes Hugging Face's image processors."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.core.spec import Array
from feedline.interop.torchvision_ops import (
    NotTranslatedError,
    Translation,
    flatten_steps,
    get_callable_name,
    translate_step,
)
from feedline.ops import public as ours
from feedline.ops.step import Operation
from feedline.ops.torchvision_adapter import Form, UntranslatedSteps

_BLANK_SHAPE = 256, 256, 3
_TEST_IMAGE_SIZES = (301, 457), (450, 333), (97, 131), (611, 800), (150, 600), (600, 150)
_KNOWN_PROCESSOR_FLAGS = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"}
_MIN_UNCROPPED_SIDE = 384  # from this size on, ConvNeXt's processor resizes to a square and does not crop


def translate(transform: Any) -> Operation:
    """Translate each step that has an equivalent, and wrap each of the others to run in Python."""
    if isinstance(transform, Operation):
        return transform
    transform = getattr(transform, "image_processor", transform)
    if any(cls.__name__ == "BaseImageProcessor" for cls in type(transform).__mro__):
        return _translate_processor(transform)
    parts = transform if isinstance(transform, list | tuple) else [transform]
    if not parts or not all(callable(part) and not isinstance(part, type) for part in parts):
        raise TypeError(
            "from_torchvision takes a transform, such as v2.Compose([...]) or weights.transforms(), "
            f"or an image processor, not {transform!r:.80}"
        )
    steps = tuple(step for part in parts for step in flatten_steps(part))
    state = Translation()
    for index, step in enumerate(steps):
        try:
            state = translate_step(replace(state, targets=_guess_targets(step)), step)
        except NotTranslatedError:
            state = state.finish_layout()
            if (extended := _add_untranslated(state, step)) is None:
                # The later steps' input is unknown, so they all stay in Python too.
                return ours.Compose([*state.steps, UntranslatedSteps(steps[index:], state.form)])
            state = extended
    return ours.Compose(state.finish_layout().steps or [ours.Identity()])


def _guess_targets(step: Any) -> frozenset[str]:
    """Return the targets that a step's name or fill mentions, as the dataset's are not known yet."""
    targets = {"boxes"} if "BoundingBox" in get_callable_name(step) else set()
    fills = getattr(step, "fill", None)
    if isinstance(fills, dict) and "Mask" in map(get_callable_name, fills):
        targets.add("masks")
    return frozenset(targets)


def _add_untranslated(state: Translation, step: Any) -> Translation | None:
    """Add a step that stays in Python, or return None if translation cannot go on from what it gives.

    The step is run once on a blank image, to learn the form and dtype of its result.
    """
    wrapped = UntranslatedSteps((step,), state.form)
    blank = torch.ones(_BLANK_SHAPE if state.form is Form.PIL else _BLANK_SHAPE[::-1], dtype=state.dtype)
    try:
        with _preserve_random_state():
            result = wrapped(blank.numpy())
    except Exception:  # users' code, on an image that it was not written for
        return None
    if isinstance(result, Image.Image) and result.mode in ("L", "RGB"):
        return state.extend(ours.Lambda(wrapped, "HWC"), form=Form.PIL, dtype=torch.uint8, is_planar=False)
    if isinstance(result, torch.Tensor) and result.ndim == 3 and result.dtype in (torch.uint8, torch.float32):
        form = Form.TENSOR if type(result) is torch.Tensor else Form.IMAGE
        return state.extend(ours.Lambda(wrapped, "CHW"), form=form, dtype=result.dtype, is_planar=True)
    return None


@contextlib.contextmanager
def _preserve_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@dataclass(frozen=True)
class _ProcessorStep:
    """A Hugging Face image processor, as a function of one image."""

    processor: Any

    def __call__(self, image: Array) -> Array:
        return np.asarray(self.processor(Image.fromarray(image), return_tensors="pt")["pixel_values"][0])

    @property
    def __name__(self) -> str:
        return type(self.processor).__name__


def _translate_processor(processor: Any) -> Operation:
    """Return our steps if all its settings are known and they give the same pixels, and else the processor itself."""
    original = _ProcessorStep(processor)
    flags = {name for name, value in processor.to_dict().items() if name.startswith("do_") and value}
    if flags <= _KNOWN_PROCESSOR_FLAGS:
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            scaling = [*_translate_scaling(processor)]
            steps = ours.Compose([*_translate_geometry(processor), *scaling])
            at_0, at_1 = (ours.Compose(scaling)(np.full((1, 1, 3), level, np.uint8)) for level in (0, 1))
            one_level = np.abs(at_1 - at_0)
            if all(_is_close(steps(image), original(image), one_level) for image in _make_test_images()):
                return steps
    return ours.Compose([original])


def _translate_geometry(processor: Any) -> Iterator[Operation]:
    crop = _read_size(processor.crop_size) if getattr(processor, "do_center_crop", False) else None
    if processor.do_resize:
        size = _read_size(processor.size)
        if (crop_fraction := getattr(processor, "crop_pct", None)) and isinstance(size, int):
            if size < _MIN_UNCROPPED_SIDE:
                size, crop = int(size / crop_fraction), size
            else:
                size, crop = (size, size), None
        yield ours.Resize(size, processor.resample)
    if crop:
        yield ours.CenterCrop(crop, round_down=True)


def _translate_scaling(processor: Any) -> Iterator[Operation]:
    factor = processor.rescale_factor if processor.do_rescale else 1
    yield from [ours.ToTensor()] if factor == 1 / 255 else [ours.PILToTensor(), ours.Rescale(factor, 0)]
    if processor.do_normalize:
        yield ours.Normalize(processor.image_mean, processor.image_std)


def _read_size(size: Any) -> int | tuple[int, int]:
    if size.get("longest_edge"):
        raise ValueError("its rounding is the processor's own")
    return size.get("shortest_edge") or (size["height"], size["width"])


def _make_test_images() -> Iterator[Array]:
    """Yield images with detail fine enough to show a shift of one pixel, or another filter."""
    for height, width in _TEST_IMAGE_SIZES:
        noise = np.random.default_rng(0).integers(32, 224, (height // 3, width // 3, 3), np.uint8)
        yield np.array(Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR))


def _is_close(actual: Array, expected: Array, one_level: Array) -> bool:
    """Whether two results differ by no more than rounding. `one_level` is what one step of uint8 is scaled to."""
    if actual.shape != expected.shape:
        return False
    levels = np.abs(actual - expected) / one_level
    return bool(levels.max() < 2.5 and levels.mean() < 0.5)
