"""Datasets in YOLO's layout: a text file of objects for each image."""

import os
import warnings
from contextlib import suppress
from functools import reduce
from pathlib import Path

from feedline.core import checks
from feedline.core.errors import DataError, listing
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.sources.detection.flaws import Flaws
from feedline.sources.detection.table import AnnotatedTable
from feedline.sources.detection.yolo_config import YAML, Config, config_of
from feedline.sources.detection.yolo_files import Finder, label_folders
from feedline.sources.detection.yolo_labels import LabelReader
from feedline.sources.folders.layouts import has_masks
from feedline.sources.folders.table import Names
from feedline.sources.format import Format
from feedline.sources.paths import PathLike, contents, existing
from feedline.sources.splits import SPLIT_WORDS, SPLITS
from feedline.targets.kinds import Objects


def yolo(
    path: PathLike,
    split: str = "train",
    *,
    masks: bool = False,
    keypoints: bool = False,
    background: bool = False,
) -> Dataset:
    """YOLO's boxes, polygons or poses, with the columns `image`, `objects` and `path`.

    An image whose label file is missing or empty has no objects. Oriented boxes are not supported.

    Args:
        path: The YAML file or its folder, or a folder with `images` and `labels`, or one in Darknet's layout.
        split: "train", "val" or "test".
        masks: Give each object's polygon as `masks`.
        keypoints: Give `keypoints`, as the YAML's kpt_shape and flip_idx describe them.
        background: Add 1 to every label, so that 0 is the background, as an R-CNN needs.
    """
    split = checks.one_of("split", SPLIT_WORDS.get(split, split) if isinstance(split, str) else split, SPLITS)
    flags = {"masks": masks, "keypoints": keypoints, "background": background}
    flags = {name: checks.flag(name, value) for name, value in flags.items()}
    config = _config(path)
    if split not in config.splits:
        raise FileNotFoundError(
            f"Looked for the split {split!r} in {config.source}. It has {listing(config.splits)}."
        )
    if keypoints and not config.pose:
        raise DataError(
            f"{config.source} has no kpt_shape, such as [17, 3]. Add that, or leave keypoints=True out"
        )
    finder, flaws = Finder(config), Flaws(f"the split {split!r} of {config.source}")
    files = finder.labels(images := finder.images(split))
    unpaired = _unpaired(finder, images, files, flaws)
    if not any(files) and split != "test":
        raise DataError(
            f"None of the {len(images):,} images for {split} in {config.source} has labels. Those of {images[0]} "
            f"would be a .txt file of its name in {listing(label_folders(os.path.dirname(images[0])))}. "
            "For the images alone, use fl.image_folder"
        )
    reader = LabelReader(images, files, config.names.keys() or None, config.pose, masks, keypoints, flaws)
    objects = reader.read()
    if not len(objects.boxes):
        flaws.add("images, which are all, have no objects", images[0], len(images))
    flaws.tell()
    classes = [config.names.get(number, str(number)) for number in range(max(config.names, default=-1) + 1)]
    if background:
        objects = objects.with_fields({"labels": objects.fields["labels"] + 1})
        classes = classes and ["background", *classes]
    folder = os.path.join(os.path.normpath(config.folder), "")
    prefix = _as_given(path, folder) if all(image.startswith(folder) for image in images) else None
    names = Names(images if prefix is None else (image[len(folder) :] for image in images))
    table = AnnotatedTable(f"YOLO {config.folder.name} {split}", folder, prefix or "", names, objects)
    table.repeats = reader.repeats
    table.unpaired = unpaired
    return dataset_of(
        table,
        classes=classes or None,
        call=("yolo", {"path": os.fspath(path), "split": split, **flags}),
        decode=["image"],
        targets={
            "objects": Objects("xyxy", normalized=True, flip_pairs=config.flip_pairs if keypoints else None)
        },
        is_upright=True,
    )


def _config(path: PathLike) -> Config:
    if config := config_of(top := existing(path, "a YOLO dataset")):
        return config
    raise FileNotFoundError(
        f"Looked for a data.yaml, for images beside labels, or for Darknet's obj.names in {top}. "
        f"It holds {contents(top)}."
    )


def _as_given(path: PathLike, folder: str) -> str:
    """Relative, if the user's path was."""
    if os.path.isabs(os.path.expanduser(path)):
        return folder
    return os.path.join(os.path.relpath(folder), "").removeprefix(f".{os.sep}")


def _unpaired(finder: Finder, images: list[str], files: list[str | None], flaws: Flaws) -> dict[str, str]:
    lone = finder.lone_labels(files)
    for what, paths in ("label files have no image", lone), ("listed images are not there", finder.absent):
        flaws.add(f"{what}, and are left out", "".join(paths[:1]), len(paths))
    unlabelled = [image for image, file in zip(images, files, strict=True) if not file]
    return {
        **dict.fromkeys(
            unlabelled, "it has no label file, so it is background. If that is meant, add an empty one."
        ),
        **dict.fromkeys(lone, "it has no image. Add that, or remove the file."),
        **dict.fromkeys(finder.absent, "it is listed, but is not there. Add it, or remove its line."),
    }


def _splits(path: PathLike) -> tuple[str, ...]:
    """Roboflow's YAML names all three, whichever were exported."""
    config = _config(path)
    named = tuple(split for split in SPLITS if split in config.splits)
    return tuple(filter(Finder(config).has, named)) or named


def open_yolo(path: PathLike, split: str | None, *, masks: bool = False, keypoints: bool = False) -> Dataset:
    wanted = _splits(path) if split == "all" else [split or "train"]
    return reduce(Dataset.concat, [yolo(path, each, masks=masks, keypoints=keypoints) for each in wanted])


def _recognises(path: Path) -> bool:
    """Classes and masks are described by such YAML files too, so a folder must show some labels."""
    if not path.is_dir():
        return path.suffix.lower() in YAML
    try:
        config = config_of(path)
    except DataError:  # which opening reports, unless this is something else
        return any(
            any(path.glob(f"{each}/*.txt")) for each in ("labels", "labels/*", "*/labels")
        ) and not has_masks(path)
    if config is None or has_masks(path):
        return False
    finder = Finder(config)
    for split in config.splits:
        with suppress(DataError, OSError), warnings.catch_warnings(action="ignore"):
            if any(finder.labels(finder.images(split))):
                return True
    return False


FORMAT = Format("YOLO", yolo, open_yolo, _splits, recognises=_recognises)
