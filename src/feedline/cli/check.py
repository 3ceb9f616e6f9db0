"""`feedline check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.console import err, out, print_json, progress
from feedline.cli.options import (
    AsJson,
    Boxes,
    Data,
    Encoding,
    Fill,
    ImageColumn,
    Keypoints,
    Labels,
    Masks,
    Missing,
    OnlySplit,
    Values,
    checked_file,
    data_of,
)
from feedline.core.errors import printable
from feedline.tools.check import findings as words

_MOST_GROUPS, _MOST_LOCATIONS = 10, 6


def check(
    data: Data,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page, with thumbnails.")
    ] = None,
    only: OnlySplit = None,
    column: ImageColumn = None,
    as_json: AsJson = False,
    values: Values = None,
    fill: Fill = None,
    masks: Masks = False,
    keypoints: Keypoints = False,
    boxes: Boxes = False,
    labels: Labels = None,
    missing: Missing = None,
    encoding: Encoding = None,
) -> None:
    """Find unreadable files, duplicates, leaks between splits, conflicting labels and class imbalance.

    Every image of every split is decoded, and compared by its pixels. The exit status is 1 if any cannot be
    read. With masks, it also finds missing partners, wrong sizes and unknown values. With objects, it
    finds missing partners, wrong sizes, and boxes that are empty, repeated or outside.

    \b
    Examples:
      feedline check photos
      feedline check data --html report.html
      feedline check photos --json > findings.json
    """
    from feedline.tools.check.examine import examine
    from feedline.tools.check.page import write_page

    page = html and checked_file(html, (".html", ".htm"))
    given = data_of(data, values, fill, masks, keypoints, boxes, labels, missing, encoding)
    findings, splits = examine(given, column, progress, only)
    if as_json:
        print_json(findings)
    else:
        out.print("\n".join(map(printable, _lines(findings))))
    if page:
        write_page(page, given.name, findings, splits, progress)
        (err if as_json else out).print(f"Wrote {page}")
    if findings["unreadable"]:
        err.print(f"error: {len(findings['unreadable']):,} file(s) or row(s) cannot be read")
        raise typer.Exit(1)


def _lines(findings: words.Findings) -> Iterator[str]:
    yield from (words.rows_in_words(findings), "")
    for kind, title in words.row_titles(findings).items():
        yield f"{title}: {len(findings[kind]):,}"
        yield from (f"  {_where(each)}: {each['error']}" for each in findings[kind])
    for boxes, title in words.box_titles(findings).items():
        yield f"{title}: {len(findings[boxes]):,}"
        yield from (f"  {_where(each)}: {each['error']}" for each in findings[boxes][:_MOST_GROUPS])
        yield from _more("  ", len(findings[boxes]) - _MOST_GROUPS)
    for key, title in words.GROUP_TITLES.items():
        yield f"{title}: {len(findings[key]):,}"
        for group in findings[key][:_MOST_GROUPS]:
            for number, location in enumerate(words.some_of(group, _MOST_LOCATIONS)):
                label = "" if location["label"] is None else f": {location['label']}"
                yield f"  {'=' if number else '-'} {_where(location)}{label}"
            yield from _more("    ", len(group) - _MOST_LOCATIONS)
        yield from _more("  ", len(findings[key]) - _MOST_GROUPS)
    yield f"Splits with class imbalance: {words.imbalanced(findings)}"
    for name, balance in findings["balance"].items():
        yield f"  {name}{' is imbalanced' * balance['imbalanced']}: {words.balance_in_words(balance)}"


def _where(location: words.Location | words.Unreadable) -> str:
    files, place = words.files_in_words(location), words.location_in_words(location)
    return f"{files} ({place})" if files else place


def _more(indent: str, count: int) -> list[str]:
    return [f"{indent}and {count:,} more, which --json lists"] if count > 0 else []
