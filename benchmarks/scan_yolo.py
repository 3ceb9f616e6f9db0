"""Time and peak memory of opening a YOLO folder of COCO's size.

    python benchmarks/scan_yolo.py [--images N] [--objects N] [--rounds N]

The images are empty files in a temporary folder, since none is opened. The labels are boxes, and then polygons of
24 points. Every scan runs in a new process, with the files in the page cache and the kernels compiled. Its time is
the processor's, in the program and the system together, and includes importing Numba.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from fresh_process import measure

SETUP = "from feedline import yolo; time.perf_counter = time.process_time"
SCANS = [
    ("boxes", 4, "yolo(root)"),
    ("polygons, as boxes", 48, "yolo(root)"),
    ("polygons", 48, "yolo(root, masks=True)"),
]


def write_labels(root: Path, images: int, objects: int, numbers: int) -> None:
    random = np.random.default_rng(0)
    shapes = [" ".join(f"{each:.6f}" for each in random.uniform(0.3, 0.6, numbers)) for _ in range(9_973)]
    shapes.append("0.5 0.5 0.1 0.1" if numbers == 4 else "0.1 0.1 0.9 0.1 0.5 0.9")
    counts = random.multinomial(objects, random.dirichlet(np.full(images, 2.0)))
    for image, (count, stop) in enumerate(zip(counts, counts.cumsum(), strict=True)):
        rows = (f"{each % 80} {shapes[each % len(shapes)]}\n" for each in range(stop - count, stop))
        (root / f"labels/train/{image:012}.txt").write_text("".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--objects", type=int, default=860_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root, written = Path(folder), None
        (root / "data.yaml").write_text("train: images/train\nnc: 80\n")
        for side in "images", "labels":
            (root / side / "train").mkdir(parents=True)
        for image in range(arguments.images):
            (root / f"images/train/{image:012}.jpg").touch()
        print(f"{'':20}{'median s':>10}{'peak MB':>10}")
        for name, numbers, code in SCANS:
            if numbers != written:
                write_labels(root, arguments.images, arguments.objects, written := numbers)
            seconds, peaks = zip(
                *(measure(SETUP, code, folder) for _ in range(arguments.rounds)), strict=True
            )
            print(f"{name:20}{statistics.median(seconds):10.2f}{max(peaks) / 1e6:10.0f}", flush=True)


if __name__ == "__main__":
    main()
