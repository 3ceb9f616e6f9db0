"""What a command works on: its dataset, and the default recipe."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from feedline import transforms as T
from feedline.core.errors import DataError, redacted
from feedline.core.spec import ObjectsSpec
from feedline.engine.dataset import Dataset
from feedline.engine.target_checks import find_left_behind
from feedline.interop.dataset_json import apply_file
from feedline.io.text import check_encoding
from feedline.sources import open as opening
from feedline.sources.detection import voc
from feedline.sources.detection.coco import find_poses, is_annotations
from feedline.sources.evidence import ReaderCall
from feedline.sources.folders.find import CLASS_FOLDERS
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.paths import Missing
from feedline.sources.shards.shard import shared_listings
from feedline.tools.scan import objects_in

WHOLE = "all"
"""What a report calls the rows of data that is not split."""

_LARGEST_THUMBNAIL = 96
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Data:
    path: str
    values: Mapping[int, int] | str | None = None
    fill: int | None = None
    """Both are for a folder of images and masks, as in `fl.mask_folder`."""
    masks: bool = False
    keypoints: bool = False
    """Both are for COCO and YOLO."""
    boxes: bool = False
    """For VOC, whose masks come first if it has both."""
    labels: str | None = None
    """A table of file and label, for a folder of images."""
    missing: Missing = "error"
    encoding: str | None = None

    @property
    def name(self) -> str:
        """The path for messages and reports. A URL loses its password and signature."""
        return redacted(self.path)

    def survey(self, split: str | None = None) -> tuple[str, dict[str, str | None]]:
        """The format, and for each split, or the one asked for, its name in a report and what `open` takes for it."""
        if self.labels is not None or self._is_json:
            kind, splits = opening.Survey("JSON" if self.labels is None else CLASS_FOLDERS, ())
        else:
            try:
                kind, splits = opening.survey(self.path, check_encoding(self.encoding))
            except DataError:  # which may be about a split that is not wanted
                if not split:
                    raise
                kind, splits = opening.choose_readings(self.path, split, self.encoding)[0].format, ()
        self._check_options(kind)
        splits = voc.list_splits(self.path, "detection") if self.boxes else splits
        return kind, {each: each for each in ([split] if split else splits)} or {WHOLE: None}

    def choose_calls(self, split: str | None) -> list[ReaderCall]:
        """The explicit calls whose rows, one after another, are the split."""
        if self.labels is not None or self._is_json:
            self.survey()
            if split not in (None, WHOLE):
                raise ValueError(
                    f"{self.labels or self.name} says which rows there are, so leave --split out"
                )
            if self.labels is None:
                return [ReaderCall("from_json", lambda path: apply_file(None, Path(path)), (self.path,))]
            calls = [ReaderCall.of(image_folder, self.path, labels=self.labels)]
        else:
            readings = opening.choose_readings(self.path, split, check_encoding(self.encoding))
            self._check_options(readings[0].format)
            calls = [reading.call for reading in readings]
        if self.keypoints and calls[0].name == "coco" and not is_annotations(Path(self.path)):
            calls = [
                replace(call, arguments=(call.arguments[0], find_poses(call.arguments[1]))) for call in calls
            ]
        if self.boxes:
            calls = [replace(call, options={}) for call in calls]
        names = "values", "fill", "masks", "keypoints", "missing", "encoding"
        options = {name: value for name in names if (value := getattr(self, name)) is not False}
        return [call.with_options(**options) for call in calls]

    @shared_listings()
    def open(self, split: str | None) -> Dataset:
        return opening.run_calls(self.choose_calls(split))

    def one_split(self, split: str | None) -> tuple[str, Dataset]:
        """By default the training split, or the first that there is."""
        split = split or next(iter(self.survey()[1].values()))
        return split or WHOLE, self.open(split)

    def _check_options(self, kind: str) -> None:
        if (self.values is not None or self.fill is not None) and kind != "mask folder":
            raise ValueError(
                f"--values and --fill are for a folder of images beside masks, but the format of {self.name} is "
                f"{kind}. Leave them out, or say them in a dataset's JSON and give that as DATA"
            )
        if (self.masks or self.keypoints) and kind not in ("COCO", "YOLO"):
            raise ValueError(
                f"--masks and --keypoints are for COCO and YOLO, but the format of {self.name} is {kind}. "
                "Leave them out, or give a dataset's JSON as DATA, with its source's arguments"
            )
        if self.boxes and kind != "VOC":
            raise ValueError(f"--boxes is for VOC, but the format of {self.name} is {kind}. Leave it out")

    @property
    def _is_json(self) -> bool:
        path = Path(os.path.expanduser(self.path))
        return self.path.lower().endswith(".json") and os.path.isfile(path) and not is_annotations(path)


def has_thumbnails(dataset: Dataset) -> bool:
    """Whether all images are small and of one size, as in CIFAR and MNIST."""
    spec = dataset.columns.get("image")
    return spec is not None and all(side and side <= _LARGEST_THUMBNAIL for side in spec.shape)


def default_batch_size(dataset: Dataset) -> int:
    return 16 if objects_in(dataset) else 512 if has_thumbnails(dataset) else 64


def has_own_steps(dataset: Dataset) -> bool:
    """As one from JSON may have, which then needs no recipe."""
    return any(call.name == "map" for call in dataset._calls)


def with_default_recipe(dataset: Dataset) -> Dataset:
    """The usual steps, without any column of places that was not declared, and so could not follow them."""
    dataset = _with_recipe(dataset)
    stale = {
        name
        for _, left in find_left_behind(dataset._pipeline, dataset._tied, dataset.columns)
        for name in left
    }
    return dataset.keep([name for name in dataset.columns if name not in stale]) if stale else dataset


def _with_recipe(dataset: Dataset) -> Dataset:
    """CIFAR's recipe for thumbnails, ImageNet's for photos, and YOLO's for objects. Other data is left as it is."""
    spec = dataset.columns.get("image")
    if spec is None or spec.layout != "HWC":
        return dataset
    height, width, channels = spec.shape
    objects, flip = objects_in(dataset), [T.RandomHorizontalFlip()] * _can_be_mirrored(dataset)
    if objects and len(objects) == len(dataset._followers):  # other targets may be unable to follow a mosaic
        colour = [T.RandomHSV()] * (channels == 3 and spec.dtype == "uint8")
        return dataset.map([T.Mosaic(640), *colour, *flip, T.SanitizeBoundingBoxes(min_size=2), T.ToTensor()])
    crop = (
        # A mirror needs no fill, which a mask may lack.
        T.RandomCrop((height, width), padding=4, padding_mode="reflect" if dataset._followers else "constant")
        if height and width and has_thumbnails(dataset) and not objects
        else T.RandomResizedCrop(224)
    )
    mean, std = _IMAGENET if channels == 3 else ((0.5,), (0.25,))
    scaling = [T.ConvertImageDtype()] if spec.dtype.kind in "iu" and spec.dtype != "uint8" else []
    return dataset.map([crop, *flip, T.ToTensor(), *scaling, T.Normalize(mean, std)])


def _can_be_mirrored(dataset: Dataset) -> bool:
    """Not with keypoints whose pairs are unknown."""
    unpaired = (
        dataset.columns[name] for name, each in objects_in(dataset).items() if each.flip_pairs is None
    )
    return not any(isinstance(spec, ObjectsSpec) and "keypoints" in spec.fields for spec in unpaired)
