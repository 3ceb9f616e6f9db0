"""`feedline run`."""

import json
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import feedline
from feedline.tools.cli.options import (
    Boxes,
    Encoding,
    Fill,
    Keypoints,
    Labels,
    Masks,
    Missing,
    Values,
    err,
    optional_data_of,
    out,
    progress,
)

if TYPE_CHECKING:
    from feedline import Dataset, Loader
    from feedline.tools.data import Data


def run(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="Any dataset. Without it, shapes are drawn.")
    ] = None,
    pipeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Steps or a dataset as JSON, for the usual recipe.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1)] = 3,
    seconds: Annotated[
        float, typer.Option(min=0, help="Run more epochs, until those after the first have taken this long.")
    ] = 0,
    split: Annotated[str | None, typer.Option(help="train, val, test or all.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="By default 512 thumbnails, 64 photos, or 16 with objects.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=0, help="By default one for each CPU.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    values: Values = None,
    fill: Fill = None,
    masks: Masks = False,
    keypoints: Keypoints = False,
    boxes: Boxes = False,
    labels: Labels = None,
    missing: Missing = None,
    encoding: Encoding = None,
) -> None:
    """Load shuffled epochs, and show the plan and the images a second.

    The usual recipe is a random crop, a flip and normalising. With objects it is a mosaic, colour and a flip.

    \b
    Examples:
      feedline run --seconds 2
      feedline run photos --epochs 5
      feedline run cifar-10-batches-bin --pipeline steps.json --json
    """
    from feedline.kernels.compiling import background
    from feedline.tools.data import default_batch_size

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        dataset = _dataset(
            optional_data_of(data, values, fill, masks, keypoints, boxes, labels, missing, encoding),
            split,
            pipeline,
            Path(scratch),
        )
        batch_size = batch_size or default_batch_size(dataset)
        loader = feedline.Loader(dataset, batch_size, shuffle=True, seed=0, workers=workers, world_size=1)
        if not as_json:
            out.print(loader.explain())
        with progress("compiling kernels", None):
            loader.peek()
            background.wait()  # or the stock decoders would be timed, on fewer cores
        reports: list[dict[str, Any]] = []
        steady_seconds = 0.0
        while (number := len(reports) + 1) <= epochs or steady_seconds < seconds:
            reports.append(report := _epoch(loader, f"epoch {number}"))
            steady_seconds += report["seconds"] * (number > 1)
            if number <= epochs and not as_json:
                out.print(f"epoch {number}: {_worded(report)}")
    steady = _report(len(dataset) * (len(reports) - 1), steady_seconds) if steady_seconds else None
    if as_json:
        out.print(json.dumps({"plan": loader.explain(), "epochs": reports, "steady": steady}, indent=2))
    elif steady:
        out.print(f"steady, from epoch 2 to {len(reports):,}: {_worded(steady)}")


def _dataset(data: "Data | None", split: str | None, pipeline: Path | None, scratch: Path) -> "Dataset":
    from feedline.interop.dataset_json import NoSourceError, apply_file
    from feedline.tools.data import has_own_steps, with_default_recipe
    from feedline.tools.demo_data import draw_shapes

    if data is None and pipeline:
        try:
            return apply_file(None, pipeline)
        except NoSourceError:
            pass
    if data is None:
        err.print("No DATA was given, so this runs on drawn shapes, in CIFAR-10's binary form.")
    dataset = feedline.open(draw_shapes(scratch), split) if data is None else data.open(split)
    if pipeline:
        return apply_file(dataset, pipeline)
    return dataset if has_own_steps(dataset) else with_default_recipe(dataset)


def _epoch(loader: "Loader", title: str) -> dict[str, Any]:
    with progress(title, len(loader)) as advance:
        start = time.perf_counter()
        for _ in loader:
            advance(1)
        seconds = time.perf_counter() - start
    return _report(len(loader.dataset), seconds)


def _report(images: int, seconds: float) -> dict[str, Any]:
    return {"images": images, "seconds": seconds, "images_a_second": images / seconds}


def _worded(report: dict[str, Any]) -> str:
    return "{images:,} images in {seconds:.3f} s, {images_a_second:,.0f} images a second".format_map(report)
