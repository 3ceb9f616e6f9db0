"""Boxes, keypoints and the outlines of masks."""

from typing import TYPE_CHECKING

from feedline.core.extras import loading_at_first_use

if TYPE_CHECKING:
    from feedline.kernels.objects import coco as coco
    from feedline.kernels.objects import crops as crops
    from feedline.kernels.objects import moves as moves
    from feedline.kernels.objects import runs as runs
    from feedline.kernels.objects import text as text
else:
    __getattr__ = loading_at_first_use(__name__)
