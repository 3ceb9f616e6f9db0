"""The commands' output: consoles, progress bars, and tables of columns and classes."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from feedline.core.errors import escape_controls

if TYPE_CHECKING:
    from feedline.tools.stats import ObjectStats, PixelShares

_MAX_TABLE_ROWS = 200


class _SafeConsole(Console):
    """A console that shows an escape sequence in a name rather than obey it, and escapes letters that it lacks."""

    def render_str(self, text: str, **options: Any) -> Text:
        safe = "\n".join(map(escape_controls, text.split("\n"))).encode(self.encoding, "backslashreplace")
        return super().render_str(safe.decode(self.encoding), **options)


out = _SafeConsole(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = _SafeConsole(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


@contextmanager
def show_progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on stderr, if that is a terminal, and yield the function that advances it."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=err, transient=True, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_table(header: str, by_split: Mapping[str, Mapping[str, str]], align: str = ">") -> None:
    """Print a row for each key and a column for each split. Rich's tables would cut a long name short."""
    keys = _list_keys(by_split)
    if not keys:
        return
    rows = [[header, *by_split]]
    for key in keys[:_MAX_TABLE_ROWS]:
        rows.append([escape_controls(key), *(cells.get(key, "-") for cells in by_split.values())])
    key_width, *widths = (max(map(cell_len, cells)) for cells in zip(*rows, strict=True))
    out.print()
    for key, *cells in rows:
        padded = (f"{cell:{align}{width}}" for cell, width in zip(cells, widths, strict=True))
        out.print("  ".join([key + " " * (key_width - cell_len(key)), *padded]).rstrip())
    if len(keys) > _MAX_TABLE_ROWS:
        out.print(f"and {len(keys) - _MAX_TABLE_ROWS:,} more, which --json lists")


def print_counts(header: str, by_split: Mapping[str, Mapping[str, int]]) -> None:
    cells = {
        split: {key: f"{count:,}" for key, count in counts.items()} for split, counts in by_split.items()
    }
    print_table(header, cells)


def print_pixel_shares(by_split: Mapping[str, "PixelShares"]) -> None:
    """Print a table for each mask column, of the share of its pixels that each class has."""
    for column in _list_keys(by_split):
        cells = {
            split: {name: _format_share(share) for name, share in shares.get(column, {}).items()}
            for split, shares in by_split.items()
        }
        print_table(f"class in {escape_controls(column)}", cells)


def print_object_stats(by_split: Mapping[str, Mapping[str, "ObjectStats"]]) -> None:
    """Print two tables for each column of objects: their numbers and sizes, and their classes."""
    for column in _list_keys(by_split):
        stats = {split: by_column[column] for split, by_column in by_split.items() if column in by_column}
        print_table(escape_controls(column), {split: _format_object_stats(stats[split]) for split in stats})
        print_counts(
            f"class in {escape_controls(column)}", {split: stats[split]["by_class"] for split in stats}
        )


def _list_keys(by_split: Mapping[str, Mapping[str, object]]) -> list[str]:
    return [*dict.fromkeys(chain.from_iterable(by_split.values()))]


def _format_object_stats(stats: "ObjectStats") -> dict[str, str]:
    sizes, per_image = stats["by_size"], stats["per_image"]
    return {
        "in all": f"{stats['count']:,}",
        "small (box under 32x32)": f"{sizes['small']:,}",
        "medium": f"{sizes['medium']:,}",
        "large (from 96x96)": f"{sizes['large']:,}",
        "mean an image": f"{per_image['mean']:,.1f}",
        "median an image": f"{per_image['median']:,}",
        "most in an image": f"{per_image['max']:,}",
        "images with none": f"{stats['images_without']:,}",
    }


def _format_share(share: float) -> str:
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}"
