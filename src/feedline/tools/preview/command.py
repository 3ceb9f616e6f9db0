"""A preview of data on disk, saved as a file."""

import contextlib
import os
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from feedline.core.atomic import replacing
from feedline.dataset.dataset import Dataset
from feedline.serial.datasets import apply_file
from feedline.tools.data import WHOLE, Data
from feedline.tools.defaults import has_own_steps, with_default_recipe
from feedline.tools.preview.sheet import preview

DEFAULT_OUTPUT = Path("preview.png")
_SOFTWARE = "feedline"


def find_default_output() -> Path:
    """The file to write when none is named. It may replace an earlier preview, and nothing else."""
    if DEFAULT_OUTPUT.exists():
        with contextlib.suppress(OSError), Image.open(DEFAULT_OUTPUT) as earlier:
            if earlier.info.get("Software") == _SOFTWARE:
                return DEFAULT_OUTPUT
        raise FileExistsError(f"{DEFAULT_OUTPUT} is not a preview, so it is kept. Name a file with --output")
    return DEFAULT_OUTPUT


def _refuse_among_images(path: Path, dataset: Dataset, data: Data | None) -> None:
    """There it could replace one, or become a row the next time that the folder is opened."""
    for files in filter(None, (table.list_files() for table in dataset._pipeline.tables())):
        folders = [os.path.commonpath({*map(os.path.dirname, files)}), *([data.path] if data else [])]
        if inside := [
            each for each in folders if path.resolve().is_relative_to(Path(each).expanduser().resolve())
        ]:
            raise ValueError(
                f"{path} would lie among the images in {inside[0]}. Name a file elsewhere with --output"
            )


def write_preview(
    data: Data | None, split: str | None, pipeline: Path | None, path: Path, **options: Any
) -> dict[str, Any]:
    """`options` are those of `preview`. Says what was written."""
    if data is not None:
        split, dataset = data.one_split(split)
        name = data.name if split == WHOLE else f"{data.name} ({split})"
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
    _refuse_among_images(path, dataset, data)
    page, rows = preview(dataset, f"{title}: {len(dataset):,} rows", **options)
    (notes := PngInfo()).add_text("Software", _SOFTWARE)
    with replacing(path) as temporary:
        page.save(temporary, Image.registered_extensions()[path.suffix.lower()], quality=92, pnginfo=notes)
    return {"path": str(path), "height": page.height, "width": page.width, "rows": rows}
