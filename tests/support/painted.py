"""Images that are painted with their own objects, so that every field can be checked against the pixels."""

import io

import numpy as np
from PIL import Image, ImageDraw

import feedline as fl
from feedline.batch.objects import Annotations, Polygons, counts_to_starts
from feedline.core.spec import Spec
from feedline.engine.dataset import make_dataset
from feedline.engine.source import Table

FLIP_PAIRS = [(0, 1)]


def colour_of(label):
    """Red and green name the label, which is from 1 to 63. Blue is 0, but for the dots at keypoints."""
    return 31 + 32 * (int(label) % 8), 31 + 32 * (int(label) // 8), 0


def scene(row, size=None):
    """An image, and up to four diamonds apart. A left keypoint has a dot of blue 255, and a right one of 128."""
    rng = np.random.default_rng(row)
    height, width = size or (int(rng.integers(90, 140)), int(rng.integers(90, 140)))
    picture, found = Image.new("RGB", (width, height)), []
    for cell in rng.permutation(4)[: row % 5]:
        tall, wide = rng.integers(16, height // 4 - 2), rng.integers(16, width // 4 - 2)
        y, x = height * (1 + cell // 2 * 2) // 4, width * (1 + cell % 2 * 2) // 4
        label = 1 + (4 * row + cell) % 63
        rows, columns = np.mgrid[:height, :width] + 0.5
        inside = abs(rows - y) / tall + abs(columns - x) / wide < 1
        picture.paste(colour_of(label), mask=Image.fromarray(inside))
        for dot, blue in (x - 6, 255), (x + 6, 128):
            ImageDraw.Draw(picture).rectangle((dot - 3, y - 3, dot + 2, y + 2), (*colour_of(label)[:2], blue))
        found.append(
            {
                "boxes": (x - wide, y - tall, x + wide, y + tall),
                "labels": label,
                "keypoints": [(x - 6, y, 2), (x + 6, y, 2)],
                "ring": [(x - wide, y), (x, y - tall), (x + wide, y), (x, y + tall)],
            }
        )
    return picture, found


class Scenes(Table):
    title = "scenes"

    def __init__(self, count, size, masks, keypoints, broken):
        pictures, found = zip(*(scene(row, size) for row in range(count)), strict=True)
        self.files = [b"no image" if row in broken else png(each) for row, each in enumerate(pictures)]
        flat = [each for objects in found for each in objects]
        fields = {
            name: np.array([each[name] for each in flat], dtype)
            for name, dtype in [
                ("boxes", np.float32),
                ("labels", np.int64),
                *[("keypoints", np.float32)] * keypoints,
            ]
        }
        points = np.array([each["ring"] for each in flat], np.float32).reshape(-1, 2)
        outlines = (
            Polygons(points, counts_to_starts([4] * len(flat)), counts_to_starts([1] * len(flat)))
            if masks
            else None
        )
        sizes = np.array([each.size[::-1] for each in pictures])
        self.objects = Annotations(counts_to_starts([*map(len, found)]), fields, sizes, outlines)
        self.columns = {"image": Spec(bytes), "objects": self.objects.spec, "row": Spec(np.int64)}

    def __len__(self):
        return len(self.files)

    def identity(self):
        return "scenes"

    def read(self, name, indices):
        if name == "image":
            return [self.files[index] for index in indices]
        return self.objects.take(indices) if name == "objects" else indices.copy()


def png(picture):
    picture.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def scenes(count=10, size=None, *, masks=True, keypoints=True, flip_pairs=FLIP_PAIRS, broken=()):
    table, objects = (
        Scenes(count, size, masks, keypoints, broken),
        fl.targets.Objects("xyxy", flip_pairs=flip_pairs),
    )
    return make_dataset(table, call=("scenes", {}), decode=["image"], targets={"objects": objects})


def samples(dataset, batch_size=4, epoch=0, **options):
    loader = fl.Loader(dataset, batch_size, **{"seed": 0, "workers": 0, "collate": list, **options})
    loader.set_epoch(epoch)
    return [sample for batch in loader for sample in batch]
