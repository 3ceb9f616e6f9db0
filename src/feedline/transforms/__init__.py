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
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from feedline.transforms.constants import Fill, Mask, PadEnd, Relational
from feedline.transforms.containers import Compose, RandomApply, RandomChoice, RandomOrder, Views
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
    RandomRotate90,
    RandomVerticalFlip,
    TenCrop,
)
from feedline.transforms.geometry.resizing import Letterbox, RandomResizedCrop, Resize
from feedline.transforms.geometry.warps import RandomAffine, RandomPerspective, RandomRotation
from feedline.transforms.mixing import CutMix, MixUp
from feedline.transforms.one_hot import OneHot, OneHotOp
from feedline.transforms.plugin import Plugin
from feedline.transforms.policies.timm import TimmRandAugment
from feedline.transforms.policies.torchvision import AugMix, AutoAugment, RandAugment, TrivialAugmentWide
from feedline.transforms.saved import from_json

__all__ = [
    "HWC2CHW",
    "AugMix",
    "AutoAugment",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "Concatenate",
    "ConvertImageDtype",
    "CutMix",
    "Cutout",
    "Decode",
    "Duplicate",
    "Fill",
    "FiveCrop",
    "GaussianBlur",
    "Grayscale",
    "Lambda",
    "Letterbox",
    "Mask",
    "MixUp",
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
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomOrder",
    "RandomPerspective",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotate90",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Relational",
    "Rescale",
    "Resize",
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
