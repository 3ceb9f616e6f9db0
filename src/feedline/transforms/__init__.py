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
from feedline.transforms.colour.channels import RGB, LinearTransformation, RandomChannelPermutation
from feedline.transforms.colour.degrade import JPEG, GaussianNoise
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
from feedline.transforms.enums import AutoAugmentPolicy, InterpolationMode
from feedline.transforms.erasing import Cutout, RandomErasing
from feedline.transforms.geometry.batch_sizes import BatchChoice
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
    ResizeAndCrop,
    ScaleJitter,
)
from feedline.transforms.geometry.warps import RandomAffine, RandomPerspective, RandomRotation
from feedline.transforms.keypoints import ClampKeyPoints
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
from feedline.transforms.saved import from_json, from_torchvision
from feedline.transforms.tensors import Identity, ToDtype, ToImage, ToPILImage, ToPureTensor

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
