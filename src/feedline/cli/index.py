"""`feedline index`."""

from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.console import out, progress
from feedline.cli.options import checked_file


def index(
    shards: Annotated[str, typer.Argument(metavar="SHARDS", help="A folder, pattern or URL of tar shards.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="Write it here, and not in the shards' folder."),
    ] = None,
) -> None:
    """Write feedline.manifest beside tar shards, so that they open without being read.

    \b
    Examples:
      feedline index s3://bucket/shards
      feedline index 'https://example.org/train-{0000..0146}.tar' --output feedline.manifest
    """
    from feedline.tools.index import write_manifest

    written = write_manifest(shards, output and checked_file(output, (".manifest",)), progress)
    out.print(f"Wrote {written.path}: {written.rows:,} samples in {written.shards:,} shard(s)")
