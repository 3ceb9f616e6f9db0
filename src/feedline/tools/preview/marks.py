"""Objects over their image: instance masks, boxes, keypoints and class names."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.batch.annotations import Annotations
from feedline.batch.buffers import Buffers
from feedline.core.errors import printable
from feedline.core.spec import Array
from feedline.dataset.find_columns import class_name
from feedline.tools.preview.overlay import GOLDEN, Colour, edges_of
from feedline.tools.stored_objects import scaled
from feedline.transforms.objects import InstanceMap

_FINE = 2  # Pillow's lines are jagged, so they are drawn this much larger, and reduced
_LINE, _DOT, _TINT = 3, 5, 95
_TAG_HEIGHT, _LONGEST_NAME = 13, 24
_LEAST_NAMED, _LEAST_NAMED_AGAIN = 7**2, 26**2  # areas, for the first of a class and for the others
_DARK = (20, 24, 31)
_LUMA, _DARKEST = (0.299, 0.587, 0.114), 0.42
_POINTS = {
    "keypoint": (255, 255, 255),
    "first of a flip pair": (255, 150, 20),
    "second of a pair": (0, 215, 255),
}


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
        if numbers is None and objects.outlines is not None:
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
            if areas[each] < (_LEAST_NAMED_AGAIN if labels[each] in named else _LEAST_NAMED):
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
