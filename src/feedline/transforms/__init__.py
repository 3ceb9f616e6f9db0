"""Transforms: immutable values to call on one sample, or to give to `Dataset.map`."""

from feedline.transforms.arrays import Concatenate, Duplicate, Slice, Unique
from feedline.transforms.base import Transform
from feedline.transforms.casting import TypeCast
from feedline.transforms.colour import (
    ColorJitter,
    GaussianBlur,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from feedline.transforms.constants import Fill, Mask, PadEnd, Relational
from feedline.transforms.containers import Compose, RandomApply, RandomChoice, RandomOrder
from feedline.transforms.conversion import (
    HWC2CHW,
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    Rescale,
    ToTensor,
)
from feedline.transforms.decoding import Decode
from feedline.transforms.erasing import Cutout, RandomErasing
from feedline.transforms.geometry import CenterCrop, Pad, RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from feedline.transforms.grayscale import Grayscale
from feedline.transforms.mixing import CutMix, MixUp
from feedline.transforms.multi_crop import FiveCrop, TenCrop
from feedline.transforms.names import register
from feedline.transforms.one_hot import OneHot, OneHotOp
from feedline.transforms.plugin import Plugin
from feedline.transforms.policies import AugMix, AutoAugment, RandAugment, TrivialAugmentWide
from feedline.transforms.python import Lambda, ToPIL
from feedline.transforms.resizing import RandomResizedCrop, Resize
from feedline.transforms.serial import from_json
from feedline.transforms.timm_policy import TimmRandAugment
from feedline.transforms.views import Views
from feedline.transforms.warps import RandomAffine, RandomPerspective, RandomRotation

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
    "Mask",
    "MixUp",
    "Normalize",
    "OneHot",
    "OneHotOp",
    "PILToTensor",
    "Pad",
    "PadEnd",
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
