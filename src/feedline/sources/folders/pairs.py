"""`fl.mask_folder` and `fl.image_pairs`: images that each have a second file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values
from feedline.batch.objects import MASKS, Annotations, Polygons, counts_to_starts
from feedline.core import checks
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.engine.columns import add_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.source import Source
from feedline.ops.decoding import ENCODED, DecodeMode
from feedline.ops.fitting import MaskReader
from feedline.ops.targets import Aligned, Mask, Objects
from feedline.sources.folders.pairing import (
    FileList,
    FilesLike,
    Pairs,
    make_file_list,
    pair_files,
    refuse_archive,
)
from feedline.sources.folders.table import ImageTable, check_mode, get_extensions
from feedline.sources.names import parse_name
from feedline.sources.paths import IMAGE_EXTENSIONS, Missing, refuse_missing
from feedline.sources.shards.shard import shared_listings
from feedline.sources.splits import find_only_split
from feedline.sources.tree import Folder

_INSTANCE_SPEC = ObjectsSpec({"boxes": Spec(np.float32, (4,)), "labels": Spec(np.int64), "masks": MASKS})
_USUAL_VOID = 255
_MASKS_TRIED = 8


def mask_folder(
    images: FilesLike,
    masks: FilesLike,
    *,
    classes: Sequence[str] | None = None,
    values: Mapping[Any, int] | str | None = None,
    fill: int | None = None,
    instances: bool = False,
    missing: Missing = "error",
    mode: DecodeMode = "RGB",
) -> Dataset:
    """Open images and their masks, with the columns `image`, `mask` and `path`.

    Files pair by name, less the extension and an ending that all of one kind share, such as `_mask`.

    Args:
        images: The images, as a folder, a glob or a list of files.
        masks: The masks, as a folder, a glob or a list of files.
        classes: The name of each class number. With `instances`, the names of the background and of the objects.
        values: A dict from stored values or RGB colours to class numbers, or "binary" for masks of 0 and 255.
        fill: The class number of new area, such as the loss's `ignore_index` of 255. Without one, a step that adds
            area is refused.
        instances: If True, each number but 0 and `fill` is an object of class 1, and `objects` replaces `mask`.
        missing: "error" refuses images that have no mask or cannot be read, and masks that have no image. "skip"
            leaves them out.
        mode: How the images are decoded: "RGB", "L" for grey, or "raw", as for `fl.image_folder`.

    Examples:
        >>> import feedline as fl
        >>> sample = fl.mask_folder("scenes/images", "scenes/masks", fill=255)[0]
        >>> sample["mask"].shape == sample["image"].shape[:2]
        True

    Notes:
        If no files pair by their relative names, the folders are left out of the names. Masks of images that a glob
        or a list leaves out are not missing.

        A palette file gives its indices, and a grey one its numbers. "binary" also reads JPEG masks. A stored value
        that `values` lacks is an error, and so are masks of only 0 and 255 without it.
    """
    mask, mode = Mask(fill, values), check_mode(mode)
    classes = None if classes is None else checks.require_class_names(classes)
    if checks.require_bool("instances", instances) and classes is not None and len(classes) != 2:
        raise ValueError(
            'With instances=True, classes names the background and the objects, as in ["background", "person"]'
        )
    pairs = _list_pairs(images, "masks", masks, missing)
    options: dict[str, object] = {"classes": classes, "values": mask.values, "fill": mask.fill}
    options |= {"instances": instances, "missing": missing, "mode": mode}
    call = "mask_folder", {"images": pairs.images.given, "masks": pairs.targets.given, **options}
    table = _InstanceTable(pairs, mask) if instances else PairTable("mask folder", "mask", pairs)
    pipeline = add_decoding(Pipeline(table), "image", table.make_decoder(mode))
    if instances:
        classes = classes or ("background", "object")
        return make_dataset(pipeline, classes=classes, call=call, targets={"objects": Objects("xyxy")})
    return make_dataset(pipeline, classes=classes, call=call, targets={"mask": mask})


def image_pairs(
    images: FilesLike,
    targets: FilesLike,
    *,
    interpolation: str | None = None,
    mode: DecodeMode = "RGB",
    missing: Missing = "error",
) -> Dataset:
    """Open images and target images of the same scenes, with the columns `image`, `target` and `path`.

    Files pair as in `fl.mask_folder`. The targets may all be one whole multiple of their images' size.

    Args:
        images: The images, as a folder, a glob or a list of files.
        targets: The target images, as a folder, a glob or a list of files.
        interpolation: How targets are resampled, such as "nearest" for depth. By default as their images are.
        mode: "RGB", "L" for grey, or "raw" to keep the stored values, with the dtype and channels of the first image
            and of the first target.
        missing: "error" refuses images that have no target or cannot be read, and targets that have no image.
            "skip" leaves them out.
    """
    aligned, mode = Aligned(interpolation), check_mode(mode)
    pairs = _list_pairs(images, "targets", targets, missing, get_extensions(mode))
    options = {"interpolation": aligned.interpolation, "mode": mode, "missing": missing}
    call = "image_pairs", {"images": pairs.images.given, "targets": pairs.targets.given, **options}
    table = PairTable("image pairs", "target", pairs)
    pipeline = add_decoding(Pipeline(table), "image", table.make_decoder(mode))
    pipeline = add_decoding(pipeline, "target", table.target_table.make_decoder(mode))
    return make_dataset(pipeline, call=call, targets={"target": aligned})


class PairTable(ImageTable):
    """Image files, with each one's mask or target file in the column `target_column`."""

    def __init__(self, kind: str, target_column: str, pairs: Pairs) -> None:
        images, targets = pairs.images, pairs.targets
        title = f"{kind} {os.path.basename(images.folder)}"
        super().__init__(title, images.folder, images.prefix, images.names, None)
        self.columns = {"image": Spec(bytes), target_column: Spec(bytes), "path": Spec(str)}
        self.target_table = ImageTable(title, targets.folder, targets.prefix, targets.names, None)
        self.unpaired = describe_unpaired(pairs.unpaired_targets, "image")
        self._target_column = target_column

    def read(self, name: str, indices: Array) -> Values:
        if name == self._target_column:
            return self.target_table.get_image_files(indices)
        return super().read(name, indices)

    def identity(self) -> str:
        return f"{super().identity()} with {self.target_table.identity()}"


class _InstanceTable(PairTable):
    """Images whose masks number their objects. The masks are read, and the objects traced, for each batch."""

    def __init__(self, pairs: Pairs, mask: Mask) -> None:
        super().__init__("mask folder", "mask", pairs)
        self.columns = {"image": Spec(bytes), "objects": _INSTANCE_SPEC, "path": Spec(str)}
        self._mask = mask
        if mask == Mask():
            self._refuse_void()

    def read(self, name: str, indices: Array) -> Values:
        return self._read_objects(indices) if name == "objects" else super().read(name, indices)

    def identity(self) -> str:
        exception = f" but {self._mask.fill}" if self._mask.fill else ""
        return f"{super().identity()} as objects by {self._mask.values}{exception}"

    def _refuse_void(self) -> None:
        """Raise if a sampled mask has 255, without the numbers that would count up to it."""
        for row in np.unique(np.linspace(0, len(self) - 1, _MASKS_TRIED, dtype=np.int64)).tolist():
            files, has_void = self.target_table.get_image_files(np.array([row])), False
            with suppress(RowError):  # which is reported when its row is read
                (numbers,) = MaskReader(Mask()).read(Column(files), ENCODED, Buffers())
                has_void = numbers.max() == _USUAL_VOID and _USUAL_VOID - 1 not in numbers
            if has_void:
                raise DataError(
                    f"{self.target_table.origin(row)} holds 255, which would be one object. If it marks borders or "
                    "pixels to ignore, as in Pascal VOC, pass fill=255. If it is an object, say so with fill=0"
                )

    def _read_objects(self, indices: Array) -> Annotations:
        files = self.target_table.get_image_files(indices)
        paths = [*map(os.fsdecode, files.paths)]
        try:
            masks = MaskReader(self._mask).read(Column(files), ENCODED, Buffers())
        except RowError as error:
            raise RowError(error.row, f"in {paths[error.row]}, {error}") from error.__cause__
        if not masks:
            return Annotations.empty(_INSTANCE_SPEC)
        if self._mask.fill:
            masks = [numbers * (numbers != self._mask.fill) for numbers in masks]
        by_image = [Polygons.from_instance_map(numbers)[0] for numbers in masks]
        polygons = Polygons.concat(by_image)
        first_points = polygons.rings[polygons.starts[:-1]]
        corners = [extreme.reduceat(polygons.points, first_points) for extreme in (np.minimum, np.maximum)]
        boxes: Array = np.hstack(corners).astype(np.float32)
        fields = {"boxes": boxes, "labels": np.ones(len(polygons), np.int64)}
        sizes = np.array([numbers.shape for numbers in masks], np.int64)
        return Annotations(counts_to_starts([*map(len, by_image)]), fields, sizes, polygons, paths=paths)


def describe_unpaired(files: FileList, lacking: str) -> dict[str, str]:
    """Map each file's path to a message that it has no `lacking`, such as "mask"."""
    return dict.fromkeys(files.iter_paths(), f"it has no {lacking}. Add that, or remove the file.")


def list_unpaired_files(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """Yield the path of each file that lacks a counterpart, and what is wrong with it."""
    for table in _list_image_tables(dataset._pipeline):
        yield from table.unpaired.items()


def list_used_files(dataset: Dataset) -> Iterator[str]:
    """Yield the paths of a dataset's masks or targets, or of its images if it has no second files."""
    for table in _list_image_tables(dataset._pipeline):
        yield from (table.target_table if isinstance(table, PairTable) else table).list_files()


def _list_image_tables(source: Source) -> list[ImageTable]:
    if isinstance(source, ImageTable):
        return [source]
    return [table for child in source.children for table in _list_image_tables(child)]


@shared_listings()
def _list_pairs(
    images: FilesLike,
    argument: str,
    targets: FilesLike,
    missing: Missing,
    extensions: tuple[str, ...] = IMAGE_EXTENSIONS,
) -> Pairs:
    """List and pair the files, and apply `missing` to those left over. `argument` is "masks" or "targets"."""
    image_list = make_file_list("images", images, extensions)
    target_list = make_file_list(argument, targets, extensions)
    image_folder, target_folder = _get_folder(image_list), _get_folder(target_list)
    if image_folder:
        pattern = os.path.join(image_folder.given, "**", "*")
        find_only_split(image_folder, f"Pass the folder of one, or join them with a glob such as {pattern!r}")
    pairs = pair_files(image_list, target_list)
    problems = dict(image_list.unreadable)
    problems |= describe_unpaired(pairs.unpaired_images, argument.removesuffix("s"))
    # A list, a glob or one split's folder may well leave out the images of some targets.
    target_split = parse_name(target_folder.name).split if target_folder else None
    if image_folder and parse_name(image_folder.name).split == target_split:
        problems |= describe_unpaired(pairs.unpaired_targets, "image")
    refuse_missing(problems, missing)
    return pairs


def _get_folder(files: FileList) -> Folder | None:
    """Return the folder on disk that the files were given as, or None for a glob or a list."""
    refuse_archive(files)
    return Folder.from_path(files.given) if isinstance(files.given, str) else None
