"""The findings of `feedline check` as text, or as one HTML file with no script and nothing to fetch."""

import base64
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from PIL import ImageDraw

from feedline.core.errors import escape_controls
from feedline.core.files import atomic_write
from feedline.tools.check import BadBox, Balance, BoxKind, CheckedSplit, Findings, Location, RowProblem
from feedline.tools.preview import Thumbnail, draw_original, draw_sample
from feedline.tools.scan import Progress

_ROW_TITLES: dict[Literal["unreadable", "suspect", "unpaired", "unknown_values"], str] = {
    "unreadable": "Unreadable",
    "suspect": "Possibly damaged",
    "unpaired": "Without a partner",
    "unknown_values": "Masks with values that are no class",
}
_BOX_TITLES: dict[BoxKind, str] = {
    "empty_boxes": "Empty boxes",
    "outside_boxes": "Boxes outside their image",
    "repeated_boxes": "Repeated boxes",
}
_GROUP_TITLES: dict[Literal["duplicates", "shared", "conflicts"], str] = {
    "duplicates": "Images repeated within a split",
    "shared": "Images shared between splits",
    "conflicts": "Images with conflicting labels",
}

_MAX_TEXT_ITEMS, _MAX_TEXT_LOCATIONS = 10, 6
_MAX_HTML_ITEMS, _MAX_HTML_LOCATIONS, _MAX_HTML_CLASSES = 300, 12, 60
_THUMBNAIL_SIDE = 128
_BAD_BOX_COLOR = "#ff2d1a"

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


def format_lines(findings: Findings) -> Iterator[str]:
    """Yield the report for a terminal, line by line."""
    yield _format_splits(findings)
    yield ""
    for kind, title in _ROW_TITLES.items():
        if kind in findings:
            yield f"{title}: {len(findings[kind]):,}"
            yield from (f"  {_format_source(problem)}: {problem['error']}" for problem in findings[kind])
    for box_kind, title in _BOX_TITLES.items():
        if (boxes := findings.get(box_kind)) is not None:
            yield f"{title}: {len(boxes):,}"
            yield from (f"  {_format_source(box)}: {box['error']}" for box in boxes[:_MAX_TEXT_ITEMS])
            yield from _format_overflow(len(boxes) - _MAX_TEXT_ITEMS, "  ")
    for group_kind, title in _GROUP_TITLES.items():
        groups = findings[group_kind]
        yield f"{title}: {len(groups):,}"
        for group in groups[:_MAX_TEXT_ITEMS]:
            for number, location in enumerate(_pick_locations(group, _MAX_TEXT_LOCATIONS)):
                label = "" if location["label"] is None else f": {location['label']}"
                yield f"  {'=' if number else '-'} {_format_source(location)}{label}"
            yield from _format_overflow(len(group) - _MAX_TEXT_LOCATIONS, "    ")
        yield from _format_overflow(len(groups) - _MAX_TEXT_ITEMS, "  ")
    yield f"Splits with class imbalance: {_count_imbalanced(findings)}"
    for split, balance in findings["balance"].items():
        yield f"  {split}{' is imbalanced' if balance['imbalanced'] else ''}: {_format_balance(balance)}"


def write_html(
    path: Path, name: str, findings: Findings, splits: Mapping[str, CheckedSplit], progress: Progress
) -> None:
    """Write the report as a page, with thumbnails of the bad boxes and the repeated images."""
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "meta", content=_POLICY).set("http-equiv", "Content-Security-Policy")
    _add(head, "title", f"feedline check {name}")
    _add(head, "style").text = _STYLE
    _add(body, "h1", f"feedline check {name}")
    _add(body, "p", _format_splits(findings), "faint")
    links = _add(body, "nav")

    def add_section(key: str, title: str, count: int) -> Element:
        link = _add(links, "a", href=f"#{key}")
        _add(link, "b", f"{count:,}", "faint" if not count else "bad" if key == "unreadable" else "warn")
        _add(link, "span", title)
        _add(body, "h2", f"{title}: {count:,}", id=key)
        return _add(body, "div", css_class="cards")

    for kind, title in _ROW_TITLES.items():
        if kind in findings:
            cards = add_section(kind, title, len(findings[kind]))
            for problem in findings[kind]:
                _add_problem(_add(cards, "article"), problem)
    illustrated: list[tuple[str, str, Any, Any]] = [
        *((key, title, findings[key], _add_box) for key, title in _BOX_TITLES.items() if key in findings),
        *((key, title, findings[key], _add_group) for key, title in _GROUP_TITLES.items()),
    ]
    thumbnail_count = sum(min(len(items), _MAX_HTML_ITEMS) for _, _, items, _ in illustrated)
    with progress("Drawing thumbnails", thumbnail_count) as advance:
        for key, title, items, add_card in illustrated:
            cards = add_section(key, title, len(items))
            for item in items[:_MAX_HTML_ITEMS]:
                add_card(cards, item, splits)
                advance(1)
            _add_overflow(body, len(items) - _MAX_HTML_ITEMS)
    cards = add_section("balance", "Splits with class imbalance", _count_imbalanced(findings))
    for split, balance in findings["balance"].items():
        _add_balance(cards, split, balance)
    with atomic_write(path) as temporary:
        temporary.write_text(f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n", "utf-8")


def _format_splits(findings: Findings) -> str:
    splits = ", ".join(f"{name} ({count:,} rows)" for name, count in findings["rows"].items())
    return f"{findings['format']}: {splits or 'no split can be opened'}"


def _format_files(location: Location | RowProblem) -> str:
    targets: Any = location.get("targets", [])
    return " with ".join(filter(None, [location["path"], *targets]))


def _format_row(location: Location | RowProblem) -> str:
    split, row = location["split"], location["row"]
    if split is None:
        return "left out"
    return f"the split {split}" if row is None else f"{split} row {row}"


def _format_source(location: Location | RowProblem) -> str:
    files, row = _format_files(location), _format_row(location)
    return f"{files} ({row})" if files else row


def _format_balance(balance: Balance) -> str:
    most, fewest = (balance["class_counts"][name] for name in (balance["largest"], balance["smallest"]))
    if most == fewest:
        return f"every class has {most:,}"
    return f"{balance['largest']} has the most, {most:,}, and {balance['smallest']} the fewest, {fewest:,}"


def _format_overflow(count: int, indent: str = "") -> list[str]:
    """Return the line that says how many items are not shown, or no line if all are."""
    return [f"{indent}and {count:,} more, which --json lists"] if count > 0 else []


def _count_imbalanced(findings: Findings) -> int:
    return sum(balance["imbalanced"] for balance in findings["balance"].values())


def _pick_locations(group: list[Location], limit: int) -> list[Location]:
    """Pick the first row of each split and label, which are why the group is listed, and then the others."""
    first_rows = {(location["split"], location["label"]): location["row"] for location in reversed(group)}
    return sorted(
        group, key=lambda location: first_rows[location["split"], location["label"]] != location["row"]
    )[:limit]


def _add(parent: Element, tag: str, text: str = "", css_class: str = "", **attributes: str) -> Element:
    """Add an element. Names enter the page only here, as text, which is escaped when the page is written."""
    element = SubElement(parent, tag, attributes | ({"class": css_class} if css_class else {}))
    element.text = escape_controls(text)
    return element


def _add_overflow(parent: Element, count: int) -> None:
    for line in _format_overflow(count):
        _add(parent, "p", line, "faint")


def _add_problem(parent: Element, problem: RowProblem | BadBox) -> None:
    _add(parent, "code", _format_files(problem))
    _add(parent, "p", f"{_format_row(problem)}: {problem['error']}", "faint")


def _add_thumbnail_card(cards: Element, thumbnail: Thumbnail) -> Element:
    """Add a card with a thumbnail, and return the element for its text."""
    thumbnail.image.save(file := io.BytesIO(), "JPEG", quality=85)
    card = _add(cards, "article", css_class="group")
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    _add(card, "img", src=source, alt=f"The image, of {thumbnail.size_text} pixels")
    return _add(card, "div")


def _add_box(cards: Element, box: BadBox, splits: Mapping[str, CheckedSplit]) -> None:
    split = splits[box["split"]]
    if not split.digests[box["row"]]:  # its image cannot be read
        _add_problem(_add(cards, "article"), box)
        return
    thumbnail = draw_original(split.dataset._pipeline, split.image_name, box["row"], _THUMBNAIL_SIDE)
    image = thumbnail.image
    zoom = image.height / int(thumbnail.size_text.partition("x")[0])
    # What is outside is drawn along the edge that it has left by.
    corners = (np.array(box["box"]) * zoom).clip(0, [image.width - 1, image.height - 1] * 2)
    ImageDraw.Draw(image).rectangle(np.add(corners, [-1, -1, 1, 1]).tolist(), None, _BAD_BOX_COLOR, 2)
    _add_problem(_add_thumbnail_card(cards, thumbnail), box)


def _add_group(cards: Element, group: list[Location], splits: Mapping[str, CheckedSplit]) -> None:
    split = splits[group[0]["split"]]
    thumbnail = draw_sample(split.dataset._pipeline, split.image_name, group[0]["row"], _THUMBNAIL_SIDE)
    details = _add_thumbnail_card(cards, thumbnail)
    locations = _add(details, "ul")
    for location in _pick_locations(group, _MAX_HTML_LOCATIONS):
        item = _add(locations, "li")
        _add(item, "b", f"{location['label'] or 'no label'} ")
        _add(item, "span", _format_row(location), "faint")
        _add(item, "code", location["path"] or "")
    _add_overflow(details, len(group) - _MAX_HTML_LOCATIONS)


def _add_balance(cards: Element, split: str, balance: Balance) -> None:
    card, counts = _add(cards, "article"), balance["class_counts"]
    if balance["imbalanced"]:
        _add(card, "h3", f"{split}: imbalanced", "warn")
    else:
        _add(card, "h3", split)
    _add(card, "p", _format_balance(balance), "faint")
    ranked = sorted(counts, key=counts.__getitem__, reverse=True)
    del ranked[_MAX_HTML_CLASSES // 2 : -_MAX_HTML_CLASSES // 2]  # the two ends are what matters
    table = _add(card, "table")
    for name in ranked:
        row = _add(table, "tr")
        _add(row, "td", name)
        _add(row, "td", f"{counts[name]:,}")
        _add(_add(row, "td"), "div", style=f"width: {counts[name] / counts[ranked[0]]:.1%}")
    _add_overflow(card, len(counts) - len(ranked))
