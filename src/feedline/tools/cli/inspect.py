"""The commands that look at a dataset: `info`, `stats`, `check` and `preview`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feedline.core.errors import printable
from feedline.tools import check as words
from feedline.tools.cli.options import (
    AsJson,
    Boxes,
    Data,
    Encoding,
    Fill,
    ImageColumn,
    Keypoints,
    Labels,
    Masks,
    Missing,
    OnlySplit,
    Split,
    Values,
    checked_file,
    data_of,
    err,
    optional_data_of,
    out,
    print_json,
    print_objects,
    print_shares,
    print_table,
    progress,
    with_commas,
)

if TYPE_CHECKING:
    from feedline.tools.stats import Spread

_MAX_GROUPS, _MAX_LOCATIONS = 10, 6


def info(
    data: Data,
    only: OnlySplit = None,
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
    """Show a dataset's format, splits, columns, class counts and explicit calls. No image is decoded.

    With masks, it shows the share of the pixels that each class has in up to 200 of them. Objects are
    counted by class, by size and for each image.

    \b
    Examples:
      feedline info data
      feedline info "shards/*.parquet" --json
    """
    from feedline.tools.info import describe

    found = describe(
        data_of(data, values, fill, masks, keypoints, boxes, labels, missing, encoding), only, progress
    )
    if as_json:
        print_json(found)
        return
    splits = found["splits"]
    sizes = (f"{name} ({split['rows']:,} rows)" for name, split in splits.items())
    out.print(f"format  {found['format']}\nsplits  {', '.join(sizes)}")
    for number, split in enumerate(splits.values()):
        out.print(f"{'' if number else 'call':8}{printable(split['call'])}", soft_wrap=True)
    print_table("column", {name: split["columns"] for name, split in splits.items()}, "<")
    print_table("class", {name: with_commas(split["class_counts"]) for name, split in splits.items()}, ">")
    print_objects({name: split.get("objects", {}) for name, split in splits.items()})
    for name, split in splits.items():
        for census in split.get("objects", {}).values():
            if unread := split["rows"] - census["images"]:
                out.print(
                    f"\n{unread:,} row(s) of {name} cannot be read, and are not counted. See `feedline check`."
                )
    print_shares({name: split["pixel_shares"] for name, split in splits.items() if "pixel_shares" in split})
    if sampled := [
        f"{split['masks_read']:,} of the {split['rows']:,} masks of {name}"
        for name, split in splits.items()
        if split.get("masks_read", split["rows"]) < split["rows"]
    ]:
        out.print(
            f"\nThe shares are those of a sample: {', '.join(sampled)}. `feedline stats` reads them all."
        )


def stats(
    data: Data,
    split: Split = None,
    column: ImageColumn = None,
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
    """Measure each channel's mean and deviation, the spread of sizes, and the classes of masks and objects.

    Every pixel counts once. The scale is 0 to 1, ready for Normalize after ToTensor.

    \b
    Examples:
      feedline stats data
      feedline stats photos --split all --json
    """
    from feedline.core.errors import SampleError
    from feedline.tools.data import WHOLE
    from feedline.tools.stats import measure

    name, dataset = data_of(data, values, fill, masks, keypoints, boxes, labels, missing, encoding).one_split(
        split
    )
    try:
        found = measure(dataset, column, progress)
    except SampleError as error:
        error.add_note("`feedline check` lists every file that cannot be read.")
        raise
    if as_json:
        print_json({"split": name, **found})
        return
    mean, std = _numbers(found["mean"]), _numbers(found["std"])
    out.print(f"images  {found['images']:,}{'' if name == WHOLE else f' ({name})'}")
    out.print(f"height  {_spread(found['height'])}\nwidth   {_spread(found['width'])}")
    out.print(f"mean    {' '.join(mean)}\nstd     {' '.join(std)}\n")
    if all(found["std"]):
        out.print(f"T.Normalize(mean=[{', '.join(mean)}], std=[{', '.join(std)}])")
    else:
        out.print("A channel has one value throughout, so it cannot be normalised. Give 1 as its std.")
    print_shares({"pixels": found.get("pixel_shares", {})})
    print_objects({name: found.get("objects", {})})


def _numbers(values: list[float]) -> list[str]:
    return [f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}" for value in values]


def _spread(sizes: "Spread") -> str:
    if sizes["min"] == sizes["max"]:
        return str(sizes["min"])
    return "{min} to {max}, median {median}; nine in ten are {p5} to {p95}".format_map(sizes)


def check(
    data: Data,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page, with thumbnails.")
    ] = None,
    only: OnlySplit = None,
    column: ImageColumn = None,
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
    from feedline.tools.check import examine
    from feedline.tools.report import write_page

    page = html and checked_file(html, (".html", ".htm"))
    given = data_of(data, values, fill, masks, keypoints, boxes, labels, missing, encoding)
    findings, splits = examine(given, column, progress, only)
    if as_json:
        print_json(findings)
    else:
        out.print("\n".join(map(printable, _lines(findings))))
    if page:
        write_page(page, given.name, findings, splits, progress)
        (err if as_json else out).print(f"Wrote {page}")
    if findings["unreadable"]:
        err.print(f"error: {len(findings['unreadable']):,} file(s) or row(s) cannot be read")
        raise typer.Exit(1)


def _lines(findings: words.Findings) -> Iterator[str]:
    yield from (words.rows_in_words(findings), "")
    for kind, title in words.row_titles(findings).items():
        yield f"{title}: {len(findings[kind]):,}"
        yield from (f"  {_where(each)}: {each['error']}" for each in findings[kind])
    for boxes, title in words.box_titles(findings).items():
        yield f"{title}: {len(findings[boxes]):,}"
        yield from (f"  {_where(each)}: {each['error']}" for each in findings[boxes][:_MAX_GROUPS])
        yield from _more("  ", len(findings[boxes]) - _MAX_GROUPS)
    for key, title in words.GROUP_TITLES.items():
        yield f"{title}: {len(findings[key]):,}"
        for group in findings[key][:_MAX_GROUPS]:
            for number, location in enumerate(words.some_of(group, _MAX_LOCATIONS)):
                label = "" if location["label"] is None else f": {location['label']}"
                yield f"  {'=' if number else '-'} {_where(location)}{label}"
            yield from _more("    ", len(group) - _MAX_LOCATIONS)
        yield from _more("  ", len(findings[key]) - _MAX_GROUPS)
    yield f"Splits with class imbalance: {words.imbalanced(findings)}"
    for name, balance in findings["balance"].items():
        yield f"  {name}{' is imbalanced' * balance['imbalanced']}: {words.balance_in_words(balance)}"


def _where(location: words.Location | words.Unreadable) -> str:
    files, place = words.files_in_words(location), words.location_in_words(location)
    return f"{files} ({place})" if files else place


def _more(indent: str, count: int) -> list[str]:
    return [f"{indent}and {count:,} more, which --json lists"] if count > 0 else []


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
    from feedline.tools.preview import find_default_output, write_preview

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
