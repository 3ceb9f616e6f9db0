"""`feedline check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.console import err, out, print_json, progress
from feedline.cli.options import AsJson, Data, ImageColumn
from feedline.core.errors import printable
from feedline.tools import findings as words
from feedline.tools.destination import checked_file

_MOST_GROUPS, _MOST_PLACES = 10, 6


def check(
    data: Data,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page, with thumbnails.")
    ] = None,
    column: ImageColumn = None,
    as_json: AsJson = False,
) -> None:
    """Find unreadable files, duplicates, leaks between splits, conflicting labels and class imbalance.

    Every image of every split is decoded, and compared by its pixels. The exit status is 1 if any cannot be
    read.

    \b
    Examples:
      feedline check photos
      feedline check data --html report.html
      feedline check photos --json > findings.json
    """
    from feedline.tools.check import examine
    from feedline.tools.check_page import write_page

    page = html and checked_file(html, (".html", ".htm"))
    findings, splits = examine(data, column, progress)
    if as_json:
        print_json(findings)
    else:
        out.print("\n".join(map(printable, _lines(findings))))
    if page:
        write_page(page, data, findings, splits, progress)
        (err if as_json else out).print(f"Wrote {page}")
    if findings["unreadable"]:
        err.print(f"error: {len(findings['unreadable']):,} file(s) or row(s) cannot be read")
        raise typer.Exit(1)


def _lines(findings: words.Findings) -> Iterator[str]:
    yield from (words.rows_in_words(findings), "")
    for kind, title in words.ROW_TITLES.items():
        yield f"{title}: {len(findings[kind]):,}"
        yield from (f"  {_where(each)}: {each['error']}" for each in findings[kind])
    for key, title in words.GROUP_TITLES.items():
        yield f"{title}: {len(findings[key]):,}"
        for group in findings[key][:_MOST_GROUPS]:
            for number, place in enumerate(words.some_of(group, _MOST_PLACES)):
                label = "" if place["label"] is None else f": {place['label']}"
                yield f"  {'=' if number else '-'} {_where(place)}{label}"
            yield from _more("    ", len(group) - _MOST_PLACES)
        yield from _more("  ", len(findings[key]) - _MOST_GROUPS)
    yield f"Splits with class imbalance: {words.imbalanced(findings)}"
    for name, balance in findings["balance"].items():
        yield f"  {name}{' is imbalanced' * balance['imbalanced']}: {words.balance_in_words(balance)}"


def _where(place: words.Place | words.Unreadable) -> str:
    return (
        f"{place['path']} ({words.place_in_words(place)})" if place["path"] else words.place_in_words(place)
    )


def _more(indent: str, count: int) -> list[str]:
    return [f"{indent}and {count:,} more, which --json lists"] if count > 0 else []
