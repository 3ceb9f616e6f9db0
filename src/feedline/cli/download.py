"""`feedline download`."""

from pathlib import Path
from typing import Annotated

import typer

import feedline
from feedline.cli.console import out


def download(
    name: Annotated[str, typer.Argument(metavar="NAME", help="cifar10, cifar100, mnist or fashion_mnist.")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to put it.")] = Path("data"),
    split: Annotated[str, typer.Option(help="train, test or all.")] = "all",
) -> None:
    """Download a dataset, unless it is there already. An interrupted download goes on where it stopped.

    Set FEEDLINE_MIRROR to a URL to try a server of your own first.

    \b
    Examples:
      feedline download cifar10
      feedline download mnist ~/datasets --split test
    """
    from feedline.sources.classic.catalogue import PUBLISHED

    by_letters = {_letters(each): each for each in PUBLISHED}
    if not (known := by_letters.get(_letters(name))):
        raise ValueError(f"NAME must be one of {', '.join(PUBLISHED)}, not {name!r}")
    dataset = getattr(feedline, known)(folder, split, download=True)
    out.print(f"{PUBLISHED[known].title} is in {folder}: {len(dataset):,} images")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
