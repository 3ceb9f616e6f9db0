"""Arguments that several commands take."""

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
