"""Pictures laid out with captions."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from feedline.core.printable import printable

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
