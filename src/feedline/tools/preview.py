"""A picture of some samples: each original, and what the steps make of it."""

import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes
from feedline.batch.context import hash_key
from feedline.batch.objects import Annotations, counts_to_starts
from feedline.core.errors import DataError, warn
from feedline.core.files import atomic_write
from feedline.core.spec import Array, is_image
from feedline.engine.columns import (
    add_decoding,
    choose_image_column,
    ensure_decoded,
    find_label_column,
    get_values,
    is_plain_decoding,
    may_be_image,
    to_label,
)
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import PATHS, MaskReader, ReadTarget, paths_to_files
from feedline.ops.step import Step
from feedline.ops.targets import Aligned, InstanceNumbers, Mask
from feedline.tools.data import UNSPLIT, DataArgument, apply_pipeline, has_own_steps, with_default_recipe
from feedline.tools.drawing import (
    Legend,
    MaskOverlay,
    ObjectOverlay,
    Tile,
    describe_label,
    draw_grid,
    undo_scaling,
)
from feedline.tools.scan import read_rows
from feedline.tools.targets import (
    OBJECTS,
    clip_to_image,
    find_stored_objects,
    get_annotations,
    get_mask_targets,
    get_object_targets,
)

_SIDE, _SIDE_WITH_OBJECTS = 160, 256  # of a tile, in pixels
_TILES_ACROSS = 6
_SAMPLES_WITHOUT_STEPS, _SAMPLES_WITH_STEPS = 18, 6
_MAX_TILES, _MAX_LEGEND_ENTRIES = 2048, 180
_UNFUSED = Options(fuse=False)  # the same values, with no kernel to compile
_DEFAULT_OUTPUT = Path("preview.png")
_SOFTWARE = "feedline"  # the PNG tag by which an earlier preview is recognised


class Thumbnail(NamedTuple):
    image: Image.Image
    size_text: str
    """The full size as HEIGHTxWIDTH, or the spec of a value that is no image."""


def draw_preview(
    dataset: Dataset,
    title: str,
    *,
    column: str | None = None,
    samples: int | None = None,
    epochs: int = 5,
    seed: int = 0,
) -> tuple[Image.Image, list[int]]:
    """Return the picture, and the rows that it shows.

    The random draws are those of the first epochs of an unshuffled Loader with this seed.
    """
    pipeline = dataset._pipeline
    if not len(pipeline):
        raise DataError("The dataset has no rows, so there is nothing to show")
    candidates = _list_image_columns(dataset) if column is None else [column]
    changed = [name for name in candidates if _is_changed(pipeline, name)]
    original = changed[0] if changed else choose_image_column(pipeline.columns, column)
    maker = _TileMaker(dataset, seed)
    is_random = any(step.random for name in changed for step in pipeline.lineage(name, 0).steps)
    epochs = max(epochs // sum(map(maker.count_tiles, changed)), 1) if is_random else 1
    views = [(name, epoch) for epoch in range(epochs) for name in changed]
    rows = _sample_rows(
        len(pipeline), samples or (_SAMPLES_WITH_STEPS if views else _SAMPLES_WITHOUT_STEPS), seed
    )
    tiles_per_row = maker.count_tiles(original) + sum(maker.count_tiles(name) for name, _ in views)
    if (count := len(rows) * tiles_per_row) > _MAX_TILES:
        raise ValueError(
            f"That is {count:,} images, and a picture holds {_MAX_TILES:,}. Ask for fewer samples"
        )
    groups = []
    for row in rows:
        tiles = maker.draw_originals(original, row)
        for name, epoch in views:
            words = [] if changed == ["image"] else [name]
            if is_random:
                words.append(f"epoch {epoch}")
            tiles += maker.draw_results(name, row, epoch, ", ".join(words) or "after the steps")
        groups.append(tiles)
    return draw_grid(
        title, groups, maker.side, max(_TILES_ACROSS // tiles_per_row, 1), maker.make_legend()
    ), rows


def render_notebook_png(dataset: Dataset) -> bytes | None:
    """Return a preview as PNG, or None if there are no images to show, so that a notebook shows text instead."""
    pipeline, names = dataset._pipeline, _list_image_columns(dataset)
    if not (names and len(pipeline)):
        return None
    has_default = "image" in names or any(_is_changed(pipeline, name) for name in names)
    try:
        picture, _ = draw_preview(dataset, repr(dataset), column=None if has_default else names[0])
    except DataError as error:
        warn(f"There is no preview: {error}")
        return None
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_preview(
    data: DataArgument | None, split: str | None, pipeline: Path | None, path: Path, **options: Any
) -> dict[str, Any]:
    """Do the work of `feedline preview`, and return what `--json` prints. `options` go to `draw_preview`."""
    if data is not None:
        split, dataset = data.open_one_split(split)
        title = data.name if split == UNSPLIT else f"{data.name} ({split})"
        if pipeline:
            dataset, title = apply_pipeline(dataset, pipeline), f"{title}, with {pipeline.name}"
        elif not has_own_steps(dataset):
            dataset, title = with_default_recipe(dataset), f"{title}, with the usual recipe"
    elif pipeline and not split:
        dataset, title = apply_pipeline(None, pipeline), pipeline.name
    else:
        raise ValueError("Give DATA, or with no --split, a --pipeline file that names its source")
    _refuse_among_images(path, dataset, data)
    picture, rows = draw_preview(dataset, f"{title}: {len(dataset):,} rows", **options)
    tags = PngInfo()
    tags.add_text("Software", _SOFTWARE)
    with atomic_write(path) as temporary:
        picture.save(temporary, Image.registered_extensions()[path.suffix.lower()], quality=92, pnginfo=tags)
    return {"path": str(path), "height": picture.height, "width": picture.width, "rows": rows}


def find_default_output() -> Path:
    """Return the file to write when none is named. It may replace an earlier preview, and nothing else."""
    if _DEFAULT_OUTPUT.exists():
        with contextlib.suppress(OSError), Image.open(_DEFAULT_OUTPUT) as earlier:
            if earlier.info.get("Software") == _SOFTWARE:
                return _DEFAULT_OUTPUT
        raise FileExistsError(f"{_DEFAULT_OUTPUT} is not a preview, so it is kept. Name a file with --output")
    return _DEFAULT_OUTPUT


def draw_sample(source: Source, name: str, row: int, side: int, seed: int = 0, epoch: int = 0) -> Thumbnail:
    """Draw one image after its steps, with normalising undone, to fit a square of `side` pixels."""
    column = _read(ensure_decoded(Pipeline(source), name), name, row, seed, epoch)
    return _make_thumbnail(column, source.lineage(name, row).steps, side)


def draw_original(pipeline: Pipeline, name: str, row: int, side: int) -> Thumbnail:
    """Draw one image as it is stored, to fit a square of `side` pixels."""
    table, stored_name, index, steps = pipeline.lineage(name, row)
    if steps and isinstance(steps[0], ReadTarget) and (decode := steps[0].own_decode):
        content = get_values(_read_stored_target(table, stored_name, index).load(Buffers()))[0]
        return _make_thumbnail(Column([decode(content)], "HWC"), (), side)
    if not may_be_image(spec := table.columns[stored_name]):  # such as a path, which a user's step opens
        return Thumbnail(Image.new("RGB", (1, 1), "white"), str(spec))
    source = Pipeline(table)
    if steps and isinstance(op := steps[0].op, Decode) and (op.mode == "raw" or not op.apply_exif):
        source = add_decoding(source, stored_name, replace(op, reduce=False))
    return draw_sample(source, stored_name, index, side)


class _TileMaker:
    """Draws the tiles of a dataset's rows, and remembers their classes for the legend.

    `image` gets a tile under each mask, all with its objects drawn on, and then one for each aligned image.
    Any other column gets one tile.
    """

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self._pipeline, self._classes, self._seed = dataset._pipeline, dataset._classes, seed
        self._masks, self._mask_overlay = get_mask_targets(dataset), MaskOverlay(dataset._classes)
        self._objects, self._object_overlay = get_object_targets(dataset), ObjectOverlay(dataset._classes)
        self._map_strides: dict[str, int] = {}  # of instance maps
        self._aligned: list[str] = []
        for name, attached in dataset._image_targets.items():
            if isinstance(attached.target, InstanceNumbers):
                self._map_strides[name] = attached.target.stride
            if isinstance(attached.target, Mask | Aligned) and name not in self._masks:
                self._aligned.append(name)
        self.side = _SIDE_WITH_OBJECTS if self._objects else _SIDE

    def make_legend(self) -> Legend:
        return [*self._mask_overlay.make_legend(), *self._object_overlay.make_legend()][:_MAX_LEGEND_ENTRIES]

    def count_tiles(self, name: str) -> int:
        return max(len(self._masks), 1) + len(self._aligned) if name == "image" else 1

    def draw_originals(self, name: str, row: int) -> list[Tile]:
        pipeline, no_label = self._pipeline, "no label"
        if targets := [*self._masks, *self._aligned, *self._objects]:
            # This refuses a target that does not match its image, by the names of both files.
            read_rows(Plan(pipeline, targets, _UNFUSED), range(row, row + 1))
            no_label = os.path.basename(pipeline.origin(row) or "image")
        image, size = draw_original(pipeline, name, row, self.side)
        caption = _read_label(pipeline, self._classes, row) or no_label
        tile = Tile(image, caption, f"row {row}, original {size}", is_emphasized=True)
        if name != "image":
            return [tile]
        masks = {mask: _read_original_mask(pipeline, mask, row, size) for mask in self._masks}
        objects = {
            column: annotations
            for column in self._objects
            if (annotations := _read_original_objects(pipeline, column, row, size))
        }
        tiles = [self._add_objects(masked, objects, {}) for masked in self._add_masks(tile, masks)]
        for column in self._aligned:
            image, size = draw_original(pipeline, column, row, self.side)
            tiles.append(Tile(image, column, f"original {size}"))
        return tiles

    def draw_results(self, name: str, row: int, epoch: int, caption: str) -> list[Tile]:
        def draw(column: str, caption: str) -> Tile:
            image, size = draw_sample(self._pipeline, column, row, self.side, self._seed, epoch)
            return Tile(image, caption, size)

        def read(column: str) -> Column:
            return _read(self._pipeline, column, row, self._seed, epoch)

        if name != "image":
            return [draw(name, caption)]
        masks = {column: read(column) for column in self._masks}
        objects = {column: get_annotations(read(column)) for column in self._objects}
        maps = {column: read(column) for column in self._map_strides}
        tiles = [
            self._add_objects(tile, objects, maps) for tile in self._add_masks(draw(name, caption), masks)
        ]
        return tiles + [draw(column, column) for column in self._aligned]

    def _add_masks(self, tile: Tile, masks: Mapping[str, Column | None]) -> list[Tile]:
        """Return a copy of the tile under each mask, or the tile itself if there are none."""
        tiles = []
        for name, column in masks.items():
            image = tile.image
            if column is not None:
                image = self._mask_overlay.draw(image, _get_plane(column), self._masks[name].fill)
            caption = tile.caption if len(masks) == 1 else f"{name}: {tile.caption}"
            tiles.append(tile._replace(image=image, caption=caption))
        return tiles or [tile]

    def _add_objects(
        self, tile: Tile, objects: Mapping[str, Annotations], maps: Mapping[str, Column]
    ) -> Tile:
        """Draw objects on a tile. An instance map goes with the objects that it was made from, or else alone."""
        image = tile.image
        unused_maps = {self._pipeline.lineage(name, 0).name: name for name in maps}
        for name, annotations in objects.items():
            instance_map = None
            if map_name := unused_maps.pop(self._pipeline.lineage(name, 0).name, None):
                (height, width), stride = annotations.sizes[0], self._map_strides[map_name]
                instance_map = _get_plane(maps[map_name]).repeat(stride, 0).repeat(stride, 1)[:height, :width]
            image = self._object_overlay.draw(
                image, annotations, self._objects[name].flip_pairs, instance_map
            )
        for map_name in unused_maps.values():
            no_objects = Annotations(
                counts_to_starts([0]), {"boxes": np.empty((0, 4))}, image_sizes(maps[map_name])
            )
            image = self._object_overlay.draw(image, no_objects, instance_map=_get_plane(maps[map_name]))
        count = sum(len(annotations.boxes) for annotations in objects.values())
        counted = f", {count} {'object' if count == 1 else 'objects'}" if objects else ""
        return tile._replace(image=image, detail=tile.detail + counted)


def _list_image_columns(dataset: Dataset) -> list[str]:
    return [
        name
        for name, spec in dataset.columns.items()
        if is_image(spec) and name not in dataset._image_targets
    ]


def _is_changed(pipeline: Pipeline, name: str) -> bool:
    """Whether a column holds images on which steps do more than decode."""
    if name not in pipeline.columns or not is_image(pipeline.columns[name]):
        return False
    return not all(map(is_plain_decoding, pipeline.lineage(name, 0).steps))


def _sample_rows(length: int, count: int, seed: int) -> list[int]:
    """Pick one row from each of `count` equal parts, since rows are often sorted by class."""
    count = min(count, length)
    parts = (range(length * part // count, length * (part + 1) // count) for part in range(count))
    return [part[hash_key("preview", seed, part.start) % len(part)] for part in parts]


def _read(source: Source, name: str, row: int, seed: int = 0, epoch: int = 0) -> Column:
    return read_rows(Plan(source, [name], _UNFUSED), range(row, row + 1), seed, epoch).columns[name]


def _read_stored_target(table: Source, name: str, row: int) -> Column:
    return paths_to_files(_read(table, name, row), table.columns[name])


def _read_original_mask(pipeline: Pipeline, name: str, row: int, size: str) -> Column | None:
    """Read a mask as it is stored. Return None if steps make it, or make the image fit it."""
    table, stored_name, index, steps = pipeline.lineage(name, row)
    if not (steps and isinstance(mask := steps[0].op, Mask)):
        return None
    spec = ENCODED if table.columns[stored_name] == PATHS else table.columns[stored_name]
    (classes,) = MaskReader(mask).read(_read_stored_target(table, stored_name, index), spec, Buffers())
    return Column([classes]) if "{}x{}".format(*classes.shape) == size else None


def _read_original_objects(pipeline: Pipeline, name: str, row: int, size: str) -> Annotations | None:
    """Read objects as they are stored. Return None if steps made the image that they fit."""
    if (source := find_stored_objects(pipeline, name)) is None:
        return None
    objects = clip_to_image(get_annotations(_read(source, OBJECTS, row)))
    return objects if "{}x{}".format(*objects.sizes[0]) == size else None


def _read_label(pipeline: Pipeline, classes: Sequence[str] | None, row: int) -> str | None:
    """Return a row's label as a caption, or None if it has none."""
    source: Source = pipeline
    name = find_label_column(source.columns)
    if name is None and "label" in source.columns:  # one-hot, perhaps
        source, stored_name, row, _ = pipeline.lineage("label", row)
        name = stored_name if find_label_column({"label": source.columns[stored_name]}) else None
    if name is None:
        return None
    label = to_label(get_values(_read(source, name, row))[0])
    text = describe_label(label, classes)
    return f"label {label}" if text == str(label) else text


def _get_plane(column: Column) -> Array:
    """Return the one mask or instance map of a column, as (height, width)."""
    return np.asarray(get_values(column)[0]).reshape(image_sizes(column)[0])


def _make_thumbnail(column: Column, steps: Sequence[Step], side: int) -> Thumbnail:
    values = get_values(column)[0]
    values = np.moveaxis(values, 0, 2) if column.layout == "CHW" else np.atleast_3d(values)
    height, width, channels = values.shape
    if not values.size:
        raise DataError(f"An image is {column.spec()}, so there is nothing to show")
    if values.dtype != np.uint8:
        values = undo_scaling(values, steps)
    image = Image.fromarray(values[..., :3] if channels >= 3 else values[..., 0]).convert("RGB")
    if (zoom := side // max(height, width)) > 1:  # whole pixels, so that a shift by one can be seen
        image = image.resize((width * zoom, height * zoom), Image.Resampling.NEAREST)
    image.thumbnail((side, side))
    return Thumbnail(image, f"{height}x{width}")


def _refuse_among_images(path: Path, dataset: Dataset, data: DataArgument | None) -> None:
    """Refuse to write where the picture could replace an image, or become a row when the folder is next opened."""
    for files in filter(None, (table.list_files() for table in dataset._pipeline.tables())):
        for folder in [os.path.commonpath({*map(os.path.dirname, files)}), *([data.path] if data else [])]:
            if path.resolve().is_relative_to(Path(folder).expanduser().resolve()):
                raise ValueError(
                    f"{path} would lie among the images in {folder}. Name a file elsewhere with --output"
                )
