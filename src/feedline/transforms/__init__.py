"""Transforms: immutable values to call on one sample, or to give to `Dataset.map`."""

from feedline.transforms.base import Transform
from feedline.transforms.casting import TypeCast
from feedline.transforms.containers import Compose, RandomApply, RandomChoice, RandomOrder
from feedline.transforms.conversion import (
    HWC2CHW,
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    Rescale,
    ToTensor,
)
from feedline.transforms.erasing import Cutout, RandomErasing
from feedline.transforms.geometry import CenterCrop, Pad, RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from feedline.transforms.names import register
from feedline.transforms.one_hot import OneHot
from feedline.transforms.python import Lambda, ToPIL

__all__ = [
    "HWC2CHW",
    "CenterCrop",
    "Compose",
    "ConvertImageDtype",
    "Cutout",
    "Lambda",
    "Normalize",
    "OneHot",
    "PILToTensor",
    "Pad",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomOrder",
    "RandomVerticalFlip",
    "Rescale",
    "ToPIL",
    "ToTensor",
    "Transform",
    "TypeCast",
    "register",
]


# WHILE MODULES ARRIVE
def __getattr__(name):  # type: ignore[no-untyped-def]
    import importlib
    import pathlib
    import re

    for path in pathlib.Path(__file__).parent.glob("*.py"):
        if re.search(rf"^(class|def) {name}\b", path.read_text(), re.M) and not name.startswith("_"):
            return getattr(importlib.import_module(f"{__name__}.{path.stem}"), name)
    raise AttributeError(name)
