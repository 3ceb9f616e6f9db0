"""`T.from_torchvision`: every step that has an equal is ours, and the others stay in their places."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from feedline import transforms as ours
from feedline.steps.step import Operation
from feedline.switch import processors
from feedline.switch.forms import Form, NotTranslatedError, Unchanged, form_of, name_of
from feedline.switch.transforms import Translation, in_sequence, translated

_TRIED_SHAPE = 256, 256, 3


def from_torchvision(transform: Any) -> Operation:
    if isinstance(transform, Operation):
        return transform
    if processors.is_processor(transform := getattr(transform, "image_processor", transform)):
        return ours.Compose(processors.steps_for(transform))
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
