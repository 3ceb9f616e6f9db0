"""Running a part of an Albumentations pipeline in Python, with the image's targets and the Loader's seed."""

import copy
import random
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import albumentations as A
import cv2
import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.ops.following import AttachedTargets
from feedline.ops.targets import Aligned, Mask, Objects

BOX_FILTERS = "min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio"


class _Copies(threading.local):
    """Each thread's own pipelines, since one holds its generators and the parameters of the call in progress."""

    def __init__(self) -> None:
        self.by_step: weakref.WeakKeyDictionary[AlbumentationsStep, dict[Any, Any]] = (
            weakref.WeakKeyDictionary()
        )


_copies = _Copies()


@dataclass(frozen=True, eq=False)
class AlbumentationsStep:
    """A transform or container of Albumentations, as the function of a `JointLambda`."""

    transform: Any
    bbox_params: Any = None
    keypoint_params: Any = None
    additional_targets: Mapping[str, str] = field(default_factory=dict)

    _takes_hwc_arrays = True

    @property
    def __name__(self) -> str:
        return f"A.{type(self.transform).__name__}"

    def __call__(
        self,
        image: Array,
        *values: Any,
        rng: np.random.Generator,
        targets: AttachedTargets = MappingProxyType({}),
    ) -> Any:
        if len(values) != len(targets) or not isinstance(image, np.ndarray):
            raise DataError(
                "it takes one image as an array. Map it over a Dataset, whose targets then follow"
            )
        keys = self._choose_keys(targets)
        given = dict(zip(keys, values, strict=True))
        if (objects := given.pop("bboxes", None)) is not None:
            given |= _split_objects(objects, image)
        pipeline = self._get_pipeline(tuple(keys.items()))
        seed = int(rng.integers(2**31))
        pipeline.set_random_state(rng, random.Random(seed))
        cv2.setRNGSeed(seed)  # some steps draw from OpenCV's generator, of which each thread has its own
        made = pipeline(image=image, **given)
        results = [
            _join_objects(value, made) if key == "bboxes" else made[key]
            for key, value in zip(keys, values, strict=True)
        ]
        return made["image"], *results

    def _choose_keys(self, targets: AttachedTargets) -> dict[str, str]:
        """Return the keyword under which each target is passed, in order, and what Albumentations takes it for."""
        for name, kind in self.additional_targets.items():
            if kind == "image" and name not in targets:
                raise DataError(
                    f"additional_targets has {name!r}, which is not a target of the dataset. "
                    f"Declare it, as in with_targets({name}=fl.targets.Aligned())"
                )
        keys: dict[str, str] = {}
        for name, attached in targets.items():
            kind = self.additional_targets.get(name, "mask")
            if isinstance(attached.target, Objects) and "bboxes" not in keys:
                keys["bboxes"] = "bboxes"
            elif isinstance(attached.target, Mask) and kind == "mask" and "mask" not in keys:
                keys["mask"] = "mask"
            elif isinstance(attached.target, Mask | Aligned) and attached.scale == 1:
                keys[f"target {name}"] = kind
            else:
                raise DataError(f"Albumentations cannot move the target {name!r}. Drop that with keep first")
        return keys

    def _get_pipeline(self, keys: tuple[tuple[str, str], ...]) -> Any:
        pipelines = _copies.by_step.setdefault(self, {})
        if keys not in pipelines:
            boxes = points = None
            if ("bboxes", "bboxes") in keys:
                names = (*BOX_FILTERS, "check_each_transform") if self.bbox_params else ()
                boxes = A.BboxParams(
                    "pascal_voc", clip=True, **{name: getattr(self.bbox_params, name) for name in names}
                )
                points = A.KeypointParams(
                    "xy", remove_invisible=getattr(self.keypoint_params, "remove_invisible", True)
                )
            # Keypoints are passed with all objects, and it warns of parameters that no step has a use for.
            steps = [copy.deepcopy(self.transform), A.NoOp(p=0)]
            pipelines[keys] = A.Compose(
                steps, boxes, points, {key: kind for key, kind in keys if key != kind}
            )
        return pipelines[keys]


class FixedAlbumentationsStep(AlbumentationsStep):
    """One that always gives the same output for the same input, and so may be cached."""

    random = False

    def __call__(self, image: Array, *values: Any, targets: AttachedTargets = MappingProxyType({})) -> Any:  # type: ignore[override]
        return super().__call__(image, *values, rng=np.random.default_rng(0), targets=targets)


def _split_objects(objects: Mapping[str, Array], image: Array) -> dict[str, Array]:
    """Return objects as Albumentations takes them. Each box and keypoint carries its index, to find its way back."""
    boxes, points = objects["boxes"], objects.get("keypoints", np.zeros((0, 3))).reshape(-1, 3)
    labelled = np.flatnonzero(points[:, 2])
    from_centers = np.clip(points[labelled, :2] - 0.5, 0, np.array(image.shape[1::-1]) - 1)
    given = {
        "bboxes": np.column_stack([boxes, np.arange(len(boxes))]),
        "keypoints": np.column_stack([from_centers, labelled]),
    }
    return given | ({"masks": objects["masks"]} if "masks" in objects and len(boxes) else {})


def _join_objects(objects: Mapping[str, Array], made: Mapping[str, Any]) -> dict[str, Array]:
    """Return the objects whose boxes Albumentations has kept, with every field."""
    boxes, found = np.reshape(made["bboxes"], (-1, 5)), np.reshape(made["keypoints"], (-1, 3))
    kept, slots, fields = boxes[:, 4].astype(np.int64), found[:, 2].astype(np.int64), dict(objects)
    if any(len(set(indices.tolist())) < len(indices) for indices in (kept, slots)) and fields.keys() & {
        "keypoints",
        "masks",
    }:
        raise DataError(
            "it has repeated an object, whose copies' masks and keypoints cannot be told apart. "
            "Pass border_mode=cv2.BORDER_CONSTANT"
        )
    if (points := fields.get("keypoints")) is not None:
        fields["keypoints"] = np.zeros_like(points)
        moved = np.column_stack([found[:, :2] + 0.5, points.reshape(-1, 3)[slots, 2]])
        fields["keypoints"].reshape(-1, 3)[slots] = moved
    if "masks" in fields:
        fields["masks"] = made.get("masks", np.zeros((0, 1, 1), np.uint8))
    return {name: np.asarray(values)[kept] for name, values in fields.items()} | {"boxes": boxes[:, :4]}
