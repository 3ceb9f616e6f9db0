"""A picture of some samples: each original, and what the steps make of it."""

import contextlib
import io
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes
from feedline.batch.context import hash_key
from feedline.batch.objects import Annotations, starts_of
from feedline.core.errors import DataError, printable, warn
from feedline.core.files import replacing
from feedline.core.spec import Array, is_image
from feedline.engine.columns import (
    as_pixels,
    class_name,
    image_column,
    is_plain_decoding,
    label_column,
    label_of,
    may_be_image,
    values_of,
    with_decoding,
)
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source, loaded
from feedline.interop.dataset_json import apply_file
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import PATHS, FittingStep, MaskReader, files_of
from feedline.ops.targets import Aligned, InstanceNumbers, Mask
from feedline.tools.data import WHOLE, Data, has_own_steps, with_default_recipe
from feedline.tools.drawing import Colour, Marks, Overlay, Scaling, scaling_of
from feedline.tools.scan import OBJECTS, annotations_in, as_stored, objects_in
from feedline.tools.stats import in_sight, masks_in

_MARGIN, _GAP, _GROUP_GAP, _LINE, _WIDEST_KEY = 16, 8, 8, 17, 168
_PAPER, _MAT, _INK, _FAINT = "#ffffff", "#eef0f3", "#14181f", "#5d6673"


SIDE, SIDE_WITH_OBJECTS = 160, 256
_ACROSS, _SAMPLES_ALONE, _SAMPLES_WITH_STEPS = 6, 18, 6
_MAX_TILES, _MAX_IN_A_LEGEND = 2048, 180
_NO_LABEL = "no label"
_PLAIN = Options(fuse=False)  # the same values, with no kernel to compile


DEFAULT_OUTPUT = Path("preview.png")
_SOFTWARE = "feedline"


class Tile(NamedTuple):
    image: Image.Image
    caption: str
    detail: str
    stands_out: bool = False


def grid(
    title: str,
    groups: Sequence[Sequence[Tile]],
    side: int,
    groups_across: int,
    legend: Sequence[tuple[Colour, str]] = (),
) -> Image.Image:
    """Groups of equal length, each side by side. No image is larger than `side`."""
    font, small = ImageFont.load_default(14), ImageFont.load_default(12)
    across, down = min(groups_across, len(groups)), -(-len(groups) // groups_across)
    tile_width, tile_height = side + _GAP, side + 2 * _LINE + 2 * _GAP
    group_width = len(groups[0]) * tile_width + _GROUP_GAP
    width = across * group_width - _GAP - _GROUP_GAP
    heading = textwrap.wrap(printable(title), width // 8, max_lines=3, placeholder=" ...")
    first = _MARGIN + len(heading) * _LINE + _GAP
    key_width = min(tile_width, _WIDEST_KEY)
    last, keys_across = first + down * tile_height, (width + _GAP) // key_width
    footer = -(-len(legend) // keys_across) * _LINE + _MARGIN * bool(legend)
    page = Image.new("RGB", (width + 2 * _MARGIN, last + footer), _PAPER)
    draw = ImageDraw.Draw(page)
    for number, (colour, name) in enumerate(legend):
        left, top = _MARGIN + number % keys_across * key_width, last + number // keys_across * _LINE
        draw.rectangle((left, top + 2, left + 11, top + 13), colour, _FAINT)
        draw.text((left + _LINE, top), _fitted(name, small, key_width - _GAP - _LINE), _INK, small)
    for number, line in enumerate(heading):
        draw.text((_MARGIN, _MARGIN + number * _LINE - 4), line, _INK, font)
    for number, group in enumerate(groups):
        top = first + number // across * tile_height
        for place, (image, caption, detail, stands_out) in enumerate(group):
            left = _MARGIN + number % across * group_width + place * tile_width
            page.paste(_MAT, (left, top, left + side, top + side))
            page.paste(image, (left + (side - image.width) // 2, top + (side - image.height) // 2))
            draw.text(
                (left, top + side + 2), _fitted(caption, font, side), _INK if stands_out else _FAINT, font
            )
            draw.text((left, top + side + 2 + _LINE), _fitted(detail, small, side), _FAINT, small)
    return page


def _fitted(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    text = printable(text[:width])
    shortened = (text, *(f"{text[:length]}..." for length in reversed(range(len(text)))))
    return next(each for each in shortened if font.getlength(each) <= width)


def preview(
    dataset: Dataset,
    title: str,
    *,
    column: str | None = None,
    samples: int | None = None,
    epochs: int = 5,
    seed: int = 0,
) -> tuple[Image.Image, list[int]]:
    """The page and its rows. The draws are those of the first epochs of an unshuffled Loader with this seed."""
    pipeline = dataset._pipeline
    if not len(pipeline):
        raise DataError("The dataset has no rows, so there is nothing to show")
    changed = [
        name for name in (_images(dataset) if column is None else [column]) if _is_changed(pipeline, name)
    ]
    shown = changed[0] if changed else image_column(pipeline.columns, column)
    tiles = _Tiles(dataset, seed)
    steps = [step for name in changed for step in pipeline.lineage(name, 0).steps]
    epochs = max(epochs // sum(map(tiles.count, changed)), 1) if any(step.random for step in steps) else 0
    views = [(name, epoch) for epoch in range(epochs or 1) for name in changed]
    rows = _spread_rows(len(pipeline), samples or (_SAMPLES_WITH_STEPS if views else _SAMPLES_ALONE), seed)
    across = tiles.count(shown) + sum(tiles.count(name) for name, _ in views)
    if (count := len(rows) * across) > _MAX_TILES:
        raise ValueError(
            f"That is {count:,} images, and a picture holds {_MAX_TILES:,}. Ask for fewer samples"
        )
    lines = []
    for row in rows:
        lines.append(line := tiles.originals(shown, row))
        for name, epoch in views:
            words = [name] * (changed != ["image"]) + [f"epoch {epoch}"] * bool(epochs)
            line += tiles.results(name, row, epoch, ", ".join(words) or "after the steps")
    return grid(title, lines, tiles.side, max(_ACROSS // across, 1), tiles.legend()), rows


class _Tiles:
    """The tiles of a column. The image has one under each mask, and then one for each aligned image.

    Objects are drawn on the image's own tiles.
    """

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self._pipeline, self._classes, self._seed = dataset._pipeline, dataset._classes, seed
        self._masks, self._overlay = masks_in(dataset), Overlay(dataset._classes)
        self._objects, self._marks = objects_in(dataset), Marks(dataset._classes)
        targets = {name: each.target for name, each in dataset._followers.items()}
        self._maps = {
            name: each.stride for name, each in targets.items() if isinstance(each, InstanceNumbers)
        }
        self._beside = [
            name
            for name, each in targets.items()
            if isinstance(each, Mask | Aligned) and name not in self._masks
        ]
        self.side = SIDE_WITH_OBJECTS if self._objects else SIDE

    def legend(self) -> list[tuple[Colour, str]]:
        return [*self._overlay.legend(), *self._marks.legend()][:_MAX_IN_A_LEGEND]

    def count(self, name: str) -> int:
        return max(len(self._masks), 1) + len(self._beside) if name == "image" else 1

    def originals(self, name: str, row: int) -> list[Tile]:
        if targets := [*self._masks, *self._beside, *self._objects]:
            _read_all(self._pipeline, targets, row)  # so that a bad pair is refused by the names of its files
        image, size = original(self._pipeline, name, row, self.side)
        caption = _caption(self._pipeline, self._classes, row)
        if caption == _NO_LABEL and targets:
            caption = os.path.basename(self._pipeline.origin(row) or "image")
        tile = Tile(image, caption, f"row {row}, original {size}", stands_out=True)
        if name != "image":
            return [tile]
        masks = {each: _original_mask(self._pipeline, each, row, size) for each in self._masks}
        objects = {
            each: found for each in self._objects if (found := self._original_objects(each, row, size))
        }
        beside = ((each, *original(self._pipeline, each, row, self.side)) for each in self._beside)
        return [
            *(self._marked(each, objects, {}) for each in self._overlaid(tile, masks)),
            *(Tile(own, each, f"original {size}") for each, own, size in beside),
        ]

    def results(self, name: str, row: int, epoch: int, caption: str) -> list[Tile]:
        def tile(name: str, caption: str) -> Tile:
            image, size = picture(self._pipeline, name, row, self.side, self._seed, epoch)
            return Tile(image, caption, size)

        if name != "image":
            return [tile(name, caption)]
        masks, columns, maps = (
            {each: _read(self._pipeline, each, row, self._seed, epoch) for each in names}
            for names in (self._masks, self._objects, self._maps)
        )
        objects = {each: annotations_in(column) for each, column in columns.items()}
        return [
            *(self._marked(each, objects, maps) for each in self._overlaid(tile(name, caption), masks)),
            *(tile(each, each) for each in self._beside),
        ]

    def _original_objects(self, name: str, row: int, size: str) -> Annotations | None:
        """None if steps made the image that they fit."""
        if (source := as_stored(self._pipeline, name)) is None:
            return None
        objects = in_sight(annotations_in(_read(source, OBJECTS, row)))
        return objects if "{}x{}".format(*objects.sizes[0]) == size else None

    def _marked(self, tile: Tile, objects: Mapping[str, Annotations], maps: Mapping[str, Column]) -> Tile:
        """An instance map is drawn with the objects that it was made from, or alone if those were dropped."""
        image, unused = tile.image, {self._stored_name(name): name for name in maps}
        for name, each in objects.items():
            numbers = None
            if own := unused.pop(self._stored_name(name), None):
                (height, width), stride = each.sizes[0], self._maps[own]
                numbers = _plane(maps[own]).repeat(stride, 0).repeat(stride, 1)[:height, :width]
            image = self._marks.over(image, each, self._objects[name].flip_pairs, numbers)
        for column in map(maps.__getitem__, unused.values()):
            none = Annotations(starts_of([0]), {"boxes": np.empty((0, 4))}, image_sizes(column))
            image = self._marks.over(image, none, numbers=_plane(column))
        count = sum(len(each.boxes) for each in objects.values())
        words = f", {count} object{'s' * (count != 1)}" * bool(objects)
        return tile._replace(image=image, detail=tile.detail + words)

    def _stored_name(self, name: str) -> str:
        return self._pipeline.lineage(name, 0).name

    def _overlaid(self, tile: Tile, masks: Mapping[str, Column | None]) -> list[Tile]:
        tiles = []
        for name, column in masks.items():
            own = tile if len(masks) == 1 else tile._replace(caption=f"{name}: {tile.caption}")
            if column is not None:
                own = own._replace(
                    image=self._overlay.over(tile.image, _plane(column), self._masks[name].fill)
                )
            tiles.append(own)
        return tiles or [tile]


def _plane(column: Column) -> Array:
    return np.asarray(values_of(column)[0]).reshape(image_sizes(column)[0])


def _images(dataset: Dataset) -> list[str]:
    return [
        name for name, spec in dataset.columns.items() if is_image(spec) and name not in dataset._followers
    ]


def picture(
    source: Source, name: str, row: int, side: int, seed: int = 0, epoch: int = 0
) -> tuple[Image.Image, str]:
    """One value, with its scaling undone and fitted into a square, and its size in words."""
    column = _read(as_pixels(Pipeline(source), name), name, row, seed, epoch)
    return _shown(column, scaling_of(source.lineage(name, row).steps), side)


def _is_changed(pipeline: Pipeline, name: str) -> bool:
    if name not in pipeline.columns or not is_image(pipeline.columns[name]):
        return False
    return not all(map(is_plain_decoding, pipeline.lineage(name, 0).steps))


def _spread_rows(length: int, count: int, seed: int) -> list[int]:
    """One from each equal part, since rows are often sorted by class."""
    count = min(count, length)
    parts = (range(length * part // count, length * (part + 1) // count) for part in range(count))
    return [part[hash_key("preview", seed, part.start) % len(part)] for part in parts]


def original(pipeline: Pipeline, name: str, row: int, side: int) -> tuple[Image.Image, str]:
    table, stored, index, steps = pipeline.lineage(name, row)
    if steps and isinstance(steps[0], FittingStep) and (decode := steps[0].own_decode):
        content = values_of(_stored_target(table, stored, index).load(Buffers()))[0]
        return _shown(Column([decode(content)], "HWC"), scaling_of(()), side)
    if not may_be_image(table.columns[stored]):  # such as a path, which a user's step opens
        return Image.new("RGB", (1, 1), "white"), str(table.columns[stored])
    source = Pipeline(table)
    if steps and isinstance(op := steps[0].op, Decode) and (op.mode == "raw" or not op.apply_exif):
        source = with_decoding(source, stored, replace(op, reduce=False))
    return picture(source, stored, index, side)


def _original_mask(pipeline: Pipeline, name: str, row: int, size: str) -> Column | None:
    """None if steps make it, or make the image fit it."""
    table, stored, index, steps = pipeline.lineage(name, row)
    if not (steps and isinstance(mask := steps[0].op, Mask)):
        return None
    spec = ENCODED if table.columns[stored] == PATHS else table.columns[stored]
    (classes,) = MaskReader(mask).read(_stored_target(table, stored, index), spec, Buffers())
    return Column([classes]) if "{}x{}".format(*classes.shape) == size else None


def _stored_target(table: Source, name: str, row: int) -> Column:
    return files_of(_read(table, name, row), table.columns[name])


def _caption(pipeline: Pipeline, classes: Sequence[str] | None, row: int) -> str:
    source: Source = pipeline
    name = label_column(source.columns)
    if name is None and "label" in source.columns:  # one-hot, perhaps
        source, stored, row, _ = pipeline.lineage("label", row)
        name = stored if label_column({"label": source.columns[stored]}) else None
    if name is None:
        return _NO_LABEL
    label = label_of(values_of(_read(source, name, row))[0])
    word = class_name(label, classes)
    return f"label {label}" if word == str(label) else f"{label}: {word}"


def _read(source: Source, name: str, row: int, seed: int = 0, epoch: int = 0) -> Column:
    return _read_all(source, [name], row, seed, epoch)[name]


def _read_all(
    source: Source, names: Sequence[str], row: int, seed: int = 0, epoch: int = 0
) -> dict[str, Column]:
    plan, rows = Plan(source, names, _PLAIN), np.array([row])
    return loaded(plan.read, plan.make_context(rows, rows, seed, epoch))


def _shown(column: Column, scaling: Scaling, side: int) -> tuple[Image.Image, str]:
    values = values_of(column)[0]
    values = np.moveaxis(values, 0, 2) if column.layout == "CHW" else np.atleast_3d(values)
    height, width, channels = values.shape
    if not values.size:
        raise DataError(f"An image is {column.spec()}, so there is nothing to show")
    if values.dtype != np.uint8:
        values = _as_bytes(values, scaling)
    image = Image.fromarray(values[..., :3] if channels >= 3 else values[..., 0]).convert("RGB")
    if (zoom := side // max(height, width)) > 1:  # whole pixels, so that a shift by one can be seen
        image = image.resize((width * zoom, height * zoom), Image.Resampling.NEAREST)
    image.thumbnail((side, side))
    return image, f"{height}x{width}"


def _as_bytes(values: Array, scaling: Scaling) -> Array:
    """Where the steps do not tell the range, it is 0 to 1, 0 to 255, or else whatever the values span."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    undone = values.shape[2] % len(scaling.scale) == 0
    if undone:
        values = (values - scaling.shift) / scaling.scale
    if not (undone and scaling.from_bytes):
        low, high = values.min(), values.max()
        ranges = ((0, top) for top in (1, 255) if low > -0.01 and high < top + 0.01)
        black, white = next(ranges, (low, high))
        values = (values - black) * 255 / (white - black or 1)
    return np.rint(values).clip(0, 255).astype(np.uint8)


def notebook_png(dataset: Dataset) -> bytes | None:
    """None where there are no images to show, so that the notebook shows the text instead."""
    pipeline, names = dataset._pipeline, _images(dataset)
    if not (names and len(pipeline)):
        return None
    plain = not any(_is_changed(pipeline, name) for name in names)
    try:
        page, _ = preview(dataset, repr(dataset), column=names[0] if plain and "image" not in names else None)
    except DataError as error:
        warn(f"There is no preview: {error}")
        return None
    page.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def find_default_output() -> Path:
    """The file to write when none is named. It may replace an earlier preview, and nothing else."""
    if DEFAULT_OUTPUT.exists():
        with contextlib.suppress(OSError), Image.open(DEFAULT_OUTPUT) as earlier:
            if earlier.info.get("Software") == _SOFTWARE:
                return DEFAULT_OUTPUT
        raise FileExistsError(f"{DEFAULT_OUTPUT} is not a preview, so it is kept. Name a file with --output")
    return DEFAULT_OUTPUT


def _refuse_among_images(path: Path, dataset: Dataset, data: Data | None) -> None:
    """There it could replace one, or become a row the next time that the folder is opened."""
    for files in filter(None, (table.list_files() for table in dataset._pipeline.tables())):
        folders = [os.path.commonpath({*map(os.path.dirname, files)}), *([data.path] if data else [])]
        if inside := [
            each for each in folders if path.resolve().is_relative_to(Path(each).expanduser().resolve())
        ]:
            raise ValueError(
                f"{path} would lie among the images in {inside[0]}. Name a file elsewhere with --output"
            )


def write_preview(
    data: Data | None, split: str | None, pipeline: Path | None, path: Path, **options: Any
) -> dict[str, Any]:
    """`options` are those of `preview`. Says what was written."""
    if data is not None:
        split, dataset = data.one_split(split)
        name = data.name if split == WHOLE else f"{data.name} ({split})"
        if pipeline:
            dataset, title = apply_file(dataset, pipeline), f"{name}, with {pipeline.name}"
        elif has_own_steps(dataset):
            title = name
        else:
            dataset, title = with_default_recipe(dataset), f"{name}, with the usual recipe"
    elif pipeline and not split:
        dataset, title = apply_file(None, pipeline), pipeline.name
    else:
        raise ValueError("Give DATA, or with no --split, a --pipeline file that names its source")
    _refuse_among_images(path, dataset, data)
    page, rows = preview(dataset, f"{title}: {len(dataset):,} rows", **options)
    (notes := PngInfo()).add_text("Software", _SOFTWARE)
    with replacing(path) as temporary:
        page.save(temporary, Image.registered_extensions()[path.suffix.lower()], quality=92, pnginfo=notes)
    return {"path": str(path), "height": page.height, "width": page.width, "rows": rows}
