"""Drawing masks, boxes, keypoints and class names over an image."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.batch.buffers import Buffers
from feedline.batch.objects import Annotations
from feedline.core.errors import printable
from feedline.core.spec import Array
from feedline.engine.columns import class_name
from feedline.ops.branching import Branching
from feedline.ops.conversion import ConvertImageDtype, Normalize, Rescale, ToDtype, ToTensor
from feedline.ops.objects import InstanceMap
from feedline.ops.step import Step
from feedline.tools.scan import scaled

Colour = tuple[int, int, int]

_OPACITY, _WHITE = 0.5, (255, 255, 255)
GOLDEN = (5**0.5 - 1) / 2  # as a step in hue, it keeps every run of classes far apart

_FINE = 2  # Pillow's lines are jagged, so they are drawn this much larger, and reduced
_LINE, _DOT, _TINT = 3, 5, 95
_TAG_HEIGHT, _LONGEST_NAME = 13, 24
_MIN_NAMED, _MIN_NAMED_AGAIN = 7**2, 26**2  # areas, for the first of a class and for the others
_DARK = (20, 24, 31)
_LUMA, _DARKEST = (0.299, 0.587, 0.114), 0.42
_POINTS = {
    "keypoint": (255, 255, 255),
    "first of a flip pair": (255, 150, 20),
    "second of a pair": (0, 215, 255),
}


class Scaling(NamedTuple):
    """A value is `earlier * scale + shift`, for each channel."""

    scale: Array
    shift: Array
    from_bytes: bool
    """The earlier values are known to run from 0 to 255."""

    def equals(self, other: "Scaling") -> bool:
        same = np.array_equal(self.scale, other.scale) and np.array_equal(self.shift, other.shift)
        return same and self.from_bytes == other.from_bytes

    def then(self, scale: object, shift: object = 0) -> "Scaling":
        scale, shift = np.array(scale, float, ndmin=1), np.array(shift, float, ndmin=1)
        return Scaling(self.scale * scale, self.shift * scale + shift, self.from_bytes)


_BYTES, _UNKNOWN = (Scaling(np.ones(1), np.zeros(1), known) for known in (True, False))


def scaling_of(steps: Sequence[Step], scaling: Scaling = _UNKNOWN) -> Scaling:
    """What the steps did since the values were last uint8, or since the last step that cannot be seen into."""
    for step in steps:
        scaling = _after(step, _BYTES if step.inputs[0].dtype == np.uint8 else scaling)
    return scaling


def _after(step: Step, scaling: Scaling) -> Scaling:
    if isinstance(step, Branching):
        first, *others = (scaling_of(branch, scaling) for branch in step.branches)
        agree = all(map(first.equals, others))
        return first if agree else _UNKNOWN
    match step.built_in and step.op:
        case Normalize() as op:
            return scaling.then(1 / np.array(op.std), -np.divide(op.mean, op.std))
        case Rescale() as op if op.rescale:
            return scaling.then(op.rescale, op.shift)
        case ToTensor() | ConvertImageDtype() | ToDtype(scale=True):
            before, after = (_white(specs[0].dtype) for specs in (step.inputs, step.outputs))
            return scaling.then(after / before)
        case False:
            return _UNKNOWN
    return scaling


def _white(dtype: np.dtype[np.generic]) -> int:
    return np.iinfo(dtype.name).max if dtype.kind in "iu" else 1


@dataclass
class Overlay:
    """Remembers the classes that it has drawn."""

    classes: Sequence[str] | None
    _drawn: set[tuple[int, bool]] = field(default_factory=set)

    def over(self, image: Image.Image, mask: Array, fill: int | None) -> Image.Image:
        """Class 0, mostly the background, is left clear. The others are tinted and outlined, and the fill is white."""
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for old, new in zip(mask.shape, (image.height, image.width), strict=True)
        )
        mask = mask[rows[:, None], columns].astype(np.int64)
        values = np.unique(mask)
        keys = [(value, bool(fill) and value == fill) for value in values.tolist()]
        self._drawn.update(keys)
        colours = np.array([_colour(*key) for key in keys])[np.searchsorted(values, mask)]
        opacity = (np.where(edges_of(mask), 0.85, _OPACITY) * (mask != 0))[..., None]
        return Image.fromarray(
            np.rint(np.asarray(image) * (1 - opacity) + colours * opacity).astype(np.uint8)
        )

    def legend(self) -> list[tuple[Colour, str]]:
        return [(_colour(*key), self._name(*key)) for key in sorted(self._drawn)]

    def _name(self, value: int, is_fill: bool) -> str:
        name = "fill" if is_fill else class_name(value, self.classes)
        return (name if name == str(value) else f"{value}: {name}") + " (clear)" * (value == 0)


def edges_of(mask: Array, width: int = 1) -> Array:
    """True where a pixel differs from one of the four that are `width` away."""
    around = np.pad(mask, width, "edge")
    before, level, after = slice(-2 * width), slice(width, -width), slice(2 * width, None)
    beside = around[before, level], around[after, level], around[level, before], around[level, after]
    return np.asarray((mask != beside).any(axis=0))


def _colour(value: int, is_fill: bool) -> Colour:
    if is_fill or not value:
        return _WHITE
    saturation, brightness = ((1, 1), (1, 0.7), (0.55, 1))[(value - 1) // 6 % 3]
    red, green, blue = colorsys.hsv_to_rgb((value - 1) * GOLDEN % 1, saturation, brightness)
    return round(red * 255), round(green * 255), round(blue * 255)


@dataclass
class Marks:
    """Remembers the classes and the kinds of keypoint that it has drawn."""

    classes: Sequence[str] | None
    _labels: set[int] = field(default_factory=set)
    _points: set[int] = field(default_factory=set)

    def over(
        self,
        image: Image.Image,
        objects: Annotations,
        flip_pairs: Sequence[tuple[int, int]] | None = None,
        numbers: Array | None = None,
    ) -> Image.Image:
        """`objects` are one row, whose size the image stands for. An instance map, `numbers`, outranks their masks."""
        size = np.array([[image.height, image.width]]) * _FINE
        objects = replace(scaled(objects, size / objects.sizes), sizes=size)
        labels = objects.fields.get("labels", objects.numbers).tolist()
        if numbers is None and objects.polygons is not None:
            numbers = InstanceMap()._apply(objects, Buffers())[0]
        layer = _tints(numbers, [*map(colour_of, labels)], *size[0].tolist())
        draw = ImageDraw.Draw(layer)
        for (left, top, right, bottom), label in zip(objects.boxes.round().tolist(), labels, strict=True):
            draw.rectangle(
                (left, top, max(right - 1, left), max(bottom - 1, top)), None, colour_of(label), _LINE
            )
        if "keypoints" in objects.fields:
            self._dot(draw, objects.fields["keypoints"], flip_pairs or ())
        marked = Image.alpha_composite(image.convert("RGBA"), layer.reduce(_FINE)).convert("RGB")
        if "labels" in objects.fields:
            self._labels.update(labels)
            self._name(marked, objects.boxes / _FINE, labels)
        return marked

    def legend(self) -> list[tuple[Colour, str]]:
        names = ((label, class_name(label, self.classes)) for label in sorted(self._labels))
        return [
            *((colour, name) for kind, (name, colour) in enumerate(_POINTS.items()) if kind in self._points),
            *(
                (colour_of(label), name if name == str(label) else f"{label}: {name}")
                for label, name in names
            ),
        ]

    def _dot(self, draw: ImageDraw.ImageDraw, points: Array, flip_pairs: Sequence[tuple[int, int]]) -> None:
        """The two of a pair differ in colour, so a mirror that did not swap them shows. A hidden one is hollow."""
        kinds = {number: kind for pair in flip_pairs for kind, number in enumerate(pair, 1)}
        colours = [*_POINTS.values()]
        for owner, number in np.argwhere((points[..., 2] > 0) & np.isfinite(points).all(axis=2)).tolist():
            (x, y, visibility), kind = points[owner, number].tolist(), kinds.get(number, 0)
            self._points.add(kind)
            inside, rim = (_DARK, colours[kind]) if visibility == 1 else (colours[kind], _DARK)
            draw.ellipse((x - _DOT, y - _DOT, x + _DOT, y + _DOT), inside, rim, 1 + (visibility == 1))

    def _name(self, image: Image.Image, boxes: Array, labels: Sequence[int]) -> None:
        """Large objects go first. A name that would cover another, or dwarf its box, is left to the legend."""
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(11)
        taken, named = np.zeros((image.height, image.width), bool), set[int]()
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        for each in np.argsort(-areas, kind="stable").tolist():
            if areas[each] < (_MIN_NAMED_AGAIN if labels[each] in named else _MIN_NAMED):
                continue
            name = printable(class_name(labels[each], self.classes))
            name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
            width, (left, top) = round(font.getlength(name)) + 5, map(round, boxes[each, :2].tolist())
            left = max(min(left, image.width - width), 0)
            places = (max(y, 0) for y in (top - _TAG_HEIGHT, top))
            y = next((y for y in places if not taken[y : y + _TAG_HEIGHT, left : left + width].any()), None)
            if y is not None:
                named.add(labels[each])
                taken[y : y + _TAG_HEIGHT, left : left + width] = True
                draw.rectangle((left, y, left + width - 1, y + _TAG_HEIGHT - 1), colour_of(labels[each]))
                draw.text((left + 2, y - 1), name, _DARK, font)


def colour_of(label: int) -> Colour:
    """All are light, so that dark text can be read on them."""
    saturation, lightness = ((1, 0.62), (0.75, 0.74), (0.65, 0.56))[label // 5 % 3]
    shade = 1 - np.array(colorsys.hls_to_rgb((0.13 + label * GOLDEN) % 1, lightness, saturation))
    shade *= min(_DARKEST / (shade @ _LUMA), 1)  # blues and reds need whitening
    red, green, blue = np.rint(255 * (1 - shade)).astype(int).tolist()
    return red, green, blue


def _tints(numbers: Array | None, colours: Sequence[Colour], height: int, width: int) -> Image.Image:
    """A transparent layer with each instance tinted and outlined. One that has no box is coloured by its number."""
    if numbers is None:
        return Image.new("RGBA", (width, height))
    numbers = np.asarray(
        Image.fromarray(numbers.astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
    )
    palette = np.array([_DARK, *colours, *map(colour_of, range(len(colours), numbers.max()))], np.uint8)
    opacity = np.where(edges_of(numbers, _FINE), 255, _TINT) * (numbers > 0)
    return Image.fromarray(np.dstack([palette[numbers.clip(0)], opacity.astype(np.uint8)]))
