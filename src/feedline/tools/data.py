"""A command's DATA: whatever `fl.open` takes, or a dataset as JSON."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from feedline.core.urls import redacted
from feedline.dataset.dataset import Dataset
from feedline.serial.datasets import apply_file
from feedline.sources import open as opening
from feedline.sources.detection import yolo
from feedline.sources.detection.coco import layouts as coco
from feedline.sources.folders import image_folder, layouts, voc

WHOLE = "all"
"""What a report calls the rows of data that is not split."""
_WITH_SHAPES = {coco.FORMAT.name: coco.open_coco, yolo.FORMAT.name: yolo.open_yolo}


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

    @property
    def name(self) -> str:
        """The path for messages and reports. A URL loses its password and signature."""
        return redacted(self.path)

    def survey(self, split: str | None = None) -> tuple[str, dict[str, str | None]]:
        """The format, and for each split, or the one asked for, its name in a report and what `open` takes for it."""
        kind, splits = self._format()
        if self._says_masks and kind != layouts.FORMAT.name:
            raise ValueError(
                f"--values and --fill are for a folder of images beside masks, but the format of {self.name} is "
                f"{kind}. Leave them out, or say them in a dataset's JSON and give that as DATA"
            )
        if (self.masks or self.keypoints) and kind not in _WITH_SHAPES:
            raise ValueError(
                f"--masks and --keypoints are for COCO and YOLO, but the format of {self.name} is {kind}. "
                "Leave them out, or give a dataset's JSON as DATA, with its source's arguments"
            )
        if self.boxes and kind != voc.FORMAT.name:
            raise ValueError(f"--boxes is for VOC, but the format of {self.name} is {kind}. Leave it out")
        splits = voc.box_splits(self.path) if self.boxes else splits
        return kind, {each: each for each in ([split] if split else splits)} or {WHOLE: None}

    def open(self, split: str | None) -> Dataset:
        if self.labels is not None:
            self.survey()
            if split not in (None, WHOLE):
                raise ValueError(f"{self.labels} says which rows there are, so leave --split out")
            return image_folder.image_folder(self.path, labels=self.labels)
        if self.boxes:
            self.survey()
            return voc.open_boxes(self.path, opening.split_of(split))
        if self.masks or self.keypoints:
            opener = _WITH_SHAPES[self.survey()[0]]
            return opener(self.path, opening.split_of(split), masks=self.masks, keypoints=self.keypoints)
        if self._says_masks:
            self.survey()
            return layouts.open_masks(self.path, opening.split_of(split), values=self.values, fill=self.fill)
        if not self._is_json:
            return opening.open(self.path, split)
        if split not in (None, WHOLE):
            raise ValueError(f"{self.name} says which rows it has, so leave --split out")
        return apply_file(None, Path(self.path))

    def one_split(self, split: str | None) -> tuple[str, Dataset]:
        """By default the training split, or the first that there is."""
        split = split or next(iter(self.survey()[1].values()))
        return split or WHOLE, self.open(split)

    def _format(self) -> opening.Survey:
        if self.labels is not None:
            return opening.Survey(image_folder.FORMAT.name, ())
        return opening.Survey("JSON", ()) if self._is_json else opening.survey(self.path)

    @property
    def _is_json(self) -> bool:
        path = Path(os.path.expanduser(self.path))
        return self.path.lower().endswith(".json") and os.path.isfile(path) and not coco.is_annotations(path)

    @property
    def _says_masks(self) -> bool:
        return self.values is not None or self.fill is not None
