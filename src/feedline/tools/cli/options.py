"""What the commands share: the terminal, arguments, and tables of columns and classes."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from feedline.core.errors import printable

if TYPE_CHECKING:
    from feedline.tools.stats import Census

if TYPE_CHECKING:
    from feedline.tools import data

Data = Annotated[
    str, typer.Argument(metavar="DATA", help="A dataset in any format that feedline opens, or as JSON.")
]
Split = Annotated[
    str | None,
    typer.Option("--split", metavar="SPLIT", help="train, val, test or all. By default the first there is."),
]
OnlySplit = Annotated[
    str | None,
    typer.Option("--split", metavar="SPLIT", help="train, val, test or all. By default each in turn."),
]
ImageColumn = Annotated[
    str | None, typer.Option("--column", metavar="NAME", help="The column of images, if there are several.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Values = Annotated[
    str | None,
    typer.Option(
        "--values",
        metavar="VALUES",
        help="For masks: binary, or the class of each stored value, as in 7=0,8=1.",
    ),
]
Fill = Annotated[
    int | None, typer.Option("--fill", metavar="N", help="For masks: the class of new area, such as 255.")
]
Masks = Annotated[bool, typer.Option("--masks", help="For COCO and YOLO: read each object's mask too.")]
Keypoints = Annotated[bool, typer.Option("--keypoints", help="For COCO and YOLO: read keypoints too.")]
Boxes = Annotated[bool, typer.Option("--boxes", help="For VOC: read its boxes, in place of its masks.")]
Labels = Annotated[
    str | None,
    typer.Option("--labels", metavar="FILE", help="For a folder of images: a table of file and label."),
]


_Missing = StrEnum("_Missing", ["error", "skip"])
Missing = Annotated[
    _Missing | None,
    typer.Option(
        "--missing", help="skip leaves out rows whose files are absent, or of a kind that is not read."
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option("--encoding", metavar="NAME", help="Of label files that are not Unicode, such as cp1252."),
]

_MAX_CLASSES = 200


class _Terminal(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """An escape sequence in a name is shown, not obeyed, and so is a letter that the encoding lacks."""
        safe = "\n".join(map(printable, text.split("\n"))).encode(self.encoding, "backslashreplace")
        return super().render_str(safe.decode(self.encoding), **options)


out = _Terminal(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = _Terminal(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on stderr, if that is a terminal. Yields the function that advances it."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=err, transient=True, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def data_of(
    path: str,
    values: str | None,
    fill: int | None,
    masks: bool,
    keypoints: bool,
    boxes: bool,
    labels: str | None,
    missing: str | None,
    encoding: str | None,
) -> "data.Data":
    from feedline.tools import data

    rest: Any = fill, masks, keypoints, boxes, labels, str(missing or "error"), encoding
    if values is None or values.lower() == "binary":
        return data.Data(path, values, *rest)
    pairs = [re.fullmatch(r"\s*(\d+)\s*=\s*(\d+)\s*", each) for each in values.split(",")]
    if not all(pairs):
        raise ValueError(
            f"--values takes binary, or stored values and their classes as in 7=0,8=1, not {values!r}. "
            "For colours, give a dataset's JSON as DATA"
        )
    return data.Data(path, {int(pair[1]): int(pair[2]) for pair in pairs if pair}, *rest)


def optional_data_of(
    path: str | None,
    values: str | None,
    fill: int | None,
    masks: bool,
    keypoints: bool,
    boxes: bool,
    labels: str | None,
    missing: str | None,
    encoding: str | None,
) -> "data.Data | None":
    if path is None and (values, fill) != (None, None):
        raise ValueError("--values and --fill describe the masks of DATA. Give that, or leave them out")
    if path is None and (masks or keypoints or boxes):
        raise ValueError(
            "--masks, --keypoints and --boxes say what to read of DATA. Give that, or leave them out"
        )
    if path is None and labels is not None:
        raise ValueError("--labels names the images of a folder. Give that as DATA")
    return (
        None
        if path is None
        else data_of(path, values, fill, masks, keypoints, boxes, labels, missing, encoding)
    )


def checked_file(given: Path, suffixes: tuple[str, ...]) -> Path:
    """Called before the work, so that none is wasted. The suffix keeps a slip from replacing a dataset's file."""
    path = given.expanduser()
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Name a file in it, such as {path / f'out{suffixes[0]}'}"
        )
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The name {str(path)!r} must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for {path.name}. Make it first")
    return path


def print_table(heading: str, by_split: Mapping[str, Mapping[str, str]], align: str) -> None:
    """A row for each key, and a column for each split. Rich's tables would cut a long name short."""
    keys = [*dict.fromkeys(chain.from_iterable(by_split.values()))]
    if not keys:
        return
    rows = [[heading, *by_split]]
    rows += [
        [printable(key), *(each.get(key, "-") for each in by_split.values())] for key in keys[:_MAX_CLASSES]
    ]
    first, *widths = (max(map(cell_len, cells)) for cells in zip(*rows, strict=True))
    out.print()
    for key, *cells in rows:
        padded = (f"{cell:{align}{width}}" for cell, width in zip(cells, widths, strict=True))
        out.print("  ".join([key + " " * (first - cell_len(key)), *padded]).rstrip())
    if len(keys) > _MAX_CLASSES:
        out.print(f"and {len(keys) - _MAX_CLASSES:,} more, which --json lists")


def print_shares(by_split: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """A table for each mask column, of the share of its pixels that each class has."""
    for column in dict.fromkeys(chain.from_iterable(by_split.values())):
        cells = {
            split: {name: _percent(share) for name, share in shares.get(column, {}).items()}
            for split, shares in by_split.items()
        }
        print_table(f"class in {printable(column)}", cells, ">")


def print_objects(by_split: Mapping[str, Mapping[str, "Census"]]) -> None:
    """Two tables for each column of objects: their numbers and sizes, and their classes."""
    for column in dict.fromkeys(chain.from_iterable(by_split.values())):
        found = {split: each[column] for split, each in by_split.items() if column in each}
        print_table(printable(column), {split: _summary(each) for split, each in found.items()}, ">")
        counts = {split: with_commas(each["by_class"]) for split, each in found.items()}
        print_table(f"class in {printable(column)}", counts, ">")


def with_commas(counts: Mapping[str, int]) -> dict[str, str]:
    return {key: f"{count:,}" for key, count in counts.items()}


def _summary(census: "Census") -> dict[str, str]:
    sizes, per_image = with_commas(census["by_size"]), census["per_image"]
    return {
        "in all": f"{census['count']:,}",
        "small (box under 32x32)": sizes["small"],
        "medium": sizes["medium"],
        "large (from 96x96)": sizes["large"],
        "mean an image": f"{per_image['mean']:,.1f}",
        "median an image": f"{per_image['median']:,}",
        "most in an image": f"{per_image['max']:,}",
        "images with none": f"{census['images_without']:,}",
    }


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}"
