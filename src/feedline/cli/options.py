"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Data = Annotated[str, typer.Argument(metavar="DATA", help="A dataset in any format that feedline opens.")]
Split = Annotated[
    str | None,
    typer.Option("--split", metavar="SPLIT", help="train, val, test or all. By default the first there is."),
]
ImageColumn = Annotated[
    str | None, typer.Option("--column", metavar="NAME", help="The column of images, if there are several.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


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
