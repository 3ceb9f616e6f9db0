"""Keeping keypoints on the image's pixels."""

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.buffers import Buffers
from feedline.transforms.objects import ObjectOp


class ClampKeyPoints(ObjectOp):
    """Keep x from 0 to the width less 1, and y likewise. A keypoint that has left the image stays (0, 0, 0)."""

    _needs = "keypoints"

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        points = objects.fields["keypoints"].copy()
        points[..., :2] = np.clip(points[..., :2], 0, objects.sizes[objects.owners, None, ::-1] - 1)
        return objects.with_fields({"keypoints": points})
