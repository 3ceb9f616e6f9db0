"""The commands that look at a dataset: `info`, `stats`, `check` and `preview`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feedline.core.errors import SampleError, escape_controls
from feedline.tools.cli.options import (
    AsJson,
    DataFlags,
    DataPath,
    ImageColumn,
    OnlySplit,
    Split,
    check_output_file,
    with_data_flags,
)
from feedline.tools.cli.terminal import (
    err,
    out,
    print_counts,
    print_json,
    print_object_stats,
    print_pixel_shares,
    print_table,
    show_progress,
)

if TYPE_CHECKING:
    from feedline.tools.stats import Quantiles


@with_data_flags
def info(data: DataPath, only: OnlySplit = None, as_json: AsJson = False, *, flags: DataFlags) -> None:
    """Show a dataset's format, splits, columns, class counts and explicit calls. No image is decoded.

    With masks, it shows the share of the pixels that each class has in up to 200 of them. Objects are
    counted by class, by size and for each image.

    \b
    Examples:
      feedline info data
      feedline info "shards/*.parquet" --json
    """
    from feedline.tools.info import describe

    report = describe(flags.to_data(data), only, show_progress)
    if as_json:
        print_json(report)
        return
    splits = report["splits"]
    sizes = (f"{name} ({split['rows']:,} rows)" for name, split in splits.items())
    out.print(f"format  {report['format']}\nsplits  {', '.join(sizes)}")
    for number, split in enumerate(splits.values()):
        out.print(f"{'' if number else 'call':8}{escape_controls(split['call'])}")
    print_table("column", {name: split["columns"] for name, split in splits.items()}, align="<")
    print_counts("class", {name: split["class_counts"] for name, split in splits.items()})
    print_object_stats({name: split.get("objects", {}) for name, split in splits.items()})
    for name, split in splits.items():
        for objects in split.get("objects", {}).values():
            if unread := split["rows"] - objects["images"]:
                out.print(
                    f"\n{unread:,} row(s) of {name} cannot be read, and are not counted. See `feedline check`."
                )
    print_pixel_shares(
        {name: split["pixel_shares"] for name, split in splits.items() if "pixel_shares" in split}
    )
    if sampled := [
        f"{split['masks_read']:,} of the {split['rows']:,} masks of {name}"
        for name, split in splits.items()
        if split.get("masks_read", split["rows"]) < split["rows"]
    ]:
        out.print(
            f"\nThe shares are those of a sample: {', '.join(sampled)}. `feedline stats` reads them all."
        )


@with_data_flags
def stats(
    data: DataPath,
    split: Split = None,
    column: ImageColumn = None,
    as_json: AsJson = False,
    *,
    flags: DataFlags,
) -> None:
    """Measure each channel's mean and deviation, the spread of sizes, and the classes of masks and objects.

    Every pixel counts once. The scale is 0 to 1, ready for Normalize after ToTensor.

    \b
    Examples:
      feedline stats data
      feedline stats photos --split all --json
    """
    from feedline.tools.data import UNSPLIT
    from feedline.tools.stats import compute_stats

    name, dataset = flags.to_data(data).open_one_split(split)
    try:
        report = compute_stats(dataset, column, show_progress)
    except SampleError as error:
        error.add_note("`feedline check` lists every file that cannot be read.")
        raise
    if as_json:
        print_json({"split": name, **report})
        return
    mean, std = _format_numbers(report["mean"]), _format_numbers(report["std"])
    out.print(f"images  {report['images']:,}{'' if name == UNSPLIT else f' ({name})'}")
    out.print(f"height  {_format_quantiles(report['height'])}\nwidth   {_format_quantiles(report['width'])}")
    out.print(f"mean    {' '.join(mean)}\nstd     {' '.join(std)}\n")
    if all(report["std"]):
        out.print(f"T.Normalize(mean=[{', '.join(mean)}], std=[{', '.join(std)}])")
    else:
        out.print("A channel has one value throughout, so it cannot be normalised. Give 1 as its std.")
    print_pixel_shares({"pixels": report.get("pixel_shares", {})})
    print_object_stats({name: report.get("objects", {})})


@with_data_flags
def check(
    data: DataPath,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page, with thumbnails.")
    ] = None,
    only: OnlySplit = None,
    column: ImageColumn = None,
    as_json: AsJson = False,
    *,
    flags: DataFlags,
) -> None:
    """Find unreadable files, duplicates, leaks between splits, conflicting labels and class imbalance.

    Every image of every split is decoded, and compared by its pixels. The exit status is 1 if any cannot be
    read. With masks, it also finds missing partners, wrong sizes and unknown values. With objects, it
    finds missing partners, wrong sizes, and boxes that are empty, repeated or outside.

    \b
    Examples:
      feedline check photos
      feedline check data --html report.html
      feedline check photos --json > findings.json
    """
    from feedline.tools.check import check_dataset
    from feedline.tools.report import format_lines, write_html

    page = html and check_output_file(html, (".html", ".htm"))
    source = flags.to_data(data)
    findings, splits = check_dataset(source, column, show_progress, only)
    if as_json:
        print_json(findings)
    else:
        out.print("\n".join(map(escape_controls, format_lines(findings))))
    if page:
        write_html(page, source.name, findings, splits, show_progress)
        (err if as_json else out).print(f"Wrote {page}")
    if findings["unreadable"]:
        err.print(f"error: {len(findings['unreadable']):,} file(s) or row(s) cannot be read")
        raise typer.Exit(1)


@with_data_flags
def preview(
    data: Annotated[
        str | None, typer.Argument(metavar="DATA", help="Any dataset. A pipeline file may name its own.")
    ] = None,
    pipeline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Steps or a dataset, as JSON or as module:name in Python."),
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
    *,
    flags: DataFlags,
) -> None:
    """Draw samples, each beside several augmentations of it, with normalising undone and targets drawn on.

    Without a pipeline, the steps are those of `feedline run`: a random crop and a flip, or with objects a mosaic.

    \b
    Examples:
      feedline preview data -o out.png
      feedline preview photos --pipeline steps.json --samples 12 --seed 1 -o out.png
      feedline preview coco --masks --keypoints -o out.png
    """
    from feedline.tools.preview import find_default_output, write_preview

    path = check_output_file(output or find_default_output(), (".png", ".jpg", ".jpeg"))
    with show_progress("Drawing", None):
        source = flags.to_optional_data(data)
        report = write_preview(
            source, split, pipeline, path, column=column, samples=samples, epochs=epochs, seed=seed
        )
    if as_json:
        print_json(report)
    else:
        out.print(f"Wrote {report['path']}")


def _format_numbers(values: list[float]) -> list[str]:
    return [f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}" for value in values]


def _format_quantiles(sizes: "Quantiles") -> str:
    if sizes["min"] == sizes["max"]:
        return str(sizes["min"])
    return "{min} to {max}, median {median}; nine in ten are {p5} to {p95}".format_map(sizes)
