"""`feedline run`, which times a Loader over a dataset."""

import contextlib
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from feedline.tools.cli.options import DataFlags, with_data_flags
from feedline.tools.cli.terminal import err, out, print_json, show_progress

if TYPE_CHECKING:
    from feedline.engine.dataset import Dataset
    from feedline.loader.loader import Loader
    from feedline.tools.data import DataArgument

_TIMING = "{images:,} images in {seconds:.3f} s, {images_a_second:,.0f} images a second"


@with_data_flags
def run(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="Any dataset. Without it, shapes are drawn.")
    ] = None,
    pipeline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Steps or a dataset, as JSON or as module:name in Python."),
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
    *,
    flags: DataFlags,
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
    from feedline.loader.loader import Loader
    from feedline.tools.data import choose_batch_size

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        dataset = _open_dataset(flags.to_optional_data(data), split, pipeline, Path(scratch))
        batch_size = batch_size or choose_batch_size(dataset)
        loader = Loader(dataset, batch_size, shuffle=True, seed=0, workers=workers, world_size=1)
        if not as_json:
            out.print(loader.explain())
        with show_progress("compiling kernels", None):
            loader.peek()
            background.wait()  # or the fallback decoders would be timed, on fewer cores
        timings: list[dict[str, Any]] = []
        steady_seconds = 0.0
        while (number := len(timings) + 1) <= epochs or steady_seconds < seconds:
            timing = _time_epoch(loader, f"epoch {number}")
            timings.append(timing)
            if number > 1:
                steady_seconds += timing["seconds"]
            if number <= epochs and not as_json:
                out.print(f"epoch {number}: {_TIMING.format_map(timing)}")
    steady = _make_timing(len(dataset) * (len(timings) - 1), steady_seconds) if steady_seconds else None
    if as_json:
        print_json({"plan": loader.explain(), "epochs": timings, "steady": steady})
    elif steady:
        out.print(f"steady, from epoch 2 to {len(timings):,}: {_TIMING.format_map(steady)}")


def _open_dataset(
    data: "DataArgument | None", split: str | None, pipeline: Path | None, scratch: Path
) -> "Dataset":
    """Return DATA, or the pipeline's own source, or else drawn shapes, with the steps to run."""
    from feedline.interop.dataset_json import NoSourceError
    from feedline.tools.data import DataArgument, apply_pipeline, has_own_steps, with_default_recipe
    from feedline.tools.demo_data import draw_shapes

    if data is None:
        if pipeline:
            with contextlib.suppress(NoSourceError):
                return apply_pipeline(None, pipeline)
        err.print("No DATA was given, so this runs on drawn shapes, in CIFAR-10's binary form.")
        data = DataArgument(str(draw_shapes(scratch)))
    dataset = data.open(split)
    if pipeline:
        return apply_pipeline(dataset, pipeline)
    return dataset if has_own_steps(dataset) else with_default_recipe(dataset)


def _time_epoch(loader: "Loader", title: str) -> dict[str, Any]:
    with show_progress(title, len(loader)) as advance:
        start = time.perf_counter()
        for _ in loader:
            advance(1)
        seconds = time.perf_counter() - start
    return _make_timing(len(loader.dataset), seconds)


def _make_timing(images: int, seconds: float) -> dict[str, Any]:
    return {"images": images, "seconds": seconds, "images_a_second": images / seconds}
