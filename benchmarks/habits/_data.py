"""Lays out the files that the habits read, from the real photos in DATA.

photos/CLASS/N.jpg      256 photos as their makers saved them, 500 to 640 pixels long
labels.csv              path, name, label, caption, width, height and a box (x0, y0, x1, y1) for each
masks/N.png             a palette mask of five classes for each
boxes.json              COCO's format, with made-up boxes
pairs/N.jpg             512 x 256: the photo, and its outlines beside it
sharp/N.png, small/N.png  64 squares of 480 pixels, and of 120
cifar-10-batches-py/    the shortened batches
"""

import csv
import json
import random
import shutil
from pathlib import Path

from PIL import Image, ImageFilter, ImageOps

COUNT, SQUARES = 256, 64


def prepare(source: Path, folder: Path) -> Path:
    folder = Path(folder)
    if (folder / "done").exists():
        return folder
    draws = random.Random(0)
    found = [(path.parent.name, path) for path in sorted(source.glob("photos/*/*.jpg"))]
    found += [("scenes", path) for path in sorted(source.glob("dense/coco-tiny/val2017/*.jpg"))]
    found += [("things", path) for path in sorted(source.glob("dense/voc/VOC2012/JPEGImages/*.jpg"))]
    found = found[:COUNT]
    classes = sorted({kind for kind, _ in found})
    for name in "masks", "pairs", "sharp", "small", *(f"photos/{kind}" for kind in classes):
        (folder / name).mkdir(parents=True, exist_ok=True)
    rows, images, boxes = [], [], []
    for number, (kind, original) in enumerate(found):
        name, label = f"{number:03}", classes.index(kind)
        path = f"photos/{kind}/{name}.jpg"
        shutil.copyfile(original, folder / path)
        photo = Image.open(original).convert("RGB")
        width, height = photo.size
        _mask(photo).save(folder / "masks" / f"{name}.png")
        _pair(photo).save(folder / "pairs" / f"{name}.jpg", quality=90)
        if number % (COUNT // SQUARES) == 0:
            square = ImageOps.fit(photo, (480, 480))
            square.save(folder / "sharp" / f"{name}.png", compress_level=3, icc_profile=None)
            square.resize((120, 120)).save(folder / "small" / f"{name}.png", icc_profile=None)
        images.append({"id": number, "file_name": path, "width": width, "height": height})
        for _ in range(draws.randint(1, 12)):
            x, y = draws.randrange(width // 3), draws.randrange(height // 3)
            wide, tall = draws.randint(width // 3, width - x), draws.randint(height // 3, height - y)
            box = {"bbox": [x, y, wide, tall], "area": wide * tall, "category_id": label, "iscrowd": 0}
            boxes.append({"id": len(boxes), "image_id": number, **box})
        rows.append([path, name, label, f"a photo of some {kind}", width, height, x, y, x + wide, y + tall])
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["path", "name", "label", "caption", "width", "height", "x0", "y0", "x1", "y1"], *rows]
        )
    categories = [{"id": number, "name": kind} for number, kind in enumerate(classes)]
    (folder / "boxes.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": categories})
    )
    shutil.copytree(source / "cifar-10-batches-py", folder / "cifar-10-batches-py", dirs_exist_ok=True)
    (folder / "done").touch()
    return folder


def _mask(photo: Image.Image) -> Image.Image:
    blots = photo.convert("L").resize((12, 9)).resize(photo.size, Image.Resampling.BICUBIC)
    mask = blots.point(lambda level: level // 52)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128] + [0] * 753)
    return mask


def _pair(photo: Image.Image) -> Image.Image:
    both, square = Image.new("RGB", (512, 256)), photo.resize((256, 256))
    both.paste(square, (0, 0))
    both.paste(square.filter(ImageFilter.CONTOUR), (256, 0))
    return both
