"""Transforms: immutable values to call on one sample, or to give to `Dataset.map`."""

from feedline.steps.names import register
from feedline.steps.python import Lambda
from feedline.steps.transform import Transform
from feedline.transforms.arrays import Concatenate, Duplicate, Slice, Unique
from feedline.transforms.colour.adjust import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomHSV,
    RandomInvert,
    RandomPhotometricDistort,
    RandomPosterize,
    RandomSolarize,
)
from feedline.transforms.constants import Fill, Mask, PadEnd, Relational
from feedline.transforms.containers import (
    ByEpoch,
    Compose,
    KeepsGeometry,
    RandomApply,
    RandomChoice,
    RandomOrder,
    Views,
)
from feedline.transforms.conversion import (
    HWC2CHW,
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    Rescale,
    ToPIL,
    ToTensor,
    TypeCast,
)
from feedline.transforms.decoding import Decode
from feedline.transforms.erasing import Cutout, RandomErasing
from feedline.transforms.geometry.crops import (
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
from feedline.transforms.geometry.elastic import ElasticTransform
from feedline.transforms.geometry.resizing import (
    Letterbox,
    RandomResize,
    RandomResizedCrop,
    RandomShortestSize,
    Resize,
    ScaleJitter,
)
from feedline.transforms.geometry.warps import RandomAffine, RandomPerspective, RandomRotation
from feedline.transforms.mixing import CutMix, MixUp
from feedline.transforms.objects import (
    BoxesFromMasks,
    ClampBoundingBoxes,
    ConvertBoundingBoxFormat,
    InstanceMap,
    SanitizeBoundingBoxes,
    SanitizeKeyPoints,
    SetClampingMode,
)
from feedline.transforms.one_hot import OneHot, OneHotOp
from feedline.transforms.partners.mosaic import Mosaic
from feedline.transforms.partners.overlays import Blend, CopyPaste
from feedline.transforms.plugin import Plugin
from feedline.transforms.policies.timm import TimmRandAugment
from feedline.transforms.policies.torchvision import AugMix, AutoAugment, RandAugment, TrivialAugmentWide
from feedline.transforms.saved import from_json

__all__ = [
    "HWC2CHW",
    "AugMix",
    "AutoAugment",
    "Blend",
    "BoxesFromMasks",
    "ByEpoch",
    "CenterCrop",
    "ClampBoundingBoxes",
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
    "Grayscale",
    "InstanceMap",
    "KeepsGeometry",
    "Lambda",
    "Letterbox",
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
    "SanitizeBoundingBoxes",
    "SanitizeKeyPoints",
    "ScaleJitter",
    "SetClampingMode",
    "Slice",
    "TenCrop",
    "TimmRandAugment",
    "ToPIL",
    "ToTensor",
    "Transform",
    "TrivialAugmentWide",
    "TypeCast",
    "Unique",
    "Views",
    "from_json",
    "register",
]
