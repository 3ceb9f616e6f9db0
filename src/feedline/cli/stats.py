"""`feedline stats`."""

from typing import TYPE_CHECKING

from feedline.cli.console import out, print_json, progress
from feedline.cli.options import (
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
    Split,
    Values,
    data_of,
)
from feedline.cli.tables import print_objects, print_shares

if TYPE_CHECKING:
    from feedline.tools.stats import Spread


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
