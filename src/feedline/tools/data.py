"""What a command works on: its dataset, and the default recipe."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from feedline.core.errors import DataError, redact_urls
from feedline.core.spec import ObjectsSpec
from feedline.engine.dataset import Dataset
from feedline.engine.target_checks import find_left_behind
from feedline.interop.dataset_json import NoSourceError, apply_file
from feedline.io.text import check_encoding
from feedline.ops.color import RandomHSV
from feedline.ops.conversion import ConvertImageDtype, Normalize, ToTensor
from feedline.ops.crops import RandomCrop, RandomHorizontalFlip
from feedline.ops.decoding import DecodeMode
from feedline.ops.mosaic import Mosaic
from feedline.ops.objects import SanitizeBoundingBoxes
from feedline.ops.resizing import RandomResizedCrop
from feedline.sources.candidates import ReaderCall
from feedline.sources.detection import voc
from feedline.sources.detection.coco import find_keypoints_file, is_coco_file
from feedline.sources.folders.find import CLASS_FOLDERS
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.open import choose_candidates, run_calls, survey
from feedline.sources.paths import Missing
from feedline.sources.shards.shard import shared_listings
from feedline.sources.splits import SplitView
from feedline.sources.tree import Folder
from feedline.tools.targets import get_object_targets

UNSPLIT = "all"
"""What a report calls the rows of data that is not split."""

_MODULE_AND_NAME = re.compile(r"(.{2,}):([\w.]+)")
_MAX_THUMBNAIL_SIDE = 96
_IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class DataArgument:
    """A command's DATA argument: a path, URL or dataset's JSON, with the flags that say how to read it."""

    path: str
    values: Mapping[int, int] | str | None = None
    fill: int | None = None
    """These two are for a folder of images and masks, as in `fl.mask_folder`."""
    masks: bool = False
    keypoints: bool = False
    """These two are for COCO and YOLO."""
    boxes: bool = False
    """For VOC, whose masks come first if it has both."""
    labels: str | None = None
    """A table of file and label, for a folder of images."""
    missing: Missing = "error"
    encoding: str | None = None
    mode: DecodeMode = "RGB"

    @property
    def name(self) -> str:
        """The path for messages and reports. A URL loses its password and signature."""
        return redact_urls(self.path)

    def survey(self, split: str | None = None) -> tuple[str, dict[str, str | None]]:
        """Return the format, and for every split, or the one asked for, its name in a report and for `open`."""
        splits: tuple[str, ...] = ()
        if self.labels is not None:
            data_format = CLASS_FOLDERS
        elif arrays := self._find_array_folders():
            data_format, splits = CLASS_FOLDERS, arrays.splits
        elif self._is_json:
            data_format = "JSON"
        else:
            try:
                data_format, splits = survey(self.path, check_encoding(self.encoding))
            except DataError:  # which may be about a split that is not wanted
                if not split:
                    raise
                data_format = choose_candidates(self.path, split, self.encoding)[0].format
        self._check_flags(data_format)
        if self.boxes:
            splits = voc.list_splits(self.path, "detection")
        return data_format, {name: name for name in ([split] if split else splits)} or {UNSPLIT: None}

    def choose_calls(self, split: str | None) -> list[ReaderCall]:
        """Return the explicit calls whose rows, one after another, are the split."""
        if self.labels is not None or self._is_json:
            self.survey()  # which checks the flags
            if split not in (None, UNSPLIT):
                raise ValueError(
                    f"{self.labels or self.name} says which rows there are, so leave --split out"
                )
            if self.labels is None:
                return [ReaderCall("from_json", lambda path: apply_file(None, Path(path)), (self.path,))]
            calls = [ReaderCall.from_function(image_folder, self.path, labels=self.labels)]
        elif self._find_array_folders():
            calls = [ReaderCall.from_function(image_folder, self.path, split=split)]
        else:
            readings = choose_candidates(self.path, split, check_encoding(self.encoding))
            self._check_flags(readings[0].format)
            calls = [reading.call for reading in readings]
        if self.keypoints and calls[0].name == "coco" and not is_coco_file(Path(self.path)):
            calls = [
                replace(call, arguments=(call.arguments[0], find_keypoints_file(call.arguments[1])))
                for call in calls
            ]
        if self.boxes:
            calls = [replace(call, options={}) for call in calls]
        names = "values", "fill", "masks", "keypoints", "missing", "encoding"
        options = {name: value for name in names if (value := getattr(self, name)) is not False}
        calls = [call.with_options(**options, mode=self.mode) for call in calls]
        if self.mode != "RGB" and "mode" not in calls[0].options:
            raise ValueError(
                f"--mode is for folders and tables of images, but {self.name} is read by {calls[0]}. "
                "Put T.Decode in a dataset's JSON, and give that as DATA"
            )
        return calls

    @shared_listings()
    def open(self, split: str | None) -> Dataset:
        return run_calls(self.choose_calls(split))

    def open_one_split(self, split: str | None) -> tuple[str, Dataset]:
        """Return a split's name and rows. The default is the training split, or else the first there is."""
        split = split or next(iter(self.survey()[1].values()))
        return split or UNSPLIT, self.open(split)

    def _find_array_folders(self) -> SplitView | None:
        """Return the folder if it holds .npy files that --mode asks for, and no images. The finder sees only those."""
        top = (
            self.mode == "raw"
            and os.path.isdir(os.path.expanduser(self.path))
            and Folder.from_path(self.path)
        )
        if not top or any(folder.image_count for folder in top.walk()):
            return None
        return SplitView(top, None) if any(top.join_image_paths(top.walk(), (".npy",))) else None

    def _check_flags(self, data_format: str) -> None:
        actual = f"the format of {self.name} is {data_format}"
        if (self.values is not None or self.fill is not None) and data_format != "mask folder":
            raise ValueError(
                f"--values and --fill are for a folder of images beside masks, but {actual}. "
                "Leave them out, or say them in a dataset's JSON and give that as DATA"
            )
        if (self.masks or self.keypoints) and data_format not in ("COCO", "YOLO"):
            raise ValueError(
                f"--masks and --keypoints are for COCO and YOLO, but {actual}. "
                "Leave them out, or give a dataset's JSON as DATA, with its source's arguments"
            )
        if self.boxes and data_format != "VOC":
            raise ValueError(f"--boxes is for VOC, but {actual}. Leave it out")

    @property
    def _is_json(self) -> bool:
        """Whether the path is a dataset saved by `to_json`, rather than COCO's annotations."""
        path = Path(os.path.expanduser(self.path))
        return self.path.lower().endswith(".json") and os.path.isfile(path) and not is_coco_file(path)


def apply_pipeline(dataset: Dataset | None, pipeline: Path) -> Dataset:
    """Apply what `--pipeline` names: a JSON file, or `module:name` for steps or a Dataset in Python."""
    if pipeline.expanduser().exists() or not (match := _MODULE_AND_NAME.fullmatch(str(pipeline))):
        return apply_file(dataset, pipeline)
    module, name = match.groups()
    folder, stem = os.path.split(os.path.expanduser(module.removesuffix(".py")))
    sys.path.insert(0, os.path.abspath(folder))  # as `python -m` does, and `python FILE`
    try:
        value = pkgutil.resolve_name(f"{stem}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"--pipeline cannot find {pipeline}: {error}") from None
    if inspect.isfunction(value) and not inspect.signature(value).parameters:  # it makes them
        value = value()
    if isinstance(value, Dataset):
        if dataset is not None:
            raise ValueError(f"{pipeline} is a Dataset, which has its own source. Leave DATA out")
        return value
    if dataset is None:
        raise NoSourceError(f"{pipeline} holds steps, and no Dataset. Give DATA to apply them to")
    return dataset.map(value)


def choose_batch_size(dataset: Dataset) -> int:
    if get_object_targets(dataset):
        return 16
    return 512 if _has_thumbnails(dataset) else 64


def has_own_steps(dataset: Dataset) -> bool:
    """Whether steps have been mapped over a dataset, as over one from JSON, which then needs no recipe."""
    return any(call.name == "map" for call in dataset._calls)


def with_default_recipe(dataset: Dataset) -> Dataset:
    """Map the usual steps, and drop any masks or boxes that are not declared as targets, and so cannot follow."""
    dataset = _map_recipe(dataset)
    left_behind = find_left_behind(dataset._pipeline, dataset._targets, dataset.columns)
    stale = {name for _, names in left_behind for name in names}
    return dataset.keep([name for name in dataset.columns if name not in stale]) if stale else dataset


def _map_recipe(dataset: Dataset) -> Dataset:
    """Map CIFAR's recipe over thumbnails, ImageNet's over photos and YOLO's over objects. Leave other data alone."""
    spec = dataset.columns.get("image")
    if spec is None or spec.layout != "HWC":
        return dataset
    height, width, channels = spec.shape
    objects = get_object_targets(dataset)
    flip = [RandomHorizontalFlip()] if _can_flip(dataset) else []
    # Other targets may be unable to follow a mosaic.
    if objects and len(objects) == len(dataset._image_targets):
        color = [RandomHSV()] if channels == 3 and spec.dtype == "uint8" else []
        return dataset.map([Mosaic(640), *color, *flip, SanitizeBoundingBoxes(min_size=2), ToTensor()])
    crop = (
        # Reflecting needs no fill, which a mask may lack.
        RandomCrop(
            (height, width), padding=4, padding_mode="reflect" if dataset._image_targets else "constant"
        )
        if height and width and _has_thumbnails(dataset) and not objects
        else RandomResizedCrop(224)
    )
    mean, std = _IMAGENET_MEAN_STD if channels == 3 else ((0.5,), (0.25,))
    scaling = [ConvertImageDtype()] if spec.dtype.kind in "iu" and spec.dtype != "uint8" else []
    return dataset.map([crop, *flip, ToTensor(), *scaling, Normalize(mean, std)])


def _has_thumbnails(dataset: Dataset) -> bool:
    """Whether all images are small and of one size, as in CIFAR and MNIST."""
    spec = dataset.columns.get("image")
    return spec is not None and all(side and side <= _MAX_THUMBNAIL_SIDE for side in spec.shape)


def _can_flip(dataset: Dataset) -> bool:
    """Whether a flip keeps the targets right. It does not for keypoints whose pairs are unknown."""
    targets = get_object_targets(dataset)
    unpaired = (dataset.columns[name] for name, target in targets.items() if target.flip_pairs is None)
    return not any(isinstance(spec, ObjectsSpec) and "keypoints" in spec.fields for spec in unpaired)
