"""The file as typed records. Masks and keypoints, which are most of it, stay as text until they are wanted."""

import codecs
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from feedline.core.errors import DataError
from feedline.formats import sheet
from feedline.formats.archive import is_archive
from feedline.formats.mapping import Bytes, mapped
from feedline.formats.sniff import refuse_failed_download
from feedline.formats.text import decode_text

LARGEST = 4 << 30
MOST_SIDE = 1 << 20

Parsed = TypeVar("Parsed")
Name: TypeAlias = Annotated[str, Meta(pattern=r"^[^\x00]+\Z")]
Side: TypeAlias = Annotated[int, Meta(ge=0, le=MOST_SIDE)]

_ABSENT = Raw(b"null")
_ROTATION = re.compile(rb'"rotation"\s*:\s*"?(-?\d{1,9}(?:\.\d+)?(?:[eE]-\d+)?)')
_CATEGORIES, _SEARCHED = re.compile(rb'"categories"\s*:\s*(?=\[)'), 4 << 20
_RESULTS = re.compile(rb'\s*\[\s*\{[^{}]*"(image_id|category_id)"')


class Image(Struct, gc=False):
    id: int | Name
    file_name: Name = ""
    height: Side | None = None
    width: Side | None = None
    coco_url: Any = None

    def __post_init__(self) -> None:
        if not self.file_name:  # LVIS has only the URL, which ends in the folder and the name
            self.file_name = "/".join(str(self.coco_url or "").replace("\0", "").split("/")[-2:])
        if not self.file_name:
            raise ValueError("Object missing required field `file_name`")


class Category(Struct):
    id: int
    name: str | int
    supercategory: Any = None
    keypoints: list[str | int] | None = None


class Annotation(Struct, gc=False):
    image_id: int | str
    id: Any = None
    category_id: int | None = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: Raw = _ABSENT
    keypoints: Raw = _ABSENT
    # These three tell other kinds of file apart.
    attributes: Raw = _ABSENT
    caption: Raw = _ABSENT
    segments_info: Raw = _ABSENT

    @property
    def rotation(self) -> float:
        """CVAT's, in degrees clockwise about the centre of the box."""
        return float(match[1]) if (match := _ROTATION.search(self.attributes)) else 0.0


class Document(Struct):
    images: list[Image]
    annotations: tuple[Annotation, ...] = ()  # the garbage collector walks a tuple once, and a list each time
    categories: list[Category] = []

    @property
    def is_from_cvat(self) -> bool:
        return any(each.attributes != _ABSENT for each in self.annotations[:1])

    def place(self, annotation: Annotation) -> str:
        return _place(self.images, annotation.id, annotation.image_id)


class _Unchecked(Struct):
    images: list[Image]
    annotations: list[Raw]


class ObjectError(DataError):
    """An annotation that cannot be right, for the caller to name."""

    def __init__(self, annotation: Annotation, problem: str) -> None:
        super().__init__(problem)
        self.annotation = annotation


def _place(images: list[Image], own_id: object, image_id: object) -> str:
    name = next((f" ({each.file_name:.200})" for each in images if str(each.id) == str(image_id)), "")
    which = "an annotation" if own_id is None else f"annotation {own_id!r:.80}"
    return f"{which} of image {image_id!r:.80}{name}"


def decoded(text: Bytes | Raw, kind: type[Parsed]) -> Parsed:
    """Tools write numbers as "12" and 12.0 too."""
    return msgspec.json.decode(text, type=kind, strict=False)


def read(path: Path, encoding: str | None = None) -> Document:
    if path.stat().st_size > LARGEST:
        raise DataError(
            f"it is over {LARGEST >> 30} GiB. Split it into several files, and concat their datasets"
        )
    refuse_failed_download(content := mapped(path))
    try:
        try:
            return _parsed(decode_text(content[:], encoding).encode() if encoding else content)
        except (msgspec.DecodeError, UnicodeError) as error:
            if is_archive(path):
                raise DataError("it is an archive. Extract it") from error
            if len(content) > sheet.LARGEST:
                raise
            if "truncated" in str(error):
                raise DataError("it ends too soon. Download or export it again") from error
            # Python's own parser is slower, but allows NaN, and says on which line it stops.
            return _parsed(msgspec.json.encode(json.loads(decode_text(content[:], encoding))))
    except DataError:
        raise
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DataError(f"it is not JSON ({error})") from error


def map_json(path: Path) -> Bytes:
    """The file's bytes, in which ASCII can be searched for. PowerShell writes UTF-16."""
    content = mapped(path)
    is_wide = content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return decode_text(content[:], errors="replace").encode() if is_wide else content


def read_categories(path: Path, encoding: str | None = None) -> list[Category]:
    """They lie at one end of nearly every file, so the hundreds of MB between need not be read."""
    content = mapped(path)
    for end in content[-_SEARCHED:], content[:_SEARCHED]:
        for match in _CATEGORIES.finditer(end):
            with suppress(ValueError, RecursionError, msgspec.ValidationError):
                entries, _ = json.JSONDecoder().raw_decode(decode_text(end[match.end() :], encoding))
                if categories := msgspec.convert(entries, list[Category], strict=False):
                    return categories
    return read(path, encoding).categories


def _parsed(content: Bytes) -> Document:
    if _RESULTS.match(content):
        raise DataError(
            "it is a list of results, which has no images or categories. Pass the annotations that it was scored on"
        )
    try:
        document = decoded(content, Document)
    except msgspec.ValidationError as error:
        raise DataError(_explained(content, str(error))) from error
    for first in document.annotations[:1]:
        if first.segments_info != _ABSENT:
            raise DataError("it is a panoptic file, and those are not supported. Pass an instances file")
        if first.caption != _ABSENT and first.bbox is None:
            raise DataError("it is a file of captions, which has no objects. Pass an instances file")
    return document


def _explained(content: Bytes, problem: str) -> str:
    if found := re.search(r"`\$\.annotations\[(\d+)\]", problem):
        try:
            document = decoded(content, _Unchecked)
            entry = decoded(document.annotations[int(found[1])], dict)
        except msgspec.ValidationError:
            pass
        else:
            return f"{_place(document.images, entry.get('id'), entry.get('image_id'))}: {problem}. Mend it or remove it"
    if "`$." in problem:
        return f"{problem}. Mend that entry"
    return (
        f"it is not a COCO file, with images, annotations and categories ({problem}). "
        "If it is a labelling tool's own JSON, export it as COCO"
    )


def has_list(content: Bytes, key: str) -> bool:
    """Without parsing it."""
    return re.search(rb'"%b"\s*:\s*\[' % key.encode(), content) is not None


def looks_like_coco(content: Bytes) -> bool:
    """Also the kinds that `read` refuses by name."""
    return bool(_RESULTS.match(content)) or (has_list(content, "images") and has_list(content, "annotations"))
