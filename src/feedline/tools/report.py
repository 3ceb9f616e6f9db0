"""The findings of `check` as one HTML file, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from PIL import Image, ImageDraw

from feedline.core.errors import printable
from feedline.core.files import replacing
from feedline.tools import check as words
from feedline.tools.check import GROUP_TITLES, Balance, Box, CheckedSplit, Findings, Location
from feedline.tools.preview import original, picture
from feedline.tools.scan import Progress

_MAX_GROUPS, _MAX_LOCATIONS, _MAX_CLASSES, _SIDE = 300, 12, 60, 128
_BAD = "#ff2d1a"

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --faint: #78808c; --line: #8884; --bad: #d6402f; --warn: #bf7a00; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem;
       overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 0; } h2 { font-size: 1.15rem; margin: 2.5rem 0 .75rem; }
h3 { font-size: 1rem; margin: 0; } p { margin: .25rem 0; } ul { list-style: none; margin: 0; padding: 0; }
code { display: block; font-size: .8rem; white-space: pre-wrap; } .faint { color: var(--faint); }
nav, .cards { display: grid; gap: .75rem; align-items: start; }
nav { grid-template-columns: repeat(auto-fit, minmax(10rem, 1fr)); align-items: stretch; margin-top: 1.5rem; }
.cards { grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); }
nav a, article { border: 1px solid var(--line); border-radius: 8px; padding: .75rem; }
nav a { color: inherit; text-decoration: none; } nav b { display: block; font-size: 1.8rem; }
.bad { color: var(--bad); } .warn { color: var(--warn); } li + li { margin-top: .5rem; }
.group { display: grid; grid-template-columns: 128px 1fr; gap: .75rem; } .group img { border-radius: 4px; }
table { width: 100%; margin-top: .5rem; } td:nth-child(2) { text-align: right; white-space: nowrap; }
td:nth-child(3) { width: 50%; padding-left: .5rem; } td div { height: .6rem; background: #4c7fd1; }
"""


def write_page(
    path: Path, name: str, findings: Findings, splits: Mapping[str, CheckedSplit], progress: Progress
) -> None:
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "meta", content=_POLICY).set("http-equiv", "Content-Security-Policy")
    _add(head, "title", f"feedline check {name}")
    _add(head, "style").text = _STYLE
    _add(body, "h1", f"feedline check {name}")
    _add(body, "p", words.rows_in_words(findings), "faint")
    links = _add(body, "nav")

    def section(key: str, title: str, count: int) -> Element:
        link = _add(links, "a", href=f"#{key}")
        _add(link, "b", f"{count:,}", "faint" if not count else "bad" if key == "unreadable" else "warn")
        _add(link, "span", title)
        _add(body, "h2", f"{title}: {count:,}", id=key)
        return _add(body, "div", look="cards")

    for kind, title in words.row_titles(findings).items():
        cards = section(kind, title, len(findings[kind]))
        for each in findings[kind]:
            card = _add(cards, "article")
            _add(card, "code", words.files_in_words(each))
            _add(card, "p", f"{words.location_in_words(each)}: {each['error']}", "faint")
    box_titles = words.box_titles(findings)
    counts = [*(len(findings[key]) for key in box_titles), *(len(findings[key]) for key in GROUP_TITLES)]
    with progress("Drawing thumbnails", sum(min(count, _MAX_GROUPS) for count in counts)) as advance:
        for boxes, title in box_titles.items():
            cards = section(boxes, title, len(findings[boxes]))
            for box in findings[boxes][:_MAX_GROUPS]:
                _box(cards, box, splits[box["split"]])
                advance(1)
            _more(body, len(findings[boxes]) - _MAX_GROUPS)
        for key, title in GROUP_TITLES.items():
            cards = section(key, title, len(findings[key]))
            for group in findings[key][:_MAX_GROUPS]:
                _group(cards, group, splits[group[0]["split"]])
                advance(1)
            _more(body, len(findings[key]) - _MAX_GROUPS)
    cards = section("balance", "Splits with class imbalance", words.imbalanced(findings))
    for split, balance in findings["balance"].items():
        _balance(cards, split, balance)
    with replacing(path) as temporary:
        temporary.write_text(f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n", "utf-8")


def _add(parent: Element, tag: str, text: str = "", look: str = "", **attributes: str) -> Element:
    """Names enter the page only here, as text, which is escaped when the page is written."""
    element = SubElement(parent, tag, attributes | ({"class": look} if look else {}))
    element.text = printable(text)
    return element


def _more(parent: Element, count: int) -> None:
    if count > 0:
        _add(parent, "p", f"and {count:,} more, which --json lists", "faint")


def _illustrated(cards: Element, image: Image.Image, size: str) -> Element:
    """A card with a thumbnail. Gives the place for its words."""
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    card = _add(cards, "article", look="group")
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    _add(card, "img", src=source, alt=f"The image, of {size} pixels")
    return _add(card, "div")


def _box(cards: Element, box: Box, split: CheckedSplit) -> None:
    if split.digests[box["row"]]:
        image, size = original(split.dataset._pipeline, split.image, box["row"], _SIDE)
        zoom = image.height / int(size.partition("x")[0])
        # What is outside is drawn along the edge that it has left by.
        corners = (np.array(box["box"]) * zoom).clip(0, [image.width - 1, image.height - 1] * 2)
        ImageDraw.Draw(image).rectangle(np.add(corners, [-1, -1, 1, 1]).tolist(), None, _BAD, 2)
        details = _illustrated(cards, image, size)
    else:
        details = _add(cards, "article")
    _add(details, "code", box["path"] or "")
    _add(details, "p", f"{words.location_in_words(box)}: {box['error']}", "faint")


def _group(cards: Element, group: list[Location], split: CheckedSplit) -> None:
    details = _illustrated(cards, *picture(split.dataset._pipeline, split.image, group[0]["row"], _SIDE))
    locations = _add(details, "ul")
    for location in words.some_of(group, _MAX_LOCATIONS):
        item = _add(locations, "li")
        _add(item, "b", f"{location['label'] or 'no label'} ")
        _add(item, "span", words.location_in_words(location), "faint")
        _add(item, "code", location["path"] or "")
    _more(details, len(group) - _MAX_LOCATIONS)


def _balance(cards: Element, split: str, balance: Balance) -> None:
    card, counts = _add(cards, "article"), balance["class_counts"]
    _add(
        card, "h3", f"{split}: imbalanced" if balance["imbalanced"] else split, "warn" * balance["imbalanced"]
    )
    _add(card, "p", words.balance_in_words(balance), "faint")
    ranked = sorted(counts, key=counts.__getitem__, reverse=True)
    del ranked[_MAX_CLASSES // 2 : -_MAX_CLASSES // 2]  # the two ends are what matters
    table = _add(card, "table")
    for name in ranked:
        row = _add(table, "tr")
        _add(row, "td", name)
        _add(row, "td", f"{counts[name]:,}")
        _add(_add(row, "td"), "div", style=f"width: {counts[name] / counts[ranked[0]]:.1%}")
    _more(card, len(counts) - len(ranked))
