"""Targets: columns that are attached to `image`, so that whatever moves the image moves them too."""

from feedline.ops.targets import Aligned, Mask, Matrix, Objects
from feedline.ops.to_original import to_original

__all__ = ["Aligned", "Mask", "Matrix", "Objects", "to_original"]
