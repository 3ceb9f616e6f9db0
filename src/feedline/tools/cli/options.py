"""The arguments and flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from feedline.tools.data import DataArgument

_MissingChoice = StrEnum("_MissingChoice", ["error", "skip"])
_ModeChoice = StrEnum("_ModeChoice", {"RGB": "RGB", "L": "L", "raw": "raw"})

DataPath = Annotated[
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
Labels = Annotated[
    str | None,
    typer.Option("--labels", metavar="FILE", help="For a folder of images: a table of file and label."),
]
Missing = Annotated[
    _MissingChoice | None,
    typer.Option(
        "--missing", help="skip leaves out rows whose files are absent, or of a kind that is not read."
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option("--encoding", metavar="NAME", help="Of label files that are not Unicode, such as cp1252."),
]


@dataclass(frozen=True)
class DataFlags:
    """The flags that say how to read DATA. `with_data_flags` adds them to a command."""

    values: Annotated[
        str | None,
        typer.Option(
            "--values",
            metavar="VALUES",
            help="For masks: binary, or the class of each stored value, as in 7=0,8=1.",
        ),
    ] = None
    fill: Annotated[
        int | None, typer.Option("--fill", metavar="N", help="For masks: the class of new area, such as 255.")
    ] = None
    masks: Annotated[
        bool, typer.Option("--masks", help="For COCO and YOLO: read each object's mask too.")
    ] = False
    keypoints: Annotated[bool, typer.Option("--keypoints", help="For COCO and YOLO: read keypoints too.")] = (
        False
    )
    boxes: Annotated[
        bool, typer.Option("--boxes", help="For VOC: read its boxes, in place of its masks.")
    ] = False
    mode: Annotated[
        _ModeChoice | None,
        typer.Option(
            "--mode", case_sensitive=False, help="For image files: raw keeps their stored values and bands."
        ),
    ] = None
    labels: Labels = None
    missing: Missing = None
    encoding: Encoding = None

    def to_data(self, path: str) -> "DataArgument":
        from feedline.tools.data import DataArgument

        parsed: dict[str, Any] = {"values": self._parse_values(), "missing": str(self.missing or "error")}
        parsed["mode"] = str(self.mode or "RGB")
        return DataArgument(path, **(vars(self) | parsed))

    def to_optional_data(self, path: str | None) -> "DataArgument | None":
        """Like `to_data`, for a command that can run without DATA, but then not with flags about it."""
        if path is not None:
            return self.to_data(path)
        if self.values is not None or self.fill is not None:
            raise ValueError("--values and --fill describe the masks of DATA. Give that, or leave them out")
        if self.masks or self.keypoints or self.boxes:
            raise ValueError(
                "--masks, --keypoints and --boxes say what to read of DATA. Give that, or leave them out"
            )
        if self.mode:
            raise ValueError("--mode says how to decode DATA. Give that, or leave it out")
        if self.labels is not None:
            raise ValueError("--labels names the images of a folder. Give that as DATA")
        return None

    def _parse_values(self) -> str | dict[int, int] | None:
        if self.values is None or self.values.lower() == "binary":
            return self.values
        pairs = [re.fullmatch(r"\s*(\d+)\s*=\s*(\d+)\s*", text) for text in self.values.split(",")]
        if not all(pairs):
            raise ValueError(
                f"--values takes binary, or stored values and their classes as in 7=0,8=1, not {self.values!r}. "
                "For colours, give a dataset's JSON as DATA"
            )
        return {int(pair[1]): int(pair[2]) for pair in pairs if pair}


def with_data_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `DataFlags` in place of a command's parameter `flags`, which then receives them."""
    signature, shared = inspect.signature(command), inspect.signature(DataFlags).parameters

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        flags = DataFlags(**{name: arguments.pop(name) for name in shared})
        command(**arguments, flags=flags)

    kept = [parameter for name, parameter in signature.parameters.items() if name != "flags"]
    wrapper.__signature__ = signature.replace(parameters=[*kept, *shared.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = command.__annotations__ | DataFlags.__annotations__
    return wrapper


def check_output_file(path: Path, suffixes: tuple[str, ...]) -> Path:
    """Check a file to write before the work starts. The suffix keeps a slip from replacing a dataset's file."""
    path = path.expanduser()
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Name a file in it, such as {path / f'out{suffixes[0]}'}"
        )
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The name {str(path)!r} must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for {path.name}. Make it first")
    return path
