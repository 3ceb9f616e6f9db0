"""The XML file in which Pascal VOC, and many labelling tools since, list one image's objects."""

import math
import re
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from feedline.core.errors import DataError
from feedline.io.text import decode_text

MAX_BYTES = 16 << 20
_CORNERS = "xmin", "ymin", "xmax", "ymax"
_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""")


class Object(NamedTuple):
    """One <object> of an annotation."""

    name: str
    box: tuple[float, ...]
    """xmin, ymin, xmax and ymax, as the file has them."""
    difficult: bool
    rotation: float = 0.0
    """The rotation that CVAT adds, in degrees."""


class Annotation(NamedTuple):
    """What one XML file says about its image."""

    filename: str
    size: tuple[int, int]
    """Height and width, or zeros if the file does not say."""
    objects: list[Object]


def parse_annotation(content: bytes, encoding: str | None = None) -> Annotation | None:
    """Parse one file, or return None for XML of another kind.

    Only direct children count, as a <part> has a name and a box of its own.
    """
    root = _read_tree(content, encoding)
    if root.tag == "annotations" and root.find("image") is not None:
        raise DataError("it is in CVAT's own format. Export the task as PASCAL VOC or COCO")
    if root.tag.lower() != "annotation":
        return None
    height, width = (_parse_number(_find_text(root.find("size"), side)) for side in ("height", "width"))
    size = (round(height), round(width)) if 1 <= height < 1e9 and 1 <= width < 1e9 else (0, 0)
    objects = [_parse_object(element, number) for number, element in enumerate(root.findall("object"), 1)]
    return Annotation(_find_text(root, "filename"), size, objects)


def _read_tree(content: bytes, encoding: str | None) -> Element:
    if len(content) > MAX_BYTES:
        raise DataError(f"it is over {MAX_BYTES >> 20} MiB, too large for one image's objects")
    declared = _ENCODING.match(content)  # expat itself knows no Chinese or Japanese code page
    if declared and not encoding:
        encoding = declared[1].decode()
    try:
        return _parse_xml(decode_text(content, encoding).lstrip())
    except (expat.ExpatError, UnicodeError, LookupError) as error:
        raise DataError(f"it is not XML ({error}). Mend it, or export it again") from error


def _parse_xml(text: str) -> Element:
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, _refuse_entity
    parser.Parse(text, True)
    return builder.close()


def _refuse_entity(*_: object) -> NoReturn:
    raise DataError(
        "it declares an entity, which could name other files or grow without end. Remove its DOCTYPE"
    )


def _parse_object(element: Element, number: int) -> Object:
    if not (name := _find_text(element, "name")):
        raise DataError(f"object {number} has no <name>. Give it its class, or remove it")
    difficult = _find_text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
    if (bounds := element.find("bndbox")) is None:
        if element.find("robndbox") is not None:
            raise DataError(
                f"object {number} is an oriented box, and those are not supported. Export upright ones"
            )
        points = [
            (coordinate.tag[0], _parse_number(coordinate.text or ""))
            for coordinate in element.iterfind("polygon//*")
            if coordinate.tag[0] in "xy"
        ]
        xs, ys = ([value for axis, value in points if axis == wanted] for wanted in "xy")
        if not (xs and ys and all(abs(value) < 1e9 for value in xs + ys)):
            raise DataError(
                f"object {number} ({name!r:.40}) has no <bndbox> or <polygon>. Give it one, or remove it"
            )
        return Object(name, (min(xs), min(ys), max(xs), max(ys)), difficult)
    box = tuple([_parse_number(bounds.findtext(corner, "")) for corner in _CORNERS])
    for corner, value in zip(_CORNERS, box, strict=True):
        if not abs(value) < 1e9:
            raise DataError(
                f"the <{corner}> of object {number} ({name!r:.40}) is {_find_text(bounds, corner)!r:.40}, and not a "
                "number of pixels such as 45.5. Mend the object or remove it"
            )
    angle = _parse_number(element.findtext("attributes/attribute[name='rotation']/value", ""))  # CVAT's
    return Object(name, box, difficult, angle if math.isfinite(angle) else 0.0)


def _find_text(element: Element | None, tag: str) -> str:
    return "" if element is None else element.findtext(tag, "").strip()


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
