"""torchvision's constants. Every step also takes the words that they stand for."""

import enum


class InterpolationMode(enum.StrEnum):
    """The filters. Both nearest ones are Pillow's, and no step takes `BOX` or `HAMMING`."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


class AutoAugmentPolicy(enum.StrEnum):
    """The datasets on which `AutoAugment` was learned."""

    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"
