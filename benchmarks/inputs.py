"""The benchmarks' datasets, made from a small real one in a scratch folder."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from recipes import jpegs, read_cifar

import feedline as fl


def cifar(data, folder, rows=50_000):
    """Fewer rows would fit in the processor's cache."""
    files = sorted(data.glob("cifar-10-batches-bin/data_batch_*.bin"))
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files])
    for number, part in enumerate(np.split(np.resize(records, (rows, 3073)), 5), 1):
        part.tofile(folder / f"data_batch_{number}.bin")


def commented(jpeg, comment):
    """The same picture in other bytes. The seek index goes by content, so it would know a plain copy at once."""
    place = 4 + int.from_bytes(jpeg[4:6])  # after the first segment, which has to stay first
    return jpeg[:place] + b"\xff\xfe" + (2 + len(comment)).to_bytes(2) + comment + jpeg[place:]


def _copied(data, folder, copies, rewrite=Path.read_bytes, every=1):
    for path in map(Path, jpegs(data / "photos")[::every]):
        content = rewrite(path)
        (folder / path.parent.name).mkdir(exist_ok=True)
        for copy in range(copies):
            (folder / path.parent.name / f"{copy}-{path.name}").write_bytes(commented(content, b"%d" % copy))


def photos(data, folder):
    """As a folder, and beside it as MindRecord, a tar shard and two zips."""
    _copied(data, folder, 13)
    subprocess.run([sys.executable, "-m", "feedline", "convert", folder, f"{folder}.mindrecord"], check=True)
    with tarfile.open(f"{folder}.tar", "w") as archive:
        rows = fl.image_folder(folder, decode=False).arrays()
        for number, (content, label) in enumerate(zip(rows["image"], rows["label"], strict=True)):
            for suffix, member in ("jpg", content), ("cls", str(label).encode()):
                header = tarfile.TarInfo(f"{number:06}.{suffix}")
                header.size = len(member)
                archive.addfile(header, io.BytesIO(member))
    for name, method in ("stored", zipfile.ZIP_STORED), ("deflated", zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(f"{folder}-{name}.zip", "w", method) as archive:
            for path in sorted(folder.glob("*/*")):
                archive.write(path, path.relative_to(folder))


def _jpeg_420(image):
    image.save(content := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
    return content.getvalue()


def subsampled(data, folder):
    _copied(data, folder, 13, lambda path: _jpeg_420(Image.open(path)))


def _camera(data, folder, size, copies):
    """Photos are tiled, not enlarged, so that a file has as much detail for its size as a real one."""

    def tiled(path):
        pixels = np.asarray(Image.open(path))
        repeats = -(-size[0] // pixels.shape[0]), -(-size[1] // pixels.shape[1]), 1
        return _jpeg_420(Image.fromarray(np.tile(pixels, repeats)[: size[0], : size[1]]))

    _copied(data, folder, copies, tiled, every=10)


def _png(image):
    image.save(content := io.BytesIO(), "PNG", icc_profile=None)  # or libpng prints complaints
    return content.getvalue()


def png_photos(data, folder, copies=4):
    for path in map(Path, jpegs(data / "photos")):
        content = _png(Image.open(path))
        (folder / path.parent.name).mkdir(exist_ok=True)
        for copy in range(copies):
            (folder / path.parent.name / f"{copy}-{path.stem}.png").write_bytes(content)


def png_cifar(data, folder):
    """As a folder, and beside it as Hugging Face writes Parquet: in row groups of 100 images."""
    import datasets

    datasets.disable_progress_bars()
    images, labels = read_cifar(data / "cifar-10-batches-bin")
    contents = [_png(Image.fromarray(image)) for image in images]
    for number, (content, label) in enumerate(zip(contents, labels, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        (folder / str(label) / f"{number}.png").write_bytes(content)
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(10))
    columns = {"img": [{"bytes": content, "path": None} for content in contents], "label": labels}
    datasets.Dataset.from_dict(columns, features).to_parquet(f"{folder}.parquet", batch_size=100)


def _coco_photos(data):
    """Each one's content, its entry, its objects but for crowds, and pycocotools' index."""
    from pycocotools.coco import COCO

    for split in "train2017", "val2017":
        with contextlib.redirect_stdout(None):
            coco = COCO(data / f"dense/coco-tiny/annotations/instances_{split}.json")
        for image in coco.imgs.values():
            photo = (data / "dense/coco-tiny" / split / image["file_name"]).read_bytes()
            yield photo, image, [each for each in coco.imgToAnns[image["id"]] if not each["iscrowd"]], coco


def semantic(data, folder, copies=10):
    """COCO's photos, with a mask of classes that is painted from their objects."""
    for kind in "images", "masks":
        (folder / kind).mkdir()
    for photo, image, objects, coco in _coco_photos(data):
        mask = np.zeros((image["height"], image["width"]), np.uint8)
        for found in objects:
            mask[coco.annToMask(found) > 0] = 1 + sorted(coco.cats).index(found["category_id"])
        classes = _png(Image.fromarray(mask))
        for copy in range(copies):
            (folder / f"images/{image['id']}-{copy}.jpg").write_bytes(commented(photo, b"%d" % copy))
            (folder / f"masks/{image['id']}-{copy}.png").write_bytes(classes)


def detection(data, folder, copies=10):
    """COCO's photos, with the same objects as COCO's JSON, as YOLO's boxes and as its polygons."""
    images, annotations = [], []
    for task in "boxes", "polygons":
        for kind in "images", "labels":
            (folder / task / kind).mkdir(parents=True)
        (folder / task / "data.yaml").write_text(
            json.dumps({"train": "images", "names": [*map(str, range(80))]})
        )
    for photo, image, objects, coco in _coco_photos(data):
        size, lines = (image["width"], image["height"]), {"boxes": "", "polygons": ""}
        for found in objects:
            corner, sides = np.reshape(found["bbox"], (2, 2)) / size
            ring = (np.reshape(max(found["segmentation"], key=len), (-1, 2)) / size).clip(0, 1)
            for task, numbers in ("boxes", [*corner + sides / 2, *sides]), ("polygons", ring.ravel()):
                label = sorted(coco.cats).index(found["category_id"])
                lines[task] += f"{label} {' '.join(f'{number:.6f}' for number in numbers)}\n"
        for copy in range(copies):
            name = f"{image['id']}-{copy}"
            for task, text in lines.items():
                (folder / f"{task}/images/{name}.jpg").write_bytes(commented(photo, b"%d" % copy))
                (folder / f"{task}/labels/{name}.txt").write_text(text)
            for found in objects:
                annotations.append(found | {"id": len(annotations), "image_id": len(images)})
            images.append(image | {"id": len(images), "file_name": f"{name}.jpg"})
    whole = {"images": images, "annotations": annotations, "categories": [*coco.cats.values()]}
    (folder / "instances.json").write_text(json.dumps(whole))


def pairs(data, folder, copies=8):
    """Tiled photos of DIV2K's size, and each at a quarter of that."""
    for kind in "small", "large":
        (folder / kind).mkdir()
    for number, path in enumerate(jpegs(data / "photos")[::10]):
        large = Image.fromarray(np.tile(np.asarray(Image.open(path)), (9, 9, 1))[:1356, :2040])
        for kind, image in ("small", large.reduce(4)), ("large", large):
            content = _png(image)
            for copy in range(copies):
                (folder / kind / f"{number}-{copy}.png").write_bytes(content)


# Each one's extension, Pillow's mode, and the options that it is saved with.
FORMATS = {
    "jpeg": ("jpg", "RGB", {"quality": 90}),
    "progressive-jpeg": ("jpg", "RGB", {"quality": 90, "progressive": True}),
    "grey-jpeg": ("jpg", "L", {"quality": 90}),
    "png": ("png", "RGB", {}),
    "png-with-alpha": ("png", "RGBA", {}),
    "palette-png": ("png", "P", {}),
    "webp": ("webp", "RGB", {"quality": 90}),
    "lossless-webp": ("webp", "RGB", {"lossless": True, "method": 0}),
    "bmp": ("bmp", "RGB", {}),
    "tiff": ("tif", "RGB", {}),
    "lzw-tiff": ("tif", "RGB", {"compression": "tiff_lzw"}),
    "gif": ("gif", "P", {}),
    "ppm": ("ppm", "RGB", {}),
}


def in_format(data, folder, name):
    extension, mode, options = FORMATS[name]
    (folder / "flowers").mkdir()
    for number, path in enumerate(jpegs(data / "photos")):
        Image.open(path).convert(mode).save(
            folder / f"flowers/{number}.{extension}", icc_profile=None, **options
        )


MAKERS = {
    **{f"format-{name}": partial(in_format, name=name) for name in FORMATS},
    "cifar": cifar,
    "few-cifar": partial(cifar, rows=10_000),
    "photos": photos,
    "photos-100k": partial(_copied, copies=667),
    "4:2:0": subsampled,
    "12mp": partial(_camera, size=(3000, 4000), copies=9),
    "24mp": partial(_camera, size=(4000, 6000), copies=9),
    "semantic": semantic,
    "semantic-tenfold": partial(semantic, copies=100),
    "pairs": pairs,
    "detection": detection,
    "png-photos": png_photos,
    "png-cifar": png_cifar,
}


def made(name, data, scratch):
    folder = scratch / name.replace(":", "")
    if not folder.exists():
        folder.mkdir(parents=True)
        try:
            MAKERS[name](data, folder)
        except BaseException:
            shutil.rmtree(folder)
            raise
    return folder
