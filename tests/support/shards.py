"""Shards for tests."""

import io
import json
import tarfile

from PIL import Image
from support import noise, reference

CLASSES = ["cat", "dog", "éland"]


def picture(seed, form="PNG", size=(9, 13)):
    out = io.BytesIO()
    Image.fromarray(noise(*size, 3, seed=seed)).save(out, form)
    return out.getvalue()


def write_tar(path, files, form=tarfile.PAX_FORMAT):
    """`files` are pairs of name and content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=form) as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def tar_samples(rows):
    pairs = [((f"{row:04}.png", picture(row)), (f"{row:04}.cls", b"%d" % (row % 3))) for row in rows]
    return [file for pair in pairs for file in pair]


def write_table(path, columns, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = reference("pyarrow").table(columns, metadata=metadata)
    reference("pyarrow.parquet").write_table(table, path, **options)
    return path


def write_images(path, rows, classes=CLASSES, column="image", form="PNG", **options):
    """As Hugging Face's `datasets` does."""
    features = {column: {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    columns = {
        column: [{"bytes": picture(row, form), "path": f"{row}.png"} for row in rows],
        "label": [row % 3 for row in rows],
    }
    return write_table(
        path, columns, {"huggingface": json.dumps({"info": {"features": features}})}, **options
    )
