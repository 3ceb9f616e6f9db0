"""`feedline info`."""

from feedline.cli.console import out, print_json, progress
from feedline.cli.options import (
    AsJson,
    Boxes,
    Data,
    Encoding,
    Fill,
    Keypoints,
    Labels,
    Masks,
    Missing,
    OnlySplit,
    Values,
    data_of,
)
from feedline.cli.tables import print_objects, print_shares, print_table, with_commas
from feedline.core.errors import printable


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
