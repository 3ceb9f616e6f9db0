"""`feedline info`."""

from feedline.cli.console import out, print_json, progress
from feedline.cli.options import AsJson, Data, Fill, Values, data_of
from feedline.cli.tables import print_shares, print_table


def info(data: Data, as_json: AsJson = False, values: Values = None, fill: Fill = None) -> None:
    """Show a dataset's format, splits, columns and class counts. No image is decoded.

    With masks, it shows the share of the pixels that each class has in up to 200 of them.

    \b
    Examples:
      feedline info data
      feedline info "shards/*.parquet" --json
    """
    from feedline.tools.info import describe

    found = describe(data_of(data, values, fill), progress)
    if as_json:
        print_json(found)
        return
    splits = found["splits"]
    sizes = (f"{name} ({split['rows']:,} rows)" for name, split in splits.items())
    out.print(f"format  {found['format']}\nsplits  {', '.join(sizes)}")
    print_table("column", {name: split["columns"] for name, split in splits.items()}, "<")
    counts = {
        name: {key: f"{count:,}" for key, count in split["class_counts"].items()}
        for name, split in splits.items()
    }
    print_table("class", counts, ">")
    print_shares({name: split["pixel_shares"] for name, split in splits.items() if "pixel_shares" in split})
    if sampled := [
        f"{split['masks_read']:,} of the {split['rows']:,} masks of {name}"
        for name, split in splits.items()
        if split.get("masks_read", split["rows"]) < split["rows"]
    ]:
        out.print(
            f"\nThe shares are those of a sample: {', '.join(sampled)}. `feedline stats` reads them all."
        )
