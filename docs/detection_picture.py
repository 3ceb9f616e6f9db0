"""Makes detection.png: it draws landscapes, saves them in COCO's format, and runs `feedline preview` on them."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from feedline import transforms as T

WIDTH, HEIGHT, HORIZON, FINE = 640, 480, 270, 3
SKIES, GROUNDS = ["#27406b", "#3d7ea6", "#56406e", "#2f6f7e"], ["#2c4a3e", "#4a6b3a", "#6b5b3e", "#35544d"]


def points(*numbers):
    return np.reshape(numbers, (-1, 2))


def arc(x, y, radius, start=0, stop=360):
    angles = np.radians(np.linspace(start, stop, 32))
    return np.c_[x + radius * np.cos(angles), y + radius * np.sin(angles)]


# Each is some coloured polygons, about 1 high, that stand on (0, 0).
THINGS = {
    "balloon": [
        ("#d9594c", np.r_[arc(0, -0.68, 0.32, 140, 400), points(0.07, -0.2, -0.07, -0.2)]),
        ("#e8d5b0", points(-0.07, -0.2, 0.07, -0.2, 0.05, -0.05, -0.05, -0.05)),
    ],
    "cloud": [
        ("#dfe7ee", arc(x, -0.2, radius, 180, 360)) for x, radius in [(-0.3, 0.2), (0, 0.36), (0.32, 0.24)]
    ],
    "tree": [
        ("#7a5a3c", points(-0.05, 0, -0.05, -0.2, 0.05, -0.2, 0.05, 0)),
        *[
            ("#5fa463", points(-half, y, 0, y - 0.45, half, y))
            for half, y in [(0.36, -0.2), (0.29, -0.42), (0.22, -0.64)]
        ],
    ],
    "house": [
        ("#e6dcc8", points(-0.36, 0, -0.36, -0.48, 0.36, -0.48, 0.36, 0)),
        ("#a8483a", points(-0.48, -0.48, 0, -0.86, 0.48, -0.48)),
        ("#4a3b32", points(0.06, 0, 0.06, -0.3, 0.24, -0.3, 0.24, 0)),
        ("#5f87a8", points(-0.26, -0.18, -0.26, -0.34, -0.08, -0.34, -0.08, -0.18)),
    ],
    "car": [
        (
            "#e0a63c",
            points(
                -0.5,
                -0.1,
                -0.5,
                -0.28,
                -0.34,
                -0.3,
                -0.22,
                -0.5,
                0.14,
                -0.5,
                0.28,
                -0.3,
                0.5,
                -0.26,
                0.5,
                -0.1,
            ),
        ),
        ("#3b5670", points(-0.26, -0.3, -0.18, -0.45, 0.11, -0.45, 0.21, -0.3)),
        *[("#1c2026", arc(x, -0.1, 0.1)) for x in (-0.28, 0.28)],
    ],
}


def landscape(rng):
    """The image, and the label and polygons of each thing in it."""
    image = Image.new("RGB", (WIDTH * FINE, HEIGHT * FINE), str(rng.choice(SKIES)))
    draw, xs, found = ImageDraw.Draw(image), np.arange(0, WIDTH + 1, 8), []
    hills = np.c_[xs, HORIZON + 25 * np.sin(xs / 110 + rng.uniform(0, 6))]
    draw.polygon(
        (np.r_[hills, points(WIDTH, HEIGHT, 0, HEIGHT)] * FINE).ravel().tolist(), str(rng.choice(GROUNDS))
    )
    above = [
        (label, x, rng.uniform(190, 220)) for label, x in zip(rng.permutation(2), (170, 470), strict=True)
    ]
    below = [
        (label, x, rng.uniform(400, 450))
        for label, x in zip(2 + rng.permutation(3), (115, 320, 525), strict=True)
    ]
    for label, x, y in above + below:
        size, foot = rng.uniform(135, 175), (x + rng.uniform(-15, 15), y)
        parts = [(colour, ring * size + foot) for colour, ring in [*THINGS.values()][label]]
        for colour, ring in parts:
            draw.polygon((ring * FINE).ravel().tolist(), colour)
        found.append((int(label), [ring for _, ring in parts]))
    return image.reduce(FINE), found


def write_coco(folder, count=24, reduce=1):
    rng, images, annotations = np.random.default_rng(0), [], []
    (folder / "images").mkdir(parents=True)
    for number in range(count):
        image, found = landscape(rng)
        image.reduce(reduce).save(folder / "images" / f"{number}.png")
        images.append(
            {"id": number, "file_name": f"{number}.png", "width": WIDTH // reduce, "height": HEIGHT // reduce}
        )
        for label, rings in found:
            rings = [ring / reduce for ring in rings]
            corners = np.concatenate(rings)
            box = [*corners.min(axis=0), *np.ptp(corners, axis=0)]
            shape = {"bbox": box, "segmentation": [ring.ravel().tolist() for ring in rings]}
            annotations.append({"id": len(annotations), "image_id": number, "category_id": label, **shape})
    categories = [{"id": label, "name": name} for label, name in enumerate(THINGS)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(content))


if __name__ == "__main__":
    picture = Path(__file__).resolve().with_name("detection.png")
    steps = [T.Mosaic(640, scale=(0.55, 0.8)), T.RandomHorizontalFlip(), T.SanitizeBoundingBoxes(8)]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_coco(Path("landscapes"))
        Path("mosaic.json").write_text(T.Compose(steps).to_json())
        command = "-m feedline preview landscapes --masks --pipeline mosaic.json --samples 2 --epochs 3 -o"
        subprocess.run([sys.executable, *command.split(), picture], check=True)
