"""Transforms: immutable values to call on one sample, or to give to `Dataset.map`."""

from typing import Any

from feedline.ops.arrays import Concatenate, Duplicate, Fill, Mask, PadEnd, Relational, Slice, Unique
from feedline.ops.color import (
    JPEG,
    RGB,
    ColorJitter,
    GaussianBlur,
    GaussianNoise,
    Grayscale,
    LinearTransformation,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomChannelPermutation,
    RandomEqualize,
    RandomGrayscale,
    RandomHSV,
    RandomInvert,
    RandomPhotometricDistort,
    RandomPosterize,
    RandomSolarize,
)
from feedline.ops.containers import (
    ByEpoch,
    Compose,
    KeepsGeometry,
    RandomApply,
    RandomChoice,
    RandomOrder,
    Views,
)
from feedline.ops.conversion import (
    HWC2CHW,
    ConvertImageDtype,
    Identity,
    Normalize,
    PILToTensor,
    Rescale,
    ToDtype,
    ToImage,
    ToPIL,
    ToPILImage,
    ToPureTensor,
    ToTensor,
    TypeCast,
)
from feedline.ops.crops import (
    CenterCrop,
    FiveCrop,
    Pad,
    PadTo,
    RandomCrop,
    RandomHorizontalFlip,
    RandomIoUCrop,
    RandomRotate90,
    RandomVerticalFlip,
    RandomZoomOut,
    TenCrop,
)
from feedline.ops.decoding import Decode
from feedline.ops.erasing import Cutout, RandomErasing
from feedline.ops.image import AutoAugmentPolicy, InterpolationMode
from feedline.ops.mixing import CutMix, MixUp, OneHot, OneHotOp
from feedline.ops.mosaic import Blend, CopyPaste, Mosaic
from feedline.ops.objects import (
    BoxesFromMasks,
    ClampBoundingBoxes,
    ClampKeyPoints,
    ConvertBoundingBoxFormat,
    InstanceMap,
    SanitizeBoundingBoxes,
    SanitizeKeyPoints,
    SetClampingMode,
)
from feedline.ops.plugin import Plugin
from feedline.ops.policies import AugMix, AutoAugment, RandAugment, TimmRandAugment, TrivialAugmentWide
from feedline.ops.python import Lambda
from feedline.ops.resizing import (
    BatchChoice,
    Letterbox,
    RandomResize,
    RandomResizedCrop,
    RandomShortestSize,
    Resize,
    ResizeAndCrop,
    ScaleJitter,
)
from feedline.ops.step import Operation
from feedline.ops.transform import Transform
from feedline.ops.value import register
from feedline.ops.warps import ElasticTransform, RandomAffine, RandomPerspective, RandomRotation

__all__ = [
    "HWC2CHW",
    "JPEG",
    "RGB",
    "AugMix",
    "AutoAugment",
    "AutoAugmentPolicy",
    "BatchChoice",
    "Blend",
    "BoxesFromMasks",
    "ByEpoch",
    "CenterCrop",
    "ClampBoundingBoxes",
    "ClampKeyPoints",
    "ColorJitter",
    "Compose",
    "Concatenate",
    "ConvertBoundingBoxFormat",
    "ConvertImageDtype",
    "CopyPaste",
    "CutMix",
    "Cutout",
    "Decode",
    "Duplicate",
    "ElasticTransform",
    "Fill",
    "FiveCrop",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "Identity",
    "InstanceMap",
    "InterpolationMode",
    "KeepsGeometry",
    "Lambda",
    "Letterbox",
    "LinearTransformation",
    "Mask",
    "MixUp",
    "Mosaic",
    "Normalize",
    "OneHot",
    "OneHotOp",
    "PILToTensor",
    "Pad",
    "PadEnd",
    "PadTo",
    "Plugin",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChannelPermutation",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHSV",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomOrder",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotate90",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Relational",
    "Rescale",
    "Resize",
    "ResizeAndCrop",
    "SanitizeBoundingBoxes",
    "SanitizeKeyPoints",
    "ScaleJitter",
    "SetClampingMode",
    "Slice",
    "TenCrop",
    "TimmRandAugment",
    "ToDtype",
    "ToImage",
    "ToPIL",
    "ToPILImage",
    "ToPureTensor",
    "ToTensor",
    "Transform",
    "TrivialAugmentWide",
    "TypeCast",
    "Unique",
    "Views",
    "from_json",
    "from_torchvision",
    "register",
]


def from_json(text: str | bytes, *, allow_plugins: bool = False) -> Operation:
    """The transform that `to_json` saved, or that MindSpore did. A list of them gives a `Compose`.

    Args:
        text: The JSON itself.
        allow_plugins: Let the text name a `Plugin`, and so run the code of a library of its choosing.
    """
    from feedline.interop import transform_json

    return transform_json.from_json(text, allow_plugins=allow_plugins)


def from_torchvision(transform: Any) -> Operation:
    """Our steps for a transform of torchvision or timm, a model's `weights.transforms()`, or an image processor.

    The result takes what the original takes as a PIL image. Parts that have no equal stay as steps of Python.
    """
    from feedline.interop import from_torchvision as standalone

    return standalone.from_torchvision(transform)
