"""`fl.mask_folder` and `fl.image_pairs`: images that each have a second file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values
from feedline.batch.lazy import Files
from feedline.batch.objects import MASKS, Annotations, Polygons, starts_of
from feedline.core import checks
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.engine.columns import with_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.source import Source
from feedline.ops.decoding import ENCODED, Mode
from feedline.ops.fitting import MaskReader
from feedline.ops.targets import Aligned, Mask, Objects
from feedline.sources.folders.pairing import FileList, Given, Pairs, paired, refuse_archive, side_of
from feedline.sources.folders.table import ImageTable, checked_mode, extensions_for
from feedline.sources.names import parse_name
from feedline.sources.paths import IMAGE_EXTENSIONS, Missing, refuse_missing
from feedline.sources.shards.shard import shared_listings
from feedline.sources.splits import find_only_split
from feedline.sources.tree import Folder

SPEC = ObjectsSpec({"boxes": Spec(np.float32, (4,)), "labels": Spec(np.int64), "masks": MASKS})
_USUAL_VOID = 255

_MASKS_TRIED = 8


def first_with_void(files: Files) -> str | None:
    """The path of a mask that has 255, without the numbers that would count up to it."""
    for row in range(len(files)):
        with suppress(RowError):  # which is reported when its row is read
            (numbers,) = MaskReader(Mask()).read(Column(files).take(np.array([row])), ENCODED, Buffers())
            if numbers.max() == _USUAL_VOID and _USUAL_VOID - 1 not in numbers:
                return os.fsdecode(files.paths[row])
    return None


def objects_in(files: Files, mask: Mask) -> Annotations:
    paths = [*map(os.fsdecode, files.paths)]
    try:
        images = MaskReader(mask).read(Column(files), ENCODED, Buffers())
    except RowError as error:
        raise RowError(error.row, f"in {paths[error.row]}, {error}") from error.__cause__
    if not images:
        return Annotations.of_no_rows(SPEC)
    if mask.fill:
        images = [numbers * (numbers != mask.fill) for numbers in images]
    parts = [Polygons.of_numbers(numbers)[0] for numbers in images]
    outlines = Polygons.concatenated(parts)
    fields = {"boxes": _boxes(outlines), "labels": np.ones(len(outlines), np.int64)}
    sizes = np.array([numbers.shape for numbers in images], np.int64)
    return Annotations(starts_of([*map(len, parts)]), fields, sizes, outlines, paths=paths)


def _boxes(outlines: Polygons) -> Array:
    firsts = outlines.rings[outlines.starts[:-1]]
    ends = [end.reduceat(outlines.points, firsts) for end in (np.minimum, np.maximum)]
    return np.hstack(ends).astype(np.float32)


def mask_folder(
    images: Given,
    masks: Given,
    *,
    classes: Sequence[str] | None = None,
    values: Mapping[Any, int] | str | None = None,
    fill: int | None = None,
    instances: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """Images and their masks, with the columns `image`, `mask` and `path`.

    Files pair by name, less the extension and an ending that all of one side share, such as `_mask`.

    Args:
        images: A folder, a glob or a list of files.
        masks: Likewise.
        classes: The name of each class number.
        values: A dict from stored values or RGB colours to classes, or "binary" for masks of 0 and 255.
        fill: The class of new area, such as 255 for "ignore". Without one, a step that adds area is refused.
        instances: Each number but 0 and `fill` is an object of class 1, and `objects` takes the place of `mask`.
        missing: "skip" leaves out the images that have no partner or cannot be read, which are otherwise an error.
    """
    mask, names = Mask(fill, values), None if classes is None else checks.class_names(classes)
    if checks.flag("instances", instances) and names is not None and len(names) != 2:
        raise ValueError(
            'With instances=True, classes names the background and the objects, as in ["background", "person"]'
        )
    pairs = _pair(images, "masks", masks, missing)
    arguments = {
        "classes": names,
        "values": mask.values,
        "fill": mask.fill,
        "instances": instances,
        "missing": missing,
    }
    call = "mask_folder", {"images": pairs.images.given, "masks": pairs.partners.given, **arguments}
    if instances:
        return make_dataset(
            InstanceTable(pairs, mask),
            classes=names or ("background", "object"),
            call=call,
            decode=["image"],
            targets={"objects": Objects("xyxy")},
        )
    table = PairTable("mask folder", "mask", pairs)
    return make_dataset(table, classes=names, call=call, decode=["image"], targets={"mask": mask})


def image_pairs(
    images: Given,
    targets: Given,
    *,
    interpolation: str | None = None,
    mode: Mode = "RGB",
    missing: Missing = "error",
) -> Dataset:
    """Images and others of the same scenes, with the columns `image`, `target` and `path`.

    Files pair as in `fl.mask_folder`. The targets may all be one whole multiple of their images' size.

    Args:
        images: A folder, a glob or a list of files.
        targets: Likewise.
        interpolation: How targets are resampled, such as "nearest" for depth. By default as their images are.
        mode: "L" is grey. "raw" keeps the stored values, with the dtype and channels of each side's first file.
        missing: "skip" leaves out the images that have no partner or cannot be read, which are otherwise an error.
    """
    aligned, mode = Aligned(interpolation), checked_mode(mode)
    pairs = _pair(images, "targets", targets, missing, extensions_for(mode))
    arguments = {"interpolation": aligned.interpolation, "mode": mode, "missing": missing}
    call = "image_pairs", {"images": pairs.images.given, "targets": pairs.partners.given, **arguments}
    table = PairTable("image pairs", "target", pairs)
    pipeline = with_decoding(Pipeline(table), "image", table.decoding(mode))
    pipeline = with_decoding(pipeline, "target", table.partners.decoding(mode))
    return make_dataset(pipeline, call=call, targets={"target": aligned})


@shared_listings()
def _pair(
    images: Given,
    argument: str,
    partners: Given,
    missing: Missing,
    extensions: tuple[str, ...] = IMAGE_EXTENSIONS,
) -> Pairs:
    sides = side_of("images", images, extensions), side_of(argument, partners, extensions)
    ours, theirs = (
        Folder.at(side.given) if isinstance(side.given, str) else None for side in map(refuse_archive, sides)
    )
    if ours:
        find_only_split(
            ours,
            f"Pass the folder of one, or join them with a glob such as {os.path.join(ours.given, '**', '*')!r}",
        )
    pairs = paired(*sides)
    # A list, a glob or one split's folder may well leave out some images of the partners.
    is_whole = ours and parse_name(ours.name).split == (theirs and parse_name(theirs.name).split)
    problems = list_unpaired(pairs.lone_images, argument[:-1]) | (
        list_unpaired(pairs.lone_partners, "image") if is_whole else {}
    )
    refuse_missing({**sides[0].unreadable, **problems}, missing)
    return pairs


def list_unpaired(side: FileList, partner: str) -> dict[str, str]:
    return dict.fromkeys(side.paths(), f"it has no {partner}. Add that, or remove the file.")


class PairTable(ImageTable):
    """The partners are the column `name`."""

    def __init__(self, kind: str, name: str, pairs: Pairs) -> None:
        images, partners = pairs.images, pairs.partners
        title = f"{kind} {os.path.basename(images.folder)}"
        super().__init__(title, images.folder, images.prefix, images.names, None)
        self.columns = {"image": Spec(bytes), name: Spec(bytes), "path": Spec(str)}
        self.partners = ImageTable(title, partners.folder, partners.prefix, partners.names, None)
        self._name, self.taken = name, partners
        self.unpaired = list_unpaired(pairs.lone_partners, "image")

    def read(self, name: str, indices: Array) -> Values:
        return self.partners.read("image", indices) if name == self._name else super().read(name, indices)

    def identity(self) -> str:
        return f"{super().identity()} with {self.partners.identity()}"


class InstanceTable(PairTable):
    """Masks are read, and their objects found, for each batch."""

    def __init__(self, pairs: Pairs, mask: Mask) -> None:
        super().__init__("mask folder", "mask", pairs)
        self.columns = {"image": Spec(bytes), "objects": SPEC, "path": Spec(str)}
        self._mask = mask
        some = np.unique(np.linspace(0, len(self) - 1, _MASKS_TRIED, dtype=np.int64))
        if mask == Mask() and (path := first_with_void(self._files(some))):
            raise DataError(
                f"{path} holds 255, which would be one object. If it marks borders or pixels "
                "to ignore, as in Pascal VOC, pass fill=255. If it is an object, say so with fill=0"
            )

    def read(self, name: str, indices: Array) -> Values:
        return (
            objects_in(self._files(indices), self._mask) if name == "objects" else super().read(name, indices)
        )

    def identity(self) -> str:
        but = f" but {self._mask.fill}" if self._mask.fill else ""
        return f"{super().identity()} as objects by {self._mask.values}{but}"

    def _files(self, indices: Array) -> Files:
        files = self.partners.read("image", indices)
        assert isinstance(files, Files)
        return files


def unpaired(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """The files that lack a partner: the path of each, and what is wrong."""
    return (each for table in _tables(dataset._pipeline) for each in table.unpaired.items())


def partners_of(dataset: Dataset) -> Iterator[str]:
    """The paths of those that it took: the second files of pairs, or else the images."""
    for table in _tables(dataset._pipeline):
        yield from (
            table.taken.paths() if isinstance(table, PairTable) else map(table.origin, range(len(table)))
        )


def _tables(source: Source) -> list[ImageTable]:
    if isinstance(source, ImageTable):
        return [source]
    return [table for child in source.children for table in _tables(child)]
