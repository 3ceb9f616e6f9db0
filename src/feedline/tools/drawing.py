"""Drawing for previews: a grid of captioned tiles, masks and objects over an image, and floats as pixels."""

import colorsys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.batch.buffers import Buffers
from feedline.batch.objects import Annotations
from feedline.core.errors import escape_controls
from feedline.core.spec import Array
from feedline.engine.columns import Label, format_label
from feedline.ops.branching import Branching
from feedline.ops.conversion import ConvertImageDtype, Normalize, Rescale, ToDtype, ToTensor
from feedline.ops.objects import InstanceMap
from feedline.ops.step import Step
from feedline.tools.targets import scale_objects

Color: TypeAlias = tuple[int, int, int]
Legend: TypeAlias = list[tuple[Color, str]]

# The grid, in pixels.
_MARGIN, _GAP, _GROUP_GAP, _LINE_HEIGHT, _MAX_LEGEND_ENTRY_WIDTH = 16, 8, 8, 17, 168
_PAGE_COLOR, _TILE_COLOR, _TEXT_COLOR, _FAINT_COLOR = "#ffffff", "#eef0f3", "#14181f", "#5d6673"

# The overlays.
_WHITE, _DARK = (255, 255, 255), (20, 24, 31)
_HUE_STEP = (5**0.5 - 1) / 2  # the golden ratio keeps every run of classes far apart
_LUMA, _MAX_DARKNESS = (0.299, 0.587, 0.114), 0.42
_MASK_OPACITY, _EDGE_OPACITY, _INSTANCE_ALPHA = 0.5, 0.85, 95
_SUPERSAMPLING = 2  # Pillow's lines are jagged, so they are drawn this much larger, and reduced
_BOX_WIDTH, _KEYPOINT_RADIUS = 3, 5
_TAG_HEIGHT, _MAX_TAG_LENGTH = 13, 24
_MIN_TAGGED_AREA, _MIN_RETAGGED_AREA = 7**2, 26**2  # for the first box of a class, and for the others
_KEYPOINT_LEGEND: Legend = [
    (_WHITE, "keypoint"),
    ((255, 150, 20), "first of a flip pair"),
    ((0, 215, 255), "second of a pair"),
]


class Tile(NamedTuple):
    """An image with two lines of text below it."""

    image: Image.Image
    caption: str
    detail: str
    is_emphasized: bool = False


def draw_grid(
    title: str, groups: Sequence[Sequence[Tile]], side: int, groups_across: int, legend: Legend
) -> Image.Image:
    """Lay out equally long groups of tiles, each in a line, above a legend. No image may exceed `side` pixels."""
    font, small_font = ImageFont.load_default(14), ImageFont.load_default(12)
    across, down = min(groups_across, len(groups)), -(-len(groups) // groups_across)
    tile_width, tile_height = side + _GAP, side + 2 * _LINE_HEIGHT + 2 * _GAP
    group_width = len(groups[0]) * tile_width + _GROUP_GAP
    width = across * group_width - _GAP - _GROUP_GAP
    title_lines = textwrap.wrap(escape_controls(title), width // 8, max_lines=3, placeholder=" ...")
    tiles_top = _MARGIN + len(title_lines) * _LINE_HEIGHT + _GAP
    legend_top = tiles_top + down * tile_height
    entry_width = min(tile_width, _MAX_LEGEND_ENTRY_WIDTH)
    entries_across = (width + _GAP) // entry_width
    legend_height = -(-len(legend) // entries_across) * _LINE_HEIGHT + _MARGIN if legend else 0
    page = Image.new("RGB", (width + 2 * _MARGIN, legend_top + legend_height), _PAGE_COLOR)
    draw = ImageDraw.Draw(page)
    for number, (color, name) in enumerate(legend):
        left = _MARGIN + number % entries_across * entry_width
        top = legend_top + number // entries_across * _LINE_HEIGHT
        draw.rectangle((left, top + 2, left + 11, top + 13), color, _FAINT_COLOR)
        text = _shorten(name, small_font, entry_width - _GAP - _LINE_HEIGHT)
        draw.text((left + _LINE_HEIGHT, top), text, _TEXT_COLOR, small_font)
    for number, line in enumerate(title_lines):
        draw.text((_MARGIN, _MARGIN + number * _LINE_HEIGHT - 4), line, _TEXT_COLOR, font)
    for number, group in enumerate(groups):
        top = tiles_top + number // across * tile_height
        for index, (image, caption, detail, is_emphasized) in enumerate(group):
            left, below = _MARGIN + number % across * group_width + index * tile_width, top + side + 2
            page.paste(_TILE_COLOR, (left, top, left + side, top + side))
            page.paste(image, (left + (side - image.width) // 2, top + (side - image.height) // 2))
            caption_color = _TEXT_COLOR if is_emphasized else _FAINT_COLOR
            draw.text((left, below), _shorten(caption, font, side), caption_color, font)
            below += _LINE_HEIGHT
            draw.text((left, below), _shorten(detail, small_font, side), _FAINT_COLOR, small_font)
    return page


@dataclass
class MaskOverlay:
    """Draws masks over images, and remembers the classes that it has drawn."""

    classes: Sequence[str] | None
    _drawn: set[tuple[int, bool]] = field(default_factory=set)
    """Each value, with whether it is a mask's fill."""

    def draw(self, image: Image.Image, mask: Array, fill: int | None) -> Image.Image:
        """Return the image with each class tinted and outlined. Class 0 is left clear, and the fill is white."""
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for old, new in zip(mask.shape, (image.height, image.width), strict=True)
        )
        mask = mask[rows[:, None], columns].astype(np.int64)
        values = np.unique(mask)
        keys = [(value, bool(fill) and value == fill) for value in values.tolist()]
        self._drawn.update(keys)
        colors = np.array([_pick_mask_color(*key) for key in keys])[np.searchsorted(values, mask)]
        opacity = (np.where(_find_edges(mask), _EDGE_OPACITY, _MASK_OPACITY) * (mask != 0))[..., None]
        return Image.fromarray(np.rint(np.asarray(image) * (1 - opacity) + colors * opacity).astype(np.uint8))

    def make_legend(self) -> Legend:
        legend = []
        for value, is_fill in sorted(self._drawn):
            name = f"{value}: fill" if is_fill else describe_label(value, self.classes)
            legend.append((_pick_mask_color(value, is_fill), name if value else f"{name} (clear)"))
        return legend


@dataclass
class ObjectOverlay:
    """Draws objects over images, and remembers the classes and the kinds of keypoint that it has drawn."""

    classes: Sequence[str] | None
    _labels: set[int] = field(default_factory=set)
    _keypoint_kinds: set[int] = field(default_factory=set)

    def draw(
        self,
        image: Image.Image,
        objects: Annotations,
        flip_pairs: Sequence[tuple[int, int]] | None = None,
        instance_map: Array | None = None,
    ) -> Image.Image:
        """Return the image with one row's objects scaled onto it. An `instance_map` stands in for their masks."""
        size = np.array([[image.height, image.width]]) * _SUPERSAMPLING
        objects = replace(scale_objects(objects, size / objects.sizes), sizes=size)
        labels = objects.fields.get("labels", objects.numbers).tolist()
        colors = [*map(pick_object_color, labels)]
        if instance_map is None and objects.polygons is not None:
            instance_map = InstanceMap()._apply(objects, Buffers())[0]
        layer = _draw_instances(instance_map, colors, *size[0].tolist())
        draw = ImageDraw.Draw(layer)
        for (left, top, right, bottom), color in zip(objects.boxes.round().tolist(), colors, strict=True):
            draw.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), None, color, _BOX_WIDTH)
        if "keypoints" in objects.fields:
            self._draw_keypoints(draw, objects.fields["keypoints"], flip_pairs or ())
        result = Image.alpha_composite(image.convert("RGBA"), layer.reduce(_SUPERSAMPLING)).convert("RGB")
        if "labels" in objects.fields:
            self._labels.update(labels)
            self._draw_tags(result, objects.boxes / _SUPERSAMPLING, labels)
        return result

    def make_legend(self) -> Legend:
        classes = [
            (pick_object_color(label), describe_label(label, self.classes)) for label in sorted(self._labels)
        ]
        return [_KEYPOINT_LEGEND[kind] for kind in sorted(self._keypoint_kinds)] + classes

    def _draw_keypoints(
        self, draw: ImageDraw.ImageDraw, keypoints: Array, flip_pairs: Sequence[tuple[int, int]]
    ) -> None:
        """Draw dots, hollow if hidden. The two of a pair differ in colour, so a flip that did not swap them shows."""
        kinds = {number: kind for pair in flip_pairs for kind, number in enumerate(pair, 1)}
        is_drawn, radius = (keypoints[..., 2] > 0) & np.isfinite(keypoints).all(axis=2), _KEYPOINT_RADIUS
        for index, number in np.argwhere(is_drawn).tolist():
            x, y, visibility = keypoints[index, number].tolist()
            kind = kinds.get(number, 0)
            self._keypoint_kinds.add(kind)
            color = _KEYPOINT_LEGEND[kind][0]
            inside, rim, rim_width = (_DARK, color, 2) if visibility == 1 else (color, _DARK, 1)
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), inside, rim, rim_width)

    def _draw_tags(self, image: Image.Image, boxes: Array, labels: Sequence[int]) -> None:
        """Name the boxes, largest first. A name that would cover another, or dwarf its box, is left to the legend."""
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(11)
        is_covered, tagged_labels = np.zeros((image.height, image.width), bool), set[int]()
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        for index in np.argsort(-areas, kind="stable").tolist():
            label = labels[index]
            if areas[index] < (_MIN_RETAGGED_AREA if label in tagged_labels else _MIN_TAGGED_AREA):
                continue
            name = escape_controls(format_label(label, self.classes))
            name = name if len(name) <= _MAX_TAG_LENGTH else f"{name[: _MAX_TAG_LENGTH - 3]}..."
            width = round(font.getlength(name)) + 5
            left, top = map(round, boxes[index, :2].tolist())
            left = max(min(left, image.width - width), 0)
            for y in max(top - _TAG_HEIGHT, 0), max(top, 0):  # above the box, or else inside it
                if not (region := is_covered[y : y + _TAG_HEIGHT, left : left + width]).any():
                    region[:] = True
                    tagged_labels.add(label)
                    draw.rectangle((left, y, left + width - 1, y + _TAG_HEIGHT - 1), pick_object_color(label))
                    draw.text((left + 2, y - 1), name, _DARK, font)
                    break


def describe_label(label: Label, classes: Sequence[str] | None) -> str:
    """Return "3: cat", or just "3" for a label with no name."""
    name = format_label(label, classes)
    return name if name == str(label) else f"{label}: {name}"


def pick_object_color(label: int) -> Color:
    """Return the colour of a class of objects. All are light, so that dark text can be read on them."""
    saturation, lightness = ((1, 0.62), (0.75, 0.74), (0.65, 0.56))[label // 5 % 3]
    darkness = 1 - np.array(colorsys.hls_to_rgb((0.13 + label * _HUE_STEP) % 1, lightness, saturation))
    darkness *= min(_MAX_DARKNESS / (darkness @ _LUMA), 1)  # blues and reds need whitening
    red, green, blue = np.rint(255 * (1 - darkness)).astype(int).tolist()
    return red, green, blue


def _pick_mask_color(value: int, is_fill: bool) -> Color:
    if is_fill or not value:
        return _WHITE
    saturation, brightness = ((1, 1), (1, 0.7), (0.55, 1))[(value - 1) // 6 % 3]
    red, green, blue = colorsys.hsv_to_rgb((value - 1) * _HUE_STEP % 1, saturation, brightness)
    return round(red * 255), round(green * 255), round(blue * 255)


def _draw_instances(
    instance_map: Array | None, colors: Sequence[Color], height: int, width: int
) -> Image.Image:
    """Return a transparent layer with each instance tinted and outlined. One with no box is coloured by its number."""
    if instance_map is None:
        return Image.new("RGBA", (width, height))
    resized = Image.fromarray(instance_map.astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
    numbers = np.asarray(resized)
    palette = np.array([_DARK, *colors, *map(pick_object_color, range(len(colors), numbers.max()))], np.uint8)
    alpha = np.where(_find_edges(numbers, _SUPERSAMPLING), 255, _INSTANCE_ALPHA) * (numbers > 0)
    return Image.fromarray(np.dstack([palette[numbers.clip(0)], alpha.astype(np.uint8)]))


def _find_edges(mask: Array, width: int = 1) -> Array:
    """Return where a pixel differs from any of the four that are `width` away."""
    padded = np.pad(mask, width, "edge")
    before, level, after = slice(-2 * width), slice(width, -width), slice(2 * width, None)
    neighbors = padded[before, level], padded[after, level], padded[level, before], padded[level, after]
    return np.asarray((mask != neighbors).any(axis=0))


def _shorten(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    """Cut text, with an ellipsis, to fit `width` pixels."""
    text = escape_controls(text[:width])
    candidates = (text, *(f"{text[:length]}..." for length in reversed(range(len(text)))))
    return next(candidate for candidate in candidates if font.getlength(candidate) <= width)


class _Scaling(NamedTuple):
    """What steps did to values: each is `earlier * scale + shift`, for each channel."""

    scale: Array
    shift: Array
    is_from_uint8: bool
    """Whether the earlier values are known to run from 0 to 255."""

    def equals(self, other: "_Scaling") -> bool:
        is_same = np.array_equal(self.scale, other.scale) and np.array_equal(self.shift, other.shift)
        return is_same and self.is_from_uint8 == other.is_from_uint8

    def then(self, scale: object, shift: object = 0) -> "_Scaling":
        scale, shift = np.array(scale, float, ndmin=1), np.array(shift, float, ndmin=1)
        return _Scaling(self.scale * scale, self.shift * scale + shift, self.is_from_uint8)


_FROM_UINT8 = _Scaling(np.ones(1), np.zeros(1), is_from_uint8=True)
_FROM_UNKNOWN = _FROM_UINT8._replace(is_from_uint8=False)


def undo_scaling(image: Array, steps: Sequence[Step]) -> Array:
    """Return an HWC image as uint8, with the normalising and rescaling of its steps undone.

    Where the steps do not tell the range, it is 0 to 1, 0 to 255, or else whatever the values span.
    """
    scaling = _trace_scaling(steps, _FROM_UNKNOWN)
    values = np.nan_to_num(image.astype(np.float64), posinf=0, neginf=0)
    can_undo = values.shape[2] % len(scaling.scale) == 0
    if can_undo:
        values = (values - scaling.shift) / scaling.scale
    if not (can_undo and scaling.is_from_uint8):
        low, high = values.min(), values.max()
        usual_ranges = ((0, top) for top in (1, 255) if low > -0.01 and high < top + 0.01)
        black, white = next(usual_ranges, (low, high))
        values = (values - black) * 255 / (white - black or 1)
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _trace_scaling(steps: Sequence[Step], scaling: _Scaling) -> _Scaling:
    """Return what the steps did since the values were last uint8, or since the last step of a user's own."""
    for step in steps:
        if step.inputs[0].dtype == np.uint8:
            scaling = _FROM_UINT8
        if isinstance(step, Branching):
            first, *rest = [_trace_scaling(branch, scaling) for branch in step.branches]
            scaling = first if all(map(first.equals, rest)) else _FROM_UNKNOWN
            continue
        match step.built_in and step.op:
            case Normalize() as op:
                scaling = scaling.then(1 / np.array(op.std), -np.divide(op.mean, op.std))
            case Rescale() as op if op.rescale:
                scaling = scaling.then(op.rescale, op.shift)
            case ToTensor() | ConvertImageDtype() | ToDtype(scale=True):
                scaling = scaling.then(_get_white(step.outputs[0].dtype) / _get_white(step.inputs[0].dtype))
            case False:
                scaling = _FROM_UNKNOWN
    return scaling


def _get_white(dtype: np.dtype[np.generic]) -> int:
    return np.iinfo(dtype.name).max if dtype.kind in "iu" else 1
