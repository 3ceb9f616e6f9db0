"""A preview of data on disk, saved as a file."""

from pathlib import Path
from typing import Any

from PIL import Image

from feedline.core.atomic import replacing
from feedline.serial.datasets import apply_file
from feedline.tools.defaults import WHOLE, one_split, with_default_recipe
from feedline.tools.preview.sheet import preview


def write_preview(
    data: str | None, split: str | None, pipeline: Path | None, path: Path, **options: Any
) -> dict[str, Any]:
    """`options` are those of `preview`. Says what was written."""
    if data is not None:
        split, dataset = one_split(data, split)
        dataset = apply_file(dataset, pipeline) if pipeline else with_default_recipe(dataset)
        name = data if split == WHOLE else f"{data} ({split})"
        title = f"{name}, with {pipeline.name if pipeline else 'the usual recipe'}"
    elif pipeline and not split:
        dataset, title = apply_file(None, pipeline), pipeline.name
    else:
        raise ValueError("Give DATA, or with no --split, a --pipeline file that names its source")
    page, rows = preview(dataset._pipeline, dataset.classes, f"{title}: {len(dataset):,} rows", **options)
    with replacing(path) as temporary:
        page.save(temporary, Image.registered_extensions()[path.suffix.lower()], quality=92)
    return {"path": str(path), "height": page.height, "width": page.width, "rows": rows}
