"""A preview of data on disk, saved as a file."""

from pathlib import Path
from typing import Any

from PIL import Image

from feedline.core.atomic import replacing
from feedline.serial.datasets import apply_file
from feedline.tools.data import WHOLE, Data
from feedline.tools.defaults import has_own_steps, with_default_recipe
from feedline.tools.preview.sheet import preview


def write_preview(
    data: Data | None, split: str | None, pipeline: Path | None, path: Path, **options: Any
) -> dict[str, Any]:
    """`options` are those of `preview`. Says what was written."""
    if data is not None:
        split, dataset = data.one_split(split)
        name = data.path if split == WHOLE else f"{data.path} ({split})"
        if pipeline:
            dataset, title = apply_file(dataset, pipeline), f"{name}, with {pipeline.name}"
        elif has_own_steps(dataset):
            title = name
        else:
            dataset, title = with_default_recipe(dataset), f"{name}, with the usual recipe"
    elif pipeline and not split:
        dataset, title = apply_file(None, pipeline), pipeline.name
    else:
        raise ValueError("Give DATA, or with no --split, a --pipeline file that names its source")
    page, rows = preview(dataset, f"{title}: {len(dataset):,} rows", **options)
    with replacing(path) as temporary:
        page.save(temporary, Image.registered_extensions()[path.suffix.lower()], quality=92)
    return {"path": str(path), "height": page.height, "width": page.width, "rows": rows}
