"""Arguments that several commands take."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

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
