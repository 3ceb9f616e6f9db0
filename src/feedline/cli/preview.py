"""`feedline preview`."""

from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.console import out, print_json, progress
from feedline.cli.options import (
    AsJson,
    Boxes,
    Encoding,
    Fill,
    ImageColumn,
    Keypoints,
    Labels,
    Masks,
    Missing,
    Split,
    Values,
    checked_file,
    optional_data_of,
)


def preview(
    data: Annotated[
        str | None, typer.Argument(metavar="DATA", help="Any dataset. A pipeline file may name its own.")
    ] = None,
    pipeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Steps or a dataset, as JSON.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A PNG or JPEG. By default preview.png."),
    ] = None,
    split: Split = None,
    column: ImageColumn = None,
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default 6 with steps, and 18 without.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Draws for each sample.")] = 5,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the samples and the draws.")] = 0,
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
    """Draw samples, each beside several augmentations of it, with normalising undone and targets drawn on.

    Without a pipeline, the steps are those of `feedline run`: a random crop and a flip, or with objects a mosaic.

    \b
    Examples:
      feedline preview data -o out.png
      feedline preview photos --pipeline steps.json --samples 12 --seed 1 -o out.png
      feedline preview coco --masks --keypoints -o out.png
    """
    from feedline.tools.preview.command import find_default_output, write_preview

    path = checked_file(output or find_default_output(), (".png", ".jpg", ".jpeg"))
    with progress("Drawing", None):
        written = write_preview(
            optional_data_of(data, values, fill, masks, keypoints, boxes, labels, missing, encoding),
            split,
            pipeline,
            path,
            column=column,
            samples=samples,
            epochs=epochs,
            seed=seed,
        )
    if as_json:
        print_json(written)
    else:
        out.print(f"Wrote {written['path']}")
