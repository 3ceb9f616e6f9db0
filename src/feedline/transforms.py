"""Transforms: immutable values to call on one sample, or to give to `Dataset.map`."""

from typing import TYPE_CHECKING, Any

from feedline.interop.transform_json import from_json as from_json
from feedline.ops import public
from feedline.ops.public import *  # noqa: F403
from feedline.ops.step import Operation
from feedline.ops.value import register as register

if not TYPE_CHECKING:  # type checkers cannot compute a list, and go by the imports above
    __all__ = [name for name in dir(public) if name[0] != "_"] + [
        "from_albumentations",
        "from_json",
        "from_torchvision",
        "register",
    ]

    def __dir__():
        return __all__


def from_torchvision(transform: Any) -> Operation:
    """Translate a transform of torchvision or timm into feedline's transforms.

    The result takes as an array the image that the original takes as a PIL image. Parts that have no equivalent
    keep running in Python, sample by sample.

    Args:
        transform: A transform of torchvision (version 1 or 2) or timm, a list of them, a model's
            `weights.transforms()`, or a Hugging Face image processor.
    """
    from feedline.interop.from_torchvision import translate  # imports torch

    return translate(transform)


def from_albumentations(pipeline: Any) -> Operation:
    """Translate a pipeline of Albumentations into feedline's transforms. `Dataset.map` also does this by itself.

    Masks, boxes and keypoints follow the image. Parts that have no equivalent keep running in Python, sample by
    sample, with the targets and the Loader's seed.

    Args:
        pipeline: An `A.Compose`, another container, or one transform, of Albumentations 2.0.8.
    """
    return Operation._from_albumentations(pipeline)
