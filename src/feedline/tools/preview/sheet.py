"""A picture of some samples: each original, and what the steps make of it. Notebooks and the command share it."""

import io
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.batch.column import Column
from feedline.core.errors import DataError, printable, warn
from feedline.core.keys import key_of
from feedline.core.spec import Array, is_image
from feedline.dataset import find_columns
from feedline.dataset.decoding import is_plain_decoding, with_decoding
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import Program
from feedline.plan.source import Options, Source, loaded
from feedline.tools.preview.scaling import Scaling, scaling_of
from feedline.transforms.decoding import Decode

_MARGIN, _GAP, _GROUP_GAP, _LINE = 16, 8, 8, 17
_PAPER, _MAT, _INK, _FAINT = "#ffffff", "#eef0f3", "#14181f", "#5d6673"


class Tile(NamedTuple):
    image: Image.Image
    caption: str
    detail: str
    stands_out: bool = False


def grid(title: str, groups: Sequence[Sequence[Tile]], side: int, groups_across: int) -> Image.Image:
    """Groups of equal length, each side by side. No image is larger than `side`."""
    font, small = ImageFont.load_default(14), ImageFont.load_default(12)
    across, down = min(groups_across, len(groups)), -(-len(groups) // groups_across)
    tile_width, tile_height = side + _GAP, side + 2 * _LINE + 2 * _GAP
    group_width = len(groups[0]) * tile_width + _GROUP_GAP
    width = across * group_width - _GAP - _GROUP_GAP
    heading = textwrap.wrap(printable(title), width // 8, max_lines=3, placeholder=" ...")
    first = _MARGIN + len(heading) * _LINE + _GAP
    page = Image.new("RGB", (width + 2 * _MARGIN, first + down * tile_height), _PAPER)
    draw = ImageDraw.Draw(page)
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


SIDE = 160
_ACROSS, _SAMPLES_ALONE, _SAMPLES_WITH_STEPS = 6, 18, 6
_MOST_TILES = 2048
_PLAIN = Options(fuse=False)  # the same values, with no kernel to compile


def preview(
    pipeline: Pipeline,
    classes: Sequence[str] | None,
    title: str,
    *,
    column: str | None = None,
    samples: int | None = None,
    epochs: int = 5,
    seed: int = 0,
) -> tuple[Image.Image, list[int]]:
    """The page and its rows. The draws are those of the first epochs of an unshuffled Loader with this seed."""
    if not len(pipeline):
        raise DataError("The dataset has no rows, so there is nothing to show")
    changed = [
        name for name in (pipeline.columns if column is None else [column]) if _is_changed(pipeline, name)
    ]
    shown = changed[0] if changed else find_columns.image_column(pipeline.columns, column)
    steps = [step for name in changed for step in pipeline.lineage(name, 0).steps]
    epochs = max(epochs // len(changed), 1) if any(step.random for step in steps) else 0
    views = [(name, epoch) for epoch in range(epochs or 1) for name in changed]
    rows = _spread_rows(len(pipeline), samples or (_SAMPLES_WITH_STEPS if views else _SAMPLES_ALONE), seed)
    if (tiles := len(rows) * (1 + len(views))) > _MOST_TILES:
        raise ValueError(
            f"That is {tiles:,} images, and a picture holds {_MOST_TILES:,}. Ask for fewer samples"
        )
    lines = []
    for row in rows:
        line = [_original(pipeline, classes, shown, row)]
        for name, epoch in views:
            image, size = picture(pipeline, name, row, SIDE, seed, epoch)
            words = [name] * (changed != ["image"]) + [f"epoch {epoch}"] * bool(epochs)
            line.append(Tile(image, ", ".join(words) or "after the steps", size))
        lines.append(line)
    return grid(title, lines, SIDE, groups_across=max(_ACROSS // (1 + len(views)), 1)), rows


def picture(
    source: Source, name: str, row: int, side: int, seed: int = 0, epoch: int = 0
) -> tuple[Image.Image, str]:
    """One value, with its scaling undone and fitted into a square, and its size in words."""
    column = _read(find_columns.as_pixels(Pipeline(source), name), name, row, seed, epoch)
    return _shown(column, scaling_of(source.lineage(name, row).steps), side)


def _is_changed(pipeline: Pipeline, name: str) -> bool:
    if name not in pipeline.columns or not is_image(pipeline.columns[name]):
        return False
    return not all(map(is_plain_decoding, pipeline.lineage(name, 0).steps))


def _spread_rows(length: int, count: int, seed: int) -> list[int]:
    """One from each equal part, since rows are often sorted by class."""
    count = min(count, length)
    parts = (range(length * part // count, length * (part + 1) // count) for part in range(count))
    return [part[key_of("preview", seed, part.start) % len(part)] for part in parts]


def _original(pipeline: Pipeline, classes: Sequence[str] | None, name: str, row: int) -> Tile:
    table, stored, index, steps = pipeline.lineage(name, row)
    source = Pipeline(table)
    if steps and isinstance(op := steps[0].op, Decode) and op.mode == "raw":
        source = with_decoding(source, stored, op)
    if not find_columns.may_be_image(table.columns[stored]):  # such as a path, which a user's step opens
        image, size = Image.new("RGB", (1, 1), "white"), str(table.columns[stored])
    else:
        image, size = picture(source, stored, index, SIDE)
    return Tile(image, _caption(pipeline, classes, row), f"row {row}, original {size}", stands_out=True)


def _caption(pipeline: Pipeline, classes: Sequence[str] | None, row: int) -> str:
    source: Source = pipeline
    name = find_columns.label_column(source.columns)
    if name is None and "label" in source.columns:  # one-hot, perhaps
        source, stored, row, _ = pipeline.lineage("label", row)
        name = stored if find_columns.label_column({"label": source.columns[stored]}) else None
    if name is None:
        return "no label"
    label = find_columns.label_of(find_columns.values_of(_read(source, name, row))[0])
    word = find_columns.class_name(label, classes)
    return f"label {label}" if word == str(label) else f"{label}: {word}"


def _read(source: Source, name: str, row: int, seed: int = 0, epoch: int = 0) -> Column:
    program, rows = Program(source, [name], _PLAIN), np.array([row])
    return loaded(program.read, program.samples(rows, rows, seed, epoch))[name]


def _shown(column: Column, scaling: Scaling, side: int) -> tuple[Image.Image, str]:
    values = find_columns.values_of(column)[0]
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


def notebook_png(pipeline: Pipeline, classes: Sequence[str] | None, title: str) -> bytes | None:
    """None where there are no images to show, so that the notebook shows the text instead."""
    names = [name for name, spec in pipeline.columns.items() if is_image(spec)]
    if not (names and len(pipeline)):
        return None
    plain = not any(_is_changed(pipeline, name) for name in names)
    try:
        page, _ = preview(
            pipeline, classes, title, column=names[0] if plain and "image" not in names else None
        )
    except DataError as error:
        warn(f"There is no preview: {error}")
        return None
    page.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
