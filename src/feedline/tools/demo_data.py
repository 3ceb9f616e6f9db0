"""A small dataset of drawn shapes, for trying feedline without a download."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedline.core.files import atomic_write

_SIDE = 32
_Plane = NDArray[np.float32]


def draw_shapes(folder: Path, rows_a_file: int = 2000) -> Path:
    """Write five training files and a test file into `folder`, in CIFAR-10's binary form."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        records, classes = _draw_records(rows_a_file, seed)
        with atomic_write(folder / f"{name}.bin") as temporary:
            records.tofile(temporary)
    with atomic_write(folder / "batches.meta.txt") as temporary:
        temporary.write_text("\n".join(classes) + "\n")
    return folder


def _draw_records(count: int, seed: int) -> tuple[NDArray[np.uint8], list[str]]:
    """Return records as CIFAR's, of a label and three planes each, and the labels' names."""
    rng = np.random.default_rng(seed)

    def draw_uniform(low: float, high: float, planes: int = 1) -> _Plane:
        return rng.uniform(low, high, (count, planes, 1, 1)).astype(np.float32)

    pixels, size = np.arange(_SIDE, dtype=np.float32), draw_uniform(7, 12)
    depths = _compute_depths(
        (pixels - draw_uniform(13, 19)) / size, (pixels[:, None] - draw_uniform(13, 19)) / size
    )
    labels = np.arange(count) % len(depths)
    depth = np.choose(labels[:, None, None, None], list(depths.values()))
    coverage = np.clip(depth * size + 0.5, 0, 1)
    background = draw_uniform(10, 90, 3) + pixels[:, None] * draw_uniform(0, 1.5, 3)
    images = background + coverage * (draw_uniform(110, 255, 3) - background)
    return np.column_stack([labels, images.reshape(count, -1)]).astype(np.uint8), list(depths)


def _compute_depths(x: _Plane, y: _Plane) -> dict[str, _Plane]:
    """Return for each shape how far inside it a point is. Shapes fit in a square from -1 to 1."""
    across, down, radius = np.abs(x), np.abs(y), np.hypot(x, y)
    square = 0.85 - np.maximum(across, down)
    return {
        "disc": 1 - radius,
        "ring": 0.2 - np.abs(radius - 0.8),
        "square": square,
        "frame": np.minimum(square, 0.35 - square),
        "diamond": (1 - across - down) * 0.7,
        "triangle": np.minimum(0.8 - y, (y + 1 - 2 * across) * 0.45),
        "cross": np.minimum(square, 0.25 - np.minimum(across, down)),
        "crescent": np.minimum(1 - radius, np.hypot(x - 0.5, y) - 0.8),
        "hourglass": np.minimum(square, (down - across + 0.15) * 0.7),
        "stripes": np.minimum(square, np.cos(y * 9) / 9),
    }
